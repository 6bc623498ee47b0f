"""The primal-dual active-set method (Hintermüller, Ito and Kunisch, 2002), with hinges."""

import torch
from torch import Tensor

from convexgraph.problems.batched import (
    diagonal,
    leading,
    right_product,
    take_columns,
    take_rows,
)
from convexgraph.problems.local import LocalProblem
from convexgraph.solvers.qp.equalities import (
    active_rows,
    row_compliance,
    solve_equalities,
    solve_unconstrained,
)

_PIVOTS = 20
_SETBACKS = 5
_RIDGE = 1e-14


def pivot(local: LocalProblem, guess: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Solve on the guessed active set, swap all that proves wrong, and repeat.

    Returns the step, the multipliers, and for each batch row whether the active set settled.
    """
    caps, fixed = local.caps, local.lower == local.upper
    forces, bounds = guess.split_with_sizes([caps.shape[1], fixed.shape[1]], dim=1)
    at_lower, at_upper = (bounds < 0) | fixed, (bounds > 0) & ~fixed
    capped = forces >= caps
    active = (forces > 0) & ~capped
    compliance = row_compliance(local)
    reach, ridge = caps * compliance, _RIDGE * compliance + local.softness
    fewest, setbacks = torch.inf, 0
    for _ in range(_PIVOTS):
        pinned = at_lower | at_upper
        step = local.lower.where(at_lower, local.upper.where(at_upper, 0.0))
        forces = caps.where(capped, forces * active)
        step, forces = _solve_on(local, pinned, step, active, forces, ridge)
        bounds = -local.lagrangian_gradient(step, forces) * pinned
        below, beyond = step < local.lower, step > local.upper
        loose = torch.where(at_upper, bounds < 0, bounds > 0) & ~fixed
        changes = (below | beyond | loose).sum(1)
        if caps.shape[1]:
            values = right_product(local.rows, step) + local.offsets
            wrong = ((values > 0) ^ capped) & (values != 0) & (caps > 0) & ~active
            spent = active & ((forces < 0) | (forces > caps))
            changes += (wrong | spent).sum(1)
        total = int(changes.sum())
        fewest, setbacks = min(fewest, total), setbacks + (total >= fewest)
        if total == 0 or total > 4 * fewest + 50 or setbacks > _SETBACKS:
            break
        at_lower, at_upper = (at_lower & ~loose) | below, (at_upper & ~loose) | beyond
        if caps.shape[1]:
            # A row too weak to hold back this much goes straight to its other side, but only once.
            jump = wrong & (values.abs() > reach)
            reach = reach.masked_fill(wrong | active, torch.inf)
            capped = (capped ^ wrong) & ~(wrong ^ jump) | (spent & (forces > 0))
            active = (active ^ spent) | (wrong ^ jump)
    return step, torch.cat([forces, bounds], dim=1), (changes == 0) & step.sum(1).isfinite()


def _solve_on(
    local: LocalProblem, pinned: Tensor, step: Tensor, active: Tensor, forces: Tensor, ridge: Tensor
) -> tuple[Tensor, Tensor]:
    """Correct `step` off the `pinned` controls, and `forces` on the `active` rows."""
    gradient = local.lagrangian_gradient(step, forces)
    free, used = leading(~pinned)
    hessian = local.curvature.gather(1, free)
    if local.coupling is not None:
        block = take_columns(take_rows(local.coupling, free), free)
        if not used.all():
            block *= used.unsqueeze(1) & used.unsqueeze(2)
        diagonal(block).add_(hessian)
        hessian = block
    gradient = gradient.gather(1, free) * used
    if not active.any():
        return step.scatter_add_(1, free, solve_unconstrained(hessian, gradient)), forces
    index, rows, offsets = active_rows(local, active, step, forces)
    rows = take_columns(rows, free) * used.unsqueeze(1)
    move, change = solve_equalities(hessian, gradient, rows, offsets, ridge.gather(1, index))
    return step.scatter_add_(1, free, move), forces.scatter_add_(1, index, change)
