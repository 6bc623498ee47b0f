"""Newton-CG for a local problem that is known by its products.

The bounds follow the primal-dual active-set rule, and the rows an augmented Lagrangian. It stops
once the KKT error has fallen by the wanted factor. The next local problem starts from its
multipliers, so the outer iteration supplies the remaining digits, and damps a step that failed.
"""

from dataclasses import replace

import torch
from torch import Tensor

from convexgraph.problems.krylov import Penalised
from convexgraph.problems.products import ProductProblem

_NEWTON_STEPS, _CG_STEPS = 80, 300
# After this many steps that met new bounds, none is released in such a step, which breaks cycles.
_BOLD_STEPS = 12
# The rows' penalty, in units of their stiffness. A stiff row slows conjugate gradients.
_FIRST_LEVEL, _LATER_LEVEL, _GROWTH, _LAST_LEVEL = 0.1, 30.0, 5.0, 1e6
# The fall in the residual that conjugate gradients aim for while the active set changes.
_LOOSE_WITH_ROWS, _LOOSE = 0.2, 0.03


def solve_inexactly(local: ProductProblem, guess: Tensor, first: bool) -> tuple[Tensor, Tensor]:
    """Return the step and its multipliers. The arguments are those of `solve_local`."""
    from convexgraph.compiled.augmented import line_search

    sweeps, caps, lower, upper = local.sweeps, local.caps, local.lower, local.upper
    diagonal, fixed, problem = local.hessian_diagonal, lower == upper, sweeps.problem
    # A Peak's level has no curvature of its own, and is about as stiff as a total of the controls.
    count, m = problem.centre.shape[1], problem.smooth.actuators
    diagonal[:, count:].clamp_min_(diagonal[:, :count].median() / m)
    known, bounds = guess.tensor_split([caps.shape[1]], dim=1)
    compliance = sweeps.compliance(diagonal) if caps.shape[1] else caps
    sides = bounds.sign().masked_fill(fixed, -1)
    level, step = _FIRST_LEVEL if first else _LATER_LEVEL, _on_bounds(local, 0 * diagonal, sides)
    wanted, before, tolerance, last, bold = 0.0, torch.inf, 1.0, None, _BOLD_STEPS
    for _ in range(_NEWTON_STEPS):
        give = (compliance / level - local.softness).relu()
        penalty, shift = 1 / (give + local.softness), local.offsets + known * give
        gradient, values, forces = _gradient(local, step, shift, penalty)
        beyond = (step > upper).double() - (step < lower).double()
        loose = (sides * gradient > 0) & ~fixed
        if beyond.any():
            sides, bold = (sides * ~(loose & (bold > 0))) + beyond, bold - 1
            step = _on_bounds(local, step, sides)
            gradient, values, forces = _gradient(local, step, shift, penalty)
        else:
            sides = sides * ~loose
        active, slope = (forces > 0) & (forces < caps), gradient * (sides == 0)
        # Each of these errors is the root of an energy.
        dual = float((slope.square() / diagonal).sum()) ** 0.5
        primal = float(((forces - known) * give / compliance.sqrt()).norm())
        wanted = wanted or local.reduction * max(dual, primal)
        if not max(dual, primal) > wanted and not (sides * gradient > 0)[~fixed].any():
            break
        if last is not None and primal > wanted and dual < primal * level**0.5 / 4:
            level = min(level * _GROWTH, _LAST_LEVEL) if primal > before / 8 else level
            known, before, last = forces, primal, None
            continue
        state = torch.cat([sides, active], dim=1)
        aim = max(wanted, primal * level**0.5 / 4 * (primal > wanted)) / max(dual, 1e-300) / 2
        settled = last is not None and state.equal(last)
        tolerance = min(
            _LOOSE_WITH_ROWS if active.any() else _LOOSE, max(tolerance**2, aim) if settled else 1
        )
        system = Penalised(sweeps, penalty * active, local.curvature, sides == 0, compliance)
        move, end, direction = system.solve(-slope, tolerance, _CG_STEPS)
        if end == "curved" and sweeps.bendings is not None and (sweeps.bendings < 0).any():
            convex = replace(sweeps, bendings=sweeps.bendings.relu())
            return solve_inexactly(replace(local, sweeps=convex), guess, first)
        move, length, last = move if move.any() else direction, 1.0, state
        if caps.shape[1]:
            parts = (
                torch.cat([-values, caps / penalty - values]),
                sweeps.moves(move)[0],
                penalty[0],
            )
            curvature = -float((slope * move).sum())
            length, _ = line_search(*(part.numpy(force=True) for part in parts), curvature)
        step = step + length * move
    return step, torch.cat([forces, -gradient * (sides != 0)], dim=1)


def _on_bounds(local: ProductProblem, step: Tensor, sides: Tensor) -> Tensor:
    return local.upper.where(sides > 0, local.lower.where(sides < 0, step))


def _gradient(
    local: ProductProblem, step: Tensor, shift: Tensor, penalty: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The augmented Lagrangian's gradient, and the rows' shifted values and multipliers."""
    found: list[Tensor] = []

    def forces(moves: Tensor) -> Tensor:
        found.extend([values := moves + shift, (penalty * values).relu().minimum(local.caps)])
        return found[1]

    gradient = local.gradient + local.curvature * step + local.sweeps.apply(step, forces)
    return gradient, found[0], found[1]
