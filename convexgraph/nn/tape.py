"""A rollout as one list of instructions, which compiled kernels run with no Python in between.

It serves solves on the CPU, where torch would spend microseconds on each of a rollout's hundreds of
small operations. Shapes are those of `Units`, and everything is in float64.
"""

from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convexgraph.nn import kernels
from convexgraph.nn.circuit import Circuit
from convexgraph.nn.kernels import DENSE, FILL, JOIN, MIX, RECTIFY, SCALE, SPREAD
from convexgraph.nn.operators import Blend, Dense, Join, Mix, Rectify, Regroup, Spread
from convexgraph.nn.rollout import Rollout
from convexgraph.nn.topology import Topology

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
        writer, (nodes, channels) = _Writer(), rollout.cell.shapes[0]
        self._m, self._n = rollout.n_actuators, rollout.n_sensors
        control, state = writer.slot(self._m), writer.slot(nodes * channels)
        message, self._steps = writer.circuit(rollout.drive, [control]), None
        if (forcing := rollout.forcing) is not None:
            shape, steps = rollout.drive.shapes[-1], forcing.shape[-3]
            sent, message = message, writer.slot(size := shape[0] * shape[1])
            operand = writer.operand(forcing, (steps, *shape))
            writer.add(FILL, message, 0, shape, 0, operand, size * (steps > 1))
            writer.add(SCALE, message, sent, shape)
            self._steps = steps if steps > 1 else None
        updated = writer.circuit(rollout.cell, [state, message])
        reading = writer.circuit(rollout.decoder, [updated])
        initial = writer.operand(rollout.initial, (nodes, channels))
        self.data = torch.cat(writer.operands)
        self.slopes = torch.cat([self.data.new_empty(0), *writer.slopes])
        self._products = writer.products / max(1, len(writer.code))
        self._batches, self._slots = writer.batches, writer.slots
        self._tape = (
            np.array(writer.code, dtype=np.int64).reshape(-1, 10),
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
        mode = kernels.TANGENTS if tangents else kernels.VALUES if sides is None else kernels.HELD
        found = [np.empty((*shape, size)) for size in (self._n, len(self.slopes) * inputs)]
        room = np.empty((1, self._slots))
        kernels.forward(self._tape, mode, series, self._units(sides, shape), *found, room, 0)
        return _flat(found[0]), _flat(found[1])

    def pull(
        self, sides: Tensor, readings: Tensor, inputs: Tensor | None, *, outputs: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The cotangents of the controls and, if wanted, of the units' outputs."""
        series, shape = self._series(readings, self._n)
        found = [np.empty((*shape, size)) for size in (self._m, len(self.slopes) * outputs)]
        given = (self._units(sides, shape), series, self._units(inputs, shape))
        room = np.empty((2, self._slots))
        kernels.backward(self._tape, *given, *found, room, 0, room[:0], self._tape[1], False)
        return _flat(found[0]), _flat(found[1])

    def unit_rows(self, sides: Tensor, chosen: Tensor) -> Tensor:
        """The gradients of the inputs of the units `chosen`, `(batch, count, steps · m)`."""
        series, (batch, steps) = self._series(sides, len(self.slopes))
        index = np.ascontiguousarray(chosen.numpy()).reshape(batch, -1)
        if index.min() < 0 or index.max() >= sides.shape[1]:
            raise IndexError(f"chosen names a unit that is not among the {sides.shape[1]}")
        rows = np.zeros((*index.shape, steps, self._m))
        kernels.unit_rows(self._tape, series, index, rows, self._n, np.empty((2, self._slots)))
        return torch.from_numpy(rows).flatten(2)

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
        on_data, mode = np.zeros(len(self.data)), kernels.TANGENTS if tangents else kernels.HELD
        sided = self._units(sides, shape)
        kernels.both_ways(self._tape, mode, series, sided, seeds, found, on_data)
        return torch.from_numpy(on_data), *map(_flat, found)

    def _series(self, flat: Tensor, size: int) -> tuple[Any, tuple[int, int]]:
        """`flat` as `(batch, steps, size)`. The kernels check nothing, so its shape must fit."""
        shape = (len(flat), flat.shape[1] // size)
        if self._batches - {shape[0]} or shape[1] > (self._steps or shape[1]):
            raise ValueError(f"{shape[0]} rows of {shape[1]} steps do not fit this rollout")
        return _array(flat).reshape(*shape, size), shape

    def _units(self, flat: Tensor | None, shape: tuple[int, int]) -> Any:
        return _ABSENT if flat is None else _array(flat).reshape(*shape, len(self.slopes))


class _Writer:
    """Collects the instructions, and the arrays that they point into. See `kernels`."""

    def __init__(self) -> None:
        self.code, self.edges = list[tuple[int, ...]](), list[np.ndarray]()
        self.operands, self.slopes, self.batches = list[Tensor](), list[Tensor](), set[int]()
        self.slots = self.products = self._stored = self._units = 0

    def slot(self, size: int) -> int:
        self.slots += size
        return self.slots - size

    def operand(self, tensor: Tensor | None, shape: tuple[int, ...]) -> tuple[int, int]:
        """Store `tensor`, broadcast to `shape`. Return its place, and its stride between rows."""
        if tensor is None:
            return -1, 0
        batch = tensor.shape[: -len(shape)]
        whole = tensor if tensor.shape[-len(shape) :] == shape else tensor.expand(*batch, *shape)
        self.operands.append(whole.reshape(-1))
        self._stored += (size := whole.numel())
        return self._stored - size, self._stride(batch, size)

    def add(
        self,
        kind: int,
        target: int,
        source: int,
        shape: tuple[int, int],
        inner: int = 0,
        operand: tuple[int, int] = (-1, 0),
        extra: int = 0,
        stride: int = 0,
    ) -> None:
        self.code.append((kind, target, source, *shape, inner, *operand, extra, stride))
        self.products += shape[0] * shape[1] * inner * (kind in (DENSE, MIX))

    def circuit(self, circuit: Circuit, inputs: list[int]) -> int:
        """Write `circuit`, given the places of its inputs. Return the place of its output."""
        places = list(inputs)
        for slot, operator, sources in circuit.operations:
            shape, first = circuit.shapes[slot], places[sources[0]]
            nodes, channels = circuit.shapes[sources[0]]
            places.append(y := first if isinstance(operator, Regroup) else self.slot(prod(shape)))
            match operator:
                case Dense(weight, bias):
                    self.add(FILL, y, 0, shape, 0, self.operand(bias, shape))
                    plain = self.operand(weight.view(shape[1], channels), (shape[1], channels))
                    turned, _ = self.operand(weight.detach().T, (channels, shape[1]))
                    self.add(DENSE, y, first, shape, channels, plain, turned)
                case Blend(factors, shift):
                    self.add(FILL, y, 0, shape, 0, self.operand(shift, shape))
                    for factor, source in zip(factors, sources, strict=True):
                        self.add(SCALE, y, places[source], shape, 0, self.operand(factor, shape))
                case Mix(weight, heads):
                    self.add(FILL, y, 0, shape)
                    operand = self.operand(weight, (shape[0] * heads, nodes))
                    self.add(MIX, y, first, (shape[0] * heads, channels), nodes, operand)
                case Spread(topology, weight):
                    self.add(FILL, y, 0, shape)
                    operand = self.operand(weight, (topology.count,))
                    self.add(
                        SPREAD, y, first, shape, topology.count, operand, *self._ends(topology)
                    )
                case Join(widths):
                    for width, source in zip(widths, sources, strict=True):
                        self.add(JOIN, y, places[source], (nodes, width), shape[1])
                        y += width
                case Rectify(slope, smooth):
                    self.slopes.append(slope.expand(shape).reshape(-1))
                    self.add(RECTIFY, y, first, shape, smooth, extra=self._units)
                    self._units += prod(shape)
        return places[-1]

    def _ends(self, topology: Topology) -> tuple[int, int]:
        def make() -> np.ndarray:
            ends = torch.stack(torch.broadcast_tensors(topology.sources, topology.targets), -2)
            counts = torch.tensor([[topology.n_sources], [topology.n_targets]], device=ends.device)
            if ((ends < 0) | (ends >= counts)).any():
                raise IndexError("an edge names a node that its graph does not have")
            return ends.long().numpy()

        ends, place = topology.kept("ends", make), sum(map(len, self.edges))
        self.edges.append(ends.ravel())
        return place, self._stride(ends.shape[:-2], ends.size)

    def _stride(self, batch: tuple[int, ...], size: int) -> int:
        if (rows := prod(batch)) == 1:
            return 0
        self.batches.add(rows)
        return size // max(rows, 1)


def _array(tensor: Tensor) -> Any:
    return np.ascontiguousarray(tensor.numpy(force=True), dtype=np.float64)


def _flat(series: Any) -> Tensor:
    return torch.from_numpy(series.reshape(len(series), series.shape[1] * series.shape[2]))
