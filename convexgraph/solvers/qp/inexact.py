"""Newton-CG for a local problem that is known by its products.

The bounds follow the primal-dual active-set rule, and the rows an augmented Lagrangian. That rule
may climb on its way down. If it does so for long, the search returns to its lowest point, with more
damping. It stops once the KKT error has fallen by the wanted factor: the next local problem starts
from its multipliers, so the outer iteration supplies the remaining digits.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from convexgraph.problems.krylov import Penalised
from convexgraph.problems.products import ProductProblem

_NEWTON_STEPS, _CG_STEPS = 100, 300
# The steps in a row that may end above the lowest point.
_CLIMBS = 3
# As shares of the Hessian's diagonal: the first damping, and the least other than 0.
_FIRST_DAMPING, _LEAST_DAMPING = 1e-2, 1e-7
# The rows' penalty, in units of their stiffness. A stiff row slows conjugate gradients.
_FIRST_LEVEL, _LATER_LEVEL, _GROWTH, _LAST_LEVEL = 0.1, 30.0, 5.0, 1e6
_MOST_SHIFT = 1e4
# The fall in the residual that conjugate gradients aim for while the active set changes.
_LOOSE_WITH_ROWS, _LOOSE = 0.2, 0.03


class _Visit(NamedTuple):
    """A step, with the augmented Lagrangian's value and gradient, and the rows' shifted values."""

    step: Tensor
    sides: Tensor
    value: float
    gradient: Tensor
    values: Tensor
    forces: Tensor


def solve_inexactly(local: ProductProblem, guess: Tensor, first: bool) -> tuple[Tensor, Tensor]:
    """Return the step and its multipliers. The arguments are those of `solve_local`."""
    sweeps, caps, diagonal = local.sweeps, local.caps, _stiffness(local)
    known, bounds = guess.tensor_split([caps.shape[1]], dim=1)
    compliance = sweeps.compliance(diagonal) if caps.shape[1] else caps
    if known.any():
        # Where H is nearly flat, a multiplier over its penalty would drown the row's own value.
        reach = local.reach(sweeps.problem.scale)
        compliance = compliance.minimum(_MOST_SHIFT * reach / known)
    step, sides = (
        torch.zeros_like(diagonal),
        bounds.sign().masked_fill(local.lower == local.upper, -1),
    )
    level, damping = (_FIRST_LEVEL, _FIRST_DAMPING) if first else (_LATER_LEVEL, 0.0)
    wanted, before, tolerance, last, lowest, climbs = 0.0, torch.inf, 1.0, None, None, 0
    for _ in range(_NEWTON_STEPS):
        give = (compliance / level - local.softness).relu()
        penalty = 1 / (give + local.softness)
        here = _pivot(local, step, sides, local.offsets + known * give, penalty)
        climbs = 0 if lowest is None or _is_lower(here, lowest, penalty) else climbs + 1
        if lowest is None or not climbs:
            lowest, damping = here, damping / 5 * (damping > _LEAST_DAMPING)
        elif climbs > _CLIMBS:
            here, climbs = _released(local, lowest), _CLIMBS
            damping = max(10 * damping, 1e3 * _LEAST_DAMPING)
        step, sides, _, gradient, _, forces = here
        active, slope = (
            (forces > 0) & (forces < caps),
            gradient * (_released(local, here).sides == 0),
        )
        # Each of these errors is the root of an energy.
        dual = float((slope.square() / diagonal).sum()) ** 0.5
        primal = float(((forces - known) * give / compliance.sqrt()).norm())
        wanted, enough = wanted or local.reduction * max(dual, primal), primal * level**0.5 / 4
        if not max(dual, primal) > wanted:
            lowest = here
            break
        if last is not None and primal > wanted and dual < enough:
            level = min(level * _GROWTH, _LAST_LEVEL) if primal > before / 8 else level
            known, before, last, lowest = forces, primal, None, None
            continue
        state = torch.cat([sides, active], dim=1)
        aim = max(tolerance**2, max(wanted, enough * (primal > wanted)) / max(dual, 1e-300) / 2)
        settled = last is not None and state.equal(last) and not damping
        tolerance = min(_LOOSE_WITH_ROWS if active.any() else _LOOSE, aim if settled else 1.0)
        springs = local.curvature + damping * diagonal
        system = Penalised(sweeps, penalty * active, springs, sides == 0, compliance)
        move, end, direction = system.solve(-gradient, tolerance, _CG_STEPS)
        if end == "curved" and sweeps.bendings is not None and (sweeps.bendings < 0).any():
            convex = replace(sweeps, bendings=sweeps.bendings.relu())
            return solve_inexactly(replace(local, sweeps=convex), guess, first)
        move, last = move if move.any() else direction, state
        step = step + _length(local, here, move, penalty) * move
    step, sides, _, gradient, _, forces = _released(local, lowest or here)
    return step, torch.cat([forces, -gradient * (sides != 0)], dim=1)


def _stiffness(local: ProductProblem) -> Tensor:
    """H's diagonal. A Peak's level has none, and is about as stiff as a total of the controls."""
    diagonal, problem = local.hessian_diagonal, local.sweeps.problem
    count = problem.centre.shape[1]
    diagonal[:, count:].clamp_min_(diagonal[:, :count].median() / problem.smooth.actuators)
    return diagonal


def _pivot(
    local: ProductProblem, step: Tensor, sides: Tensor, shift: Tensor, penalty: Tensor
) -> _Visit:
    """Release the bounds that pull at `step`, and hold those that it has passed."""
    here = _released(local, _visit(local, step, sides, shift, penalty))
    beyond = (here.step > local.upper).double() - (here.step < local.lower).double()
    return _visit(local, here.step, here.sides + beyond, shift, penalty) if beyond.any() else here


def _released(local: ProductProblem, here: _Visit) -> _Visit:
    loose = (here.sides * here.gradient > 0) & (local.lower < local.upper)
    return here._replace(sides=here.sides * ~loose)


def _visit(
    local: ProductProblem, step: Tensor, sides: Tensor, shift: Tensor, penalty: Tensor
) -> _Visit:
    step, found = local.upper.where(sides > 0, local.lower.where(sides < 0, step)), list[Tensor]()

    def push(moves: Tensor) -> Tensor:
        found.extend([values := moves + shift, (penalty * values).relu().minimum(local.caps)])
        return found[1]

    gradient = local.gradient + local.curvature * step + local.sweeps.apply(step, push)
    values, forces = found
    on_rows = forces * (values + shift - forces / penalty)
    value = float((step * (gradient + local.gradient)).sum() + on_rows.sum()) / 2
    return _Visit(step, sides, value, gradient, values, forces)


def _is_lower(here: _Visit, other: _Visit, penalty: Tensor) -> bool:
    size = abs(other.value) + float((other.forces.square() / penalty).sum())
    return here.value <= other.value + 1e-12 * size


def _length(local: ProductProblem, here: _Visit, move: Tensor, penalty: Tensor) -> float:
    """How far to go along the Newton step `move`, over the corners of the rows."""
    from convexgraph.compiled.augmented import line_search

    if not local.caps.shape[1]:
        return 1.0
    gaps = torch.cat([-here.values, local.caps / penalty - here.values])
    parts = (part.numpy(force=True) for part in (gaps, local.moves(move)[0], penalty[0]))
    return line_search(*parts, -float((here.gradient * move).sum()))[0]
