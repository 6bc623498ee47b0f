"""Recurrent networks that are convex in their whole input sequence."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from convexgraph.checks import check_count
from convexgraph.nn.blocks import ConvexLinear
from convexgraph.nn.containers import adopt, apply, bind, check_chain, reads_of
from convexgraph.nn.icnn import FICNN
from convexgraph.nn.module import ConvexModule
from convexgraph.nn.signals import Signal


class Recurrent(ConvexModule):
    """hₖ₊₁ = cell([hₖ, drive(xₖ)]) from h₀ = 0, and yₖ = decoder(hₖ₊₁).

    With a graph layer as its cell, this is a fully convex ICGRNN, or if a part reads a context, a
    partially convex one. Call it with x `(..., nodes, steps, inputs)` and the conditions that its
    parts read; it returns `(..., nodes, steps, outputs)`. In CVXPY the last two axes are one.

    Args:
        drive: any convex network, from `inputs` channels.
        cell: a monotone one, from `width` and the drive's channels to `width`.
        decoder: a monotone one, from `width`.
    """

    rank = 3

    def __init__(
        self, drive: nn.Module, cell: nn.Module, decoder: nn.Module, *, inputs: int, width: int
    ) -> None:
        super().__init__()
        check_count("inputs", inputs)
        check_count("width", width)
        self.drive, self.cell = adopt(drive, "the drive"), adopt(cell, "the cell")
        self.decoder, self.inputs, self.width = adopt(decoder, "the decoder"), inputs, width
        parts = {"the drive": self.drive, "the cell": self.cell, "the decoder": self.decoder}
        check_chain(parts.items())
        check_chain([("the cell", self.cell)], None if self.cell.affine else "its last step")
        self.reads = reads_of(parts.values())
        self.monotone = all(part.monotone for part in parts.values())
        self.affine = all(part.affine for part in parts.values())

    def describe(self, x: Signal, dtype: torch.dtype, *conditions: Any, **named: Any) -> Signal:
        given, like = bind(self, conditions, named), next(self.parameters()).to(dtype)
        if not x.channels or x.channels % self.inputs:
            raise ValueError(f"x has {x.channels} values a node: pass steps of {self.inputs} each")
        state, outputs = x.dense(like.new_zeros(self.width, x.channels)), []
        for picker in like.new_ones(x.channels).diag().split(self.inputs):
            drive = apply(self.drive, "the drive", x.dense(picker), dtype, given)
            state = self.step(state, drive, dtype, given)
            outputs.append(apply(self.decoder, "the decoder", state, dtype, given))
        return outputs[0].join(*outputs[1:])

    def step(self, state: Signal, drive: Signal, dtype: torch.dtype, given: Any) -> Signal:
        """The next state."""
        state = apply(self.cell, "the cell", state.join(drive), dtype, given)
        if state.channels != self.width:
            raise ValueError(
                f"the cell returns {state.channels} channels, but width is {self.width}"
            )
        return state

    def forward(self, x: Any, *conditions: Any, **named: Any) -> Any:
        if isinstance(x, torch.Tensor) and x.shape[-1:] != (self.inputs,):
            raise ValueError(
                f"x has shape {tuple(x.shape)}: pass (..., nodes, steps, {self.inputs})"
            )
        return super().forward(x, *conditions, **named)


class ICRNN(Recurrent):
    """The input-convex recurrent network (Chen, Shi and Zhang, 2019). Nodes are separate sequences.

    Args:
        hidden: the hidden widths of its cell and its decoder, which are `FICNN`s.
        monotone: make it non-decreasing in x too.
        options: for the `FICNN`s: `slope` and `smooth`.
    """

    def __init__(
        self,
        inputs: int,
        width: int,
        outputs: int,
        *,
        hidden: Sequence[int] | None = None,
        monotone: bool = False,
        **options: Any,
    ) -> None:
        hidden = [width] if hidden is None else hidden
        super().__init__(
            ConvexLinear(inputs, width, monotone=monotone),
            FICNN(2 * width, hidden, width, monotone=True, **options),
            FICNN(width, hidden, outputs, monotone=True, **options),
            inputs=inputs,
            width=width,
        )
