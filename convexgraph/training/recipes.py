"""How the shipped models are made."""

from dataclasses import dataclass
from typing import Any

import torch

from convexgraph.data import Layout, Recording
from convexgraph.files import PathLike
from convexgraph.nn import ICGRNN
from convexgraph.plants import Heat, Joule, Plate, Radiating, excite
from convexgraph.seeding import seeded
from convexgraph.training.loop import FitResult, fit_network

_RUN_STEPS = 100
_BOUNDS = (0.0, 50.0)


@dataclass(frozen=True)
class Recipe:
    """A plant, the arguments of its `ICGRNN`, and the steps and horizon of its training."""

    plant: type[Plate]
    model: dict[str, Any]
    steps: int
    horizon: int


RECIPES = {
    "heat": Recipe(Heat, {"slope": 0.99}, 50_000, 20),
    "joule": Recipe(Joule, {"slope": 0.99, "smooth": True, "source_width": 4}, 50_000, 12),
    "radiating": Recipe(Radiating, {"slope": 0.9, "concave": True}, 50_000, 12),
    "heat-grnn": Recipe(Heat, {"slope": 0.99, "constraint": "none"}, 50_000, 20),
}


def simulate(
    plant: type[Plate], sizes: int, runs: int, generator: torch.Generator
) -> list[Recording]:
    """For each of `sizes` random pairs of node counts, `runs` runs from rest on new layouts.

    Four counts in five are drawn from 20 to 80, and the others from 1 to 19.
    """
    usual = torch.randint(20, 81, (sizes, 2), generator=generator)
    few = torch.randint(1, 20, (sizes, 2), generator=generator)
    counts = torch.where(torch.rand(sizes, 2, generator=generator) < 0.8, usual, few)
    recordings = []
    for sensors, actuators in counts.tolist():
        layout = Layout.random(sensors, actuators, batch=(runs,), generator=generator)
        controls = excite(runs, _RUN_STEPS, actuators, _BOUNDS, generator=generator)
        controls[:, :4] = 0
        recordings.append(Recording(layout, plant(layout).rollout(controls), controls))
    return recordings


def train(
    name: str, *, steps: int | None = None, seed: int = 0, checkpoint: PathLike | None = None
) -> FitResult:
    """Train a model of a plant. The defaults give `pretrained(name)`."""
    recipe = RECIPES[name]
    steps = recipe.steps if steps is None else steps
    generator = torch.Generator().manual_seed(seed)
    validation = simulate(recipe.plant, 20, 4, generator)
    data = simulate(recipe.plant, min(400, 4 + steps // 10), 16, generator)
    with seeded(seed):
        model = ICGRNN(**recipe.model)
    return fit_network(
        model,
        data,
        validation=validation,
        steps=steps,
        horizon=recipe.horizon,
        seed=seed,
        checkpoint=checkpoint,
    )
