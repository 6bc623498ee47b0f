"""The native solver of dense local problems.

Primal-dual active-set steps finish in one to five small factorisations from a fair guess, but
they can cycle. A splitting method then improves the guess. Rows that still do not settle go to an
augmented Lagrangian method, which is slower and always converges. Where that takes long, an
interior point method starts it afresh.

All but the last choose at every step, so they are compiled, and always run on the CPU.
"""

from dataclasses import fields, replace

import torch
from torch import Tensor

from convexgraph.problems.local import LocalProblem
from convexgraph.solvers.qp.interior import interior_point
from convexgraph.threads import by_rows

__all__ = ["solve_local"]

# The augmented Lagrangian's first penalty after the interior point method.
_NEAR = 1e5


def solve_local(local: LocalProblem, guess: Tensor, first: bool) -> tuple[Tensor, Tensor]:
    """Return the step and its multipliers.

    Args:
        guess: multipliers that suggest the active rows and bounds.
        first: the guess does not come from an earlier local problem.
    """
    step, multipliers, solved = solve_compiled(local, guess, first=first)
    if not solved.all():
        left = ~solved
        local = local.select(left)
        near, forces = interior_point(local, guess[left])
        again, forces, settled = solve_compiled(local, forces, near, penalty=_NEAR)
        # On dependent rows neither may settle, and the first can be by far the better.
        kept = (~settled & ~(local.value(again) <= local.value(step[left]))).unsqueeze(1)
        kept &= step[left].isfinite().all(1, keepdim=True)
        step[left] = step[left].where(kept, again)
        multipliers[left] = multipliers[left].where(kept, forces)
    return step, multipliers


def solve_compiled(
    local: LocalProblem,
    guess: Tensor,
    start: Tensor | None = None,
    *,
    first: bool = False,
    penalty: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The step, its multipliers, and which rows settled. See `compiled.qp.solve_rows`."""
    from convexgraph.compiled import qp

    if local.coupling is None:
        local = replace(local, coupling=local.rows[:, :0, :0])
    step = torch.zeros_like(local.gradient) if start is None else start.clone()
    found = [guess.clone(), step, guess.new_zeros(len(guess), dtype=torch.bool)]
    given = [getattr(local, field.name) for field in fields(local)]
    work = 10 * step.shape[1] * guess.shape[1]
    multipliers, step, solved = by_rows(
        lambda *arrays: qp.solve_rows(arrays[:-3], first, penalty, *arrays[-3:]), given, found, work
    )
    return step, multipliers, solved
