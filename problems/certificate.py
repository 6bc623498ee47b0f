"""Proofs by weak duality: a lower bound on a convex problem's cost, and that limits cannot be met.

For multipliers λ within their caps, the Lagrangian L(u) is convex and lies below the cost of any
feasible u. Holding each PReLU unit on a line that supports it gives a function below L that has a
gradient. The least value of its tangent over the bounds is then a lower bound, whether or not the
point is optimal.
"""

import torch
from torch import Tensor

from convexgraph.problems.control import ControlProblem
from convexgraph.problems.dynamics import Derivatives
from convexgraph.problems.optimality import Optimality
from convexgraph.problems.point import Point

# A hard limit counts as met within this share of the size of its terms.
FEASIBLE = 1e-9
# With no bound and no Effort, any slope at all would give minus infinity. One that is within this
# share of its own terms is rounding.
_NO_SLOPE = 1e-10
_NO_COST = 1e-12


def relative_gap(problem: ControlProblem, point: Point, optimality: Optimality) -> Tensor:
    """(cost - lower bound) over the larger of their sizes; NaN if the problem is not convex."""
    if not problem.convex:
        return torch.full_like(point.cost, torch.nan)
    hinges, multipliers, states, values = problem.hinges, point.hinges, point.states, point.values
    gradient = optimality.gradient
    if point.held is not None:
        states, piece = _support(problem, point, optimality)
        values = hinges.values(states, point.variables)
        on_states, direct, _ = problem.slopes(states, point.variables, multipliers)
        gradient = problem.pad(piece.pull(on_states)) + direct
    rows = multipliers * (values - hinges.softness * multipliers / 2)
    curvature = problem.pad(problem.smooth.effort.curvature)
    bound = problem.smooth_cost(states, point.variables) + rows.sum(1)
    bound = bound + _least_change(problem, point, gradient, curvature, optimality.forces)
    if not (problem.smooth.linear or problem.smooth.customs or problem.peaks.shape[1]):
        bound = bound.relu()
    size = point.cost.abs().maximum(bound.abs().nan_to_num(posinf=0.0))
    gap = (point.cost - bound).relu() / size
    usual = optimality.forces.sum(1) + hinges.cost(optimality.sizes)
    gap = gap.masked_fill((size <= _NO_COST * usual) & bound.isfinite(), 0.0)
    return gap.masked_fill(optimality.violation > FEASIBLE, torch.inf)


def proves_infeasible(problem: ControlProblem, point: Point, optimality: Optimality) -> Tensor:
    """Whether the convex hard limits, weighted by their multipliers, fail everywhere."""
    hinges = problem.hinges
    multipliers = point.hinges * hinges.mask([b.kind == "hard" and b.convex for b in hinges.blocks])
    states, piece = _support(problem, point, optimality)
    on_states, direct = hinges.pull(multipliers)
    gradient = problem.pad(piece.pull(on_states + torch.zeros_like(states))) + direct
    bound = (multipliers * hinges.values(states, point.variables)).sum(1)
    # What counts as rounding follows the limits' own terms: the cost's may be far larger.
    on_states, direct = hinges.pull(multipliers, power=1)
    sizes = problem.pad(piece.pull(on_states + torch.zeros_like(states))).abs() + direct
    flat = torch.zeros_like(gradient)
    bound = bound + _least_change(problem, point, gradient, flat, sizes * problem.scale)
    return bound > FEASIBLE * (multipliers * optimality.sizes).sum(1)


def _support(
    problem: ControlProblem, point: Point, optimality: Optimality
) -> tuple[Tensor, Derivatives]:
    """The readings and the piece if each held unit takes its multiplier's subgradient."""
    if point.held is None or optimality.caps is None:
        return point.states, point.piece(problem)
    shares = (point.kinks / optimality.caps).where(optimality.caps > 0, 0.0)
    sides, controls = (point.above + shares).clamp(0, 1), problem.controls(point.variables)
    states, inputs = problem.dynamics.evaluate(controls, sides)
    return states, problem.dynamics.near(controls, inputs, sides)


def _least_change(
    problem: ControlProblem, point: Point, gradient: Tensor, curvature: Tensor, forces: Tensor
) -> Tensor:
    """The least of g'd + ½ Σ curvature · d² within the bounds."""
    step = (-gradient / curvature).nan_to_num(0.0, torch.inf, -torch.inf)
    step = step.clamp(problem.lower - point.variables, problem.upper - point.variables)
    change = step * (gradient + (curvature * step / 2).nan_to_num(0.0))
    rounding = step.isinf() & (gradient.abs() * problem.scale <= _NO_SLOPE * forces)
    return change.masked_fill(rounding, 0.0).sum(1)
