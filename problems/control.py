"""The control problem, as flat float64 tensors with one batch axis."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from convexgraph.nn.operators import TensorMap
from convexgraph.nn.pieces import Units
from convexgraph.nn.rollout import Rollout


@dataclass(frozen=True, eq=False)
class Penalty:
    """The weights and targets of all terms of one kind, `(batch, terms, size)`."""

    weight: Tensor
    target: Tensor

    def squares(self, values: Tensor) -> Tensor:
        """Σ weight · (values - target)², `(batch,)`."""
        return (self.weight * (values.unsqueeze(1) - self.target).square()).sum((1, 2))

    def slope(self, values: Tensor) -> Tensor:
        """The gradient of `squares`, `(batch, size)`."""
        return 2 * (self.weight * (values.unsqueeze(1) - self.target)).sum(1)

    @cached_property
    def curvature(self) -> Tensor:
        """The diagonal of its Hessian, `(batch, size)`."""
        return 2 * self.weight.sum(1)


@dataclass(frozen=True, eq=False)
class ControlProblem:
    """Minimise Σ w(x - r)² + Σ w(r - x)₊ + Σ w(u - t)² over lower ≤ u ≤ upper, with x = rollout(u).

    Controls u are `(batch, steps · m)` and readings x are `(batch, steps · n)`. Each entry of
    `shortfall` is a hinge; anything about hinges is `(batch, terms · steps · n)`.

    Attributes:
        rollout: its tensors have one batch axis, or none where all rows share them.
        scale: the size of a large change in each control.
        centre: where a solve without a warm start begins.
    """

    rollout: Rollout
    steps: int
    tracking: Penalty
    shortfall: Penalty
    effort: Penalty
    lower: Tensor
    upper: Tensor
    scale: Tensor
    centre: Tensor

    def __len__(self) -> int:
        return len(self.lower)

    @cached_property
    def units(self) -> Units:
        return Units(self.rollout, self.steps)

    @property
    def hinge_weights(self) -> Tensor:
        return self.shortfall.weight.flatten(1)

    def hinges(self, states: Tensor) -> Tensor:
        """Each hinge's argument r - x."""
        return (self.shortfall.target - states.unsqueeze(1)).flatten(1)

    def smooth_cost(self, states: Tensor, controls: Tensor) -> Tensor:
        """The cost without its hinges, `(batch,)`."""
        return self.tracking.squares(states) + self.effort.squares(controls)

    def cost(self, states: Tensor, controls: Tensor) -> Tensor:
        """The cost, `(batch,)`."""
        hinges = (self.hinge_weights * self.hinges(states).relu()).sum(1)
        return self.smooth_cost(states, controls) + hinges

    def state_force(self, states: Tensor, multipliers: Tensor) -> Tensor:
        """The Lagrangian's gradient in the readings, given the hinges' multipliers."""
        return self.tracking.slope(states) - multipliers.view(self.shortfall.weight.shape).sum(1)

    def select(self, rows: Tensor | slice) -> "ControlProblem":
        """The problem of some rows."""
        return self.map(lambda tensor, rank: tensor[rows] if tensor.ndim > rank else tensor)

    def map(self, function: TensorMap) -> "ControlProblem":
        """The same problem with `function` applied to each of its tensors, in a fixed order."""
        tracking, shortfall, effort = (
            Penalty(function(penalty.weight, 2), function(penalty.target, 2))
            for penalty in (self.tracking, self.shortfall, self.effort)
        )
        vectors = [function(t, 1) for t in (self.lower, self.upper, self.scale, self.centre)]
        rollout = self.rollout.map(function)
        return ControlProblem(rollout, self.steps, tracking, shortfall, effort, *vectors)
