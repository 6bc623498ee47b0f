"""Cheaper dense derivatives, for as long as they serve."""

from dataclasses import replace

import torch

from convexgraph.nn.pieces import Piece
from convexgraph.problems.batched import diagonal
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.dynamics import Derivatives
from convexgraph.problems.linearisation import Linearisation, Slopes, slopes_at
from convexgraph.problems.point import Point

# If at most this share of the units changes sides over the horizon, the first linearisation is the
# time-invariant one at the first step, which is several times cheaper.
_NEARLY_STEADY = 0.02


def first_slopes(problem: ControlProblem, point: Point, piece: Derivatives) -> Slopes:
    """The derivatives at `point`, or those of a steady piece near it."""
    if isinstance(piece, Piece) and problem.dense and not problem.dynamics.curved:
        steady = piece.steady()
        if 0 < (steady ^ piece.sides).count_nonzero() <= _NEARLY_STEADY * steady.numel():
            point, piece = replace(point, above=steady), Piece(piece.units, steady, point.inputs)
    return rough_slopes(problem, point, piece)


def rough_slopes(problem: ControlProblem, point: Point, piece: Derivatives) -> Slopes:
    """The derivatives at `point`. Where actuators bend on their own, no other unit's curvature.

    Such a unit reads one control, so its part of the Hessian is diagonal, and one product finds it.
    """
    if not (isinstance(piece, Piece) and problem.dense and piece.units.at_actuators is not None):
        return slopes_at(problem, point, piece)
    found = Linearisation.of(problem, point, piece, bent=False)
    force = problem.slopes(point.states, point.variables, point.hinges)[0]
    weights = piece.bendings(force, point.held) * piece.units.at_actuators
    moves = piece.push(torch.ones_like(problem.centre), inputs=True)[1]
    bending = problem.pad(piece.pull(torch.zeros_like(force), weights * moves))
    if found.coupling is None:
        return replace(found, coupling=torch.diag_embed(bending))
    diagonal(found.coupling).add_(bending)
    return found
