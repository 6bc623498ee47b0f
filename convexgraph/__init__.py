"""Input-convex graph networks as fast, differentiable MPC layers."""

from convexgraph import nn, plants
from convexgraph.control import Episode, closed_loop
from convexgraph.data import History, Layout, Recording
from convexgraph.gradient_check import GradientCheck, Verdict, check_gradients
from convexgraph.layers import Duals, MPCLayer, Plan, SolveError
from convexgraph.nn import ICGRNN, LinearModel
from convexgraph.problems.costs import (
    Cost,
    Custom,
    Effort,
    Excess,
    Peak,
    Price,
    Shortfall,
    Slew,
    Tracking,
)
from convexgraph.solvers import Adam, Cone, Newton, Status
from convexgraph.storage import load, pretrained, save
from convexgraph.training import FitResult, fit, prediction_error

__all__ = [
    "ICGRNN",
    "Adam",
    "Cone",
    "Cost",
    "Custom",
    "Duals",
    "Effort",
    "Episode",
    "Excess",
    "FitResult",
    "GradientCheck",
    "History",
    "Layout",
    "LinearModel",
    "MPCLayer",
    "Newton",
    "Peak",
    "Plan",
    "Price",
    "Recording",
    "Shortfall",
    "Slew",
    "SolveError",
    "Status",
    "Tracking",
    "Verdict",
    "check_gradients",
    "closed_loop",
    "fit",
    "load",
    "nn",
    "plants",
    "prediction_error",
    "pretrained",
    "save",
]
