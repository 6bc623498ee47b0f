"""What a local problem promised for its step, to hold the true outcome against."""

from dataclasses import dataclass

from torch import Tensor

from convexgraph.problems.control import ControlProblem
from convexgraph.problems.local import Local
from convexgraph.problems.optimality import Optimality
from convexgraph.problems.point import Point
from convexgraph.solvers.elastic import Elastic

_COST_ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class Forecast:
    """Merits at the prices of `elastic`.

    Attributes:
        best: that of the best point so far.
        expected: that which the local problem gave its step.
        rounding: a difference of merits that means nothing.
    """

    elastic: Elastic
    best: Tensor
    expected: Tensor
    rounding: Tensor

    @classmethod
    def of(
        cls,
        problem: ControlProblem,
        local: Local,
        elastic: Elastic,
        optimality: Optimality,
        points: tuple[Point, Point],
        best: tuple[Tensor, Tensor],
    ) -> "Forecast":
        """For the step between two `points`, given the cost and hinge values of the `best` one."""
        (point, trial), hinges = points, problem.hinges
        elastic = elastic.reprice(trial) if hinges.limited else elastic
        step, count, least = trial.variables - point.variables, len(hinges), elastic.merit(*best)
        values = local.offsets + local.moves(step)
        crossing = (local.caps * (values.relu() - local.offsets.relu()))[:, count:].sum(1)
        cost = point.cost + ((local.gradient + local.bend(step) / 2) * step).sum(1) + crossing
        size = least.abs() + optimality.forces.amax(1)
        if count:
            cost = cost + hinges.cost(values[:, :count]) - hinges.cost(point.values)
            prices = (hinges.prices + elastic.prices).where(~hinges.squared, trial.hinges)
            size = size + (prices * optimality.sizes).sum(1)
        return cls(elastic, least, elastic.merit(cost, values[:, :count]), _COST_ROUNDING * size)

    def outcome(self, trial: Point) -> tuple[Tensor, Tensor]:
        """How far the merit of `trial` is below the best, and how far above the expected one."""
        merit = self.elastic.merit(trial.cost, trial.values)
        return self.best - merit, merit - self.expected
