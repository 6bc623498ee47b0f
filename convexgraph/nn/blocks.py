"""Trainable parts. Each computes in the dtype of its input, whatever dtype its weights have."""

from collections.abc import Callable
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from convexgraph.checks import check_choice, check_count
from convexgraph.nn.initialisation import non_negative, signed
from convexgraph.nn.module import ConvexModule, check_context, check_no_context
from convexgraph.nn.signals import Signal

Constraint = Literal["abs", "softplus", "relu", "projection", "none"]
_Map = Callable[[Tensor], Tensor]
# For each constraint, the map from a stored ω to a weight, and one way back. Files hold the order.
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


class ConvexLinear(ConvexModule):
    """Wx + Vy + b at each node, where y is the context.

    Args:
        monotone: make W non-negative: all of it, or that on this many first channels. Those
            weights are |ω| of a stored ω, unless `constrain` chooses another way.
        unit_scale: start so that a deep stack keeps its scale. Without it, the weights start small.
        after: the slope of the PReLU that feeds the non-negative weights, and whether it is smooth.
    """

    constraint: Constraint = "abs"
    affine = True

    def __init__(
        self,
        inputs: int,
        outputs: int,
        context: int = 0,
        *,
        monotone: bool | int = False,
        unit_scale: bool = True,
        after: tuple[float, bool] = (0.25, False),
    ) -> None:
        super().__init__()
        check_count("inputs", inputs)
        check_count("outputs", outputs)
        self.constrained = count = inputs if monotone is True else int(monotone)
        self.monotone, self.reads = count == inputs, ("context",) if context else ()
        if unit_scale:
            weight, bias = signed(outputs, inputs - count), torch.zeros(outputs)
            if count:
                positive, bias = non_negative(outputs, count, *after)
                share = 1 if self.monotone else 0.5**0.5
                weight, bias = share * torch.cat([positive, weight], dim=1), share * bias
        else:
            # Non-negative weights add up rather than cancel, so they start at 1/n and not 1/√n.
            spread = torch.where(torch.arange(inputs) < count, 2 / inputs, inputs**-0.5)
            weight = spread * (2 * torch.rand(outputs, inputs) - 1)
            bias = 0.2 * torch.rand(outputs) - 0.1
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(bias)
        self.context = Linear(context, outputs, bias=False) if context else None

    def describe(self, x: Signal, dtype: torch.dtype, context: Tensor | None = None) -> Signal:
        bias = self._bias(x.nodes, dtype, context)
        return x.dense(self._weight(dtype), bias, free=self.constraint == "none")

    def around(
        self,
        send: Callable[[Signal], Signal],
        x: Signal,
        dtype: torch.dtype,
        context: Tensor | None = None,
    ) -> Signal:
        """send(Wx) + Vy + b, which passes fewer channels between nodes if W has fewer outputs."""
        sent = send(x.dense(self._weight(dtype), free=self.constraint == "none"))
        return sent.scale(None, self._bias(sent.nodes, dtype, context))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """ω means nothing without its constraint, so that travels with it, unless it is `abs`."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.constraint != "abs":
            destination[f"{prefix}constraint"] = torch.tensor(
                list(CONSTRAINTS).index(self.constraint), device="cpu"
            )

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *others: Any, **named: Any
    ) -> None:
        if f"{prefix}weight" in state_dict:
            code = int(state_dict.pop(f"{prefix}constraint", 0))
            self.constraint = cast(Constraint, dict(enumerate(CONSTRAINTS))[code])
        super()._load_from_state_dict(state_dict, prefix, *others, **named)

    def _weight(self, dtype: torch.dtype) -> Tensor:
        weight, count = self.weight.to(dtype), self.constrained
        positive = CONSTRAINTS[self.constraint][0]
        if self.monotone:
            return positive(weight)
        return torch.cat([positive(weight[:, :count]), weight[:, count:]], 1) if count else weight

    def _bias(self, nodes: int, dtype: torch.dtype, context: Tensor | None) -> Tensor:
        if self.context is None:
            check_no_context(context)
            return self.bias.to(dtype)
        context = check_context(context, nodes, self.context.in_features)
        return self.bias.to(dtype) + self.context(context)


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
            stored = layer.weight[:, : layer.constrained]
            stored.copy_(CONSTRAINTS[constraint][1](CONSTRAINTS[layer.constraint][0](stored)))
            layer.constraint = constraint


@torch.no_grad()
def project(network: nn.Module) -> None:
    """Set to 0 the negative weights of each layer whose constraint is `"projection"`."""
    for layer in network.modules():
        if isinstance(layer, ConvexLinear) and layer.constraint == "projection":
            layer.weight[:, : layer.constrained].clamp_min_(0)


class PReLU(ConvexModule):
    """max(x, ax), with a = sigmoid(ω) for each channel, so that a stays within [0, 1].

    Args:
        smooth: round the kink off, to ax + (1 - a)(x + √(x² + 1))/2. A second-order cone
            represents that exactly.
    """

    monotone = True

    def __init__(self, channels: int, slope: float = 0.25, *, smooth: bool = False) -> None:
        super().__init__()
        self.smooth = smooth
        if not 0 < slope < 1:
            raise ValueError(f"slope is {slope}: start it strictly between 0 and 1")
        self.logit = nn.Parameter(torch.full((channels,), slope).logit())

    def describe(self, x: Signal, dtype: torch.dtype) -> Signal:
        return x.rectify(self.logit.to(dtype).sigmoid(), smooth=self.smooth)
