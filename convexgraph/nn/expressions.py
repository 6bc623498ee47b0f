"""A circuit read as CVXPY expressions. Weights are copied in as constants."""

from collections.abc import Sequence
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


def expression(circuit: Circuit, *inputs: cp.Expression) -> cp.Expression:
    """The circuit's output as a convex expression of inputs `(nodes, channels)`."""
    _check_unbatched(circuit.batch_shape)
    for slot, x in enumerate(inputs):
        if x.shape != circuit.shapes[slot]:
            raise ValueError(f"input {slot} has shape {x.shape}: pass {circuit.shapes[slot]}")
    return _express(circuit, inputs, None)


def epigraph(
    rollout: Rollout, controls: cp.Expression
) -> tuple[cp.Expression, list[cp.Constraint]]:
    """Readings `(steps, n)`, affine in one new variable for each unit, and their constraints.

    The readings can take any value at or above the model's. So they equal the model's at an
    optimum only if the objective rises with each of them.
    """
    _check_unbatched(rollout.batch_shape)
    if controls.ndim != 2 or controls.shape[1] != rollout.n_actuators:
        raise ValueError(
            f"controls has shape {controls.shape}: pass (steps, {rollout.n_actuators})"
        )
    constraints: list[cp.Constraint] = []
    state, readings = cp.Constant(_constant(rollout.initial)), []
    for step in range(controls.shape[0]):
        drive = _express(rollout.drive, [controls[step : step + 1].T], constraints)
        state = _named(_express(rollout.cell, [state, drive], constraints), constraints)
        readings.append(_express(rollout.decoder, [state], constraints).T)
    return cp.vstack(readings), constraints


def _express(
    circuit: Circuit, inputs: Sequence[cp.Expression], constraints: list[cp.Constraint] | None
) -> cp.Expression:
    values = [[x] for x in inputs]
    for _, operator, sources in circuit.operations:
        blocks = [block for source in sources for block in values[source]]
        values.append(
            blocks if isinstance(operator, Join) else [_apply(operator, blocks, constraints)]
        )
    return _joined(values[-1])


def _apply(
    operator: Operator, blocks: _Blocks, constraints: list[cp.Constraint] | None
) -> cp.Expression:
    nodes = blocks[0].shape[0]
    match operator:
        case Dense(weight, bias):
            columns = np.split(_constant(weight), list(accumulate(b.shape[1] for b in blocks)), 1)
            start = np.broadcast_to(_constant(bias), (nodes, len(weight)))
            return sum((b @ w.T for b, w in zip(blocks, columns, strict=False)), cp.Constant(start))
        case Mix(weight, heads):
            mixed = _constant(weight) @ _joined(blocks)
            return cp.reshape(mixed, (len(weight) // heads, -1), order="C")
        case Rectify(slope):
            x = _joined(blocks)
            below = cp.multiply(np.broadcast_to(_constant(slope), x.shape), x)
            if constraints is None:
                return cp.maximum(x, below)
            lifted = cp.Variable(x.shape)
            constraints += [lifted >= x, lifted >= below]
            return lifted
    raise TypeError(f"{type(operator).__name__} has no CVXPY form")


def _named(value: cp.Expression, constraints: list[cp.Constraint]) -> cp.Expression:
    """A variable equal to `value`. CVXPY would otherwise expand it anew at each later use."""
    variable = cp.Variable(value.shape)
    constraints.append(variable == value)
    return variable


def _joined(blocks: _Blocks) -> cp.Expression:
    return blocks[0] if len(blocks) == 1 else cp.hstack(blocks)


def _constant(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy().copy()


def _check_unbatched(batch: Sequence[int]) -> None:
    if batch:
        raise ValueError(f"the network has batch shape {tuple(batch)}: CVXPY takes one at a time")
