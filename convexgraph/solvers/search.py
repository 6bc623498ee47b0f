"""The memory of a sequential solve, and the choices made from it: what to lift, how to damp.

On piecewise linear dynamics, each local problem is built at the latest trial, good or bad, since a
bad trial shows which kinks matter. On smooth ones it is built at the best point so far. A damping
term pulls towards that point, and grows while trials fail.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from convexgraph.problems.batched import Rows, positive
from convexgraph.problems.certificate import FEASIBLE
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.dynamics import Network
from convexgraph.problems.local import Local
from convexgraph.problems.optimality import Optimality
from convexgraph.problems.point import NEAR_KINK, Point
from convexgraph.solvers.elastic import Elastic
from convexgraph.solvers.forecast import Forecast

_NEW_UNITS = 16
_LEAST_GAIN = 0.01
# After this many failures in all, damping falls by degrees: dropping it at once can cycle.
_SETBACKS = 8


@dataclass(frozen=True, eq=False)
class Search(Rows):
    """The state of the rows that are not finished.

    Attributes:
        rows: their indices in the whole batch.
        point: the latest trial.
        best_values: the hinges' values at the point of least merit so far.
        motion: how far each unit's input has moved lately.
        failures: the number of trials since the last success.
        setbacks: the number of failed trials in all.
        competitive: whether the trial costs hardly more than the best point.
        residual: the KKT residual before the latest step; 0 before the first.
    """

    rows: Tensor
    point: Point
    elastic: Elastic
    best_variables: Tensor
    best_cost: Tensor
    best_values: Tensor
    damping: Tensor
    motion: Tensor
    failures: Tensor
    setbacks: Tensor
    competitive: Tensor
    residual: Tensor

    @classmethod
    def begin(cls, point: Point) -> "Search":
        zeros = torch.zeros_like(point.cost)
        rows = torch.arange(len(zeros), device=zeros.device)
        # A warm start may sit on kinks, whose units are then lifted from the first step.
        motion = torch.full_like(point.inputs, NEAR_KINK)
        best = (point.variables, point.cost, point.values)
        history = (zeros, motion, zeros, zeros, zeros == 0, zeros)
        return cls(rows, point, Elastic.begin(point), *best, *history)

    def choose_units(
        self, problem: ControlProblem, optimality: Optimality
    ) -> tuple[Tensor, Tensor]:
        """Units to lift, and their caps: those held on a kink, then the costliest to cross next."""
        if optimality.caps is None or not isinstance(problem.dynamics, Network):
            return self.rows.new_empty(len(self.rows), 0), self.motion[:, :0]
        held, caps = self.point.kinks != 0, optimality.caps.relu()
        if problem.dynamics.curved:
            caps = caps * ~problem.dynamics.units.smooth
        struggling = (self.failures > 0) | (self.damping > 0)
        # A step that cut the residual a long way will be followed by a much shorter one.
        shrink = (1e3 * optimality.residual / self.residual).nan_to_num(1.0).clamp_max(1)
        shrink = shrink.masked_fill(struggling, 1)
        overshoot = (self.motion * shrink.unsqueeze(1) - self.point.inputs.abs()).relu_()
        stake = overshoot.mul_(caps).masked_fill_(held, torch.inf)
        allowed = _NEW_UNITS * (1 + self.failures) + 2 * held.count_nonzero(1)
        counts = stake.count_nonzero(1)
        # While very many units cross, a few lifted ones would only cost time.
        counts = counts.minimum(allowed) * ((counts < 8 * allowed) | struggling | held.any(1))
        lifted = stake.topk(int(counts.max()), dim=1).indices
        ranks = torch.arange(lifted.shape[1], device=lifted.device)
        return lifted, caps.gather(1, lifted) * (ranks < counts.unsqueeze(1))

    def damp(
        self, problem: ControlProblem, local: Local, optimality: Optimality, flatness: float
    ) -> Local:
        """Add ½ damping · |(u - best)/scale|², and enough curvature to make H safely definite."""
        unit = problem.scale.square()
        floor = flatness * positive(local.hessian_diagonal.abs(), 0.0)
        if len(problem.hinges) or problem.curved or problem.smooth.linear:
            # Hinges or prices alone make a linear program. A floor that falls with the residual
            # keeps its steps accurate, and still lets each one cross the whole box.
            share = (1e-3 * optimality.residual).clamp(max(1e-8, flatness), 1e-4).unsqueeze(1)
            largest = optimality.forces.amax(1, keepdim=True)
            largest = largest.where(largest > 0, self.elastic.unit.unsqueeze(1))
            forces = optimality.forces.where(local.curvature > 0, largest)
            floor = floor.maximum(share * forces / unit)
        floor = floor.clamp_min(1e-150)
        damping = self.damping.unsqueeze(1) / unit
        gradient = local.gradient + damping * (self.point.variables - self.best_variables)
        return replace(local, gradient=gradient, curvature=local.curvature.maximum(floor) + damping)

    def judge(
        self, problem: ControlProblem, trial: Point, forecast: Forecast, optimality: Optimality
    ) -> "Search":
        """Move to `trial`, or on smooth dynamics, stay if it failed. Adapt the damping."""
        (gain, surprise), rounding = forecast.outcome(trial), forecast.rounding
        better, competitive = gain >= -rounding, gain >= -100 * rounding
        # Coming back to the best point is no success, or two trials could alternate for ever.
        success = gain + rounding >= _LEAST_GAIN * surprise.relu()
        ends = torch.stack([self.best_variables, self.point.variables])
        distance = ((trial.variables - ends) / problem.scale).square().sum(2).amax(0)
        # The curvature that the local problem lacked along this step.
        missing = 2 * (surprise.maximum(-gain) - rounding).relu() / distance.clamp_min(1e-300)
        failures = (self.failures + 1) * ~success
        wary = self.setbacks >= _SETBACKS
        moved = (trial.inputs - self.point.inputs).abs_().mul_(1.001)
        if problem.dynamics.curved:
            raised = (4 * self.damping).maximum(missing / 4)
            lowered = (self.damping / 4).where(gain + rounding > surprise, self.damping)
            lowered = lowered.where(gain < 10 * self.damping * distance, lowered / 100)
            trial, better = trial.where(success, self.point), success
        else:
            # One failure is free, since the next step lifts the units that this one crossed.
            raised = (4 * self.damping).maximum(missing).where(failures > 1, self.damping)
            lowered = (self.damping / 4).minimum(missing).where(gain > surprise, self.damping)
            lowered = (lowered * (missing > 0)).maximum(self.damping / 10 * wary)
        if problem.hinges.limited:
            limits = problem.hinges.weight - problem.hinges.prices
            competitive |= (self.best_values * limits > FEASIBLE * optimality.sizes).any(1)
        return Search(
            self.rows,
            trial,
            forecast.elastic,
            trial.variables.where(better.unsqueeze(1), self.best_variables),
            trial.cost.where(better, self.best_cost),
            trial.values.where(better.unsqueeze(1), self.best_values),
            lowered.where(success, raised),
            moved.maximum(self.motion * torch.where(success, 0.01, 1.0).unsqueeze(1)),
            failures,
            self.setbacks + ~success,
            competitive | problem.dynamics.curved,
            optimality.residual,
        )
