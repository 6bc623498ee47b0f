"""Graph layers that aggregate with the given edge weights.

Each takes its graph as an `edge_index`, a `DGLGraph`, a PyG `Data` or `Batch`, a `Graph`, or dense
weights `(..., targets, sources)`. An isolated node gets no message.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from convexgraph.checks import check_choice
from convexgraph.nn.blocks import ConvexLinear, PReLU
from convexgraph.nn.graphs import (
    AGGREGATES,
    Aggregate,
    DenseGraph,
    Graph,
    aggregate,
    as_graph,
    check_square,
    normalised,
)
from convexgraph.nn.icnn import PICNN
from convexgraph.nn.module import ConvexModule
from convexgraph.nn.signals import Signal


class PICGCN(ConvexModule):
    """Graph convolution (Kipf and Welling, 2017): x'ₜ = σ(Σₕ Wₕ Σₛ A[t, h, s] xₛ + V yₜ + b).

    Call it with x `(..., sources, inputs)`, the graph and, if `context` is not 0, y
    `(..., targets, context)`; it returns `(..., targets, outputs)`.

    Args:
        heads: the number of weights on each edge; dense ones are `(..., targets, heads, sources)`.
        normalize: divide each weight by √(degree of its source · degree of its target). Without
            this, weights on an affine x may be negative.
        self_loops: first give each node that has none an edge to itself.
        monotone: make W non-negative, so that the layer may follow another convex one.
        slope: the PReLU slope to start from, or None for no activation.
        unit_scale: see `ConvexLinear`.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        context: int = 0,
        *,
        heads: int | None = None,
        normalize: bool = True,
        self_loops: bool = False,
        monotone: bool = False,
        slope: float | None = 0.25,
        unit_scale: bool = True,
    ) -> None:
        super().__init__()
        self.linear = ConvexLinear(
            (heads or 1) * inputs, outputs, context, monotone=monotone, unit_scale=unit_scale
        )
        self.activation = None if slope is None else PReLU(outputs, slope)
        self.heads, self.normalize, self.self_loops = heads, normalize, self_loops
        self.monotone, self.affine = monotone, slope is None
        self.reads = ("graph", *self.linear.reads)

    def describe(
        self, x: Signal, dtype: torch.dtype, graph: Any, context: Tensor | None = None
    ) -> Signal:
        graph = as_graph(graph, x, dtype, self.heads)
        graph = graph.looped() if self.self_loops else graph
        graph = normalised(graph, dtype, symmetric=True) if self.normalize else graph
        if self.heads or len(self.linear.weight) >= x.channels:
            z = self.linear.describe(graph.send(x), dtype, context)
        else:
            z = self.linear.around(graph.send, x, dtype, context)
        return z if self.activation is None else self.activation.describe(z, dtype)


class ICGCN(PICGCN):
    """The fully input-convex graph convolution: a `PICGCN` with no context."""

    def __init__(self, inputs: int, outputs: int, **options: Any) -> None:
        super().__init__(inputs, outputs, 0, **options)


class PICGIN(ConvexModule):
    """Graph isomorphism layer (Xu et al., 2019): x'ₜ = PICNN(|1 + ε| xₜ + ρₛ A[t, s] xₛ | yₜ).

    Call it with x `(..., nodes, inputs)`, the graph and, if `context` is not 0, y
    `(..., nodes, context)`; it returns `(..., nodes, outputs)`.

    Args:
        aggregate: ρ. `"max"` reads no edge weights, and makes the PICNN monotone.
        learn_epsilon: train ε, from `epsilon` on.
        options: for the `PICNN`: `monotone`, `slope` and `smooth`.
    """

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        context: int,
        *,
        aggregate: Aggregate = "sum",
        epsilon: float = 0.0,
        learn_epsilon: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        check_choice("aggregate", aggregate, AGGREGATES)
        options["monotone"] = options.get("monotone", False) or aggregate == "max"
        self.update = PICNN(inputs, hidden, outputs, context, **options)
        self.epsilon = nn.Parameter(torch.tensor([float(epsilon)]), requires_grad=learn_epsilon)
        self.aggregate, self.reads = aggregate, ("graph", *self.update.reads)
        self.monotone, self.affine = self.update.monotone, self.update.affine and aggregate != "max"

    def describe(
        self, x: Signal, dtype: torch.dtype, graph: Any, context: Tensor | None = None
    ) -> Signal:
        heard = aggregate(as_graph(graph, x, dtype), x, dtype, self.aggregate)
        check_square(x.nodes, heard.nodes, "a GIN layer")
        own = (1 + self.epsilon.to(dtype)).abs().expand(x.channels)
        return self.update.describe(heard.plus(x, own), dtype, context)


class ICGIN(PICGIN):
    """The fully input-convex graph isomorphism layer: a `PICGIN` with no context."""

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int, **options: Any) -> None:
        super().__init__(inputs, hidden, outputs, 0, **options)


class Pool(ConvexModule):
    """The sum, mean or maximum over each graph's nodes: `(..., graphs, channels)`."""

    reads, monotone = ("graph",), True

    def __init__(self, aggregate: Aggregate = "sum") -> None:
        super().__init__()
        check_choice("aggregate", aggregate, AGGREGATES)
        self.aggregate, self.affine = aggregate, aggregate != "max"

    def describe(self, x: Signal, dtype: torch.dtype, graph: Any) -> Signal:
        graph = as_graph(graph, x, dtype)
        if graph.members is not None:
            return aggregate(Graph(graph.members), x, dtype, self.aggregate)
        like = graph.topology.sources if isinstance(graph, Graph) else graph.weights
        return aggregate(
            DenseGraph(like.new_ones(1, 1, x.nodes, dtype=dtype)), x, dtype, self.aggregate
        )
