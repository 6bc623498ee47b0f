"""Weighted graphs, sparse and dense, with the few operations that graph layers are written in.

A value for each edge and head is `(..., edges, heads)` in a `Graph`, and
`(..., targets, heads, sources)` in a `DenseGraph`. One for each node is `(..., nodes, heads)`.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from convexgraph.checks import as_floating, check_choice, check_finite
from convexgraph.nn.foreign import read_graph
from convexgraph.nn.signals import Signal
from convexgraph.nn.topology import Topology, largest, product

Aggregate = Literal["sum", "mean", "max"]
AGGREGATES = ("sum", "mean", "max")


@dataclass(frozen=True, eq=False)
class Graph:
    """A list of directed edges. Make one with `Graph.of`.

    Attributes:
        weights: `(..., edges, heads)`, or None for ones.
        members: in a batch of graphs, an edge from each node to the graph that it is part of.
    """

    topology: Topology
    weights: Tensor | None = None
    members: Topology | None = None

    @classmethod
    def of(
        cls,
        source: Any,
        nodes: int | tuple[int, int] | None = None,
        *,
        weights: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> "Graph":
        """From a `DGLGraph`, a PyG `Data` or `Batch`, or an `edge_index` `(2, edges)`.

        Args:
            nodes: their number, or those of sources and targets. An `edge_index` needs it.
            weights: `(..., edges)`. By default a `Data`'s `edge_weight`, or else ones.
            batch: the graph that each node belongs to, `(nodes,)`, for `Pool`.
        """
        topology, own, members = read_graph(source, nodes, batch)
        if (weights := own if weights is None else weights) is None:
            return cls(topology, None, members)
        weights = as_floating("weights", weights)
        if weights.shape[-1:] != (topology.count,):
            raise ValueError(
                f"weights has shape {tuple(weights.shape)}: pass (..., {topology.count}), "
                "one for each edge"
            )
        check_finite("weights", weights)
        return cls(topology, weights.unsqueeze(-1), members)

    def listed(self) -> "Graph":
        return self

    def scaled(self, factors: Tensor) -> "Graph":
        """With each weight times its factor."""
        return replace(self, weights=factors if self.weights is None else factors * self.weights)

    def looped(self) -> "Graph":
        """With an edge of weight 1 from each node that has no loop to itself."""
        old = self.topology
        check_square(old.n_sources, old.n_targets, "self-loops")
        if old.sources.ndim > 1:
            raise ValueError("self_loops needs one graph for the whole batch: add them yourself")

        def make() -> Topology:
            missing = torch.ones(old.n_targets, dtype=torch.bool, device=old.sources.device)
            new = missing.index_fill(0, old.sources[old.sources == old.targets], False).nonzero()
            sources, targets = (torch.cat([ends, new[:, 0]]) for ends in (old.sources, old.targets))
            return Topology(sources, targets, old.n_sources, old.n_targets)

        topology, weights = old.kept("looped", make), self.weights
        if weights is not None:
            weights = torch.nn.functional.pad(
                weights, (0, 0, 0, topology.count - old.count), value=1
            )
        return Graph(topology, weights, self.members)

    def at_ends(self, sources: Tensor | None, targets: Tensor | None) -> list[Tensor]:
        """The values of each edge's source and of its target, for those that are given."""
        pairs = ((False, sources), (True, targets))
        return [product(self.topology.end(targets=k), None, v) for k, v in pairs if v is not None]

    def total(self, values: Tensor, *, at_sources: bool = False) -> Tensor:
        """The sum over the edges into each target, or out of each source."""
        return product(self.topology.end(targets=not at_sources).reversed(), None, values)

    def softmax(self, logits: Tensor) -> Tensor:
        """Over the edges into each target."""
        inward, flat = self.topology.end(targets=True).reversed(), logits.detach()
        if batch := tuple(inward.sources.shape[:-1]):
            flat = flat.expand(*torch.broadcast_shapes(batch, flat.shape[:-2]), -1, -1)
            inward = inward.union(tuple(flat.shape[:-2]))
            tops = largest(inward, flat.flatten(end_dim=-2))
            tops = tops.view(*flat.shape[:-2], self.topology.n_targets, flat.shape[-1])
        else:
            tops = largest(inward, flat)
        powers = (logits - self.at_ends(None, tops)[0]).exp()
        return powers / self.at_ends(None, self.total(powers))[0]

    def send(self, x: Signal, *, shared: bool = True) -> Signal:
        """Weighted sums, head by head. Each head sends all of x or, if not `shared`, its part."""
        if self.weights is None:
            return x.spread(self.topology)
        heads = self.weights.shape[-1]
        x = x if shared else x.regroup(x.nodes * heads)
        sent = x.spread(self.topology.with_heads(heads, shared=shared), self.weights.flatten(-2))
        return sent.regroup(self.topology.n_targets)


@dataclass(frozen=True, eq=False)
class DenseGraph:
    """A weight for every pair, `(..., targets, heads, sources)`. It offers what `Graph` does."""

    weights: Tensor
    members = None

    def listed(self) -> Graph:
        """The same as a list of the edges that are not zero everywhere."""
        *_, targets, _, sources = self.weights.shape
        by_pair = self.weights.transpose(-1, -2)
        into, out_of = by_pair.ne(0).any(-1).reshape(-1, targets, sources).any(0).nonzero().T
        return Graph(Topology(out_of, into, sources, targets), by_pair[..., into, out_of, :])

    def looped(self) -> "DenseGraph":
        check_square(self.weights.shape[-1], self.weights.shape[-3], "self-loops")
        loops = self.weights.new_ones(self.weights.shape[-1]).diag().unsqueeze(1)
        return DenseGraph(self.weights + loops * (self.weights == 0))

    def at_ends(self, sources: Tensor | None, targets: Tensor | None) -> list[Tensor]:
        ends = [] if sources is None else [sources.mT.unsqueeze(-3)]
        return ends + ([] if targets is None else [targets.unsqueeze(-1)])

    def total(self, values: Tensor, *, at_sources: bool = False) -> Tensor:
        return values.sum(-3).mT if at_sources else values.sum(-1)

    def softmax(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def send(self, x: Signal, *, shared: bool = True) -> Signal:
        if shared or self.weights.shape[-2] == 1:
            return x.mix(self.weights)
        return self.listed().send(x, shared=False)


AnyGraph = Graph | DenseGraph


def as_graph(graph: Any, x: Signal, dtype: torch.dtype, heads: int | None = None) -> AnyGraph:
    """Whatever a graph layer was given, with weights in `dtype`, checked against its input x.

    Args:
        heads: that a dense array of weights has an axis for those.
    """
    if isinstance(graph, np.ndarray):
        graph = torch.tensor(graph.copy(), device=getattr(x.value, "device", None))
    if isinstance(graph, Tensor) and graph.layout != torch.strided:
        raise TypeError("graph is a sparse tensor: pass Graph.of(edge_index, nodes, weights=...)")
    if isinstance(graph, Tensor) and graph.is_floating_point():
        if graph.ndim < (3 if heads else 2):
            raise ValueError(f"graph has shape {tuple(graph.shape)}: pass (..., targets, sources)")
        graph = DenseGraph(graph if heads else graph.unsqueeze(-2))
    elif not isinstance(graph, AnyGraph):
        graph = Graph.of(graph, x.nodes)
    sources = graph.topology.n_sources if isinstance(graph, Graph) else graph.weights.shape[-1]
    if sources != x.nodes:
        raise ValueError(f"the input has {x.nodes} nodes but the graph has {sources}")
    if graph.weights is None or graph.weights.dtype == dtype:
        return graph
    return replace(graph, weights=graph.weights.to(dtype))


def normalised(graph: AnyGraph, dtype: torch.dtype, *, symmetric: bool) -> AnyGraph:
    """Each weight over its target's degree, or over the root of that times its source's."""
    if isinstance(graph, Graph) and graph.weights is None:
        topology = graph.topology

        def make() -> Tensor:
            degrees = topology.degrees().index_select(0, topology.targets).to(dtype)
            if not symmetric:
                return 1 / degrees.unsqueeze(-1)
            sent = topology.reversed().degrees().index_select(0, topology.sources)
            return (degrees * sent).rsqrt().unsqueeze(-1)

        return replace(graph, weights=topology.kept(("normalised", dtype, symmetric), make))
    weights = check_non_negative(graph)
    into = graph.total(weights)
    if not symmetric:
        return replace(graph, weights=weights / graph.at_ends(None, into + (into == 0))[0])
    degrees = (graph.total(weights, at_sources=True), into)
    first, second = graph.at_ends(*((degree + (degree == 0)).rsqrt() for degree in degrees))
    return replace(graph, weights=weights * first * second)


def aggregate(graph: AnyGraph, x: Signal, dtype: torch.dtype, how: Aggregate) -> Signal:
    """The weighted sum or mean of each target's sources, or their maximum. With none, it is 0."""
    check_choice("aggregate", how, AGGREGATES)
    if how != "max":
        return (graph if how == "sum" else normalised(graph, dtype, symmetric=False)).send(x)
    listed = graph.listed()
    if listed.topology.sources.ndim > 1 or (
        listed.weights is not None and not listed.weights.all()
    ):
        raise ValueError(
            "max reads no edge weights, so it needs one graph for the whole batch, with no weight "
            "of 0: pass the rows one by one, or join them into one graph"
        )
    return x.maximum(listed.topology)


def check_non_negative(graph: AnyGraph) -> Any:
    """Return the weights."""
    if graph.weights is not None and (graph.weights < 0).any():
        least = graph.weights.min().item()
        raise ValueError(f"the graph holds the weight {least:.6g}: pass non-negative edge weights")
    return graph.weights


def check_square(sources: int, targets: int, needed_by: str) -> None:
    if sources != targets:
        raise ValueError(
            f"the graph has {sources} sources and {targets} targets, but for {needed_by} "
            "they must be the same nodes"
        )
