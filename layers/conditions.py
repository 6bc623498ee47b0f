"""The optimality conditions at a solution, as functions of all that needs a gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from convexgraph.problems.active import active_sides, held_units
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.opaque import gradients
from convexgraph.problems.point import Point


class Conditions(NamedTuple):
    """Each is taken at fixed variables and pieces.

    Attributes:
        gradient: the Lagrangian's, in the variables.
        rows: the values of the hinges, and then of the held units.
        limits: the bound of each variable that is held on one, and else 0.
    """

    states: Tensor
    lagrangian: Tensor
    gradient: Tensor
    rows: Tensor
    limits: Tensor


def conditions(problem: ControlProblem, point: Point) -> Conditions:
    variables, hinges = point.variables.clone().requires_grad_(), problem.hinges
    controls, sides = problem.controls(variables), active_sides(problem, point)
    states, inputs = problem.dynamics.traced(controls, point.above.clone())
    values = hinges.values(states, variables)
    lifted, _ = held_units(point) if len(problem) else (variables[:, :0].long(), None)
    inputs = inputs.gather(1, lifted) if lifted.shape[1] else variables[:, :0]
    limits = problem.upper.where(sides > 0, problem.lower.where(sides < 0, 0.0))
    lagrangian = (
        problem.smooth_cost(states, variables)
        + (point.kinks.gather(1, lifted) * inputs).sum(1)
        - (point.bounds.clone() * limits).sum(1)
    )
    if len(hinges):
        # A row that is past its corner is a smooth part of the cost, whose multiplier follows its
        # weight. The solver's multiplier gives the value, since it does not amplify rounding.
        forces, fixed = point.hinges.clone(), values.detach()
        past = ((forces >= hinges.caps) & (fixed > 0)) | (hinges.squared & (forces > 0))
        powers = values * values.where(hinges.squared, 1.0)
        slopes = hinges.prices * (2 * fixed).where(hinges.squared, 1.0)
        rest = forces - slopes.detach() * past
        lagrangian = lagrangian + (hinges.prices * past * powers + rest * values).sum(1)
    if problem.peaks.shape[1]:
        # With no weight there is no multiplier to tie a level to its peak.
        levels = variables[:, controls.shape[1] :]
        loose = problem.peaks * (problem.peaks == 0) * (problem.totals(controls).amax(2) - levels)
        lagrangian = lagrangian + loose.sum(1)
    (gradient,) = gradients(lagrangian, variables, keep=True)
    rows = torch.cat([values, point.across(lifted) * inputs], dim=1)
    return Conditions(states, lagrangian, gradient, rows, limits)
