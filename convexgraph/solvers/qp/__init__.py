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


def solve_local(local: LocalProblem, guess: Tensor, first: bool) -> tuple[Tensor, Tensor]:
    """Return the step and its multipliers.

    Args:
        guess: multipliers that suggest the active rows and bounds.
        first: the guess does not come from an earlier local problem.
    """
    step, multipliers, solved = solve_compiled(local, guess, "first" if first else "later")
    if not solved.all():
        left = ~solved
        local = local.select(left)
        near, forces = interior_point(local, guess[left])
        step[left], multipliers[left], _ = solve_compiled(local, forces, "near", near)
    return step, multipliers


def solve_compiled(
    local: LocalProblem, guess: Tensor, stage: str, start: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The step, its multipliers, and which rows settled. `stage` is one of `compiled.qp`'s."""
    from convexgraph.compiled import qp

    if local.coupling is None:
        local = replace(local, coupling=local.rows[:, :0, :0])
    step = torch.zeros_like(local.gradient) if start is None else start.clone()
    found = [guess.clone(), step, guess.new_zeros(len(guess), dtype=torch.bool)]
    given = [getattr(local, field.name) for field in fields(local)]
    code, work = getattr(qp, stage.upper()), 10 * step.shape[1] * guess.shape[1]
    multipliers, step, solved = by_rows(
        lambda *arrays: qp.solve_rows(arrays[:-3], code, *arrays[-3:]), given, found, work
    )
    return step, multipliers, solved
