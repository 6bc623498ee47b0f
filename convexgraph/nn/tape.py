"""A rollout as one list of instructions, which compiled kernels run with no Python in between.

It serves solves on the CPU, where torch would spend microseconds on each of a rollout's hundreds of
small operations. Shapes are those of `Units`, and everything is in float64.
"""

from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convexgraph.compiled import interpreter
from convexgraph.compiled.instructions import HELD, SHIFT, TANGENTS, VALUES
from convexgraph.compiled.jacobians import BLOCK, fill_jacobians
from convexgraph.nn.rollout import Rollout
from convexgraph.nn.tape_writer import Writer, folded_program
from convexgraph.threads import in_threads

# Past this many multiplications in each operation, torch's overhead is nothing beside its threads.
_LARGE_PRODUCTS = 4e6
_ABSENT = np.empty((0, 0, 0))


class Tape:
    """The compiled reading of `rollout`, whose tensors have one batch axis or none.

    Attributes:
        data: all the rollout's weights in one vector. In grad mode it leads back to them.
        slopes: the same for the slope of each unit of one step.
    """

    def __init__(self, rollout: Rollout) -> None:
        writer, (nodes, channels) = Writer(), rollout.cell.shapes[0]
        self._m, self._n = rollout.n_actuators, rollout.n_sensors
        control, state = writer.slot(self._m), writer.slot(nodes * channels)
        message, self._steps = writer.circuit(rollout.drive, [control]), None
        if (forcing := rollout.forcing) is not None:
            shape, steps = rollout.drive.shapes[-1], forcing.shape[-3]
            operand = writer.operand(forcing, (steps, *shape))
            writer.add(SHIFT, message, 0, shape, 0, operand, prod(shape) * (steps > 1))
            self._steps = steps if steps > 1 else None
        updated = writer.circuit(rollout.cell, [state, message])
        reading = writer.circuit(rollout.decoder, [updated])
        initial = writer.operand(rollout.initial, (nodes, channels))
        self.data = torch.cat(writer.operands)
        self.slopes = torch.cat([self.data.new_empty(0), *writer.slopes])
        self._products = writer.products / max(1, len(writer.code))
        self._batches, self._slots, self._circuits = writer.batches, writer.slots, writer.circuits
        self._tape = (
            np.array(writer.code, dtype=np.int64).reshape(-1, 11),
            self.data.detach().numpy(),
            np.concatenate([np.empty(0, np.int64), *writer.edges]),
            self.slopes.detach().numpy(),
            (state, updated, nodes * channels, reading, *initial, writer.slots),
        )

    def suits(self, like: Tensor) -> bool:
        """Whether it is faster than torch for the rows of `like`."""
        return len(like) * self._products < _LARGE_PRODUCTS

    def run(
        self, controls: Tensor, sides: Tensor | None, *, tangents: bool = False, inputs: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The readings and, if wanted, the units' inputs.

        Args:
            sides: holds each PReLU unit on a line.
            tangents: give their changes, at these sides of all units, for the change `controls`.
        """
        series, shape = self._series(controls, self._m)
        mode = TANGENTS if tangents else VALUES if sides is None else HELD
        found = [np.empty((*shape, size)) for size in (self._n, len(self.slopes) * inputs)]
        arrays = (series, self._units(sides, shape), *found)

        def forward(rows: slice) -> None:
            own, room = (array[rows] for array in arrays), np.empty((1, self._slots))
            interpreter.forward(self._tape, mode, *own, room, rows.start)

        in_threads(forward, shape[0], shape[1] * self._slots)
        return _flat(found[0]), _flat(found[1])

    def pull(
        self, sides: Tensor, readings: Tensor, inputs: Tensor | None, *, outputs: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The cotangents of the controls and, if wanted, of the units' outputs."""
        series, shape = self._series(readings, self._n)
        found = [np.empty((*shape, size)) for size in (self._m, len(self.slopes) * outputs)]
        arrays = (self._units(sides, shape), series, self._units(inputs, shape), *found)

        def backward(rows: slice) -> None:
            own, room = (array[rows] for array in arrays), np.empty((2, self._slots))
            interpreter.backward(self._tape, *own, room, rows.start, room[:0], self._tape[1], False)

        in_threads(backward, shape[0], shape[1] * self._slots)
        return _flat(found[0]), _flat(found[1])

    def unit_rows(self, sides: Tensor, chosen: Tensor) -> Tensor:
        """The gradients of the inputs of the units `chosen`, `(batch, count, steps · m)`."""
        series, (batch, steps) = self._series(sides, len(self.slopes))
        index = np.ascontiguousarray(chosen.numpy()).reshape(batch, -1)
        if index.min() < 0 or index.max() >= sides.shape[1]:
            raise IndexError(f"chosen names a unit that is not among the {sides.shape[1]}")
        rows = np.zeros((*index.shape, steps, self._m))
        interpreter.unit_rows(self._tape, series, index, rows, self._n, np.empty((2, self._slots)))
        return torch.from_numpy(rows).flatten(2)

    def jacobian(self, sides: Tensor, *, steady: bool) -> Tensor:
        """∂readings/∂controls, from `sides` `(batch, steps, units)`, constant if `steady`."""
        (batch, steps), units = sides.shape[:2], len(self.slopes)
        self._check(batch, steps)
        given = _array(sides[:, : 1 if steady else steps])
        found, blocks = np.zeros((batch, steps, self._n, steps, self._m)), -(-self._m // BLOCK)
        work = (1 + given.shape[1]) * steps * units * BLOCK // 3
        fill = partial(fill_jacobians, self._tape, self._program, given, found)
        in_threads(lambda part: fill(part.start, part.stop), batch * blocks, work)
        return torch.from_numpy(found).view(batch, steps * self._n, steps * self._m)

    @cached_property
    def _program(self) -> Any:
        return folded_program(self._circuits)

    def gradient(
        self,
        controls: Tensor,
        sides: Tensor,
        readings: Tensor,
        inputs: Tensor | None,
        *,
        tangents: bool = False,
    ) -> tuple[Tensor, ...]:
        """Carry these cotangents of what `run` gives back to `data`, and to the units' outputs.

        Returns those two, and what `run` gives.
        """
        (series, shape), units = self._series(controls, self._m), len(self.slopes)
        seeds = (_array(readings).reshape(*shape, self._n), self._units(inputs, shape))
        found = tuple(np.empty((*shape, size)) for size in (units, self._n, units))
        mode, sided = TANGENTS if tangents else HELD, self._units(sides, shape)

        def both_ways(rows: slice) -> Any:
            on_data, ends = np.zeros(len(self.data)), (rows.start, rows.stop)
            interpreter.both_ways(self._tape, mode, series, sided, seeds, found, on_data, *ends)
            return on_data

        parts = in_threads(both_ways, shape[0], 4 * shape[1] * self._slots)
        return torch.from_numpy(sum(parts[1:], parts[0])), *map(_flat, found)

    def _series(self, flat: Tensor, size: int) -> tuple[Any, tuple[int, int]]:
        """`flat` as `(batch, steps, size)`. The kernels check nothing, so its shape must fit."""
        shape = (len(flat), flat.shape[1] // size)
        self._check(*shape)
        return _array(flat).reshape(*shape, size), shape

    def _check(self, batch: int, steps: int) -> None:
        if self._batches - {batch} or steps > (self._steps or steps):
            raise ValueError(f"{batch} rows of {steps} steps do not fit this rollout")

    def _units(self, flat: Tensor | None, shape: tuple[int, int]) -> Any:
        return _ABSENT if flat is None else _array(flat).reshape(*shape, len(self.slopes))


def _array(tensor: Tensor) -> Any:
    return np.ascontiguousarray(tensor.numpy(force=True), dtype=np.float64)


def _flat(series: Any) -> Tensor:
    return torch.from_numpy(series.reshape(len(series), series.shape[1] * series.shape[2]))
