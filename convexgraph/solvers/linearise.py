"""Cheaper dense derivatives for the early iterations."""

from dataclasses import replace

import torch

from convexgraph.nn.pieces import Piece
from convexgraph.nn.units import Units
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.dynamics import Derivatives
from convexgraph.problems.linearisation import Linearisation, Slopes, slopes_at
from convexgraph.problems.point import Point

# Large Jacobians are taken in float32 at first. A solve that goes on for long gets float64.
SINGLE_PRECISION_ITERATIONS = 8
_SINGLE_PRECISION_ENTRIES = 40_000
# If at most this share of the units changes sides over the horizon, the first linearisation is the
# time-invariant one at the first step, which is several times cheaper.
_NEARLY_STEADY = 0.02


def linearise(
    problem: ControlProblem,
    point: Point,
    piece: Derivatives,
    iteration: int,
    *,
    rough: bool = False,
) -> Slopes:
    """The derivatives at `point`, or if they may be `rough`, those of a steady piece near it."""
    if not isinstance(piece, Piece) or problem.dynamics.curved or not problem.dense:
        return slopes_at(problem, point, piece)
    if rough:
        steady = piece.steady()
        if (steady ^ piece.sides).sum() <= _NEARLY_STEADY * steady.numel():
            point, piece = replace(point, above=steady), Piece(piece.units, steady, point.inputs)
    entries = problem.lower.numel() * point.states.shape[1]
    costly = entries >= _SINGLE_PRECISION_ENTRIES and not piece.is_steady
    if costly and iteration < SINGLE_PRECISION_ITERATIONS:
        rounded = Units(piece.units.rollout.to(torch.float32), problem.steps)
        linearisation = Linearisation.of(problem, point, Piece(rounded, piece.sides, point.inputs))
        # Units far from 1 would leave float32's range.
        largest = linearisation.magnitudes.amax((1, 2))
        if ((largest > 1e-20) & (largest < 1e20)).all():
            return linearisation
    return Linearisation.of(problem, point, piece)
