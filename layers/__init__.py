"""Optimisation as `nn.Module`s: solve forward, and use the cone or the KKT adjoint backward."""

from convexgraph.layers.argmin import ArgminLayer, Minimum
from convexgraph.layers.mpc import MPCLayer
from convexgraph.layers.plan import Duals, Plan
from convexgraph.layers.trace import Trace
from convexgraph.problems.errors import SolveError

__all__ = ["ArgminLayer", "Duals", "MPCLayer", "Minimum", "Plan", "SolveError", "Trace"]
