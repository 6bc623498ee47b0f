"""A circuit read as CVXPY expressions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import cvxpy as cp
import numpy as np
from torch import Tensor

from convexgraph.nn.circuit import Circuit
from convexgraph.nn.operators import Dense, Join, Mix, Operator, Rectify
from convexgraph.nn.rollout import Rollout

# A value's channels, in blocks. Affine blocks stay apart from convex ones, since CVXPY gives one
# curvature to a whole expression, and an affine block may take negative weights.
_Blocks = list[cp.Expression]
# Makes a CVXPY leaf of one of a circuit's tensors, given its shape without batch axes.
Leaf = Callable[[Tensor, tuple[int, ...]], cp.Expression]


def expression(circuit: Circuit, *inputs: cp.Expression) -> cp.Expression:
    """The circuit's output as a DCP expression of inputs `(nodes, channels)`, weights fixed."""
    _check_unbatched(circuit.batch_shape)
    for slot, x in enumerate(inputs):
        if x.shape != circuit.shapes[slot]:
            raise ValueError(f"input {slot} has shape {x.shape}: pass {circuit.shapes[slot]}")
    return _Reading(_constant, None).express(circuit, inputs)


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
    for step in range(controls.shape[0]):
        drive = reading.express(rollout.drive, [controls[step : step + 1].T])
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
        values = [[x] for x in inputs]
        for _, operator, sources in circuit.operations:
            blocks = [block for source in sources for block in values[source]]
            if not isinstance(operator, Join):
                blocks = [self.plain(self._apply(operator, blocks))]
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
                start = self.leaf(bias, (nodes, len(weight)))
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
            case Rectify(slope, smooth):
                x = _joined(blocks)
                return self._rectify(x, self.leaf(slope, x.shape), smooth)
        raise TypeError(f"{type(operator).__name__} has no CVXPY form")

    def _rectify(self, x: cp.Expression, slope: cp.Expression, smooth: bool) -> cp.Expression:
        radius = cp.Constant(np.ones(x.shape)) if smooth else None
        if self.constraints is not None:
            bent = cp.Variable(x.shape)
            self.constraints.extend([bent >= bend(x, radius)] if smooth else [bent >= x, bent >= 0])
            return cp.multiply(slope, x) + cp.multiply(1 - slope, bent)
        if smooth and not x.is_affine():
            # The norm hides from CVXPY that φ never falls. Its epigraph does not.
            raise ValueError("a smooth unit on a convex input has no plain DCP form: use epigraph")
        return cp.multiply(slope, x) + cp.multiply(1 - slope.value, bend(x, radius))


def _joined(blocks: _Blocks) -> cp.Expression:
    return blocks[0] if len(blocks) == 1 else cp.hstack(blocks)


def _constant(tensor: Tensor, shape: tuple[int, ...]) -> cp.Expression:
    return cp.Constant(tensor.detach().cpu().double().expand(shape).numpy().copy())


def _check_unbatched(batch: Sequence[int]) -> None:
    if batch:
        raise ValueError(f"the network has batch shape {tuple(batch)}: CVXPY takes one at a time")
