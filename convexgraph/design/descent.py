"""Projected Adam on the design, from one start."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convexgraph.design.objective import Objective
from convexgraph.layers import Plan, SolveError

_BETAS = (0.8, 0.99)


@dataclass(frozen=True)
class Settings:
    """What all starts share; see `optimize_design`."""

    steps: int
    lr: float
    check_every: int | None
    seed: int


class Visit(NamedTuple):
    """A design that has a plan. `disagreement` is NaN if it was not checked."""

    loss: float
    values: dict[str, Tensor]
    layout: Any
    plan: Plan
    disagreement: float


class Descent:
    """The state of one start. It holds nothing of the user's, so it can go on in another process.

    Args:
        start: a point of the unit box.
        given: the variables are there already, and a design with no plan is an error.
    """

    def __init__(self, start: Tensor, settings: Settings, *, given: bool = False) -> None:
        self._place, self._safe = start.clone(), start
        self._settings, self._given = settings, given
        self._optimizer = torch.optim.Adam([self._place], settings.lr, _BETAS)
        self._plan: Plan | None = None
        self._step, self._visits, self._slope = 0, 0, 0.0

    @property
    def remaining(self) -> int:
        """The number of designs that are still to be tried."""
        return self._settings.steps + 1 - self._step

    def advance(self, objective: Objective, count: int) -> Iterator[Visit]:
        """Try up to `count` designs, and yield those that have a plan."""
        for _ in range(count):
            if self.remaining and (visit := self._try(objective)):
                yield visit

    def _try(self, objective: Objective) -> Visit | None:
        variables, settings, step = objective.variables, self._settings, self._step
        untouched, self._step = self._given and not step, step + 1
        if not untouched:
            variables.write(self._place)
        try:
            value, plan = objective.evaluate(self._plan)
        except SolveError:
            if untouched:
                raise
            if self._plan is None:
                self._step = settings.steps + 1
            self._place.lerp_(self._safe, 0.5)
            return None
        if untouched:
            variables.check_read_anew(value, objective.evaluate(plan)[0])
        gradient = variables.gradient(value)
        if not (value + gradient.sum()).isfinite():
            raise FloatingPointError(f"the loss or its gradient is not finite at step {step}")
        self._plan, self._safe, disagreement = plan.detached(), self._place.clone(), math.nan
        if settings.check_every and self._visits % settings.check_every == 0:
            disagreement = objective.disagreement(self._plan, settings.seed + step)
        self._visits += 1
        self._move(gradient, settings.lr * (1 + math.cos(math.pi * step / settings.steps)) / 2)
        layout = variables.layout and variables.layout.detached()
        return Visit(value.item(), variables.values(), layout, self._plan, disagreement)

    def _move(self, gradient: Tensor, lr: float) -> None:
        # Adam's epsilon is absolute, so the first slope sets the unit, and the loss's has no say.
        self._slope = self._slope or gradient.abs().max().item()
        self._place.grad = gradient / (self._slope or 1.0)
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()
        self._place.clamp_(0, 1)
