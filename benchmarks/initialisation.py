"""The size of a deep convex stack's values at the start."""

from statistics import median

import torch

from benchmarks.common import print_table
from convexgraph import nn
from convexgraph.nn.initialisation import log_normal, non_negative

WIDTH, DEPTHS, SEEDS = 64, (5, 10, 20, 30), 5


@torch.no_grad()
def report(seed: int) -> None:
    rows = []
    for name, draw in (("log-normal alone", log_normal), ("as shipped", non_negative)):
        for smooth in (False, True):
            sizes: dict[int, list[float]] = {depth: [] for depth in DEPTHS}
            for index in range(SEEDS):
                torch.manual_seed(seed + index)
                x = nn.ConvexLinear(WIDTH, WIDTH)(torch.randn(1000, WIDTH))
                for depth in range(1, max(DEPTHS) + 1):
                    x = nn.PReLU(WIDTH, smooth=smooth)(x)
                    x = torch.nn.functional.linear(x, *draw(WIDTH, WIDTH, 0.25, smooth))
                    sizes.get(depth, []).append(float(x.square().mean().sqrt()))
            cells = (f"{median(found):.2g}" for found in sizes.values())
            rows.append([name, "smooth" if smooth else "PReLU", *cells])
    print_table(["Weights", "Activation", *(f"Depth {depth}" for depth in DEPTHS)], rows)
