"""Input-convex graph networks as fast, differentiable MPC layers."""

from convexgraph import nn, plants
from convexgraph.comparison import Comparison, compare
from convexgraph.control import Episode, closed_loop
from convexgraph.data import History, Layout, Recording
from convexgraph.design import Design, optimize_design
from convexgraph.gradient_check import GradientCheck, Verdict, check_gradients
from convexgraph.layers import ArgminLayer, Duals, Minimum, MPCLayer, Plan, SolveError, Trace
from convexgraph.layout_files import load_layout, save_layout
from convexgraph.logs import Log, read_log
from convexgraph.nn import ICGRNN, LinearModel, LogModel
from convexgraph.problems.costs import (
    Cost,
    Custom,
    Effort,
    Excess,
    Peak,
    Price,
    Shortfall,
    Slew,
    Total,
    Tracking,
)
from convexgraph.solvers import Adam, Cone, Learned, Newton, QPResult, QPSolver, Status
from convexgraph.storage import load, pretrained, save
from convexgraph.training import FitResult, LogFit, fit, prediction_error

__all__ = [
    "ICGRNN",
    "Adam",
    "ArgminLayer",
    "Comparison",
    "Cone",
    "Cost",
    "Custom",
    "Design",
    "Duals",
    "Effort",
    "Episode",
    "Excess",
    "FitResult",
    "GradientCheck",
    "History",
    "Layout",
    "Learned",
    "LinearModel",
    "Log",
    "LogFit",
    "LogModel",
    "MPCLayer",
    "Minimum",
    "Newton",
    "Peak",
    "Plan",
    "Price",
    "QPResult",
    "QPSolver",
    "Recording",
    "Shortfall",
    "Slew",
    "SolveError",
    "Status",
    "Total",
    "Trace",
    "Tracking",
    "Verdict",
    "check_gradients",
    "closed_loop",
    "compare",
    "fit",
    "load",
    "load_layout",
    "nn",
    "optimize_design",
    "plants",
    "prediction_error",
    "pretrained",
    "read_log",
    "save",
    "save_layout",
]
