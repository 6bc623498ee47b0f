"""What every solver takes and returns."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from convexgraph.problems.batched import Rows
from convexgraph.problems.certificate import relative_gap
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.linearisation import slopes_at
from convexgraph.problems.optimality import Optimality, assess
from convexgraph.problems.point import Point


class Status(IntEnum):
    """How the solve of one batch row ended."""

    OPTIMAL = 0
    LOCAL_OPTIMUM = 1
    APPROXIMATE = 2
    ITERATION_LIMIT = 3
    NUMERICAL_ERROR = 4
    INFEASIBLE = 5
    NO_FEASIBLE_POINT = 6
    SADDLE_POINT = 7

    @property
    def explanation(self) -> str:
        """The cause and the cure, in words."""
        return _EXPLANATIONS[self]

    def __str__(self) -> str:
        return self.name


_EXPLANATIONS = {
    Status.OPTIMAL: "the KKT conditions hold and the problem is convex, so no plan is better",
    Status.LOCAL_OPTIMUM: (
        "the conditions for a local minimum hold; the problem is not convex, so a better optimum "
        "may exist"
    ),
    Status.APPROXIMATE: (
        "the solver takes a fixed number of steps and does not claim an optimum: "
        'finish it with polish=True, or differentiate its steps with gradient="backprop"'
    ),
    Status.ITERATION_LIMIT: (
        "the iterations ran out before the KKT conditions held: raise max_iterations, "
        "give Effort (in an ArgminLayer, pull) more weight, or bound what lets the cost fall "
        "for ever"
    ),
    Status.NUMERICAL_ERROR: (
        "the model's output, the cost or a derivative is not finite: "
        "check the sizes of the inputs, targets and weights"
    ),
    Status.INFEASIBLE: (
        "no controls meet the hard limits, as a dual certificate proves: "
        "loosen them, or use Shortfall and Excess in their place"
    ),
    Status.NO_FEASIBLE_POINT: (
        "no controls were found that meet the hard limits, though some may exist: "
        "loosen the limits, give finite bounds, or pass a warm_start that meets the limits"
    ),
    Status.SADDLE_POINT: (
        "the KKT conditions hold, but the cost curves downwards and no nearby start did better: "
        "pass another warm_start"
    ),
}


def statuses(codes: Tensor, batch: torch.Size) -> Any:
    """Status codes as a `Status`, or as an array of them with the shape `batch`."""
    return np.array(list(Status), dtype=object)[codes.cpu().numpy()].reshape(batch)[()]


@dataclass(frozen=True, eq=False)
class Solution(Rows):
    """The last point of each row, with its status, KKT residual, gap and count of iterations."""

    point: Point
    status: Tensor
    residual: Tensor
    gap: Tensor
    iterations: Tensor

    @classmethod
    def at(
        cls,
        problem: ControlProblem,
        point: Point,
        optimality: Optimality,
        status: Tensor,
        iterations: int,
    ) -> "Solution":
        """The solution that ends at `point`, of which `optimality` is the assessment."""
        status = status.masked_fill(optimality.residual.isnan(), Status.NUMERICAL_ERROR)
        gap, count = (
            relative_gap(problem, point, optimality),
            status.new_full((len(status),), iterations),
        )
        return cls(
            replace(point, bounds=optimality.bounds), status, optimality.residual, gap, count
        )

    @classmethod
    def approximate(cls, problem: ControlProblem, controls: Tensor, iterations: int) -> "Solution":
        """The solution at `controls`, which are assessed but not claimed to be optimal."""
        point = Point.at(problem, controls)
        piece = point.piece(problem)
        optimality = assess(problem, point, piece, slopes_at(problem, point, piece))
        status = torch.full_like(point.cost, Status.APPROXIMATE, dtype=torch.long)
        return cls.at(problem, point, optimality, status, iterations)

    @property
    def ok(self) -> Tensor:
        return self.status <= Status.LOCAL_OPTIMUM


@runtime_checkable
class Solver(Protocol):
    def solve(self, problem: ControlProblem, start: Tensor | None) -> Solution:
        """Minimise each row of `problem` from the controls `start`, or from its centre."""
        ...


@runtime_checkable
class Unrolled(Solver, Protocol):
    """An approximate solver whose `steps` iterations are differentiable."""

    steps: int

    def unroll(self, problem: ControlProblem, start: Tensor | None) -> Tensor:
        """The controls that `solve` ends at. In grad mode they carry the iterations' graph."""
        ...


def refuse_hard_limits(solver: str, problem: ControlProblem) -> None:
    """An approximate plan would break them, with nothing to show for it."""
    if limits := dict.fromkeys(b.name for b in problem.hinges.blocks if b.kind == "hard"):
        raise ValueError(
            f"{solver} projects onto the bounds alone, and cannot keep {' or '.join(limits)}: "
            'use solver="newton", or cost terms such as Shortfall and Excess'
        )
