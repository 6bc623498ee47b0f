"""Input-convex networks, each described once and read as values, tangents and CVXPY forms."""

from convexgraph.nn.attention import PICGAT
from convexgraph.nn.blocks import ConvexLinear, PReLU, constrain, project
from convexgraph.nn.circuit import Circuit
from convexgraph.nn.containers import Sequential, Skip
from convexgraph.nn.convolutions import ICGCN, ICGIN, PICGCN, PICGIN, Pool
from convexgraph.nn.curvature import Curvature
from convexgraph.nn.gn_block import ICGN, PICGN
from convexgraph.nn.graph_model import GraphModel
from convexgraph.nn.graphs import Graph
from convexgraph.nn.icgrnn import ICGRNN
from convexgraph.nn.icnn import FICNN, PICNN
from convexgraph.nn.linear import LinearModel
from convexgraph.nn.logged import ARX, LogModel
from convexgraph.nn.model import Model
from convexgraph.nn.module import ConvexModule
from convexgraph.nn.recurrent import ICRNN, Recurrent
from convexgraph.nn.regularisers import BatchNorm, Dropout
from convexgraph.nn.rollout import Rollout
from convexgraph.nn.signals import Signal

__all__ = [
    "ARX",
    "FICNN",
    "ICGCN",
    "ICGIN",
    "ICGN",
    "ICGRNN",
    "ICRNN",
    "PICGAT",
    "PICGCN",
    "PICGIN",
    "PICGN",
    "PICNN",
    "BatchNorm",
    "Circuit",
    "ConvexLinear",
    "ConvexModule",
    "Curvature",
    "Dropout",
    "Graph",
    "GraphModel",
    "LinearModel",
    "LogModel",
    "Model",
    "PReLU",
    "Pool",
    "Recurrent",
    "Rollout",
    "Sequential",
    "Signal",
    "Skip",
    "constrain",
    "project",
]
