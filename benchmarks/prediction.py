"""The shipped model's prediction error on unseen layouts with 20 to 80 sensors and heaters."""

from statistics import median

import torch

import convexgraph as cg
from benchmarks.common import BOUNDS, frozen_model, print_table

LAYOUTS = 20
RUN_IN = 20


def report(seed: int) -> None:
    print(f"\nRMS error over the readings' standard deviation: median (worst) of {LAYOUTS} layouts")
    print_table(["Controls", "10 steps", "100 steps"], (_row(s, seed) for s in cg.plants.SIGNALS))


def _row(signal: str, seed: int) -> list[str]:
    model, errors = frozen_model("heat"), {10: [], 100: []}
    for index in range(LAYOUTS):
        generator = torch.Generator().manual_seed(seed + index)
        sensors, heaters = torch.randint(20, 81, (2,), generator=generator).tolist()
        layout = cg.Layout.random(sensors, heaters, generator=generator)
        steps = RUN_IN + model.window + 100
        controls = cg.plants.excite(4, steps, heaters, BOUNDS, signal=signal, generator=generator)
        states = cg.plants.Heat(layout).rollout(controls)
        run = cg.Recording(layout, states[:, RUN_IN:], controls[:, RUN_IN:])
        for horizon, found in errors.items():
            found.append(cg.prediction_error(model, run, horizon))
    return [signal, *(f"{median(found):.2%} ({max(found):.2%})" for found in errors.values())]
