"""What an MPC layer returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convexgraph.solvers import Solution, Status


class SolveError(RuntimeError):
    """A batch row was not solved, or a gradient was asked for that does not exist."""


@dataclass(frozen=True, eq=False)
class Duals:
    """Non-negative multipliers of the bounds, `(..., horizon, m)`. They carry no gradient.

    The optimal cost's derivative is `lower` in the lower bound, and `-upper` in the upper bound.
    """

    lower: Tensor
    upper: Tensor


@dataclass(frozen=True, eq=False)
class Plan:
    """The result of one MPC step, for each batch row.

    Attributes:
        controls: `(..., horizon, m)`, within the bounds. Differentiable.
        states: the readings that the model predicts for them, `(..., horizon, n)`. Differentiable.
        cost: the cost of both, `(...)`. Differentiable.
        ok: whether the KKT conditions hold, `(...)`.
        status: a `Status`, or for a batch, a NumPy array of them.
        residual: the largest relative violation of a KKT condition on the true rollout, `(...)`.
        iterations: how many the solver took, `(...)`.
    """

    controls: Tensor
    states: Tensor
    cost: Tensor
    duals: Duals
    ok: Tensor
    status: Any
    residual: Tensor
    iterations: Tensor

    def shifted(self) -> Tensor:
        """The controls one step on, with the last one repeated: a warm start for the next step."""
        controls = self.controls.detach()
        return torch.cat([controls[..., 1:, :], controls[..., -1:, :]], dim=-2)


def statuses(codes: Tensor, batch: torch.Size) -> Any:
    """Status codes as a `Status`, or as an array of them with the shape `batch`."""
    return np.array(list(Status), dtype=object)[codes.cpu().numpy()].reshape(batch)[()]


def describe_rows(solution: Solution, failed: Tensor, names: list[str]) -> str:
    """Name the first failed row, and say what happened to it."""
    row, others = int(failed.nonzero()[0]), int(failed.sum()) - 1
    status = Status(int(solution.status[row]))
    return (
        f"{names[row]} ended as {status} after {int(solution.iterations[row])} iterations, with "
        f"residual {float(solution.residual[row]):.1e}"
        f"{f' (and {others} more did not converge)' if others else ''}: {status.explanation}"
    )


def row_names(batch: torch.Size) -> list[str]:
    """What errors call each row of a flattened batch."""
    if not batch:
        return ["the solve"]
    return [f"batch row {index[0] if len(index) == 1 else index}" for index in np.ndindex(*batch)]
