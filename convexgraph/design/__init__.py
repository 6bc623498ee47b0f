"""Design optimisation: move what a plant is built with, while MPC is the inner problem."""

from convexgraph.design.search import Design, optimize_design

__all__ = ["Design", "optimize_design"]
