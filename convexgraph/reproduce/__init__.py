"""The experiments of the paper and the poster. Each takes `quick` and a seed."""

from collections.abc import Callable

from convexgraph.reproduce import constraints, control, design, prediction, unrolled
from convexgraph.reproduce.cases import Report

EXPERIMENTS: dict[str, Callable[[bool, int], Report]] = {
    "figure2": prediction.figure2,
    "figure3": control.figure3,
    "table2": control.table2,
    "table2-adam": control.table2_adam,
    "figure4": design.figure4,
    "figure5": design.figure5,
    "section5": constraints.section5,
    "unrolled": unrolled.unrolled,
}
