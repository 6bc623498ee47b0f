"""The quantities with which a network describes itself.

Every signal is affine or convex in the inputs. An operation that would break convexity is refused
when it is written down, so whatever can be described is convex, or as a last step, its negative.
Only a signal that was declared `free`, and all that is made from it, goes unchecked.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from convexgraph.nn.curvature import Curvature
from convexgraph.nn.operators import (
    Blend,
    Dense,
    Join,
    Maximum,
    Mix,
    Operator,
    Rectify,
    Regroup,
    Spread,
)
from convexgraph.nn.topology import Topology


@dataclass(frozen=True, eq=False)
class Signal:
    """A quantity of shape `(nodes, channels)`. `Signal(nodes, channels)` is a symbolic input.

    Args:
        convex: the quantity may be convex rather than affine, so it takes no negative weight.
            Declare an input convex if another network's output will be fed to it.
        free: nothing is claimed about its curvature, so it takes any weight.
        value: `(..., nodes, channels)`. What is made of signals with values is computed at once.
    """

    nodes: int
    channels: int
    convex: bool = False
    operator: Operator | None = None
    sources: tuple["Signal", ...] = ()
    mirrored: bool = False
    free: bool = False
    value: Any = None

    @classmethod
    def of(cls, value: Tensor) -> "Signal":
        """An input with this value."""
        return cls(value.shape[-2], value.shape[-1], value=value)

    def dense(self, weight: Tensor, bias: Tensor | None = None, *, free: bool = False) -> "Signal":
        """Wx + b at each node, with W `(out, channels)` and b `(out,)` or `(..., nodes, out)`."""
        self._check_size(weight.shape[-1], self.channels, "channels")
        if not free:
            self._check_columns(weight)
        return self.then(Dense(weight, bias), self.nodes, len(weight), free=free)

    def scale(self, factor: Tensor | None, shift: Tensor | None = None) -> "Signal":
        """factor · x + shift, entry by entry. Each is `(channels,)` or `(..., nodes, channels)`."""
        self._check_sign(factor)
        return self.then(Blend((factor,), shift), self.nodes, self.channels)

    def plus(self, other: "Signal", factor: Tensor | None = None) -> "Signal":
        """x + factor · other."""
        self._check_size(other.nodes, self.nodes, "nodes")
        self._check_size(other.channels, self.channels, "channels")
        other._check_sign(factor)
        return self.then(Blend((None, factor), None), self.nodes, self.channels, other)

    def mix(self, weight: Tensor) -> "Signal":
        """Weighted sums over the nodes, with weights `(..., targets, heads, nodes)`."""
        targets, heads, sources = weight.shape[-3:]
        self._check_size(sources, self.nodes, "nodes")
        self._check_sign(weight)
        return self.then(Mix(weight.flatten(-3, -2), heads), targets, heads * self.channels)

    def spread(self, topology: Topology, weight: Tensor | None = None) -> "Signal":
        """Sums along edges, with weights `(..., edges)` or ones."""
        self._check_size(topology.n_sources, self.nodes, "nodes")
        self._check_sign(weight)
        return self.then(Spread(topology, weight), topology.n_targets, self.channels)

    def maximum(self, topology: Topology) -> "Signal":
        """The largest value among each target's sources, or 0 if it has none."""
        self._check_size(topology.n_sources, self.nodes, "nodes")
        return self.then(Maximum(topology), topology.n_targets, self.channels, convex=True)

    def regroup(self, nodes: int) -> "Signal":
        """The same entries, row by row, on this many nodes."""
        if nodes == self.nodes:
            return self
        return self.then(Regroup(self.nodes, nodes), nodes, self.nodes * self.channels // nodes)

    def rectify(self, slope: Tensor, *, smooth: bool = False) -> "Signal":
        """PReLU, or its smooth form, with one slope in [0, 1] for each channel."""
        if slope.shape != (self.channels,) or any(a < 0 or a > 1 for a in slope.tolist()):
            raise ValueError(
                f"PReLU needs {self.channels} slopes within [0, 1] to be convex and "
                f"non-decreasing, not {slope.tolist()!s:.200}"
            )
        return self.then(Rectify(slope, smooth), self.nodes, self.channels, convex=True)

    def mirror(self, like: Tensor) -> "Signal":
        """The negative, in the dtype and on the device of `like`. It takes no more operations."""
        flip = Dense(-like.new_ones(self.channels).diag(), None)
        return self.then(flip, self.nodes, self.channels, mirrored=True)

    def join(self, *others: "Signal") -> "Signal":
        """Concatenate channels."""
        parts = (self, *others)
        if any(part.nodes != self.nodes for part in others):
            raise ValueError(f"cannot join signals on {[part.nodes for part in parts]} nodes")
        widths = tuple(part.channels for part in parts)
        return self.then(Join(widths), self.nodes, sum(widths), *others)

    def then(
        self, operator: Operator, nodes: int, channels: int, *others: "Signal", **flags: bool
    ) -> "Signal":
        """The unchecked result of `operator` on this signal and `others`."""
        sources = (self, *others)
        if any(source.mirrored for source in sources):
            raise ValueError("a mirrored signal is concave: make it the network's output")
        convex = flags.get("convex") or any(source.convex for source in sources)
        free = flags.get("free") or any(source.free for source in sources)
        value = None if self.value is None else operator.value(*(s.value for s in sources))
        mirrored = flags.get("mirrored", False)
        return Signal(nodes, channels, convex, operator, sources, mirrored, free, value)

    def _check_size(self, taken: int, size: int, axis: str) -> None:
        if taken != size:
            raise ValueError(f"the input has {size} {axis} but the layer takes {taken}")

    def _check_columns(self, weight: Tensor) -> None:
        """The affine parts of a join may take negative weights."""
        if self.convex and isinstance(self.operator, Join):
            blocks = weight.split(self.operator.widths, -1)
            for part, block in zip(self.sources, blocks, strict=True):
                part._check_columns(block)
        else:
            self._check_sign(weight)

    def _check_sign(self, weight: Tensor | None) -> None:
        if not self.convex or self.free or weight is None or not weight.numel():
            return
        if weight.detach().min() < 0:
            raise ValueError(
                "a negative weight on a convex quantity would break convexity: "
                "use non-negative edge weights, and build the layer with monotone=True"
            )


def curvature_of(*signals: Signal) -> Curvature:
    """What their descriptions prove of all these signals, whatever a module declares."""
    if any(signal.free or signal.mirrored for signal in signals):
        return Curvature.UNKNOWN
    return Curvature.CONVEX if any(signal.convex for signal in signals) else Curvature.AFFINE
