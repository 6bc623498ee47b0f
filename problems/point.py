"""A primal-dual point of a control problem."""

from dataclasses import dataclass

import torch
from torch import Tensor

from convexgraph.problems.batched import Rows
from convexgraph.problems.control import ControlProblem


@dataclass(frozen=True, eq=False)
class Point(Rows):
    """Controls, what the model makes of them, and multipliers.

    Attributes:
        inputs: each unit's input.
        above: the side of its kink that each unit counts as being on.
        hinges: the hinges' multipliers, each between 0 and its weight.
        kinks: the multiplier of each unit's input; 0 unless the unit is held on its kink.
        bounds: the bounds' multipliers: positive at an upper bound, negative at a lower one.
    """

    controls: Tensor
    states: Tensor
    cost: Tensor
    inputs: Tensor
    above: Tensor
    hinges: Tensor
    kinks: Tensor
    bounds: Tensor

    @classmethod
    def at(cls, problem: ControlProblem, controls: Tensor) -> "Point":
        """The point at `controls`, with the multipliers that hold where no row is active."""
        states, inputs = problem.units.evaluate(controls)
        hinges = problem.hinge_weights * (problem.hinges(states) > 0)
        kinks, bounds = torch.zeros_like(inputs), torch.zeros_like(controls)
        cost = problem.cost(states, controls)
        return cls(controls, states, cost, inputs, inputs > 0, hinges, kinks, bounds)

    def across(self, units: Tensor) -> Tensor:
        """For these `units`, the sign of a change in the input that leads across the kink."""
        return 1 - 2 * self.above.gather(1, units).to(self.inputs.dtype)
