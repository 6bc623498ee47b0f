"""Partially input-convex graph layers: convex in the node features, free in graph and context."""

import torch
from torch import Tensor
from torch.nn import functional

from convexgraph.nn.blocks import ConvexLinear, ConvexModule, Linear, PReLU, check_context
from convexgraph.nn.signals import Signal


class _MessagePassing(ConvexModule):
    """Aggregate with given weights, then apply a linear layer and, unless slope is None, PReLU."""

    def __init__(
        self, messages: int, outputs: int, context: int, monotone: bool, slope: float | None
    ) -> None:
        super().__init__()
        constrained = messages if monotone else 0
        self.linear = ConvexLinear(messages, outputs, monotone=constrained, context=context)
        self.activation = None if slope is None else PReLU(outputs, slope)

    def _pass(
        self, x: Signal, dtype: torch.dtype, weights: Tensor, context: Tensor | None
    ) -> Signal:
        z = self.linear.describe(x.mix(weights), dtype, context)
        return z if self.activation is None else self.activation.describe(z, dtype)


class PICGCN(_MessagePassing):
    """Graph convolution (Kipf and Welling, 2017): x'ₜ = σ(Σₕ Wₕ Σₛ A[t, h, s] xₛ + V yₜ + b).

    Call it with x `(..., sources, inputs)`, edge weights A and, if `context` is not 0, y
    `(..., targets, context)`; it returns `(..., targets, outputs)`. A is `(..., targets, sources)`,
    or `(..., targets, heads, sources)` if `heads` is given. Sources and targets may be different
    nodes. No self-loops are added.

    Args:
        heads: the number of weights on each edge.
        normalize: divide each weight by √(degree of its source · degree of its target). Without
            this, weights on an affine x may be negative.
        monotone: make W non-negative, so that the layer may follow another convex one.
        slope: the PReLU slope to start from, or None for no activation.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        context: int = 0,
        *,
        heads: int | None = None,
        normalize: bool = True,
        monotone: bool = False,
        slope: float | None = 0.25,
    ) -> None:
        super().__init__((heads or 1) * inputs, outputs, context, monotone, slope)
        self.heads, self.normalize = heads, normalize

    def describe(
        self, x: Signal, dtype: torch.dtype, edges: Tensor, context: Tensor | None = None
    ) -> Signal:
        weights = edges if self.heads else edges.unsqueeze(-2)
        if self.normalize:
            _check_non_negative(weights)
            into, out_of = weights.sum(-1, keepdim=True), weights.sum(-3, keepdim=True)
            weights = weights * (into + (into == 0)).rsqrt() * (out_of + (out_of == 0)).rsqrt()
        return self._pass(x, dtype, weights, context)


class PICGAT(_MessagePassing):
    """Graph attention (Veličković et al., 2018), with scores taken from the context y alone.

        α[t, h, s] ∝ A[t, s] exp(leaky_relu(aₕ·yₜ + a'ₕ·yₛ)),  Σₛ α[t, h, s] = 1
        x'ₜ = σ(Σₕ Wₕ Σₛ α[t, h, s] xₛ + b)

    Call it with x `(..., nodes, inputs)`, edge weights A ≥ 0 `(..., nodes, nodes)` and y
    `(..., nodes, context)`; it returns `(..., nodes, outputs)`. An isolated node gets no message.

    Args:
        monotone: make W non-negative, so that the layer may follow another convex one.
        slope: the PReLU slope to start from, or None for no activation.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        context: int,
        *,
        heads: int = 1,
        monotone: bool = False,
        slope: float | None = 0.25,
    ) -> None:
        super().__init__(heads * inputs, outputs, 0, monotone, slope)
        self.scores = Linear(context, 2 * heads, bias=False)

    def attention(self, edges: Tensor, context: Tensor) -> Tensor:
        """α, `(..., nodes, heads, nodes)`."""
        _check_non_negative(edges)
        check_context(context, edges.shape[-1], self.scores.in_features)
        target, source = self.scores(context).chunk(2, dim=-1)
        scores = functional.leaky_relu(target.unsqueeze(-1) + source.mT.unsqueeze(-3), 0.2)
        edges = edges.unsqueeze(-2)
        absent = edges < torch.finfo(edges.dtype).tiny
        logits = scores + edges.masked_fill(absent, 1).log()
        return logits.masked_fill(absent, torch.finfo(edges.dtype).min).softmax(-1) * ~absent

    def describe(self, x: Signal, dtype: torch.dtype, edges: Tensor, context: Tensor) -> Signal:
        return self._pass(x, dtype, self.attention(edges, context), None)


def _check_non_negative(edges: Tensor) -> None:
    if (edges < 0).any():
        raise ValueError(f"edges holds {edges.min().item():.6g}: pass non-negative edge weights")
