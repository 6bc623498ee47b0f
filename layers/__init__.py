"""Optimisation as `nn.Module`s: solve forward, and use the cone or the KKT adjoint backward."""

from convexgraph.layers.mpc import MPCLayer
from convexgraph.layers.plan import Duals, Plan
from convexgraph.layers.trace import Trace
from convexgraph.problems.errors import SolveError

__all__ = ["Duals", "MPCLayer", "Plan", "SolveError", "Trace"]
