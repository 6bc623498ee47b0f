"""Graph attention, which can be convex only if its scores come from the non-convex path."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convexgraph.nn.blocks import ConvexLinear, Linear, PReLU
from convexgraph.nn.graphs import AnyGraph, as_graph, check_non_negative
from convexgraph.nn.module import ConvexModule, check_context
from convexgraph.nn.signals import Signal


class PICGAT(ConvexModule):
    """Graph attention (Veličković et al., 2018), with scores taken from the context y alone.

        α[t, h, s] ∝ A[t, s] exp(leaky_relu(aₕ·yₜ + a'ₕ·yₛ)),  Σₛ α[t, h, s] = 1
        x'[t, h] = σ(Wₕ Σₛ α[t, h, s] xₛ + bₕ)

    Call it with x `(..., nodes, inputs)`, a graph with weights A ≥ 0, and y
    `(..., nodes, context)`. It returns the heads side by side, `(..., nodes, heads · outputs)`.

    Args:
        self_loops: first give each node that has none an edge to itself.
        monotone: make W non-negative, so that the layer may follow another convex one.
        slope: the PReLU slope to start from, or None for no activation.
        unit_scale: see `ConvexLinear`.
    """

    reads = ("graph", "context")

    def __init__(
        self,
        inputs: int,
        outputs: int,
        context: int,
        *,
        heads: int = 1,
        self_loops: bool = False,
        monotone: bool = False,
        slope: float | None = 0.25,
        unit_scale: bool = True,
    ) -> None:
        super().__init__()
        self.linear = ConvexLinear(
            inputs, heads * outputs, monotone=monotone, unit_scale=unit_scale
        )
        self.activation = None if slope is None else PReLU(heads * outputs, slope)
        self.scores = Linear(context, 2 * heads, bias=False)
        self.heads, self.self_loops = heads, self_loops
        self.monotone, self.affine = monotone, slope is None

    def describe(self, x: Signal, dtype: torch.dtype, graph: Any, context: Tensor) -> Signal:
        check_context(context, x.nodes, self.scores.in_features)
        graph = as_graph(graph, x, dtype)
        graph = self._attend(graph.looped() if self.self_loops else graph, context, x.nodes)
        if self.heads == 1 and len(self.linear.weight) >= x.channels:
            z = self.linear.describe(graph.send(x), dtype)
        else:
            z = self.linear.around(partial(graph.send, shared=False), x, dtype)
        return z if self.activation is None else self.activation.describe(z, dtype)

    def _attend(self, graph: AnyGraph, context: Tensor, nodes: int) -> AnyGraph:
        scores = self.scores(context).expand(*context.shape[:-2], nodes, -1)
        source, target = graph.at_ends(*reversed(scores.chunk(2, dim=-1)))
        logits, weights = functional.leaky_relu(target + source, 0.2), check_non_negative(graph)
        if weights is None:
            return replace(graph, weights=graph.softmax(logits))
        absent = weights < torch.finfo(weights.dtype).tiny
        logits = logits + weights.masked_fill(absent, 1).log()
        logits = logits.masked_fill(absent, torch.finfo(weights.dtype).min)
        return replace(graph, weights=graph.softmax(logits) * ~absent)
