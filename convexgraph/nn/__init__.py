"""Input-convex networks, each described once and read as values, tangents and CVXPY forms."""

from convexgraph.nn.blocks import ConvexLinear, ConvexModule, PReLU, constrain, project
from convexgraph.nn.circuit import Circuit
from convexgraph.nn.curvature import Curvature
from convexgraph.nn.graph import PICGAT, PICGCN
from convexgraph.nn.icgrnn import ICGRNN
from convexgraph.nn.icnn import FICNN, PICNN
from convexgraph.nn.linear import LinearModel
from convexgraph.nn.model import Model
from convexgraph.nn.rollout import Rollout
from convexgraph.nn.signals import Signal

__all__ = [
    "FICNN",
    "ICGRNN",
    "PICGAT",
    "PICGCN",
    "PICNN",
    "Circuit",
    "ConvexLinear",
    "ConvexModule",
    "Curvature",
    "LinearModel",
    "Model",
    "PReLU",
    "Rollout",
    "Signal",
    "constrain",
    "project",
]
