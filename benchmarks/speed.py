"""Cold solves at 50 sensors, 50 heaters and horizon 10, against gradient-based MPC.

Our time is the whole call of the layer, at default settings. A baseline's leaves out
`model.condition`. L-BFGS-B gets the better of one thread and all, and is told when to stop.
"""

from functools import partial
from statistics import median

import torch

import convexgraph as cg
from benchmarks.baselines import PAPER_ADAM, lbfgsb, objective, paper_adam
from benchmarks.common import EFFORT, MODELS, Case, draw_case, frozen_model, print_table, timed

LAYOUTS = 7
ACCURACY = 1e-6
RESTARTS = 4


def report(seed: int) -> None:
    for name in MODELS:
        for goal in EFFORT:
            runs = [_race(frozen_model(name), draw_case(goal, seed + i)) for i in range(LAYOUTS)]
            print(f"\n{goal}, {name} model: medians over {LAYOUTS} layouts")
            header = [
                "Method",
                "Time",
                "Over newton",
                "Cost above the best",
                "Worst",
                "Within 1e-6",
            ]
            print_table(header, (_row(method, runs) for method in runs[0]))


def _row(method: str, runs: list[dict[str, tuple[float, float]]]) -> list[str]:
    seconds, gaps = zip(*(run[method] for run in runs), strict=True)
    ratios = [run[method][0] / run["newton"][0] for run in runs]
    return [
        method,
        f"{1e3 * median(seconds):,.1f} ms",
        f"{median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})",
        f"{median(gaps):.0e}",
        f"{max(gaps):.0e}",
        f"{sum(gap <= ACCURACY for gap in gaps)} of {len(gaps)}",
    ]


def _race(model: cg.ICGRNN, case: Case) -> dict[str, tuple[float, float]]:
    """Each method's time, and how far its cost is above the least that any method found."""
    cost, start = objective(model, case)
    newton, cone = case.layer(model), case.layer(model, solver="cone")
    loose = case.layer(model, solver=cg.Newton(tolerance=1e-5))

    def solve(layer: cg.MPCLayer, warm_start: torch.Tensor | None = None) -> float:
        return float(layer(*case.arguments, warm_start=warm_start).cost)

    steps, lr = PAPER_ADAM[case.goal]
    solve(cone)
    results = {
        "cone": timed(lambda: solve(cone)),
        f"Adam, {steps:,} steps": timed(lambda: paper_adam(cost, start, steps, lr)),
    }
    starts = 50 * torch.rand(RESTARTS, *start.shape, generator=torch.Generator().manual_seed(0))
    found = [solve(newton), lbfgsb(cost, start), *(solve(newton, other) for other in starts)]
    best = min(*found, *(value for _, value in results.values()))

    # The two take turns, so that a change in the machine's speed reaches both.
    threads = torch.get_num_threads()
    ours, theirs = {newton: [], loose: []}, {1: [], threads: []}
    for _ in range(5):
        for layer, runs in ours.items():
            runs += [timed(partial(solve, layer)) for _ in range(5)]
        for count, runs in theirs.items():
            torch.set_num_threads(count)
            runs.append(timed(lambda: lbfgsb(cost, start, best * (1 + ACCURACY))))
    results["L-BFGS-B"] = min(median(runs) for runs in theirs.values())
    results = {
        "newton": median(ours[newton]),
        "newton, tolerance 1e-5": median(ours[loose]),
    } | results
    return {name: (seconds, value / best - 1) for name, (seconds, value) in results.items()}
