"""Forward and "kkt" backward on an 8-nearest graph, at 200 sensors and at ten times as many.

The model is a sparse `ICGRNN`, trained briefly on the heat plant at the smaller size. References
are its own readings under controls from U(0, 30), each sensor's then scaled by 1 + 0.15 N(0, 1).
"""

import resource
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from statistics import median

import torch

import convexgraph as cg
from benchmarks.common import BOUNDS, EFFORT, OUTPUT, Case, print_table, timed
from convexgraph.problems import assembly
from convexgraph.seeding import seeded

DRAWS = 3
MODEL = OUTPUT / "sparse.safetensors"
# Sensors, and whether Newton-CG is forced. There are a quarter as many heaters.
RUNS = ((200, False), (200, True), (2000, False))


def report(seed: int) -> None:
    if not MODEL.exists():
        _train()
    rows = []
    for goal in EFFORT:
        found = []
        for run in RUNS:
            # A process of its own, whose peak memory is this run's if it passes the parent's.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                found.append(pool.submit(_measure, goal, seed, *run).result())
        for (sensors, forced), (seconds, memory, residual) in zip(RUNS, found, strict=True):
            method = "Newton-CG, forced" if forced else "default"
            peak = f"{memory:.2f} GB" if sensors == RUNS[-1][0] else "-"
            figures = [f"{seconds:.2f} s", f"{found[-1][0] / seconds:.1f}x", peak]
            rows.append([goal, f"{sensors} x {sensors // 4}", method, *figures, f"{residual:.0e}"])
    header = [
        "Cost",
        "Size",
        "Method",
        "Time",
        "Largest over this",
        "Peak memory",
        "Worst residual",
    ]
    print_table(header, rows)


def _train() -> None:
    with seeded(0):
        layout = replace(cg.Layout.random(200, 50, batch=(32,)), neighbours=8)
        controls = cg.plants.excite(32, 60, 50, BOUNDS)
        model = cg.ICGRNN(sparse=True, slope=0.99)
    data = cg.Recording(layout, cg.plants.Heat(layout).rollout(controls), controls)
    OUTPUT.mkdir(parents=True, exist_ok=True)
    cg.save(cg.fit(model, data, steps=600, horizon=10, batch_size=4).model, MODEL)


def _measure(goal: str, seed: int, sensors: int, forced: bool) -> tuple[float, float, float]:
    """The median time, the peak memory in GB, and the worst residual."""
    model = cg.load(MODEL).requires_grad_(False)
    torch.manual_seed(seed)

    def solve(case: Case) -> float:
        heaters = case.layout.actuators.requires_grad_()
        plan = case.layer(model, gradient="kkt")(*case.arguments)
        torch.autograd.grad(plan.controls, heaters, torch.randn_like(plan.controls))
        return float(plan.residual)

    # One small problem on each path loads the kernels.
    for entries in (assembly.DENSE_ENTRIES, 0)[:: 1 if forced else -1]:
        assembly.DENSE_ENTRIES = entries
        solve(_draw(model, goal, seed, 40))
    cases = (_draw(model, goal, seed + index, sensors) for index in range(DRAWS))
    seconds, residuals = zip(*(timed(lambda c=case: solve(c)) for case in cases), strict=True)
    return median(seconds), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, max(residuals)


def _draw(model: cg.ICGRNN, goal: str, seed: int, sensors: int) -> Case:
    with seeded(seed):
        layout = replace(cg.Layout.random(sensors, sensors // 4, dtype=torch.float64), neighbours=8)
        controls = 30 * torch.rand(14, sensors // 4, dtype=torch.float64)
        past = cg.History(model(layout, cg.History.rest(layout), controls[:4]), controls[:4])
        reference = model(layout, past, controls[4:]) * (1 + 0.15 * torch.randn(sensors))
    return Case(goal, layout, past, reference if goal == "Tracking" else 0 * reference + 0.2)
