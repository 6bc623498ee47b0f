"""What an MPC layer returns."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convexgraph.layers.trace import Trace
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.point import Point
from convexgraph.solvers import Solution, Status


@dataclass(frozen=True, eq=False)
class Duals:
    """The hard limits' non-negative multipliers, 0 where there is none. They have no gradient.

    The optimal cost's derivative is plus the multiplier in `lower` and `floor`, and minus it in
    the others.

    Attributes:
        lower: `(..., horizon, m)`, as are `upper` and `rate`.
        floor: `(..., horizon, n)`, as is `ceiling`.
        budget: `(..., horizon, 1)`.
    """

    lower: Tensor
    upper: Tensor
    floor: Tensor
    ceiling: Tensor
    budget: Tensor
    rate: Tensor


@dataclass(frozen=True, eq=False)
class Plan:
    """The result of one MPC step, for each batch row.

    Attributes:
        controls: `(..., horizon, m)`, within the bounds. Differentiable.
        states: the readings that the model predicts for them, `(..., horizon, n)`. Differentiable.
        cost: the cost of both, `(...)`. Differentiable.
        ok: whether the row is at an optimum, global or local, `(...)`.
        status: a `Status`, or for a batch, a NumPy array of them.
        residual: the largest relative violation of a KKT condition on the true rollout, `(...)`.
        gap: how far the cost can be above the global optimum, relative to its size, `(...)`. It is
            NaN if the problem is not convex, and infinite if the plan breaks a limit.
        iterations: how many the solver took, `(...)`.
        trace: those iterations, if the layer was built with `trace=True`.
    """

    controls: Tensor
    states: Tensor
    cost: Tensor
    duals: Duals = field(repr=False)
    ok: Tensor
    status: Any
    residual: Tensor
    gap: Tensor
    iterations: Tensor
    trace: Trace | None = None

    def detached(self) -> "Plan":
        """The same plan, with no gradient."""
        controls, states, cost = (part.detach() for part in (self.controls, self.states, self.cost))
        return replace(self, controls=controls, states=states, cost=cost)

    def shifted(self) -> Tensor:
        """The controls one step on, with the last one repeated: a warm start for the next step."""
        controls = self.controls.detach()
        return torch.cat([controls[..., 1:, :], controls[..., -1:, :]], dim=-2)


def flat_duals(problem: ControlProblem, point: Point) -> list[Tensor]:
    """The fields of `Duals`, each as `(batch, steps · nodes)`."""
    bounds, readings = problem.controls(point.bounds), torch.zeros_like(point.states)
    found = {
        "lower": (-bounds).relu().abs(),  # relu keeps the sign of -0
        "upper": bounds.relu().abs(),
        "floor": readings,
        "ceiling": readings.clone(),
        "budget": bounds.new_zeros(len(bounds), problem.steps),
        "rate": torch.zeros_like(bounds),
    }
    for block, multipliers in problem.hinges.split(point.hinges):
        if block.kind == "hard":
            found[block.name] = found[block.name] + multipliers
    return list(found.values())


def describe_rows(solution: Solution, failed: Tensor, names: list[str]) -> str:
    """Name the first failed row, and say what happened to it."""
    row, others = int(failed.nonzero()[0]), int(failed.sum()) - 1
    status = Status(int(solution.status[row]))
    return (
        f"{names[row]} ended as {status} after {int(solution.iterations[row])} iterations, with "
        f"residual {float(solution.residual[row]):.1e}"
        f"{f' (and {others} more failed)' if others else ''}: {status.explanation}"
    )


def row_names(batch: torch.Size) -> list[str]:
    """What errors call each row of a flattened batch."""
    if not batch:
        return ["the solve"]
    return [f"batch row {index[0] if len(index) == 1 else index}" for index in np.ndindex(*batch)]
