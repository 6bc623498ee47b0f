"""Trainable parts. Each computes in the dtype of its input, whatever dtype its weights have."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from convexgraph.checks import as_floating
from convexgraph.nn.circuit import Circuit
from convexgraph.nn.signals import Signal


class Linear(nn.Linear):
    """An unconstrained linear layer, for the non-convex path."""

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(input.dtype)
        return functional.linear(input, self.weight.to(input.dtype), bias)


class ConvexLinear(nn.Module):
    """Wx + Vc + b, where c is the context. W = |ω| on the first `monotone` input channels."""

    def __init__(self, inputs: int, outputs: int, *, monotone: int, context: int = 0) -> None:
        super().__init__()
        self.monotone = monotone
        # Non-negative weights add up rather than cancel, so they start at 1/n and not 1/√n.
        spread = torch.where(torch.arange(inputs) < monotone, 2 / inputs, inputs**-0.5)
        self.weight = nn.Parameter(spread * (2 * torch.rand(outputs, inputs) - 1))
        self.bias = nn.Parameter(0.2 * torch.rand(outputs) - 0.1)
        self.context = Linear(context, outputs, bias=False) if context else None

    def describe(self, x: Signal, dtype: torch.dtype, context: Tensor | None = None) -> Signal:
        weight, bias = self.weight.to(dtype), self.bias.to(dtype)
        if self.monotone == weight.shape[1]:
            weight = weight.abs()
        elif self.monotone:
            weight = torch.cat([weight[:, : self.monotone].abs(), weight[:, self.monotone :]], 1)
        if self.context is not None:
            check_context(context, x.nodes, self.context.in_features)
            bias = bias + self.context(context)
        return x.dense(weight, bias)


class PReLU(nn.Module):
    """max(x, ax), with a = sigmoid(ω) for each channel, so that a stays within [0, 1].

    Args:
        smooth: round the kink off, to ax + (1 - a)(x + √(x² + 1))/2. A second-order cone
            represents that exactly.
    """

    def __init__(self, channels: int, slope: float = 0.25, *, smooth: bool = False) -> None:
        super().__init__()
        self.smooth = smooth
        if not 0 < slope < 1:
            raise ValueError(f"slope is {slope}: start it strictly between 0 and 1")
        self.logit = nn.Parameter(torch.full((channels,), slope).logit())

    def describe(self, x: Signal, dtype: torch.dtype) -> Signal:
        return x.rectify(self.logit.to(dtype).sigmoid(), smooth=self.smooth)


class ConvexModule(nn.Module):
    """A network that is convex in its first argument, `(..., nodes, channels)`.

    A subclass writes `describe(x, dtype, *conditions)` alone. Its values, tangents and CVXPY form
    are all read from that description.
    """

    describe: Any

    def circuit(
        self, nodes: int, channels: int, dtype: torch.dtype, *conditions: Tensor
    ) -> Circuit:
        """The network on inputs of this shape, with its non-convex inputs fixed."""
        x = Signal(nodes, channels)
        output = self.describe(x, dtype, *(condition.to(dtype) for condition in conditions))
        return Circuit.trace([x], output)

    def forward(self, x: Tensor, *conditions: Tensor) -> Tensor:
        x = as_floating("x", x)
        if x.ndim < 2:
            raise ValueError(f"x has shape {tuple(x.shape)}: pass (..., nodes, channels)")
        return self.circuit(x.shape[-2], x.shape[-1], x.dtype, *conditions)(x)


def check_context(context: Tensor | None, nodes: int, channels: int) -> None:
    if context is None or context.shape[-2:] not in ((nodes, channels), (1, channels)):
        shape = None if context is None else tuple(context.shape)
        raise ValueError(f"context has shape {shape}: pass (..., {nodes}, {channels})")
