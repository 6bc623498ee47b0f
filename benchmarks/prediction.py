"""The shipped models' prediction error on unseen layouts with 20 to 80 sensors and heaters."""

from statistics import median

import torch

import convexgraph as cg
from benchmarks.common import BOUNDS, frozen_model, print_table
from convexgraph.training.recipes import RECIPES

LAYOUTS = 20
RUN_IN = 20


def report(seed: int) -> None:
    print(f"\nRMS error over the readings' standard deviation: median (worst) of {LAYOUTS} layouts")
    rows = (_row(name, signal, seed) for name in RECIPES for signal in cg.plants.SIGNALS)
    print_table(["Model", "Controls", "10 steps", "100 steps"], rows)


def _row(name: str, signal: str, seed: int) -> list[str]:
    model, errors = frozen_model(name), {10: [], 100: []}
    for index in range(LAYOUTS):
        generator = torch.Generator().manual_seed(seed + index)
        sensors, heaters = torch.randint(20, 81, (2,), generator=generator).tolist()
        layout = cg.Layout.random(sensors, heaters, generator=generator)
        steps = RUN_IN + model.window + 100
        controls = cg.plants.excite(4, steps, heaters, BOUNDS, signal=signal, generator=generator)
        states = RECIPES[name].plant(layout).rollout(controls)
        run = cg.Recording(layout, states[:, RUN_IN:], controls[:, RUN_IN:])
        for horizon, found in errors.items():
            found.append(cg.prediction_error(model, run, horizon))
    return [name, signal, *(f"{median(found):.2%} ({max(found):.2%})" for found in errors.values())]
