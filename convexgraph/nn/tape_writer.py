"""From circuits to the instructions of `compiled.instructions` and `compiled.jacobians`."""

from functools import reduce
from math import prod
from operator import or_

import numpy as np
import torch
from torch import Tensor

from convexgraph.compiled.instructions import DENSE, FILL, JOIN, MIX, MOVE, RECTIFY, SCALE, SPREAD
from convexgraph.compiled.jacobians import ACTING, CLEAR, LATER, NODES, PASS
from convexgraph.nn.circuit import Circuit
from convexgraph.nn.operators import Blend, Dense, Join, Mix, Passing, Rectify, Regroup, Spread
from convexgraph.nn.topology import Topology

# A circuit, each slot's place, and how many instructions there are once that slot is written.
Written = tuple[Circuit, list[int], list[int]]
# When the tangents of the inputs of the drive, the cell and the decoder are not zero.
_PHASES = ((ACTING,), (LATER, ACTING), (ACTING | LATER,))


class Writer:
    """Collects the instructions, and the arrays that they point into. See `instructions`."""

    def __init__(self) -> None:
        self.code, self.edges = list[tuple[int, ...]](), list[np.ndarray]()
        self.operands, self.slopes, self.batches = list[Tensor](), list[Tensor](), set[int]()
        self.circuits = list[Written]()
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
        depth: int = 0,
        operand: tuple[int, int] = (-1, 0),
        extra: int = 0,
        stride: int = 0,
        heads: int = 1,
    ) -> None:
        self.code.append((kind, target, source, *shape, depth, *operand, extra, stride, heads))
        self.products += shape[0] * shape[1] * depth * (kind in (DENSE, MIX))

    def circuit(self, circuit: Circuit, inputs: list[int]) -> int:
        """Write `circuit`, given the places of its inputs. Return the place of its output."""
        places, lines = list(inputs), [len(self.code)] * len(inputs)
        # Each slot's blocks of columns. A join that only dense layers read is never put together.
        blocks = [[(place, shape[1])] for place, shape in zip(inputs, circuit.shapes, strict=False)]
        others = (at for _, op, at in circuit.operations if not isinstance(op, Dense | Join))
        whole = {len(circuit.shapes) - 1}.union(*others)
        for slot, operator, sources in circuit.operations:
            shape, first = circuit.shapes[slot], places[sources[0]]
            nodes, channels = circuit.shapes[sources[0]]
            parts, column = [part for source in sources for part in blocks[source]], 0
            apart = isinstance(operator, Join) and slot not in whole
            places.append(y := self.slot(0 if apart else prod(shape)))
            blocks.append(parts if apart else [(y, shape[1])])
            match operator:
                case Dense(weight, bias):
                    self.add(FILL, y, 0, shape, 0, self.operand(bias, shape))
                    plain, _ = self.operand(weight.view(shape[1], channels), (shape[1], channels))
                    turned, _ = self.operand(weight.detach().T, (channels, shape[1]))
                    for x, width in parts:
                        operands = ((plain + column, 0), turned + column * shape[1], channels)
                        self.add(DENSE, y, x, shape, width, *operands)
                        column += width
                case Blend(factors, shift):
                    self.add(FILL, y, 0, shape, 0, self.operand(shift, shape))
                    for factor, source in zip(factors, sources, strict=True):
                        self.add(SCALE, y, places[source], shape, 0, self.operand(factor, shape))
                case Regroup():
                    self.add(MOVE, y, first, shape)
                case Mix(weight, heads):
                    self.add(FILL, y, 0, shape)
                    operand = self.operand(weight, (shape[0] * heads, nodes))
                    self.add(MIX, y, first, (shape[0] * heads, channels), nodes, operand)
                case Spread(topology, weight):
                    self.add(FILL, y, 0, shape)
                    operand = self.operand(weight, (topology.count,))
                    count = topology.count // topology.heads
                    self.add(SPREAD, y, first, shape, count, operand, *self._ends(topology))
                case Join() if not apart:
                    for x, width in parts:
                        self.add(JOIN, y + column, x, (nodes, width), shape[1])
                        column += width
                case Rectify(slope, smooth):
                    self.slopes.append(slope.expand(shape).reshape(-1))
                    self.add(RECTIFY, y, first, shape, smooth, extra=self._units)
                    self._units += prod(shape)
            lines.append(len(self.code))
        self.circuits.append((circuit, places, lines))
        return places[-1]

    def _ends(self, topology: Topology) -> tuple[int, int, int]:
        def make() -> np.ndarray:
            ends = torch.stack(torch.broadcast_tensors(topology.sources, topology.targets), -2)
            counts = torch.tensor([[topology.n_sources], [topology.n_targets]], device=ends.device)
            if ((ends < 0) | (ends >= counts)).any():
                raise IndexError("an edge names a node that its graph does not have")
            runs = ends[..., :: topology.heads].long().numpy().copy()
            runs[..., 1, :] //= topology.heads
            return runs

        ends, place = topology.kept("ends", make), sum(map(len, self.edges))
        self.edges.append(ends.ravel())
        return place, self._stride(ends.shape[:-2], ends.size), topology.heads

    def _stride(self, batch: tuple[int, ...], size: int) -> int:
        if (rows := prod(batch)) == 1:
            return 0
        self.batches.add(rows)
        return size // max(rows, 1)


def folded_program(circuits: list[Written]) -> np.ndarray:
    """The operations on tangents of the drive, the cell and the decoder. See `jacobians`."""
    program, stored = list[tuple[int, ...]](), 0
    for (circuit, places, lines), inputs in zip(circuits, _PHASES, strict=True):
        # Each slot is a sum over its roots: inputs, and what was passed between nodes.
        roots, phases = [{slot} for slot in range(len(inputs))], list(inputs)
        for slot, operator, sources in [*circuit.operations, (0, None, (len(places) - 1,))]:
            sink, nodes, channels = sources[0], *circuit.shapes[sources[0]]
            if isinstance(operator, Passing | None) and sink not in roots[sink]:
                fold = (min(places[: len(inputs)]), nodes, channels, 0, 0, lines[0], lines[sink])
                program.append((CLEAR, places[sink], *fold, 0))
                for root in sorted(roots[sink]):
                    shape = (nodes, channels, circuit.shapes[root][1])
                    program.append(
                        (NODES, places[sink], places[root], *shape, stored, 0, 0, phases[root])
                    )
                    stored += prod(shape)
            phases.append(reduce(or_, (phases[source] for source in sources)))
            roots.append(set().union(*(roots[source] for source in sources)))
            if isinstance(operator, Passing):
                program.append((CLEAR, places[slot], 0, *circuit.shapes[slot], 0, 0, 0, 0, 0))
                program.append((PASS, 0, 0, 0, 0, 0, 0, lines[slot] - 1, 0, phases[slot]))
                roots[slot] = {slot}
    return np.array([*program, (CLEAR, 0, 0, 0, 0, 0, stored, 0, 0, 0)], dtype=np.int64)
