"""A rollout unit by unit: where each activation sits, and derivatives on fixed linear pieces.

Everything here has one batch axis. Controls are `(batch, steps · m)`, readings
`(batch, steps · n)`, and anything about units `(batch, units)`.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from convexgraph.nn.circuit import PerLayer
from convexgraph.nn.rollout import Rollout, at, from_nodes, to_nodes
from convexgraph.nn.tangents import Tangents

_ROWS_AT_ONCE = 64


class Units:
    """Numbers the activation units of a rollout: by step, then by layer, node and channel."""

    def __init__(self, rollout: Rollout, steps: int) -> None:
        self.rollout, self.steps = rollout, steps
        self._layers = [
            (stage, slot, source, circuit.shapes[slot], operator.slope)
            for stage, circuit in enumerate(rollout.circuits)
            for slot, operator, source in circuit.activations
        ]
        self._sizes = [nodes * channels for *_, (nodes, channels), _ in self._layers]
        self.count = steps * sum(self._sizes)

    @cached_property
    def slopes(self) -> Tensor:
        """Each unit's slope below its kink, `(units,)`."""
        slopes = [slope.repeat(nodes) for *_, (nodes, _), slope in self._layers]
        return torch.cat([self.rollout.initial.new_empty(0), *slopes]).repeat(self.steps)

    @cached_property
    def bends(self) -> Tensor:
        """The change of slope at each unit's kink."""
        return 1 - self.slopes

    def evaluate(
        self, controls: Tensor, gains: Sequence[PerLayer] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The readings, and each unit's input."""
        series = controls.unflatten(-1, (self.steps, -1))
        drive, cell, decoder = self.rollout.run(series, gains)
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
            _add(stages[stage], slot if outputs else source, part.unflatten(-1, shape))
        return stages


class Piece:
    """The affine map that a rollout is while each unit stays on one side of its kink.

    Args:
        above: whether each unit is on the side with slope 1.
    """

    def __init__(self, units: Units, above: Tensor) -> None:
        self.units, self.above = units, above
        self.gains = units.split(torch.where(above, 1.0, units.slopes), outputs=True)

    def evaluate(self, controls: Tensor) -> tuple[Tensor, Tensor]:
        """The readings and each unit's input, on this piece."""
        return self.units.evaluate(controls, self.gains)

    def pull(self, readings: Tensor, inputs: Tensor | None = None) -> Tensor:
        """Carry cotangents of the readings, and of the units' inputs, back to the controls.

        Axes before the batch axis are separate cotangents.
        """
        return from_nodes(self._pull(readings, inputs)[0][0]).flatten(-2)

    def pull_with_caps(self, readings: Tensor, inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        """The same, and for each unit, (1 - slope) times the cotangent of its output."""
        drive, cell, decoder = self._pull(readings, inputs)
        outputs = self.units.flatten(drive, cell, decoder, readings, outputs=True)
        return from_nodes(drive[0]).flatten(-2), outputs * self.units.bends

    def _pull(
        self, readings: Tensor, inputs: Tensor | None
    ) -> tuple[PerLayer, Sequence[PerLayer], PerLayer]:
        units, rollout = self.units, self.units.rollout
        seeds = [{}, {}, {}] if inputs is None else units.split(inputs, outputs=False)
        # The steps axis leads, so the gains need room for the axes of separate cotangents.
        room = (slice(None), *[None] * (readings.ndim - 2))
        gains = [{slot: gain[room] for slot, gain in stage.items()} for stage in self.gains]
        last = [len(circuit.shapes) - 1 for circuit in rollout.circuits]

        series = to_nodes(readings.unflatten(-1, (units.steps, -1)))
        decoder = rollout.decoder.pull(_add(seeds[2], last[2], series), gains[2])
        cell: list[dict[int, Tensor]] = []
        for step in reversed(range(units.steps)):
            costate = decoder[0][step] + cell[0][0] if cell else decoder[0][step]
            seed = _add(at(seeds[1], step), last[1], costate)
            cell.insert(0, rollout.cell.pull(seed, at(gains[1], step)))
        messages = torch.stack([cotangents[1] for cotangents in cell])
        drive = rollout.drive.pull(_add(seeds[0], last[0], messages), gains[0])
        return drive, cell, decoder

    def unit_rows(self, chosen: Tensor) -> Tensor:
        """The gradients of the inputs of the units `chosen`, `(batch, count, steps · m)`."""
        units, like = self.units, self.units.rollout.initial
        rows = [like.new_empty(0, len(chosen), units.steps * units.rollout.n_actuators)]
        for part in chosen.T.split(_ROWS_AT_ONCE) if chosen.shape[1] else ():
            seeds = like.new_zeros(*part.shape, units.count).scatter_(-1, part.unsqueeze(-1), 1.0)
            still = like.new_zeros(*part.shape, units.steps * units.rollout.n_sensors)
            rows.append(self.pull(still, seeds))
        return torch.cat(rows).transpose(0, 1)

    def steady(self) -> Tensor:
        """`above` if every unit stayed on the side that it has in the first step."""
        return self.above[:, : self.units.count // self.units.steps].repeat(1, self.units.steps)

    @cached_property
    def is_steady(self) -> bool:
        """Whether no unit changes sides over time, so that the system is time-invariant."""
        return torch.equal(self.above, self.steady())

    def jacobian(self) -> Tensor:
        """∂readings/∂controls, `(batch, steps · n, steps · m)`. It is block lower triangular."""
        rollout, steps, batch = self.units.rollout, self.units.steps, len(self.above)
        like, n, m = rollout.initial, rollout.n_sensors, rollout.n_actuators
        # A time-invariant system needs one impulse response alone.
        steady = self.is_steady
        gains = [at(stage, slice(1)) for stage in self.gains] if steady else self.gains
        drive, cell, decoder = (
            Tangents(circuit, stage, like)
            for circuit, stage in zip(rollout.circuits, gains, strict=True)
        )
        identity = torch.eye(m, dtype=like.dtype, device=like.device).view(1, 1, m, 1, m)
        newest = cell.push({1: drive.push({0: identity})}).expand(steps, batch, -1, -1, -1)
        jacobian = like.new_zeros(batch, steps, n, steps, m)
        state = newest[0]
        for step in range(steps):
            if step:
                state = cell.push({0: state}, step)
                state = state if steady else torch.cat([state, newest[step]], dim=-1)
            block = decoder.push({0: state}, step).view(batch, n, -1, m)
            if steady:
                jacobian.diagonal(-step, 1, 3).movedim(-1, 2).copy_(block)
            else:
                jacobian[:, step, :, : step + 1] = block
        return jacobian.view(batch, steps * n, steps * m)


def _add(seeds: dict[int, Tensor], slot: int, value: Tensor) -> dict[int, Tensor]:
    seeds[slot] = seeds[slot] + value if slot in seeds else value
    return seeds
