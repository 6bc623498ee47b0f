"""Symbolic quantities with which a network describes itself.

Every signal is affine or convex in the inputs. An operation that would break convexity is refused
when it is written down, so whatever can be described is convex, or as a last step, its negative.
Only a signal that was declared `free`, and all that is made from it, goes unchecked.
"""

from dataclasses import dataclass

from torch import Tensor

from convexgraph.nn.operators import Dense, Join, Mix, Operator, Rectify


@dataclass(frozen=True, eq=False)
class Signal:
    """A quantity of shape `(nodes, channels)`. `Signal(nodes, channels)` is an input.

    Args:
        convex: the quantity may be convex rather than affine, so it takes no negative weight.
            Declare an input convex if another network's output will be fed to it.
        free: nothing is claimed about its curvature, so it takes any weight.
    """

    nodes: int
    channels: int
    convex: bool = False
    operator: Operator | None = None
    sources: tuple["Signal", ...] = ()
    mirrored: bool = False
    free: bool = False

    def __post_init__(self) -> None:
        if any(source.free for source in self.sources):
            object.__setattr__(self, "free", True)
        if any(source.mirrored for source in self.sources):
            raise ValueError("a mirrored signal is concave: make it the network's output")

    def dense(self, weight: Tensor, bias: Tensor, *, free: bool = False) -> "Signal":
        """Wx + b at each node, with W `(out, channels)` and b `(out,)` or `(..., nodes, out)`."""
        self._check(weight, self.channels, "channels", free)
        return Signal(self.nodes, len(weight), self.convex, Dense(weight, bias), (self,), free=free)

    def mix(self, weight: Tensor) -> "Signal":
        """Weighted sums over the nodes, with weights `(..., targets, heads, nodes)`."""
        self._check(weight, self.nodes, "nodes")
        targets, heads, _ = weight.shape[-3:]
        operator = Mix(weight.flatten(-3, -2), heads)
        return Signal(targets, heads * self.channels, self.convex, operator, (self,))

    def rectify(self, slope: Tensor, *, smooth: bool = False) -> "Signal":
        """PReLU, or its smooth form, with one slope in [0, 1] for each channel."""
        if slope.shape != (self.channels,) or any(a < 0 or a > 1 for a in slope.tolist()):
            raise ValueError(
                f"PReLU needs {self.channels} slopes within [0, 1] to be convex and "
                f"non-decreasing, not {slope.tolist()}"
            )
        return Signal(self.nodes, self.channels, True, Rectify(slope, smooth), (self,))

    def mirror(self, like: Tensor) -> "Signal":
        """The negative, in the dtype and on the device of `like`. It takes no more operations."""
        flip = Dense(-like.new_ones(self.channels).diag(), like.new_zeros(self.channels))
        return Signal(self.nodes, self.channels, self.convex, flip, (self,), mirrored=True)

    def join(self, *others: "Signal") -> "Signal":
        """Concatenate channels."""
        parts = (self, *others)
        if any(part.nodes != self.nodes for part in others):
            raise ValueError(f"cannot join signals on {[part.nodes for part in parts]} nodes")
        widths = tuple(part.channels for part in parts)
        convex = any(part.convex for part in parts)
        return Signal(self.nodes, sum(widths), convex, Join(widths), parts)

    def _check(self, weight: Tensor, size: int, axis: str, free: bool = False) -> None:
        if weight.shape[-1] != size:
            raise ValueError(f"the input has {size} {axis} but the layer takes {weight.shape[-1]}")
        if free or self.free or not self.convex or not weight.numel() or weight.min() >= 0:
            return
        blocks = [(self, weight)]
        if isinstance(self.operator, Join) and axis == "channels":
            blocks = list(zip(self.sources, weight.split(self.operator.widths, -1), strict=True))
        if any(part.convex and (block < 0).any() for part, block in blocks):
            raise ValueError(
                "a negative weight on a convex quantity would break convexity: "
                "use non-negative edge weights, and build the layer with monotone=True"
            )
