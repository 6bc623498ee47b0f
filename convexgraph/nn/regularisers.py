"""Batch normalisation and dropout that leave a trained network convex."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from convexgraph.nn.module import ConvexModule
from convexgraph.nn.signals import Signal

_EPSILON = 1e-5


class BatchNorm(ConvexModule):
    """|γ| (x - mean)/deviation + β for each channel, over the nodes and all batch axes.

    In eval mode the statistics are running ones, and the layer is affine and non-decreasing. In
    training mode they follow the input, so the network is not convex then.
    """

    running_mean: Tensor
    running_var: Tensor
    monotone = affine = True

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def describe(self, x: Signal, dtype: torch.dtype) -> Signal:
        if x.channels != len(self.bias):
            raise ValueError(
                f"the input has {x.channels} channels but the layer takes {len(self.bias)}"
            )
        weight, bias = self.weight.to(dtype).abs(), self.bias.to(dtype)
        mean, variance = self.running_mean.to(dtype), self.running_var.to(dtype)
        if not self.training:
            factor = weight * (variance + _EPSILON).rsqrt()
            return x.scale(factor, bias - factor * mean)
        flat = _value(self, x).flatten(end_dim=-2)
        flat = functional.batch_norm(flat, mean, variance, weight, bias, True, eps=_EPSILON)
        if dtype != self.running_mean.dtype:
            self.running_mean.copy_(mean)
            self.running_var.copy_(variance)
        return replace(x, value=flat.view(x.value.shape))


class Dropout(ConvexModule):
    """Drops each entry with the probability `p` in training mode. Each draw keeps convexity."""

    monotone = affine = True

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        if not 0 <= p < 1:
            raise ValueError(f"p is {p}: pass a probability below 1")
        self.p = p

    def describe(self, x: Signal, dtype: torch.dtype) -> Signal:
        if not (self.training and self.p):
            return x
        return replace(x, value=functional.dropout(_value(self, x), self.p))


def _value(layer: nn.Module, x: Signal) -> Tensor:
    if x.value is None:
        raise ValueError(
            f"{type(layer).__name__} is in training mode, where the network is no fixed convex "
            "function: call .eval() on the network first"
        )
    return x.value
