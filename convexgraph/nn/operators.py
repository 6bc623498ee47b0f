"""The operations that every input-convex network here is made of.

Each acts on tensors of shape `(..., nodes, channels)`. An operation's own tensors come from the
non-convex path, so they may have batch axes, which broadcast against the input's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

# Maps a tensor, given how many of its trailing axes are not batch axes.
TensorMap = Callable[[Tensor, int], Tensor]


@dataclass(frozen=True, eq=False)
class Dense:
    """y = Wx + b at each node, with W `(out, in)` and b `(out,)` or `(..., nodes, out)`."""

    weight: Tensor
    bias: Tensor

    def value(self, x: Tensor) -> Tensor:
        if self.bias.ndim == 1:
            return functional.linear(x, self.weight, self.bias)
        return functional.linear(x, self.weight) + self.bias

    def pull(self, cotangent: Tensor) -> Sequence[Tensor]:
        return (cotangent @ self.weight,)

    def map(self, function: TensorMap) -> "Dense":
        return Dense(function(self.weight, 2), function(self.bias, min(2, self.bias.ndim)))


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
class Join:
    """Concatenate channels."""

    widths: tuple[int, ...]

    def value(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=-1)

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


Operator = Dense | Mix | Join | Rectify


def smooth_derivatives(x: Tensor) -> tuple[Tensor, Tensor]:
    """φ' and φ'' of the smooth φ."""
    inverse = 1 / _radius(x)
    return (1 + x * inverse) / 2, inverse**3 / 2


def _radius(x: Tensor) -> Tensor:
    return (x * x + 1).sqrt()


def _product(matrix: Tensor, x: Tensor) -> Tensor:
    # matmul would copy the matrix once for each entry of the axes that only x has.
    if (x.ndim > matrix.ndim and x.shape[-1] == 1) or x.ndim > matrix.ndim > 2:
        return torch.einsum("...ts,...sc->...tc", matrix, x)
    return matrix @ x
