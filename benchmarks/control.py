"""Closed-loop tracking of a reachable reference on the nonlinear plants."""

from statistics import median

from benchmarks.common import print_table
from convexgraph.reproduce.cases import ICGRNN, TRACKING, draw_case, spread
from convexgraph.reproduce.control import run, tracking_error

LAYOUTS, STEPS = 10, 25


def report(seed: int) -> None:
    header = ["Plant", "RMS error: mean (range)", "Optimal", "Median time a step"]
    print_table(header, (_row(name, seed) for name in ("radiating", "joule")))


def _row(name: str, seed: int) -> list[str]:
    cases = [draw_case(TRACKING, seed + index, STEPS, name=name) for index in range(LAYOUTS)]
    episodes = [run(case, ICGRNN) for case in cases]
    solved = sum(bool(plan.ok) for episode in episodes for plan in episode.plans)
    seconds = median(time for episode in episodes for time in episode.seconds.tolist())
    errors = spread(list(map(tracking_error, cases, episodes)), ".2%")
    return [name, errors, f"{solved} of {LAYOUTS * STEPS}", f"{seconds:.2f} s"]
