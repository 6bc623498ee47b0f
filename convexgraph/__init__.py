"""Input-convex graph networks as fast, differentiable MPC layers."""

from convexgraph import nn, plants
from convexgraph.control import Episode, closed_loop
from convexgraph.data import History, Layout, Recording
from convexgraph.layers import Duals, MPCLayer, Plan, SolveError
from convexgraph.nn import ICGRNN
from convexgraph.problems.costs import Cost, Effort, Shortfall, Tracking
from convexgraph.solvers import Adam, Cone, Newton, Status
from convexgraph.storage import load, pretrained, save
from convexgraph.training import FitResult, fit, prediction_error

__all__ = [
    "ICGRNN",
    "Adam",
    "Cone",
    "Cost",
    "Duals",
    "Effort",
    "Episode",
    "FitResult",
    "History",
    "Layout",
    "MPCLayer",
    "Newton",
    "Plan",
    "Recording",
    "Shortfall",
    "SolveError",
    "Status",
    "Tracking",
    "closed_loop",
    "fit",
    "load",
    "nn",
    "plants",
    "prediction_error",
    "pretrained",
    "save",
]
