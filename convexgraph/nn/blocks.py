"""Trainable parts. Each computes in the dtype of its input, whatever dtype its weights have."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from convexgraph.checks import as_floating, check_choice
from convexgraph.nn.circuit import Circuit
from convexgraph.nn.signals import Signal

Constraint = Literal["abs", "softplus", "relu", "projection", "none"]
_Map = Callable[[Tensor], Tensor]
# For each constraint, the map from a stored ω to a weight, and one way back.
CONSTRAINTS: dict[str, tuple[_Map, _Map]] = {
    "abs": (torch.abs, torch.clone),
    "softplus": (functional.softplus, lambda w: w + (-torch.expm1(-w.clamp_min(1e-8))).log()),
    "relu": (torch.relu, torch.clone),
    "projection": (lambda stored: stored - stored.detach().clamp_max(0), torch.clone),
    "none": (lambda stored: stored, torch.clone),
}


class Linear(nn.Linear):
    """An unconstrained linear layer, for the non-convex path."""

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(input.dtype)
        return functional.linear(input, self.weight.to(input.dtype), bias)


class ConvexLinear(nn.Module):
    """Wx + Vc + b, where c is the context. W ≥ 0 on the first `monotone` input channels.

    Those weights are |ω| of a stored ω, unless `constrain` chooses another way.
    """

    constraint: Constraint = "abs"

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
        positive, count = CONSTRAINTS[self.constraint][0], self.monotone
        if count == weight.shape[1]:
            weight = positive(weight)
        elif count:
            weight = torch.cat([positive(weight[:, :count]), weight[:, count:]], dim=1)
        if self.context is not None:
            check_context(context, x.nodes, self.context.in_features)
            bias = bias + self.context(context)
        return x.dense(weight, bias, free=self.constraint == "none")


@torch.no_grad()
def constrain(network: nn.Module, constraint: Constraint) -> None:
    """Choose how a new network keeps its weights non-negative. It computes the same as before.

    Args:
        constraint: `"abs"`, `"softplus"` or `"relu"` of a stored value; `"projection"`, which needs
            `project` after each optimiser step; or `"none"`, which lets training end convexity.
    """
    check_choice("constraint", constraint, CONSTRAINTS)
    for layer in network.modules():
        if isinstance(layer, ConvexLinear) and layer.constraint != constraint:
            if layer.constraint == "none":
                raise ValueError("the network has no constraint, so it cannot get one back")
            stored = layer.weight[:, : layer.monotone]
            stored.copy_(CONSTRAINTS[constraint][1](CONSTRAINTS[layer.constraint][0](stored)))
            layer.constraint = constraint


@torch.no_grad()
def project(network: nn.Module) -> None:
    """Set to 0 the negative weights of each layer whose constraint is `"projection"`."""
    for layer in network.modules():
        if isinstance(layer, ConvexLinear) and layer.constraint == "projection":
            layer.weight[:, : layer.monotone].clamp_min_(0)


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
