"""How the shipped models are made."""

import torch

from convexgraph.data import Layout, Recording
from convexgraph.nn import ICGRNN
from convexgraph.plants import Heat, excite
from convexgraph.storage import PathLike
from convexgraph.training.loop import FitResult, fit

HEAT_STEPS = 50_000
_RUN_STEPS = 100
_BOUNDS = (0.0, 50.0)


def simulate_heat(sizes: int, runs: int, generator: torch.Generator) -> list[Recording]:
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
        recordings.append(Recording(layout, Heat(layout).rollout(controls), controls))
    return recordings


def train_heat(
    *, steps: int = HEAT_STEPS, seed: int = 0, checkpoint: PathLike | None = None
) -> FitResult:
    """Train a model of the heat plant. The defaults give `pretrained("heat")`."""
    generator = torch.Generator().manual_seed(seed)
    validation = simulate_heat(20, 4, generator)
    data = simulate_heat(min(400, 4 + steps // 10), 16, generator)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = ICGRNN(slope=0.99)
    return fit(
        model,
        data,
        validation=validation,
        steps=steps,
        horizon=20,
        seed=seed,
        checkpoint=checkpoint,
    )
