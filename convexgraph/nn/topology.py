"""Which nodes send to which, and the sparse product along those edges."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_Made = TypeVar("_Made")
_SUM, _MAX = 0, 2  # the modes of `torch.embedding_bag`


@dataclass(frozen=True, eq=False)
class Topology:
    """Edges as indices `(..., edges)`. With batch axes, each row has a graph of its own.

    Attributes:
        heads: the edges come in runs this long, from one source to targets that follow each other.
    """

    sources: Tensor
    targets: Tensor
    n_sources: int
    n_targets: int
    heads: int = 1
    _made: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def picking(cls, nodes: Tensor, count: int) -> "Topology":
        """One edge to each target, from these of `count` nodes."""
        places = torch.arange(nodes.shape[-1], device=nodes.device).expand_as(nodes)
        return cls(nodes, places, count, nodes.shape[-1])

    @property
    def count(self) -> int:
        return self.sources.shape[-1]

    def __reduce__(self) -> Any:
        return Topology, (self.sources, self.targets, self.n_sources, self.n_targets)

    def kept(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """What `make` gives, made once, and fit for any mode of autograd."""
        if key not in self._made:
            with torch.inference_mode(False), torch.no_grad():
                self._made[key] = make()
        return self._made[key]

    def reversed(self) -> "Topology":
        def make() -> Topology:
            other = Topology(self.targets, self.sources, self.n_targets, self.n_sources)
            other._made["origin"] = weakref.ref(self)
            return other

        origin = self._made["origin"]() if "origin" in self._made else None
        return origin or self.kept("reversed", make)

    def end(self, *, targets: bool) -> "Topology":
        """The map from the sources, or the targets, to their edges."""

        def make() -> Topology:
            own = self if targets else self.reversed()
            picked = Topology.picking(own.targets, own.n_targets)
            if own.targets.ndim == 1:
                # Both of its directions are sorted already, or as this graph is.
                order, _, starts = own.rows()
                picked._made["rows"] = (picked.targets, picked.sources, picked.targets)
                picked.reversed()._made["rows"] = (order, order, starts)
            return picked

        return self.kept(("end", targets), make)

    def degrees(self) -> Tensor:
        """The number of edges into each target, of a graph with no batch axes."""
        return self.kept("degrees", lambda: self.targets.bincount(minlength=self.n_targets))

    def rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """The edges' order by target, their sources in that order, and where each target starts."""

        def make() -> tuple[Tensor, Tensor, Tensor]:
            order, counts = _order(self.targets, self.n_targets), self.degrees()
            return order, self.sources.index_select(0, order), counts.cumsum(0) - counts

        return self.kept("rows", make)

    def with_heads(self, heads: int, *, shared: bool) -> "Topology":
        """Each edge and target once for each head, and unless they are `shared`, each source."""

        def make() -> Topology:
            head = torch.arange(heads, device=self.sources.device)
            step = 1 if shared else heads
            sources = (self.sources.unsqueeze(-1) * step + head * (not shared)).flatten(-2)
            targets = (self.targets.unsqueeze(-1) * heads + head).flatten(-2)
            spread = Topology(sources, targets, self.n_sources * step, self.n_targets * heads)
            return replace(spread, heads=heads if shared else 1)

        return self if heads == 1 else self.kept(("heads", heads, shared), make)

    def union(self, batch: tuple[int, ...]) -> "Topology":
        """The rows of this batch as one graph."""

        def make() -> Topology:
            rows = torch.arange(int(np.prod(batch)), device=self.sources.device).view(*batch, 1)
            sources = (self.sources + rows * self.n_sources).flatten()
            targets = (self.targets + rows * self.n_targets).flatten()
            size = rows.numel()
            return Topology(sources, targets, size * self.n_sources, size * self.n_targets)

        return self.kept(("union", batch), make)

    def map(self, function: Callable[[Tensor, int], Tensor]) -> "Topology":
        if self.sources.ndim == 1:
            return self
        sources, targets = function(self.sources, 1), function(self.targets, 1)
        if sources is self.sources:
            return self
        return replace(self, sources=sources, targets=targets)


def product(topology: Topology, weights: Tensor | None, x: Tensor) -> Tensor:
    """y[t] = Σ weight · x[source] over the edges into t, for x `(..., sources, channels)`.

    Args:
        weights: `(..., edges)`, or None for ones. All batch axes broadcast.
    """
    own = (topology.sources.shape[:-1], () if weights is None else weights.shape[:-1])
    if x.ndim == 2 and not any(own):
        return _Product.apply(topology, weights, x)
    batch, channels = np.broadcast_shapes(*own, x.shape[:-2]), x.shape[-1]
    cut = len(batch) - max(map(len, own))
    whole = topology.union(batch[cut:]) if batch[cut:] else topology
    if weights is not None:
        weights = weights.expand(*batch[cut:], -1).flatten()
    # The axes that the graph does not have become more channels.
    copies = int(np.prod(batch[:cut]))
    x = x.expand(*batch, -1, -1).reshape(copies, whole.n_sources, channels).transpose(0, 1)
    y = _Product.apply(whole, weights, x.flatten(1)).view(whole.n_targets, copies, channels)
    return y.transpose(0, 1).reshape(*batch, topology.n_targets, channels)


def largest(topology: Topology, x: Tensor) -> Tensor:
    """y[t] = the largest x[source] over the edges into t, or 0. The graph has no batch axes."""
    if not (topology.count and x.numel()):
        return product(topology, None, x)
    flat, (_, columns, starts) = x.movedim(-2, 0).flatten(1).contiguous(), topology.rows()
    tops, _, degrees, winners = torch.embedding_bag(flat.detach(), columns, starts, False, _MAX)
    if flat.requires_grad:
        # Several times faster than `gather` along the first axis.
        places = torch.arange(flat.shape[1], device=x.device).add(winners, alpha=flat.shape[1])
        tops = flat.view(-1).index_select(0, places.view(-1)).view(places.shape)
        tops = tops if degrees.all() else tops.masked_fill((degrees == 0).unsqueeze(1), 0.0)
    return tops.view(len(tops), *x.shape[:-2], x.shape[-1]).movedim(0, -2)


class _Product(torch.autograd.Function):
    """Its backward pass is the same product on the reversed graph, so it has all derivatives."""

    @staticmethod
    def forward(ctx: Any, topology: Topology, weights: Tensor | None, x: Tensor) -> Tensor:
        ctx.topology = topology
        ctx.save_for_backward(weights, x if ctx.needs_input_grad[1] else None)
        return _bags(topology, weights, x.detach() if x.requires_grad else x)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        (weights, x), topology = ctx.saved_tensors, ctx.topology
        on_weights = on_x = None
        if ctx.needs_input_grad[1] and topology.count and not torch.is_grad_enabled():
            # One dot product for each edge, without the two gathered copies below.
            on_weights = torch.ops.aten._embedding_bag_per_sample_weights_backward(
                cotangent, x, topology.sources, topology.rows()[2], topology.targets, _SUM
            )
        elif ctx.needs_input_grad[1]:
            sent = x.index_select(0, topology.sources)
            on_weights = (cotangent.index_select(0, topology.targets) * sent).sum(1)
        if ctx.needs_input_grad[2]:
            on_x = _Product.apply(topology.reversed(), weights, cotangent)
        return None, on_weights, on_x


def _order(nodes: Tensor, count: int) -> Tensor:
    if nodes.is_cpu and count <= 2**16:
        # NumPy sorts 16 bits by counting, which is ten times faster on small graphs.
        return torch.from_numpy(nodes.numpy().astype(np.uint16).argsort(kind="stable"))
    return nodes.argsort(stable=True)


def _bags(topology: Topology, weights: Tensor | None, x: Tensor) -> Tensor:
    if not (topology.count and x.shape[1]):
        return x.new_zeros(topology.n_targets, x.shape[1])
    order, columns, starts = topology.rows()
    weights = None if weights is None else weights.index_select(0, order)
    return functional.embedding_bag(
        columns, x.contiguous(), starts, mode="sum", per_sample_weights=weights
    )
