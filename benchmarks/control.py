"""Closed-loop control beyond the paper's cases: nonlinear plants, and cheaper input."""

from dataclasses import replace
from statistics import median

from benchmarks.common import print_table
from convexgraph.reproduce.cases import ICGRNN, LEAST_INPUT, TRACKING, TRUE, draw_case, spread
from convexgraph.reproduce.control import objective, run, tracking_error

LAYOUTS, STEPS = 10, 25


def report(seed: int) -> None:
    header = ["Plant", "RMS error: mean (range)", "Optimal", "Median time a step"]
    print_table(header, (_row(name, seed) for name in ("radiating", "joule")))
    header = ["Effort's weight", "Cost over the true-plant controller's: mean (range)"]
    print_table(header, (_least_input(price, seed) for price in (1e-4, 1e-5)))


def _least_input(price: float, seed: int) -> list[str]:
    cases = [replace(draw_case(LEAST_INPUT, seed + i, STEPS), price=price) for i in range(LAYOUTS)]
    ratios = [objective(c, run(c, ICGRNN)) / objective(c, run(c, TRUE)) for c in cases]
    return [f"{price:.0e}", spread(ratios, ".4f")]


def _row(name: str, seed: int) -> list[str]:
    cases = [draw_case(TRACKING, seed + index, STEPS, name=name) for index in range(LAYOUTS)]
    episodes = [run(case, ICGRNN) for case in cases]
    solved = sum(bool(plan.ok) for episode in episodes for plan in episode.plans)
    seconds = median(time for episode in episodes for time in episode.seconds.tolist())
    errors = spread(list(map(tracking_error, cases, episodes)), ".2%")
    return [name, errors, f"{solved} of {LAYOUTS * STEPS}", f"{seconds:.2f} s"]
