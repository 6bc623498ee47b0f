"""A circuit read as CVXPY expressions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import cvxpy as cp
import numpy as np
import scipy.sparse
from torch import Tensor

from convexgraph.nn.circuit import Circuit
from convexgraph.nn.operators import (
    Blend,
    Dense,
    Join,
    Maximum,
    Mix,
    Operator,
    Rectify,
    Regroup,
    Spread,
)
from convexgraph.nn.rollout import Rollout
from convexgraph.nn.topology import Topology

# A value's channels, in blocks. Affine blocks stay apart from convex ones, since CVXPY gives one
# curvature to a whole expression, and an affine block may take negative weights.
_Blocks = list[cp.Expression]
# Makes a CVXPY leaf of one of a circuit's tensors, given its shape without batch axes.
Leaf = Callable[[Tensor, tuple[int, ...]], cp.Expression]
# An expression is a tree, so its size can double with each layer that is used twice.
_NAMED_SIZE, _MAX_SIZE = 500, 20_000


def express(
    circuit: Circuit, x: cp.Expression, constraints: list[cp.Constraint] | None = None
) -> cp.Expression:
    """The output as a DCP expression, or with a list to add `constraints` to, as an epigraph."""
    _check_unbatched(circuit.batch_shape)
    return _Reading(_constant, constraints).express(circuit, [x])


def matrix_of(x: cp.Expression) -> cp.Expression:
    """x as `(nodes, channels)`."""
    if not isinstance(x, cp.Expression) or x.ndim not in (1, 2):
        raise TypeError(f"x must be a CVXPY vector or matrix (nodes, channels), not {x!r:.60}")
    return cp.reshape(x, (1, x.size), order="C") if x.ndim == 1 else x


def epigraph(
    rollout: Rollout, controls: cp.Expression, leaf: Leaf | None = None
) -> tuple[cp.Expression, list[cp.Constraint]]:
    """Readings `(steps, n)`, affine in one new variable for each unit, and their constraints.

    The readings can take any value at or above a convex model's, or at or below a concave one's.
    So they equal the model's at an optimum only if the objective pushes each of them back.

    Args:
        leaf: makes parameters of the weights, which are otherwise copied in as constants.
    """
    if leaf is None:
        _check_unbatched(rollout.batch_shape)
    if controls.ndim != 2 or controls.shape[1] != rollout.n_actuators:
        raise ValueError(
            f"controls has shape {controls.shape}: pass (steps, {rollout.n_actuators})"
        )
    constraints: list[cp.Constraint] = []
    reading, readings = _Reading(leaf or _constant, constraints), []
    state = reading.leaf(rollout.initial, rollout.cell.shapes[0])
    steps, (nodes, channels) = controls.shape[0], rollout.drive.shapes[-1]
    forcing, pushes = rollout.forcing_for(steps), None
    if forcing is not None:
        pushes = reading.leaf(forcing.flatten(-2), (steps, nodes * channels))
    for step in range(steps):
        drive = reading.express(rollout.drive, [controls[step : step + 1].T])
        if pushes is not None:
            drive = reading.plain(drive + cp.reshape(pushes[step], drive.shape, order="C"))
        # CVXPY would expand the state anew at each later use, unless it is a variable.
        state = named(reading.express(rollout.cell, [reading.plain(state), drive]), constraints)
        readings.append(reading.express(rollout.decoder, [state]).T)
    return cp.vstack(readings), constraints


def bend(x: cp.Expression, radius: cp.Expression | None) -> cp.Expression:
    """φ of `Rectify`: (x + √(x² + radius²))/2, or with no radius, max(x, 0)."""
    if radius is None:
        return cp.pos(x)
    pairs = cp.vstack([cp.vec(x, order="C"), cp.vec(radius, order="C")])
    return (x + cp.reshape(cp.norm(pairs, axis=0), x.shape, order="C")) / 2


def named(value: cp.Expression, constraints: list[cp.Constraint]) -> cp.Expression:
    """A variable equal to `value`."""
    if isinstance(value, cp.Variable):
        return value
    variable = cp.Variable(value.shape)
    constraints.append(variable == value)
    return variable


@dataclass(frozen=True)
class _Reading:
    """With a list of `constraints`, each unit is a variable; without, all is one expression."""

    leaf: Leaf
    constraints: list[cp.Constraint] | None

    def express(self, circuit: Circuit, inputs: Sequence[cp.Expression]) -> cp.Expression:
        values, sizes = [[x] for x in inputs], [1] * len(inputs)
        for slot, operator, sources in circuit.operations:
            blocks = [block for source in sources for block in values[source]]
            if isinstance(operator, Blend) and blocks:
                blocks = [_joined(values[source]) for source in sources]
            if not circuit.shapes[slot][0]:  # CVXPY has no empty matrices, as of a graph's edges
                blocks = []
            elif not circuit.shapes[sources[0]][0]:
                blocks = [cp.Constant(np.zeros(circuit.shapes[slot]))]
            elif not isinstance(operator, Join):
                blocks = [self.plain(self._apply(operator, blocks))]
            sizes.append(1 + sum(sizes[source] for source in sources))
            if self.constraints is not None and sizes[-1] > _NAMED_SIZE:
                blocks, sizes[-1] = [named(block, self.constraints) for block in blocks], 1
            if sizes[-1] > _MAX_SIZE:
                raise ValueError(
                    f"as one CVXPY expression the network would repeat over {_MAX_SIZE:,} "
                    "operations: use its epigraph, which names their results"
                )
            values.append(blocks)
        return _joined(values[-1])

    def plain(self, value: cp.Expression) -> cp.Expression:
        """`value` without parameters, so that DPP lets another one multiply it."""
        if self.constraints is None or not value.parameters():
            return value
        return named(value, self.constraints)

    def _apply(self, operator: Operator, blocks: _Blocks) -> cp.Expression:
        nodes = blocks[0].shape[0]
        match operator:
            case Dense(weight, bias):
                matrix = self.leaf(weight, tuple(weight.shape))
                start = 0 if bias is None else self.leaf(bias, (nodes, len(weight)))
                ends = list(accumulate(block.shape[1] for block in blocks))
                parts = [
                    matrix[:, end - b.shape[1] : end] for b, end in zip(blocks, ends, strict=True)
                ]
                # A slice has the sign of the whole, but a new constant has its own.
                parts = parts if matrix.parameters() else [part.value for part in parts]
                return sum((b @ part.T for b, part in zip(blocks, parts, strict=True)), start)
            case Mix(weight, heads):
                mixed = self.leaf(weight, tuple(weight.shape[-2:])) @ _joined(blocks)
                return cp.reshape(mixed, (weight.shape[-2] // heads, -1), order="C")
            case Blend(factors, shift):
                shape = blocks[0].shape
                terms = [
                    x if factor is None else cp.multiply(self.leaf(factor, shape), x)
                    for factor, x in zip(factors, blocks, strict=True)
                ]
                return sum(terms, 0 if shift is None else self.leaf(shift, shape))
            case Spread(topology, weight):
                return self._spread(_joined(blocks), topology, weight)
            case Regroup(_, after):
                return cp.reshape(_joined(blocks), (after, -1), order="C")
            case Maximum(topology):
                return self._maximum(_joined(blocks), topology)
            case Rectify(slope, smooth):
                x = _joined(blocks)
                return self._rectify(x, self.leaf(slope, x.shape), smooth)
        raise TypeError(f"{type(operator).__name__} has no CVXPY form")

    def _spread(self, x: cp.Expression, topology: Topology, weight: Tensor | None) -> cp.Expression:
        _check_unbatched(topology.sources.shape[:-1])
        if weight is None or not topology.count:
            return _matrix(topology) @ x
        weights = self.leaf(weight, (topology.count,))
        if not weights.parameters():
            return _matrix(topology, weights.value) @ x
        from_sources, from_targets = topology.end(targets=False), topology.end(targets=True)
        column = cp.reshape(weights, (topology.count, 1), order="C") @ np.ones((1, x.shape[1]))
        return _matrix(from_targets).T @ cp.multiply(column, _matrix(from_sources) @ x)

    def _maximum(self, x: cp.Expression, topology: Topology) -> cp.Expression:
        """Each target's sources are padded to one count, by repeating the last."""
        _, columns, starts = (part.numpy(force=True) for part in topology.rows())
        degrees = np.diff(starts, append=topology.count)
        if not len(targets := np.flatnonzero(degrees)):
            return cp.Constant(np.zeros((topology.n_targets, x.shape[1])))
        ranks = np.minimum(np.arange(degrees.max())[:, None], degrees[targets] - 1)
        rivals = _picker(columns[starts[targets] + ranks].ravel(), topology.n_sources) @ x
        top = cp.max(cp.reshape(rivals, (len(ranks), -1), order="C"), axis=0)
        if self.constraints is not None:
            top, bound = cp.Variable(top.shape), top
            self.constraints.append(top >= bound)
        top = cp.reshape(top, (len(targets), -1), order="C")
        return _picker(targets, topology.n_targets).T @ top

    def _rectify(self, x: cp.Expression, slope: cp.Expression, smooth: bool) -> cp.Expression:
        radius = cp.Constant(np.ones(x.shape)) if smooth else None
        if self.constraints is not None:
            bent = cp.Variable(x.shape)
            self.constraints.extend([bent >= bend(x, radius)] if smooth else [bent >= x, bent >= 0])
            return cp.multiply(slope, x) + cp.multiply(1 - slope, bent)
        if smooth and not x.is_affine():
            # The norm hides from CVXPY that φ never falls. Its epigraph does not.
            raise ValueError("a smooth unit on a convex input has no plain DCP form: use epigraph")
        if smooth:
            return cp.multiply(slope, x) + cp.multiply(1 - slope.value, bend(x, radius))
        # CVXPY copies x for each mention, so both lines are made of one.
        gains = [scipy.sparse.eye_array(x.size), scipy.sparse.diags_array(slope.value.ravel())]
        lines = scipy.sparse.vstack(gains, format="csr") @ cp.vec(x, order="C")
        top = cp.max(cp.reshape(lines, (2, x.size), order="C"), axis=0)
        return cp.reshape(top, x.shape, order="C")


def _matrix(topology: Topology, weights: np.ndarray | None = None) -> scipy.sparse.csr_array:
    ends = (topology.targets.numpy(force=True), topology.sources.numpy(force=True))
    values = np.ones(topology.count) if weights is None else weights
    return scipy.sparse.csr_array((values, ends), (topology.n_targets, topology.n_sources))


def _picker(rows: np.ndarray, count: int) -> scipy.sparse.csr_array:
    return scipy.sparse.eye_array(count, format="csr")[rows]


def _joined(blocks: _Blocks) -> cp.Expression:
    return blocks[0] if len(blocks) == 1 else cp.hstack(blocks)


def _constant(tensor: Tensor, shape: tuple[int, ...]) -> cp.Expression:
    return cp.Constant(tensor.detach().cpu().double().expand(shape).numpy().copy())


def _check_unbatched(batch: Sequence[int]) -> None:
    if batch:
        raise ValueError(f"the network has batch shape {tuple(batch)}: CVXPY takes one at a time")
