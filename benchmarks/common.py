"""The problems, models and helpers that the benchmarks share."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

import convexgraph as cg
from convexgraph.training.recipes import RECIPES, train

BOUNDS = (0.0, 50.0)
EFFORT = {"Tracking": 2.5e-8, "Shortfall": 1e-3}
MODELS = ("heat", "briefly trained")
# Results, and what takes minutes to make. Git ignores it.
OUTPUT = Path(__file__).parents[1] / "build" / "benchmarks"


@dataclass(frozen=True)
class Case:
    """One control problem. `goal` is "Tracking" or "Shortfall"."""

    goal: str
    layout: cg.Layout
    past: cg.History
    reference: Tensor

    def layer(self, model: cg.ICGRNN, **settings: Any) -> cg.MPCLayer:
        cost = getattr(cg, self.goal)() + cg.Effort(EFFORT[self.goal])
        horizon = self.reference.shape[-2]
        return cg.MPCLayer(model, cost, horizon=horizon, bounds=BOUNDS, **settings)

    @property
    def arguments(self) -> tuple[cg.Layout, cg.History, Tensor]:
        return self.layout, self.past, self.reference


def draw_case(
    goal: str,
    seed: int,
    sensors: int = 50,
    heaters: int = 50,
    horizon: int = 10,
    batch: tuple[int, ...] = (),
    plant: str = "heat",
) -> Case:
    """History and reference from the plant under U(0, 30), each sensor's reference then scaled."""
    draw: dict[str, Any] = {
        "generator": torch.Generator().manual_seed(seed),
        "dtype": torch.float64,
    }
    layout = cg.Layout.random(sensors, heaters, batch=batch, **draw)
    controls = 30 * torch.rand(*batch, 20 + horizon, heaters, **draw)
    states = RECIPES[plant].plant(layout).rollout(controls)
    reference = states[..., 20:, :] * (1 + 0.15 * torch.randn(*batch, 1, sensors, **draw))
    if goal == "Shortfall":
        reference = torch.full_like(reference, 0.2)
    return Case(goal, layout, cg.History(states[..., 16:20, :], controls[..., 16:20, :]), reference)


@cache
def frozen_model(name: str) -> cg.ICGRNN:
    """A shipped model, or a heat model of 6,000 steps, whose units cross their kinks more."""
    if name != MODELS[1]:
        return cg.pretrained(name).requires_grad_(False)
    path = OUTPUT / "briefly-trained.safetensors"
    if not path.exists():
        OUTPUT.mkdir(parents=True, exist_ok=True)
        cg.save(train("heat", steps=6000).model, path)
    return cg.load(path).requires_grad_(False)


def timed(function: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The median time of `function` in seconds, and its last result."""
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - began)
    return median(seconds), result


def print_table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    header = list(header)
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
