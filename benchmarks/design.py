"""A whole design at paper size, against one of the paper's inner solves."""

from functools import partial
from statistics import median

import convexgraph as cg
from benchmarks.baselines import objective, paper_adam
from benchmarks.common import EFFORT, draw_case, frozen_model, print_table, timed
from convexgraph.reproduce.control import PAPER_ADAM

LAYOUTS = 3


def report(seed: int) -> None:
    model, rows = frozen_model("heat"), []
    cases = [draw_case("Tracking", seed + index) for index in range(LAYOUTS)]
    inner = [
        timed(partial(paper_adam, *objective(model, c), *PAPER_ADAM["Tracking"])) for c in cases
    ]
    for goal in EFFORT:
        runs = []
        for index, (theirs, _) in enumerate(inner):
            case = draw_case(goal, seed + index)
            design = partial(cg.optimize_design, case.layer(model), *case.arguments, progress=False)
            ours, best = timed(design)
            runs.append((ours, theirs, ours / theirs, best.disagreement))
        ours, theirs, ratios, worst = zip(*runs, strict=True)
        ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append(
            [goal, f"{median(ours):.1f} s", f"{median(theirs):.1f} s", ratio, f"{max(worst):.0e}"]
        )
    print_table(["Cost", "100 design steps", "3,000 Adam steps", "Ratio", "Cone against KKT"], rows)
