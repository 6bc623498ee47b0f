"""Hard limits as steep hinges, so that a local problem always has a solution.

A linearised limit can be out of reach when the true one is not. So in the local problem each limit
has a finite cap, far above any likely multiplier. Trials are compared by a merit, which charges
their violations at gentler prices that follow the multipliers.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from convexgraph.problems.batched import Rows
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.local import Local
from convexgraph.problems.optimality import Optimality
from convexgraph.problems.point import Point

_FIRST_LEVEL, _GROWTH, _LAST_LEVEL = 1e2, 1e2, 1e8
_SETTLED = 1e-6


@dataclass(frozen=True, eq=False)
class Elastic(Rows):
    """The caps and the prices of the hinges that are hard limits; both are 0 for the others.

    Attributes:
        unit: about how much the cost can change within the bounds.
        level: how many such units it costs to break a limit by as much as the controls can move it.
    """

    unit: Tensor
    level: Tensor
    caps: Tensor
    prices: Tensor

    @classmethod
    def begin(cls, point: Point) -> "Elastic":
        zeros = torch.zeros_like(point.values)
        return cls(0 * point.cost, torch.full_like(point.cost, _FIRST_LEVEL), zeros, zeros)

    def merit(self, cost: Tensor, values: Tensor) -> Tensor:
        return cost + (self.prices * values.relu()).sum(1) if values.shape[1] else cost

    def relax(
        self, problem: ControlProblem, local: Local, optimality: Optimality
    ) -> tuple["Elastic", Local]:
        """Give the hard limits of `local` their caps."""
        hinges, unit = problem.hinges, self.unit
        reach = local.reach(problem.scale)[:, : len(hinges)]
        if not unit.all():
            bent = (local.hessian_diagonal.abs() * problem.scale.square()).sum(1)
            unit = optimality.forces.sum(1) + bent + hinges.cost(reach)
            unit = unit.where(unit > 0, 1.0)
        reach = reach.maximum(1e-6 * optimality.sizes).clamp_min(1e-100)
        caps = (self.level * unit).unsqueeze(1) / reach * (hinges.weight - hinges.prices)
        relaxed = local.caps.clone()
        relaxed[:, : len(hinges)] = caps.where(hinges.hard, hinges.caps)
        return replace(self, unit=unit, caps=caps), replace(local, caps=relaxed)

    def reprice(self, trial: Point) -> "Elastic":
        """Keep each price above its multiplier, so that the step to `trial` lowers the merit."""
        prices = (2 * trial.hinges).maximum(self.prices / 2).minimum(self.caps)
        return replace(self, prices=prices)

    def broken(self, trial: Point) -> Tensor:
        """Whether the local problem that led to `trial` chose to break a limit, `(batch,)`."""
        return ((trial.hinges >= 0.999 * self.caps) & (self.caps > 0)).any(1)

    def stiffen(self, trial: Point, optimality: Optimality) -> tuple["Elastic", Tensor]:
        """Raise the caps where the steps have settled on a broken limit. Say where they cannot."""
        stuck = self.broken(trial) & (optimality.imbalance <= _SETTLED)
        level = (self.level * _GROWTH).clamp_max(_LAST_LEVEL).where(stuck, self.level)
        return replace(self, level=level), stuck & (self.level >= _LAST_LEVEL)
