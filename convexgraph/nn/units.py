"""A rollout unit by unit: where each activation sits, and what its input is.

Everything here has one batch axis. Controls are `(batch, steps · m)`, readings
`(batch, steps · n)`, and anything about units `(batch, units)`.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from convexgraph.nn.circuit import PerLayer, accumulate
from convexgraph.nn.operators import Passing, smooth_derivatives
from convexgraph.nn.rollout import Rollout, from_nodes

if TYPE_CHECKING:
    from convexgraph.nn.tape import Tape


class Units:
    """Numbers the activation units of a rollout: by step, then by layer, node and channel.

    A unit's output is az + (1 - a) φ(z). Its *side* is φ'(z): for PReLU, 1 above the kink and 0
    below, given as a boolean, or any number in between for a subgradient on the kink.
    """

    def __init__(self, rollout: Rollout, steps: int) -> None:
        self.rollout, self.steps = rollout, steps
        self._layers = [
            (stage, slot, source, circuit.shapes[slot], operator)
            for stage, circuit in enumerate(rollout.circuits)
            for slot, operator, source in circuit.activations
        ]
        self._sizes = [nodes * channels for *_, (nodes, channels), _ in self._layers]
        self.count = steps * sum(self._sizes)
        self.any_smooth = any(operator.smooth for *_, operator in self._layers)

    @cached_property
    def slopes(self) -> Tensor:
        """Each unit's a, `(units,)`."""
        slopes = [operator.slope.repeat(nodes) for *_, (nodes, _), operator in self._layers]
        return torch.cat([self.rollout.initial.new_empty(0), *slopes]).repeat(self.steps)

    @cached_property
    def bends(self) -> Tensor:
        """Each unit's 1 - a."""
        return 1 - self.slopes

    @cached_property
    def smooth(self) -> Tensor:
        """Which units have no kink, `(units,)`."""
        return self._by_layer([operator.smooth for *_, operator in self._layers])

    @cached_property
    def at_actuators(self) -> Tensor | None:
        """Which units are smooth and come before any message is passed, or None if none is."""
        operations = self.rollout.drive.operations
        first = min((s for s, op, _ in operations if isinstance(op, Passing)), default=math.inf)
        flags = [stage == 0 and slot < first and op.smooth for stage, slot, *_, op in self._layers]
        return self._by_layer(flags) if any(flags) else None

    def _by_layer(self, flags: list[bool]) -> Tensor:
        step = np.repeat(np.array(flags, dtype=bool), self._sizes)
        return torch.from_numpy(np.tile(step, self.steps)).to(self.rollout.initial.device)

    @cached_property
    def linear(self) -> "Units":
        """Those of `rollout.linear()`."""
        return Units(self.rollout.linear(), self.steps)

    def tape(self, like: Tensor) -> "Tape | None":
        """The compiled reading, if it suits the rows of `like`, and autograd is not watching."""
        if torch.is_grad_enabled() or not self.compiles(like):
            return None
        return self._tape if self._tape.suits(like) else None

    def compiles(self, like: Tensor) -> bool:
        """Whether a `Tape` can run the rows of `like`."""
        initial = self.rollout.initial
        return like.ndim == 2 and initial.is_cpu and initial.dtype == torch.float64

    @cached_property
    def _tape(self) -> "Tape":
        # Importing Numba takes a moment, which those who solve nothing should not pay.
        from convexgraph.nn.tape import Tape

        return Tape(self.rollout)

    def sides(self, sides: Tensor, inputs: Tensor) -> Tensor:
        """The `sides` of the PReLU units, and those that the smooth ones have at `inputs`."""
        return smooth_derivatives(inputs)[0].where(self.smooth, sides) if self.any_smooth else sides

    def gains(self, sides: Tensor) -> list[dict[int, Tensor]]:
        """Each unit's derivative, for each circuit by slot."""
        if sides.dtype == torch.bool:
            return self.split(torch.where(sides, 1.0, self.slopes), outputs=True)
        return self.split(self.slopes + self.bends * sides, outputs=True)

    def evaluate(self, controls: Tensor, sides: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The readings, and each unit's input. `sides` holds each PReLU unit on a line."""
        if tape := self.tape(controls):
            return tape.run(controls, sides)
        series = controls.unflatten(-1, (self.steps, self.rollout.n_actuators))
        drive, cell, decoder = self.rollout.run(
            series, None if sides is None else self.gains(sides)
        )
        inputs = self.flatten(drive, cell, decoder, controls, outputs=False)
        return from_nodes(decoder[-1]).flatten(-2), inputs

    def flatten(
        self,
        drive: Sequence[Tensor] | PerLayer,
        cell: Sequence[Sequence[Tensor] | PerLayer],
        decoder: Sequence[Tensor] | PerLayer,
        like: Tensor,
        *,
        outputs: bool,
    ) -> Tensor:
        """Collect, from values by slot, those at the units' inputs or outputs."""
        parts = [like.new_empty(self.steps, *like.shape[:-1], 0)]
        for stage, slot, source, _, _ in self._layers:
            key = slot if outputs else source
            if stage == 1:
                parts.append(torch.stack([values[key] for values in cell]).flatten(-2))
            else:
                parts.append((decoder if stage else drive)[key].flatten(-2))
        return torch.cat(parts, dim=-1).movedim(0, -2).flatten(-2)

    def split(self, flat: Tensor, *, outputs: bool) -> list[dict[int, Tensor]]:
        """The inverse of `flatten`: for each circuit, `(steps, ..., nodes, channels)` by slot."""
        stages: list[dict[int, Tensor]] = [{}, {}, {}]
        by_step = flat.unflatten(-1, (self.steps, sum(self._sizes))).movedim(-2, 0)
        parts = by_step.split_with_sizes(self._sizes, dim=-1)
        for (stage, slot, source, shape, _), part in zip(self._layers, parts, strict=True):
            accumulate(stages[stage], slot if outputs else source, part.unflatten(-1, shape))
        return stages
