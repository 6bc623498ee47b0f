"""Solvers of control problems. All have one signature and one result type."""

from collections.abc import Callable

from convexgraph.solvers.adam import Adam
from convexgraph.solvers.learned import Learned
from convexgraph.solvers.newton import Cone, Newton, Polished
from convexgraph.solvers.solution import Solution, Solver, Status, Unrolled
from convexgraph.solvers.unrolled.solver import QPResult, QPSolver

SOLVERS: dict[str, Callable[[], Solver]] = {
    "newton": Newton,
    "cone": Cone,
    "adam": Adam,
    "learned": Learned,
}

__all__ = [
    "SOLVERS",
    "Adam",
    "Cone",
    "Learned",
    "Newton",
    "Polished",
    "QPResult",
    "QPSolver",
    "Solution",
    "Solver",
    "Status",
    "Unrolled",
]
