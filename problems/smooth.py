"""The terms of a cost that have second derivatives everywhere."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from convexgraph.nn.operators import TensorMap
from convexgraph.problems.batched import delayed, diagonal, right_product
from convexgraph.problems.opaque import RowFunction, dense_hessian, gradients, recording


@dataclass(frozen=True, eq=False)
class Squares:
    """Σ weight · (values - target)², for all terms of one kind, `(batch, terms, size)`."""

    weight: Tensor
    target: Tensor

    def value(self, values: Tensor) -> Tensor:
        return (self.weight * (values.unsqueeze(1) - self.target).square()).sum((1, 2))

    def slope(self, values: Tensor) -> Tensor:
        return 2 * (self.weight * (values.unsqueeze(1) - self.target)).sum(1)

    @cached_property
    def curvature(self) -> Tensor:
        """The diagonal of the Hessian, `(batch, size)`."""
        return 2 * self.weight.sum(1)

    def __bool__(self) -> bool:
        return self.weight.shape[1] > 0

    def map(self, function: TensorMap) -> "Squares":
        return Squares(function(self.weight, 2), function(self.target, 2))


@dataclass(frozen=True, eq=False)
class Smooth:
    """Squares of the readings, of the controls and of their changes, a price, and users' terms.

    Attributes:
        slew: its values are `changes`, so its target in the first step is the control before it.
        price: `(batch, steps · m)`, or None.
        total: the same for the readings.
        actuators: m.
    """

    tracking: Squares
    effort: Squares
    slew: Squares
    price: Tensor | None
    total: Tensor | None
    customs: tuple[RowFunction, ...]
    actuators: int

    @property
    def linear(self) -> bool:
        """Whether it has a term without curvature, which can make the cost negative."""
        return self.price is not None or self.total is not None

    def changes(self, controls: Tensor) -> Tensor:
        """Each control less the one a step earlier; in the first step, the control itself."""
        return controls - delayed(controls, self.actuators)

    def value(self, states: Tensor, controls: Tensor) -> Tensor:
        total = self.tracking.value(states) + self.effort.value(controls)
        if self.slew:
            total = total + self.slew.value(self.changes(controls))
        if self.price is not None:
            total = total + (self.price * controls).sum(1)
        if self.total is not None:
            total = total + (self.total * states).sum(1)
        return total + self._own(states, controls) if self.customs else total

    def slopes(self, states: Tensor, controls: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients in readings and in controls, and the size of the terms of the latter."""
        on_states, parts = self.tracking.slope(states), [self.effort.slope(controls)]
        if self.slew:
            slope = self.slew.slope(self.changes(controls))
            parts += [slope, -delayed(slope, -self.actuators)]
        if self.price is not None:
            parts.append(self.price)
        if self.total is not None:
            on_states = on_states + self.total
        if self.customs:
            with recording(states, controls) as leaves:
                own = gradients(self._own(*leaves), *leaves)
            on_states, parts = on_states + own[0], [*parts, own[1]]
        sizes = [part.abs() for part in parts]
        return on_states, sum(parts[1:], parts[0]), sum(sizes[1:], sizes[0])

    @property
    def slew_diagonal(self) -> Tensor:
        """The diagonal of the slew's Hessian."""
        return self.slew.curvature + delayed(self.slew.curvature, -self.actuators)

    def slew_product(self, step: Tensor) -> Tensor:
        """That Hessian times `step`."""
        forces = self.slew.curvature * self.changes(step)
        return forces - delayed(forces, -self.actuators)

    def coupling(self, states: Tensor, controls: Tensor, jacobian: Tensor) -> Tensor | None:
        """The Hessian of the slew and of users' terms, if the readings follow `jacobian`."""
        if not (self.slew or self.customs):
            return None
        hessian = controls.new_zeros(*controls.shape, controls.shape[1])
        if self.slew:
            stiffness, m = self.slew.curvature, self.actuators
            diagonal(hessian).add_(self.slew_diagonal)
            for offset in (m, -m):
                hessian.diagonal(offset, 1, 2).sub_(stiffness[:, m:])
        if self.customs:
            with recording(torch.zeros_like(controls)) as (step,):
                moved = states.clone() + right_product(jacobian.clone(), step)
                own = dense_hessian(self._own(moved, controls.clone() + step), step)
            hessian += own
        return hessian

    def map(self, function: TensorMap) -> "Smooth":
        return replace(
            self,
            tracking=self.tracking.map(function),
            effort=self.effort.map(function),
            slew=self.slew.map(function),
            price=None if self.price is None else function(self.price, 1),
            total=None if self.total is None else function(self.total, 1),
            customs=tuple(custom.map(function) for custom in self.customs),
        )

    def _own(self, states: Tensor, controls: Tensor) -> Tensor:
        return torch.cat([custom(states, controls) for custom in self.customs], dim=1).sum(1)
