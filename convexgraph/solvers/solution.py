"""What every solver takes and returns."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol, runtime_checkable

from torch import Tensor

from convexgraph.problems.batched import Rows
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.point import Point


class Status(IntEnum):
    """How the solve of one batch row ended."""

    LOCAL_OPTIMUM = 0
    APPROXIMATE = 1
    ITERATION_LIMIT = 2
    NUMERICAL_ERROR = 3

    @property
    def explanation(self) -> str:
        """The cause and the cure, in words."""
        return _EXPLANATIONS[self]

    def __str__(self) -> str:
        return self.name


_EXPLANATIONS = {
    Status.LOCAL_OPTIMUM: (
        "the KKT conditions hold; the problem need not be convex, so a better optimum may exist"
    ),
    Status.APPROXIMATE: (
        "the solver takes a fixed number of steps and does not claim an optimum: "
        'finish with solver="newton" and this plan as its warm_start'
    ),
    Status.ITERATION_LIMIT: (
        "the iterations ran out before the KKT conditions held: "
        "raise max_iterations, or give Effort more weight"
    ),
    Status.NUMERICAL_ERROR: (
        "the rollout or the cost overflowed: check the sizes of history, reference and weights"
    ),
}


@dataclass(frozen=True, eq=False)
class Solution(Rows):
    """The last point of each row, with its status, KKT residual and count of iterations."""

    point: Point
    status: Tensor
    residual: Tensor
    iterations: Tensor


@runtime_checkable
class Solver(Protocol):
    def solve(self, problem: ControlProblem, start: Tensor | None) -> Solution:
        """Minimise each row of `problem` from the controls `start`, or from its centre."""
        ...
