"""Solvers of control problems. All have one signature and one result type."""

from collections.abc import Callable

from convexgraph.solvers.adam import Adam
from convexgraph.solvers.newton import Cone, Newton, Polished
from convexgraph.solvers.solution import Solution, Solver, Status, Unrolled

SOLVERS: dict[str, Callable[[], Solver]] = {"newton": Newton, "cone": Cone, "adam": Adam}

__all__ = [
    "SOLVERS",
    "Adam",
    "Cone",
    "Newton",
    "Polished",
    "Solution",
    "Solver",
    "Status",
    "Unrolled",
]
