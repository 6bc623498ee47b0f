"""The graph network block (Battaglia et al., 2018): an edge update, and then a node update."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convexgraph.checks import check_choice
from convexgraph.nn.graphs import AGGREGATES, Aggregate, Graph, aggregate, as_graph, check_square
from convexgraph.nn.icnn import PICNN
from convexgraph.nn.module import ConvexModule, check_context
from convexgraph.nn.operators import joined


class PICGN(ConvexModule):
    """Convex in the node features x and the edge features e, and free in their contexts y and ε.

        e'ₛₜ = PICNN(xₛ, xₜ, eₛₜ | yₛ, yₜ, εₛₜ)
        x'ₜ  = PICNN(ρₛ A[t, s] e'ₛₜ, xₜ | yₜ)

    Call it with x `(..., nodes, inputs)`, the graph and those of y `(..., nodes, context)` and ε
    `(..., edges, edge_context)` that it has; it returns `(..., nodes, outputs)`. With
    `edge_inputs`, pass the pair (x, e) and get the pair (x', e').

    Args:
        hidden: the hidden widths of both PICNNs.
        messages: the channels of e'; by default, `outputs`.
        aggregate: ρ. `"max"` reads no edge weights.
        monotone: make all weights on x and e non-negative.
        options: for the `PICNN`s: `slope` and `smooth`.
    """

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        context: int,
        edge_context: int = 0,
        *,
        edge_inputs: int = 0,
        messages: int | None = None,
        aggregate: Aggregate = "sum",
        monotone: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        check_choice("aggregate", aggregate, AGGREGATES)
        messages, free = messages or outputs, 2 * context + edge_context
        self.edge_update = PICNN(
            2 * inputs + edge_inputs, hidden, messages, free, monotone=monotone, **options
        )
        self.node_update = PICNN(
            messages + inputs, hidden, outputs, context, monotone=monotone or messages, **options
        )
        self._widths = {"context": context, "edge_context": edge_context}
        self.reads = ("graph", *(name for name, width in self._widths.items() if width))
        self.aggregate, self.edge_inputs = aggregate, edge_inputs
        self.monotone, self.affine = monotone, not hidden and aggregate != "max"

    def describe(
        self,
        x: Any,
        dtype: torch.dtype,
        graph: Any,
        context: Tensor | None = None,
        edge_context: Tensor | None = None,
    ) -> Any:
        nodes, *edges = x if isinstance(x, tuple) else (x,)
        if len(edges) != bool(self.edge_inputs):
            wanted = "the pair (nodes, edges)" if self.edge_inputs else "the nodes' features alone"
            raise ValueError(f"the block has edge_inputs={self.edge_inputs}: pass {wanted}")
        graph = as_graph(graph, nodes, dtype).listed()
        topology, free = graph.topology, []
        check_square(topology.n_sources, topology.n_targets, "a GN block")
        if width := self._widths["context"]:
            context = check_context(context, nodes.nodes, width)
            free += graph.at_ends(*[context.expand(*context.shape[:-2], nodes.nodes, -1)] * 2)
        if width := self._widths["edge_context"]:
            free.append(check_context(edge_context, topology.count, width, "edge_context"))
        from_sources, from_targets = topology.end(targets=False), topology.end(targets=True)
        both = nodes.spread(from_sources).join(nodes.spread(from_targets), *edges)
        messages = self.edge_update.describe(both, dtype, joined(free) if free else None)
        inward = Graph(from_targets.reversed(), graph.weights)
        heard = aggregate(inward, messages, dtype, self.aggregate)
        updated = self.node_update.describe(heard.join(nodes), dtype, context)
        return (updated, messages) if edges else updated


class ICGN(PICGN):
    """The fully input-convex graph network block: a `PICGN` with no contexts."""

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int, **options: Any) -> None:
        super().__init__(inputs, hidden, outputs, 0, 0, **options)
