"""One draw of a row, and the referee who tells a peer when it may stop."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import convexgraph as cg
from benchmarks.common import BOUNDS, MODELS, draw_case, frozen_model
from benchmarks.speed import formulas
from benchmarks.speed.formulas import LIMIT_TOLERANCE, TORCH
from benchmarks.speed.rows import Row
from convexgraph.nn import Rollout
from convexgraph.training.recipes import RECIPES

ACCURACY = 1e-6
_RUN_IN = 10


@dataclass(frozen=True, eq=False)
class Task:
    """A control problem.

    Attributes:
        data: the "reference", the "last" controls `(..., 1, m)`, and the row's limit by name.
        start: the warm start, or the middle of the bounds.
        cotangent: the direction of the controls whose gradient is taken.
    """

    row: Row
    model: Any
    layout: cg.Layout | None
    past: cg.History
    data: dict[str, Tensor]
    start: Tensor
    cotangent: Tensor

    @property
    def arguments(self) -> tuple[cg.Layout | None, cg.History, Tensor]:
        return self.layout, self.past, self.data["reference"]

    def layer(self, **settings: Any) -> cg.MPCLayer:
        cost = sum(
            cg.Effort(weight, target) if name == "Effort" else getattr(cg, name)(weight)
            for name, weight, target in self.row.terms
        )
        limit = {self.row.limit: self.data[self.row.limit]} if self.row.limit else {}
        steps = self.start.shape[-2]
        return cg.MPCLayer(self.model, cost, horizon=steps, bounds=BOUNDS, **limit, **settings)

    def rollout(self) -> Rollout:
        return self.model.condition(self.layout, self.past)

    def live(self) -> tuple["Task", Tensor]:
        """The task with a leaf for its gradient: the heaters' positions, or a QP's reference."""
        if self.layout is None:
            leaf = self.data["reference"].clone().requires_grad_(self.row.gradient)
            return replace(self, data=self.data | {"reference": leaf}), leaf
        leaf = self.layout.actuators.clone().requires_grad_(self.row.gradient)
        return replace(self, layout=cg.Layout(self.layout.sensors, leaf)), leaf

    def pull(self, controls: Tensor, leaf: Tensor) -> Tensor:
        """The gradient. The graph is kept, since peers condition the model only once."""
        cotangent = self.cotangent.view(controls.shape)
        return torch.autograd.grad(controls, leaf, cotangent, retain_graph=True)[0]

    def cost(self, states: Tensor, controls: Tensor) -> Tensor:
        return formulas.cost(self.row.terms, TORCH, states, controls, self.data)

    def rows(self) -> dict[str, Tensor]:
        """`data` with exactly one batch axis."""
        return {name: part.reshape(-1, *part.shape[-2:]) for name, part in self.data.items()}


@torch.no_grad()
def draw_task(row: Row, seed: int) -> Task:
    """A floor or a ceiling lies 3 % from the readings under controls of 15, so it can be met."""
    model, plant = frozen_model(row.model), "heat" if row.model in MODELS else row.model
    goal = "Shortfall" if row.terms[0].name == "Shortfall" else "Tracking"
    steps = row.horizon + _RUN_IN * row.warm
    case = draw_case(goal, seed, row.nodes, row.nodes, steps, row.batch, plant)
    start = torch.full((*row.batch, row.horizon, row.nodes), BOUNDS[1] / 2, dtype=torch.float64)
    data = {"reference": case.reference, "last": case.past.controls[..., -1:, :]}
    if row.limit:
        planted = model(case.layout, case.past, torch.full_like(start, 15.0))
        data[row.limit] = {
            "floor": planted - 0.03 * planted.abs(),
            "ceiling": planted + 0.03 * planted.abs(),
            "budget": torch.full_like(start[..., :1], 12.0 * row.nodes),
            "rate": torch.full_like(start, 3.0),
        }[row.limit]
    generator = torch.Generator().manual_seed(seed)
    cotangent = torch.randn(start.shape, generator=generator, dtype=torch.float64)
    task = Task(row, model, case.layout, case.past, data, start, cotangent)
    if row.warm:
        return _after_run_in(task, RECIPES[plant].plant(case.layout))
    return _linearised(task) if row.linearised else task


def _after_run_in(task: Task, plant: cg.plants.Plate) -> Task:
    reference = task.data["reference"]
    run = cg.closed_loop(task.layer(), plant, reference, steps=_RUN_IN, correction=0.0)
    data = {"reference": reference[_RUN_IN:], "last": run.controls[-1:]}
    past = cg.History(run.states[-4:], run.controls[-4:])
    return replace(task, past=past, data=data, start=run.plans[-1].shifted())


def _linearised(task: Task) -> Task:
    """The QP as one step of a `LinearModel`, whose B is the Jacobian."""
    jacobian, states = tangent(task.rollout(), task.start)
    start, cotangent, error = (
        series.flatten(-2).unsqueeze(-2)
        for series in (task.start, task.cotangent, task.data["reference"] - states)
    )
    rest = torch.zeros_like(start)
    model = cg.LinearModel(jacobian.new_zeros(2 * jacobian.shape[-2:-1]), jacobian)
    data = {"reference": error + start @ jacobian.mT, "last": rest}
    return Task(task.row, model, None, cg.History(rest, rest), data, start, cotangent)


def select(rollout: Rollout, rows: Any) -> Rollout:
    """Some problems of a batch."""
    return rollout.map(lambda tensor, rank: tensor[rows] if tensor.ndim > rank else tensor)


def tangent(function: Callable[[Tensor], Tensor], at: Tensor) -> tuple[Tensor, Tensor]:
    """The Jacobian in the last two axes, flattened, of each problem in a batch; and the value."""

    def moved(shift: Tensor) -> tuple[Tensor, Tensor]:
        value = function(at + shift.view(at.shape[-2:]))
        return value.flatten(-2), value

    return torch.func.jacfwd(moved, has_aux=True)(at.new_zeros(at.shape[-2:].numel()))


class Referee:
    """Keeps each problem's best controls, and says when all are accurate or the time is up.

    Args:
        best: the least known cost of each problem.
    """

    def __init__(self, task: Task, best: Tensor, seconds: float = math.inf) -> None:
        self.best = best.flatten()
        self.target = self.best + ACCURACY * self.best.abs()
        self.controls = task.start.reshape(-1, *task.start.shape[-2:]).clone()
        self.costs = torch.full_like(self.target, math.inf)
        self._began, self._allowed = time.perf_counter(), seconds

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock for work that a peer does only to be refereed."""
        seconds = self.seconds
        try:
            yield
        finally:
            self._began = time.perf_counter() - seconds

    @torch.no_grad()
    def offer(
        self, controls: Tensor, costs: Tensor, violation: Any = 0.0, rows: Any = slice(None)
    ) -> None:
        """Note an iterate of the problems `rows`."""
        better = (costs < self.costs[rows]) & (violation <= LIMIT_TOLERANCE)
        self.costs[rows] = costs.where(better, self.costs[rows])
        self.controls[rows] = controls.where(better.view(-1, 1, 1), self.controls[rows])

    @property
    def open(self) -> Tensor:
        """Which problems are not yet accurate."""
        return self.costs > self.target

    @property
    def late(self) -> bool:
        return self.seconds > self._allowed

    @property
    def over(self) -> bool:
        return self.late or not self.open.any()


# The timed part of a contestant. It returns the controls, and the gradient if the row has one.
Solve = Callable[[Referee], tuple[Tensor, Tensor | None]]


class NotApplicableError(Exception):
    """The peer cannot state this problem."""
