"""Cheaper dense derivatives for the first iteration."""

from dataclasses import replace

from convexgraph.nn.pieces import Piece
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.dynamics import Derivatives
from convexgraph.problems.linearisation import Slopes, slopes_at
from convexgraph.problems.point import Point

# If at most this share of the units changes sides over the horizon, the first linearisation is the
# time-invariant one at the first step, which is several times cheaper.
_NEARLY_STEADY = 0.02


def rough_slopes(problem: ControlProblem, point: Point, piece: Derivatives) -> Slopes:
    """The derivatives at `point`, or those of a steady piece near it."""
    if isinstance(piece, Piece) and problem.dense and not problem.dynamics.curved:
        steady = piece.steady()
        if 0 < (steady ^ piece.sides).count_nonzero() <= _NEARLY_STEADY * steady.numel():
            point, piece = replace(point, above=steady), Piece(piece.units, steady, point.inputs)
    return slopes_at(problem, point, piece)
