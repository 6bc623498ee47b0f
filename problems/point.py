"""A primal-dual point of a control problem."""

from dataclasses import dataclass

import torch
from torch import Tensor

from convexgraph.problems.batched import Rows
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.dynamics import Derivatives

# A unit whose input is this near to zero is on its kink. Units are normalised, so it is relative.
ON_KINK = 1e-11
# A plan that was rounded to float32 leaves its held units about this near.
NEAR_KINK = 1e-6


@dataclass(frozen=True, eq=False)
class Point(Rows):
    """The variables, what the model makes of them, and multipliers.

    Attributes:
        values: each hinge's c.
        inputs: each unit's input.
        above: the side of its kink that each unit counts as being on.
        hinges: the hinges' multipliers, each between 0 and its cap.
        kinks: the multiplier of each unit's input; 0 unless the unit is held on its kink.
        bounds: the bounds' multipliers: positive at an upper bound, negative at a lower one.
    """

    variables: Tensor
    states: Tensor
    values: Tensor
    cost: Tensor
    inputs: Tensor
    above: Tensor
    hinges: Tensor
    kinks: Tensor
    bounds: Tensor

    @classmethod
    def at(cls, problem: ControlProblem, controls: Tensor) -> "Point":
        """The point at `controls`, with the multipliers that hold where no row is active."""
        variables = problem.complete(controls)
        states, inputs = problem.dynamics.evaluate(controls)
        values = hinges = problem.hinges.values(states, variables)
        cost = problem.smooth_cost(states, variables)
        if values.shape[1]:
            cost, hinges = cost + problem.hinges.cost(values), problem.hinges.slopes(values)
        if problem.peaks.shape[1]:
            totals = problem.totals(controls)
            highest = totals == totals.amax(2, keepdim=True)
            shares = (highest * (problem.peaks / highest.sum(2)).unsqueeze(2)).flatten(1)
            hinges[:, -shares.shape[1] :] = shares
        kinks, bounds = torch.zeros_like(inputs), torch.zeros_like(variables)
        return cls(variables, states, values, cost, inputs, inputs > 0, hinges, kinks, bounds)

    def piece(self, problem: ControlProblem) -> Derivatives:
        """The derivatives of the dynamics here."""
        return problem.dynamics.near(problem.controls(self.variables), self.inputs, self.above)

    @property
    def held(self) -> Tensor | None:
        """`kinks`, or None if no unit is held."""
        return self.kinks if self.kinks.count_nonzero() else None

    def across(self, units: Tensor) -> Tensor:
        """For these `units`, the sign of a change in the input that leads across the kink."""
        return 1 - 2 * self.above.gather(1, units).to(self.inputs.dtype)
