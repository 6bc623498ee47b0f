"""The KKT conditions of a control problem, checked on the true rollout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from convexgraph.nn.pieces import Piece
from convexgraph.problems.batched import Rows, leading, left_product, right_product
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.point import Point

# Rounding leaves errors of about 1e-15 of each reading and control. Counting this share of them
# among the forces keeps the residual meaningful where all true forces vanish.
_ROUNDING_SHARE = 1e-3


@dataclass(frozen=True, eq=False)
class Optimality(Rows):
    """How far a point is from a local optimum.

    Attributes:
        residual: the largest relative violation of a KKT condition, `(batch,)`.
        gradient: the Lagrangian's gradient, without the bounds' part.
        bounds: the bounds' multipliers that fit the point best.
        caps: each unit's cap as a hinge.
        force: the size of the terms that stationarity balances, in units of cost, `(batch,)`.
    """

    residual: Tensor
    gradient: Tensor
    bounds: Tensor
    caps: Tensor
    force: Tensor


def assess(problem: ControlProblem, point: Point, piece: Piece, magnitudes: Tensor) -> Optimality:
    """Check stationarity, complementarity at hinges and kinks, and the kinks' multipliers.

    Args:
        piece: the piece of `point`.
        magnitudes: |J| near `point`. It sets the scale of the residual and nothing else.
    """
    controls, states = point.controls, point.states
    pushed = problem.state_force(states, point.hinges)
    any_held = bool(point.kinks.count_nonzero())
    pulled, caps = piece.pull_with_caps(pushed, point.kinks if any_held else None)
    effort = problem.effort.slope(controls)
    gradient = pulled + effort
    blocked = torch.where(gradient > 0, controls <= problem.lower, controls >= problem.upper)

    sizes = controls.abs() + _ROUNDING_SHARE * problem.scale
    reach = (states.abs() + right_product(magnitudes, sizes)).amax(1, keepdim=True)
    on_states = pushed.abs() + _ROUNDING_SHARE * problem.tracking.curvature * reach
    on_controls = effort.abs() + _ROUNDING_SHARE * problem.effort.curvature * sizes
    unit = on_states.amax(1, keepdim=True).clamp_min(1e-300)
    on_controls += left_product(on_states / unit, magnitudes) * unit
    force = (on_controls * problem.scale).amax(1)
    violations = [_ratio((gradient.abs() * ~blocked * problem.scale).amax(1), force)]

    if point.hinges.shape[1]:
        hinges = problem.hinges(states)
        undecided = point.hinges != problem.hinge_weights * (hinges > 0)
        size = reach + problem.shortfall.target.abs().flatten(1)
        violations.append(_ratio(hinges.abs() * undecided, size).amax(1))
    if any_held:
        held, used = leading(point.kinks != 0)
        multipliers = point.kinks.gather(1, held) * point.across(held)
        excess = multipliers - multipliers.minimum(caps.gather(1, held)).clamp_min(0)
        violations.append(_ratio(excess.abs(), multipliers.abs()).amax(1))
        violations.append((point.inputs.gather(1, held).abs() * used).amax(1))
    residual = torch.stack(violations).amax(0).where((point.cost + force).isfinite(), torch.nan)
    return Optimality(residual, gradient, torch.where(blocked, -gradient, 0.0), caps, force)


def _ratio(part: Tensor, whole: Tensor) -> Tensor:
    return torch.where(part == 0, 0.0, part / whole)
