"""Section 5: reparameterising the non-negative weights, against projecting them."""

import torch
from matplotlib.figure import Figure

from convexgraph.nn import ICGRNN
from convexgraph.nn.blocks import Constraint
from convexgraph.plants import Heat
from convexgraph.progress import progress_bar
from convexgraph.reproduce.cases import Report, spread
from convexgraph.seeding import seeded
from convexgraph.training import fit, prediction_error
from convexgraph.training.recipes import simulate

_KINDS: tuple[Constraint, ...] = ("abs", "softplus", "relu", "projection")
_HORIZON = 10


def section5(quick: bool, seed: int) -> Report:
    """Train the heat model each way, from the same start, on the same windows."""
    runs, steps, sizes = (1, 5, 2) if quick else (3, 1500, 40)
    generator = torch.Generator().manual_seed(seed)
    data, validation, test = (
        simulate(Heat, count, layouts, generator)
        for count, layouts in ((sizes, 8), (1 + sizes // 10, 2), (1 + sizes // 4, 2))
    )
    figure, rows = Figure(figsize=(6.5, 3.8), layout="constrained"), []
    axes = figure.subplots()
    with progress_bar("training", runs * len(_KINDS), shown=True) as advance:
        for colour, kind in enumerate(_KINDS):
            errors = []
            for run in range(runs):
                with seeded(seed + run):
                    model = ICGRNN(constraint=kind)
                result = fit(
                    model,
                    data,
                    validation=validation,
                    steps=steps,
                    horizon=_HORIZON,
                    seed=seed + run,
                    progress=False,
                )
                errors.append(prediction_error(model, test, _HORIZON))
                curve = zip(*result.curve[1:], strict=True)
                axes.semilogy(*curve, color=f"C{colour}", linewidth=1, label=None if run else kind)
                advance(kind)
            rows.append([kind, spread(errors, ".2%")])
    axes.set(xlabel="training step", ylabel="validation error, over the standard deviation")
    axes.legend()
    title = f"{steps} training steps: mean (range) of {runs} seeds"
    return Report(title, ["Constraint", "10-step error on new layouts"], rows, figure)
