"""The native solver of local problems.

Primal-dual active-set steps finish in one to five small factorisations from a fair guess, but
they can cycle. Rows on which they do not settle go to an augmented Lagrangian method, which is
slower and always converges. Where that takes long, an interior point method starts it afresh.
"""

import torch
from torch import Tensor

from convexgraph.problems.local import LocalProblem
from convexgraph.solvers.qp.active_set import pivot
from convexgraph.solvers.qp.augmented import augmented_lagrangian
from convexgraph.solvers.qp.interior import interior_point
from convexgraph.solvers.qp.splitting import guess_bounds

__all__ = ["solve_local"]

# With more corners for each control than this, active-set steps from a cold guess rarely settle.
_FEW_ROWS = 0.25


def solve_local(local: LocalProblem, guess: Tensor, first: bool) -> tuple[Tensor, Tensor]:
    """Return the step and its multipliers.

    Args:
        guess: multipliers that suggest the active rows and bounds.
        first: the guess does not come from an earlier local problem.
    """
    count, size = local.rows.shape[1:]
    if first and (local.softness == 0).sum(1).max() > _FEW_ROWS * size:
        return _solve_safely(local, guess)
    start = torch.cat([guess[:, :count], guess_bounds(local)], dim=1) if first else guess
    step, multipliers, solved = pivot(local, start)
    if not solved.all():
        left = ~solved
        step[left], multipliers[left] = _solve_safely(local.select(left), guess[left])
    return step, multipliers


def _solve_safely(local: LocalProblem, guess: Tensor) -> tuple[Tensor, Tensor]:
    step, multipliers, solved = augmented_lagrangian(local, guess)
    if not solved.all():
        left = ~solved
        local = local.select(left)
        near, forces = interior_point(local, guess[left])
        step[left], multipliers[left], _ = augmented_lagrangian(local, forces, near)
    return step, multipliers
