"""A rollout's derivatives at one point. Shapes are those of `Units`."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from convexgraph.nn.circuit import PerLayer, accumulate
from convexgraph.nn.operators import smooth_derivatives
from convexgraph.nn.rollout import at, from_nodes, to_nodes
from convexgraph.nn.sweeps import jacobian_and_hessian, jacobian_of
from convexgraph.nn.units import Units

_ROWS_AT_ONCE = 64


class Piece:
    """A rollout near a point. Without smooth units, it is affine until a unit crosses its kink.

    Args:
        sides: those of the PReLU units.
        inputs: each unit's input, from which the smooth units take their sides.
    """

    def __init__(self, units: Units, sides: Tensor, inputs: Tensor) -> None:
        self.units, self.sides, self._inputs = units, units.sides(sides, inputs), inputs

    @cached_property
    def gains(self) -> list[dict[int, Tensor]]:
        return self.units.gains(self.sides)

    @cached_property
    def _shares(self) -> Tensor:
        return self.sides.double()

    def push(self, controls: Tensor, *, inputs: bool) -> tuple[Tensor, Tensor]:
        """The changes of the readings, and if wanted of the units' inputs, for that of controls."""
        if tape := self.units.tape(controls):
            return tape.run(controls, self._shares, tangents=True, inputs=inputs)
        return self.units.linear.evaluate(controls, self.sides)

    def pull(self, readings: Tensor, inputs: Tensor | None = None) -> Tensor:
        """Carry cotangents of the readings, and of the units' inputs, back to the controls.

        Axes before the batch axis are separate cotangents.
        """
        if tape := self.units.tape(readings):
            return tape.pull(self._shares, readings, inputs)[0]
        return from_nodes(self._pull(readings, inputs)[0][0]).flatten(-2)

    def pull_with_caps(self, readings: Tensor, inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        """The same, and for each unit, (1 - slope) times the cotangent of its output."""
        if tape := self.units.tape(readings):
            pulled, outputs = tape.pull(self._shares, readings, inputs, outputs=True)
            return pulled, outputs.mul_(self.units.bends)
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
        decoder = rollout.decoder.pull(accumulate(seeds[2], last[2], series), gains[2])
        cell: list[dict[int, Tensor]] = []
        for step in reversed(range(units.steps)):
            costate = decoder[0][step] + cell[0][0] if cell else decoder[0][step]
            seed = accumulate(at(seeds[1], step), last[1], costate)
            cell.insert(0, rollout.cell.pull(seed, at(gains[1], step)))
        messages = torch.stack([cotangents[1] for cotangents in cell])
        drive = rollout.drive.pull(accumulate(seeds[0], last[0], messages), gains[0])
        return drive, cell, decoder

    def unit_rows(self, chosen: Tensor) -> Tensor:
        """The gradients of the inputs of the units `chosen`, `(batch, count, steps · m)`."""
        units, like = self.units, self.units.rollout.initial
        if chosen.numel() and (tape := units.tape(chosen)):
            return tape.unit_rows(self._shares, chosen)
        rows = [like.new_empty(0, len(chosen), units.steps * units.rollout.n_actuators)]
        for part in chosen.T.split(_ROWS_AT_ONCE) if chosen.shape[1] else ():
            seeds = like.new_zeros(*part.shape, units.count).scatter_(-1, part.unsqueeze(-1), 1.0)
            still = like.new_zeros(*part.shape, units.steps * units.rollout.n_sensors)
            rows.append(self.pull(still, seeds))
        return torch.cat(rows).transpose(0, 1)

    def steady(self) -> Tensor:
        """`sides` if every unit stayed on the side that it has in the first step."""
        return self.sides[:, : self.units.count // self.units.steps].repeat(1, self.units.steps)

    @cached_property
    def is_steady(self) -> bool:
        """Whether no unit changes sides over time, so that the system is time-invariant."""
        return torch.equal(self.sides, self.steady())

    def jacobian(self) -> Tensor:
        """∂readings/∂controls, `(batch, steps · n, steps · m)`. It is block lower triangular."""
        if tape := self.units.tape(self.sides):
            shape = (len(self.sides), self.units.steps, self.units.count // self.units.steps)
            return tape.jacobian(self._shares.reshape(shape), steady=self.is_steady)
        return jacobian_of(self.units, self.gains, len(self.sides), steady=self.is_steady)

    def bendings(self, readings: Tensor, inputs: Tensor | None) -> Tensor:
        """The second derivative, in each unit's input, of what `pull` differentiates."""
        second = smooth_derivatives(self._inputs)[1] * self.units.smooth
        return self.pull_with_caps(readings, inputs)[1] * second

    def derivatives(self, readings: Tensor, inputs: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The Jacobian, and the Hessian of what `pull` differentiates, or None if that is zero."""
        if not self.units.any_smooth:
            return self.jacobian(), None
        by_slot = self.units.split(self.bendings(readings, inputs), outputs=False)
        return jacobian_and_hessian(self.units, self.gains, by_slot, len(self.sides))
