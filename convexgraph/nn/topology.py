"""Which nodes send to which, and the sparse product along those edges."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_Made = TypeVar("_Made")


@dataclass(frozen=True, eq=False)
class Topology:
    """Edges as indices `(..., edges)`. With batch axes, each row has a graph of its own."""

    sources: Tensor
    targets: Tensor
    n_sources: int
    n_targets: int
    _made: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def picking(cls, nodes: Tensor, count: int) -> "Topology":
        """One edge to each target, from these of `count` nodes."""
        places = torch.arange(nodes.shape[-1], device=nodes.device).expand_as(nodes)
        return cls(nodes, places, count, nodes.shape[-1])

    @property
    def count(self) -> int:
        return self.sources.shape[-1]

    def kept(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """What `make` gives, made once, and fit for any mode of autograd."""
        if key not in self._made:
            with torch.inference_mode(False), torch.no_grad():
                self._made[key] = make()
        return self._made[key]

    def reversed(self) -> "Topology":
        ends = (self.targets, self.sources, self.n_targets, self.n_sources)
        return self.kept("reversed", lambda: Topology(*ends))

    def ends(self) -> tuple["Topology", "Topology"]:
        """The maps from the sources to the edges, and from the targets to the edges."""
        pairs = ((self.sources, self.n_sources), (self.targets, self.n_targets))
        first, second = self.kept("ends", lambda: [Topology.picking(*pair) for pair in pairs])
        return first, second

    def rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """The edges' order by target, their sources in that order, and where each target starts."""

        def make() -> tuple[Tensor, Tensor, Tensor]:
            order = self.targets.argsort(stable=True)
            counts = self.targets.bincount(minlength=self.n_targets)
            return order, self.sources[order], counts.cumsum(0) - counts

        return self.kept("rows", make)

    def with_heads(self, heads: int, *, shared: bool) -> "Topology":
        """Each edge and target once for each head, and unless they are `shared`, each source."""

        def make() -> Topology:
            head = torch.arange(heads, device=self.sources.device)
            step = 1 if shared else heads
            sources = (self.sources.unsqueeze(-1) * step + head * (not shared)).flatten(-2)
            targets = (self.targets.unsqueeze(-1) * heads + head).flatten(-2)
            return Topology(sources, targets, self.n_sources * step, self.n_targets * heads)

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
        return Topology(sources, targets, self.n_sources, self.n_targets)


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
        if ctx.needs_input_grad[1]:
            sent = x.index_select(0, topology.sources)
            on_weights = (cotangent.index_select(0, topology.targets) * sent).sum(1)
        if ctx.needs_input_grad[2]:
            on_x = _Product.apply(topology.reversed(), weights, cotangent)
        return None, on_weights, on_x


def _bags(topology: Topology, weights: Tensor | None, x: Tensor) -> Tensor:
    if not (topology.count and x.shape[1]):
        return x.new_zeros(topology.n_targets, x.shape[1])
    order, columns, starts = topology.rows()
    weights = None if weights is None else weights.index_select(0, order)
    return functional.embedding_bag(
        columns, x.contiguous(), starts, mode="sum", per_sample_weights=weights
    )
