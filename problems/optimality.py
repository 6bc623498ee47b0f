"""The KKT conditions of a control problem, checked on the true rollout."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from convexgraph.problems.batched import Rows, leading
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.dynamics import Derivatives
from convexgraph.problems.linearisation import Slopes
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
        imbalance: the largest relative violation of a KKT condition other than a hard limit.
        violation: the largest relative violation of a hard limit.
        gradient: the Lagrangian's gradient, without the bounds' part.
        bounds: the bounds' multipliers that fit the point best.
        caps: each unit's cap as a hinge, or None in an estimate.
        forces: for each variable, the size of the terms in its gradient, in units of cost.
        sizes: the size of the terms in each hinge's value.
    """

    imbalance: Tensor
    violation: Tensor
    gradient: Tensor
    bounds: Tensor
    caps: Tensor | None
    forces: Tensor
    sizes: Tensor

    @property
    def residual(self) -> Tensor:
        return self.imbalance.maximum(self.violation)


def assess(
    problem: ControlProblem, point: Point, piece: Derivatives, linearisation: Slopes
) -> Optimality:
    """Check stationarity, the hard limits, complementarity, and the kinks' multipliers.

    Args:
        piece: the piece of `point`.
        linearisation: one near `point`. It only sets the scale.
    """
    slopes, kinks = problem.slopes(point.states, point.variables, point.hinges), point.held
    pulled, caps = piece.pull_with_caps(slopes[0], kinks)
    optimality = _measure(problem, point, slopes, problem.pad(pulled), caps, linearisation)
    if kinks is None:
        return optimality
    held, used = leading(kinks != 0)
    multipliers = kinks.gather(1, held) * point.across(held)
    excess = multipliers - multipliers.minimum(caps.gather(1, held)).clamp_min(0)
    # A unit's input has no physical unit, so its distance from the kink is already relative.
    errors = _ratio(excess.abs(), multipliers.abs()).maximum(point.inputs.gather(1, held).abs())
    return replace(optimality, imbalance=optimality.imbalance.maximum((errors * used).amax(1)))


def estimate(problem: ControlProblem, point: Point, linearisation: Slopes) -> Optimality:
    """`assess` from a Jacobian at hand, as exact as that is, for a point with no held unit."""
    slopes = problem.slopes(point.states, point.variables, point.hinges)
    pulled = linearisation.pull(slopes[0])
    return _measure(problem, point, slopes, pulled, None, linearisation)


def _measure(
    problem: ControlProblem,
    point: Point,
    slopes: tuple[Tensor, Tensor, Tensor],
    pulled: Tensor,
    caps: Tensor | None,
    linearisation: Slopes,
) -> Optimality:
    variables, smooth, hinges = point.variables, problem.smooth, problem.hinges
    pushed, direct, on_variables = slopes
    gradient = pulled + direct
    blocked = torch.where(gradient > 0, variables <= problem.lower, variables >= problem.upper)

    sizes = variables.abs() + _ROUNDING_SHARE * problem.scale
    # The size of a reading: the largest now, plus what the controls give the last one.
    reach = point.states.abs().amax(1, keepdim=True) + linearisation.reach(sizes)
    on_states = pushed.abs() + _ROUNDING_SHARE * smooth.tracking.curvature * reach
    if hinges.on_readings:
        # The multipliers of a hinge and a limit on one reading can cancel.
        on_states = on_states + _ROUNDING_SHARE * hinges.pull(point.hinges, power=1)[0]
    through_states = linearisation.spread(on_states) * problem.scale
    rounded = problem.pad(smooth.effort.curvature + 4 * smooth.slew.curvature) * sizes
    if problem.curved:
        rounded += linearisation.stiffness(sizes)
    forces = through_states + (on_variables + _ROUNDING_SHARE * rounded) * problem.scale
    coupled = forces if len(hinges) > hinges.on_readings else through_states
    floor = _FORCE_SHARE * coupled.amax(1, keepdim=True)
    imbalance = _ratio(gradient.abs() * ~blocked * problem.scale, forces + floor).amax(1)
    violation, row_sizes = torch.zeros_like(imbalance), point.values
    if len(hinges):
        row_sizes = hinges.sizes(reach, sizes) + hinges.level.abs()
        errors = _ratio(point.values - hinges.softness * point.hinges, row_sizes)
        over = errors * (point.hinges < hinges.caps)
        violation = (over * hinges.hard).amax(1).relu()
        slack = -errors * (point.hinges > 0)
        imbalance = imbalance.maximum(slack.maximum(over * ~hinges.hard).amax(1))
    imbalance = imbalance.where((point.cost + forces.sum(1)).isfinite(), torch.nan)
    return Optimality(imbalance, violation, gradient, -gradient * blocked, caps, forces, row_sizes)


def _ratio(part: Tensor, whole: Tensor) -> Tensor:
    return torch.where(part == 0, 0.0, part / whole)
