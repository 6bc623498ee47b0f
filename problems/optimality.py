"""The KKT conditions of a control problem, checked on the true rollout."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from convexgraph.nn.pieces import Piece
from convexgraph.problems.batched import Rows, leading, left_product
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.local import Linearisation
from convexgraph.problems.point import Point

# Rounding leaves errors of about 1e-15 of each reading and control. Counting this share of them
# among the forces keeps the residual meaningful where all true forces vanish.
_ROUNDING_SHARE = 1e-3
# Each control is judged by its own forces, but the adjoint's rounding follows the largest of all.
_FORCE_SHARE = 1e-4


@dataclass(frozen=True, eq=False)
class Optimality(Rows):
    """How far a point is from a local optimum.

    Attributes:
        residual: the largest relative violation of a KKT condition, `(batch,)`.
        gradient: the Lagrangian's gradient, without the bounds' part.
        bounds: the bounds' multipliers that fit the point best.
        caps: each unit's cap as a hinge, or None in an estimate.
        forces: for each control, the size of the terms in its gradient, in units of cost.
    """

    residual: Tensor
    gradient: Tensor
    bounds: Tensor
    caps: Tensor | None
    forces: Tensor


def assess(problem: ControlProblem, point: Point, piece: Piece, magnitudes: Tensor) -> Optimality:
    """Check stationarity, complementarity at hinges and kinks, and the kinks' multipliers.

    Args:
        piece: the piece of `point`.
        magnitudes: the absolute values of a Jacobian near `point`. They only set the scale.
    """
    pushed = problem.state_force(point.states, point.hinges)
    kinks = point.kinks if point.kinks.count_nonzero() else None
    pulled, caps = piece.pull_with_caps(pushed, kinks)
    optimality = _measure(problem, point, pushed, pulled, caps, magnitudes)
    if kinks is None:
        return optimality
    held, used = leading(kinks != 0)
    multipliers = kinks.gather(1, held) * point.across(held)
    excess = multipliers - multipliers.minimum(caps.gather(1, held)).clamp_min(0)
    # A unit's input has no physical unit, so its distance from the kink is already relative.
    violations = _ratio(excess.abs(), multipliers.abs()).maximum(point.inputs.gather(1, held).abs())
    return replace(optimality, residual=optimality.residual.maximum((violations * used).amax(1)))


def estimate(problem: ControlProblem, point: Point, linearisation: Linearisation) -> Optimality:
    """`assess` from a Jacobian at hand, as exact as that is, for a point with no held unit."""
    pushed = problem.state_force(point.states, point.hinges)
    pulled = left_product(pushed, linearisation.jacobian)
    return _measure(problem, point, pushed, pulled, None, linearisation.magnitudes)


def _measure(
    problem: ControlProblem,
    point: Point,
    pushed: Tensor,
    pulled: Tensor,
    caps: Tensor | None,
    magnitudes: Tensor,
) -> Optimality:
    controls, states = point.controls, point.states
    effort = problem.effort.slope(controls)
    gradient = pulled + effort
    blocked = torch.where(gradient > 0, controls <= problem.lower, controls >= problem.upper)

    sizes = controls.abs() + _ROUNDING_SHARE * problem.scale
    # The size of a reading: the largest now, plus what the controls give the last one.
    reach = states.abs().amax(1, keepdim=True) + (magnitudes[:, -1] * sizes).sum(1, keepdim=True)
    on_states = pushed.abs() + _ROUNDING_SHARE * problem.tracking.curvature * reach
    through_states = left_product(on_states, magnitudes) * problem.scale
    on_controls = effort.abs() + _ROUNDING_SHARE * problem.effort.curvature * sizes
    forces = through_states + on_controls * problem.scale
    floor = _FORCE_SHARE * through_states.amax(1, keepdim=True)
    residual = _ratio(gradient.abs() * ~blocked * problem.scale, forces + floor).amax(1)
    if point.hinges.shape[1]:
        hinges = problem.hinges(states)
        undecided = point.hinges != problem.hinge_weights * (hinges > 0)
        size = reach + problem.shortfall.target.abs().flatten(1)
        residual = residual.maximum(_ratio(hinges.abs() * undecided, size).amax(1))
    residual = residual.where(point.cost + forces.sum(1) < torch.inf, torch.nan)
    return Optimality(residual, gradient, -gradient * blocked, caps, forces)


def _ratio(part: Tensor, whole: Tensor) -> Tensor:
    return torch.where(part == 0, 0.0, part / whole)
