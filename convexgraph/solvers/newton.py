"""The solvers that end at a checked optimum."""

from dataclasses import dataclass, replace

from torch import Tensor

from convexgraph.checks import check_count, check_positive
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.local import LEAST_CURVATURE
from convexgraph.solvers.qp import solve_local
from convexgraph.solvers.qp.inexact import solve_inexactly
from convexgraph.solvers.restarts import minimise
from convexgraph.solvers.sequential import Sequential
from convexgraph.solvers.solution import Solution, Solver, Status


@dataclass(frozen=True)
class _Settings:
    max_iterations: int = 200
    tolerance: float = 1e-10

    def __post_init__(self) -> None:
        check_count("max_iterations", self.max_iterations)
        check_positive("tolerance", self.tolerance)


@dataclass(frozen=True)
class Newton(_Settings):
    """Newton's method, with each local problem solved natively.

    Args:
        max_iterations: the most local problems to solve from one start.
        tolerance: the KKT residual at which a row counts as solved.
    """

    def solve(self, problem: ControlProblem, start: Tensor | None) -> Solution:
        subsolver = solve_local if problem.dense else solve_inexactly
        iterate = Sequential(subsolver, LEAST_CURVATURE, self.max_iterations, self.tolerance)
        return minimise(iterate, problem, start)


@dataclass(frozen=True)
class Cone(_Settings):
    """The iteration and the settings of `Newton`, with each local problem in a CvxpyLayer."""

    def solve(self, problem: ControlProblem, start: Tensor | None) -> Solution:
        # Importing CVXPY takes a second, which those who never use it should not pay.
        from convexgraph.solvers.cone import FLATNESS, solve_by_cone

        iterate = Sequential(solve_by_cone, FLATNESS, self.max_iterations, self.tolerance)
        return minimise(iterate, problem.densely('solver="cone"'), start)


@dataclass(frozen=True)
class Polished:
    """Another solver, and then `Newton` from where it ends, if it claims no optimum."""

    solver: Solver

    def solve(self, problem: ControlProblem, start: Tensor | None) -> Solution:
        rough = self.solver.solve(problem, start)
        if not (rough.status == Status.APPROXIMATE).any():
            return rough
        exact = Newton().solve(problem, problem.controls(rough.point.variables))
        return replace(exact, iterations=rough.iterations + exact.iterations)
