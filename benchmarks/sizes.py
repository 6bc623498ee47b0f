"""The layer's time at other sizes and in batches, with the gradient in the heaters' positions."""

from collections.abc import Iterator
from statistics import median

import torch

import convexgraph as cg
from benchmarks.common import EFFORT, Case, draw_case, frozen_model, print_table, timed

LAYOUTS = 5
SIZES = [
    (2, 2, 10, ()),
    (10, 10, 10, ()),
    (10, 10, 10, (128,)),
    (50, 50, 10, ()),
    (80, 80, 10, ()),
    (50, 50, 50, ()),
]


def report(seed: int) -> None:
    print(f"\nMilliseconds for the whole batch: medians over {LAYOUTS} draws")
    header = ["Sensors x heaters x horizon", "Batch", "Cost", "Forward"]
    print_table([*header, 'With "kkt" backward', 'With "cone" backward'], _rows(seed))


def _rows(seed: int) -> Iterator[list[str]]:
    for *size, batch in SIZES:
        for goal in EFFORT:
            cases = [draw_case(goal, seed + index, *size, batch) for index in range(LAYOUTS)]
            times = [median(_time(case, path) for case in cases) for path in (None, "kkt", "cone")]
            label = " x ".join(map(str, size))
            yield [label, str(batch[0] if batch else 1), goal, *(f"{1e3 * t:,.0f}" for t in times)]


def _time(case: Case, gradient: str | None) -> float:
    layer = case.layer(frozen_model("heat"), gradient=gradient or "kkt")
    positions = case.layout.actuators.clone().requires_grad_(gradient is not None)

    def run() -> None:
        plan = layer(cg.Layout(case.layout.sensors, positions), case.past, case.reference)
        if gradient:
            torch.autograd.grad(plan.controls[..., 0, :].sum(), positions)

    first, _ = timed(run)
    return timed(run, 5 if first < 0.5 else 1)[0]
