"""The operations that every input-convex network here is made of.

Each acts on tensors of shape `(..., nodes, channels)`. An operation's own tensors come from the
non-convex path, so they may have batch axes, which broadcast against the input's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from convexgraph.nn.topology import Topology, largest, product

# Maps a tensor, given how many of its trailing axes are not batch axes.
TensorMap = Callable[[Tensor, int], Tensor]


@dataclass(frozen=True, eq=False)
class Dense:
    """y = Wx + b at each node, with W `(out, in)` and b `(out,)` or `(..., nodes, out)`."""

    weight: Tensor
    bias: Tensor | None

    def value(self, x: Tensor) -> Tensor:
        if self.bias is None or self.bias.ndim == 1:
            return functional.linear(x, self.weight, self.bias)
        return functional.linear(x, self.weight) + self.bias

    def pull(self, cotangent: Tensor) -> Sequence[Tensor]:
        return (cotangent @ self.weight,)

    def map(self, function: TensorMap) -> "Dense":
        return Dense(function(self.weight, 2), _by_node(function, self.bias))


@dataclass(frozen=True, eq=False)
class Blend:
    """y = Σ factorᵢ · xᵢ + shift, entry by entry. None is a factor of 1, or a shift of 0."""

    factors: tuple[Tensor | None, ...]
    shift: Tensor | None

    def value(self, *parts: Tensor) -> Tensor:
        total = self.shift
        for factor, x in zip(self.factors, parts, strict=True):
            if factor is None:
                total = x if total is None else total + x
            else:
                total = factor * x if total is None else torch.addcmul(total, factor, x)
        assert total is not None
        return total

    def pull(self, cotangent: Tensor) -> Sequence[Tensor]:
        return [cotangent if factor is None else cotangent * factor for factor in self.factors]

    def map(self, function: TensorMap) -> "Blend":
        factors = tuple(_by_node(function, factor) for factor in self.factors)
        return Blend(factors, _by_node(function, self.shift))


@dataclass(frozen=True, eq=False)
class Mix:
    """Message passing: y[t, h] = Σ_s W[t, h, s] x[s], with the heads h side by side as channels.

    Args:
        weight: W with targets and heads in one axis, `(..., targets · heads, sources)`.
    """

    weight: Tensor
    heads: int

    def value(self, x: Tensor) -> Tensor:
        mixed = _product(self.weight, x)
        if self.heads == 1:
            return mixed
        *batch, rows, channels = mixed.shape
        return mixed.reshape(*batch, rows // self.heads, self.heads * channels)

    def pull(self, cotangent: Tensor) -> Sequence[Tensor]:
        if self.heads > 1:
            cotangent = cotangent.unflatten(-1, (self.heads, -1)).flatten(-3, -2)
        return (_product(self.weight.mT, cotangent),)

    def map(self, function: TensorMap) -> "Mix":
        return Mix(function(self.weight, 2), self.heads)


@dataclass(frozen=True, eq=False)
class Spread:
    """Sparse message passing: y[t] = Σ w[e] x[s] over the edges e from s to t. None is w = 1."""

    topology: Topology
    weight: Tensor | None

    def value(self, x: Tensor) -> Tensor:
        return product(self.topology, self.weight, x)

    def pull(self, cotangent: Tensor) -> Sequence[Tensor]:
        return (product(self.topology.reversed(), self.weight, cotangent),)

    def map(self, function: TensorMap) -> "Spread":
        weight = None if self.weight is None else function(self.weight, 1)
        return Spread(self.topology.map(function), weight)


@dataclass(frozen=True, eq=False)
class Regroup:
    """The same entries, row by row, on another number of nodes."""

    before: int
    after: int

    def value(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:-2], self.after, self.before * x.shape[-1] // self.after)

    def pull(self, cotangent: Tensor) -> Sequence[Tensor]:
        return (Regroup(self.after, self.before).value(cotangent),)

    def map(self, function: TensorMap) -> "Regroup":
        return self


@dataclass(frozen=True, eq=False)
class Maximum:
    """y[t] = the largest x[s] over the edges from s to t, or 0. Solvers read it `lowered`."""

    topology: Topology

    def value(self, x: Tensor) -> Tensor:
        return largest(self.topology, x)

    def pull(self, cotangent: Tensor) -> Sequence[Tensor]:
        raise TypeError("a maximum has no fixed adjoint: take it of the lowered circuit")

    def map(self, function: TensorMap) -> "Maximum":
        return self


@dataclass(frozen=True, eq=False)
class Join:
    """Concatenate channels."""

    widths: tuple[int, ...]

    def value(self, *parts: Tensor) -> Tensor:
        return joined(parts)

    def pull(self, cotangent: Tensor) -> Sequence[Tensor]:
        return cotangent.split_with_sizes(self.widths, dim=-1)

    def map(self, function: TensorMap) -> "Join":
        return self


@dataclass(frozen=True, eq=False)
class Rectify:
    """y = ax + (1 - a) φ(x), with a slope a in [0, 1] for each channel. Convex, non-decreasing.

    φ is max(x, 0), which makes this PReLU, or if `smooth`, (x + √(x² + 1))/2.
    """

    slope: Tensor
    smooth: bool = False

    def value(self, x: Tensor) -> Tensor:
        if self.smooth:
            half = (1 - self.slope) / 2
            return torch.addcmul((1 - half) * x, half, _radius(x))
        return functional.prelu(x.flatten(end_dim=-2), self.slope).view(x.shape)

    def map(self, function: TensorMap) -> "Rectify":
        return Rectify(function(self.slope, 1), self.smooth)


# The linear operators that pass values between nodes.
Passing = Mix | Spread | Regroup
Operator = Dense | Blend | Join | Rectify | Maximum | Passing


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate the last axis, and broadcast the others."""
    shape = parts[0].shape[:-1]
    if any(part.shape[:-1] != shape for part in parts):
        whole = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
        parts = [part.expand(*whole, -1) for part in parts]
    return torch.cat(tuple(parts), dim=-1)


def smooth_derivatives(x: Tensor) -> tuple[Tensor, Tensor]:
    """φ' and φ'' of the smooth φ."""
    inverse = 1 / _radius(x)
    return (1 + x * inverse) / 2, inverse**3 / 2


def _by_node(function: TensorMap, tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else function(tensor, min(2, tensor.ndim))


def _radius(x: Tensor) -> Tensor:
    return (x * x + 1).sqrt()


def _product(matrix: Tensor, x: Tensor) -> Tensor:
    # matmul would copy the matrix once for each entry of the axes that only x has.
    if (x.ndim > matrix.ndim and x.shape[-1] == 1) or x.ndim > matrix.ndim > 2:
        return torch.einsum("...ts,...sc->...tc", matrix, x)
    return matrix @ x
