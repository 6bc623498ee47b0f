"""The native solver of local problems.

Primal-dual active-set steps finish in one to five small factorisations from a fair guess, but
they can cycle. Rows on which they do not settle go to an augmented Lagrangian method, which is
slower and always converges.
"""

from torch import Tensor

from convexgraph.problems.local import LocalProblem
from convexgraph.solvers.qp.active_set import pivot
from convexgraph.solvers.qp.augmented import augmented_lagrangian
from convexgraph.solvers.qp.splitting import guess_bounds

__all__ = ["solve_local"]


def solve_local(local: LocalProblem, guess: Tensor, first: bool) -> tuple[Tensor, Tensor]:
    """Return the step and its multipliers.

    Args:
        guess: multipliers that suggest the active rows and bounds.
        first: the guess does not come from an earlier local problem.
    """
    if first and local.rows.shape[1]:
        return augmented_lagrangian(local, guess)
    step, multipliers, solved = pivot(local, guess_bounds(local) if first else guess)
    if not solved.all():
        left = ~solved
        step[left], multipliers[left] = augmented_lagrangian(local.select(left), guess[left])
    return step, multipliers
