"""Input-convex neural networks (Amos, Xu and Kolter, 2017), applied at each node."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from convexgraph.nn.blocks import ConvexLinear, Linear, PReLU
from convexgraph.nn.module import ConvexModule, check_context, check_no_context
from convexgraph.nn.signals import Signal


class PICNN(ConvexModule):
    """A partially input-convex network: convex in x, and free in the context y.

        u₀ = y,  uᵢ₊₁ = silu(Vᵢ [uᵢ, y] + cᵢ)
        z₀ = x,  zᵢ₊₁ = σ(Wᵢ [zᵢ, x] + Uᵢ [uᵢ, y] + bᵢ)

    Weights on hidden z are non-negative, σ is PReLU, and the last layer has no σ. Call it with x
    `(..., nodes, inputs)` and y `(..., nodes, context)`; it returns `(..., nodes, outputs)`.

    Args:
        hidden: the width of each hidden layer.
        monotone: make the weights on x non-negative too. The network is then non-decreasing, and
            may follow another convex one. A number does so for that many first channels.
        slope: the PReLU slope to start from.
        smooth: use PReLU's smooth form.
        unit_scale: see `ConvexLinear`.
    """

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        context: int,
        *,
        monotone: bool | int = False,
        slope: float = 0.25,
        smooth: bool = False,
        unit_scale: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(hidden, Sequence):
            raise TypeError(f"hidden must be a list of widths, such as [8, 8], not {hidden!r:.60}")
        rising = inputs if monotone is True else int(monotone)
        self.monotone, self.affine = rising == inputs, not hidden
        self.reads = ("context",) if context else ()
        self.context_channels = context
        carried = [0, *hidden]
        self.layers = nn.ModuleList(
            ConvexLinear(
                before + inputs,
                after,
                before + context if context else 0,
                monotone=before + rising,
                unit_scale=unit_scale,
                after=(slope, smooth),
            )
            for before, after in zip(carried, [*hidden, outputs], strict=True)
        )
        self.activations = nn.ModuleList(PReLU(width, slope, smooth=smooth) for width in hidden)
        self.context_layers = nn.ModuleList(
            Linear(before + context, after)
            for before, after in zip(carried, hidden if context else [], strict=False)
        )

    def describe(self, x: Signal, dtype: torch.dtype, context: Tensor | None = None) -> Signal:
        if self.context_channels:
            check_context(context, x.nodes, self.context_channels)
        else:
            check_no_context(context)
        z, path = x, context
        layers = cast(Sequence[ConvexLinear], self.layers)
        for depth, activation in enumerate(cast(Sequence[PReLU], self.activations)):
            z = activation.describe(layers[depth].describe(z, dtype, path), dtype).join(x)
            if context is not None:
                path = torch.cat([functional.silu(self.context_layers[depth](path)), context], -1)
        return layers[-1].describe(z, dtype, path)


class FICNN(PICNN):
    """A fully input-convex network: z₀ = x, zᵢ₊₁ = σ(Wᵢ [zᵢ, x] + bᵢ). A `PICNN` with no context.

    Call it with x `(..., nodes, inputs)`; it returns `(..., nodes, outputs)`.
    """

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int, **options: Any) -> None:
        super().__init__(inputs, hidden, outputs, 0, **options)
