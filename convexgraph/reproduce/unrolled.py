"""The poster on unrolled primal-dual networks: its constraints, and its three sweeps."""

from collections.abc import Callable
from functools import partial

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from convexgraph.reproduce.cases import Report
from convexgraph.solvers.unrolled import baselines
from convexgraph.solvers.unrolled.poster import PrimalDual, shift_operator
from convexgraph.solvers.unrolled.program import Program, relative_error
from convexgraph.storage import pretrained
from convexgraph.training.qp import TRAINING_SIZE, solved, train_plain, train_poster

Method = Callable[[Program], Tensor]
SWEEPS = {"n": range(50, 151, 10), "m": range(10, 66, 5), "r": range(0, 36, 5)}
POSTER_STEPS, PLAIN_STEPS = 2000, 8000


def unrolled(quick: bool, seed: int) -> Report:
    """Train the poster's networks, tune the baselines, and test all on unseen programs."""
    steps = (3, 3) if quick else (POSTER_STEPS, PLAIN_STEPS)
    posters = {
        name: train_poster(steps[0], seed, constrained=constrained)
        for name, constrained in (("constrained", True), ("unconstrained", False))
    }
    return report(posters, train_plain(steps[1], seed), quick, seed)


def classical(quick: bool, seed: int) -> dict[str, Method]:
    """The baselines, tuned on programs of the training size."""
    data, start = solved(4 if quick else 128, TRAINING_SIZE, seed), (0.8, 0.6, 0.1, 0.7, 1.0)
    untuned: dict[str, tuple[baselines.Method, tuple[float, ...]]] = {
        "dual ascent": (baselines.dual_ascent, (0.2,)),
        "augmented, 6 x 6": (baselines.augmented_lagrangian, start),
        "augmented, 36 x 1": (partial(baselines.augmented_lagrangian, every=1), start),
    }
    return {
        name: partial(method, settings=baselines.tuned(method, first, *data, 8 if quick else 800))  # type: ignore[call-arg]
        for name, (method, first) in untuned.items()
    }


@torch.no_grad()
def report(posters: dict[str, PrimalDual], plain: Method, quick: bool, seed: int) -> Report:
    solver = pretrained("qp")
    methods: dict[str, Method] = {name: partial(_last, model) for name, model in posters.items()}
    methods |= {"plain GNN": plain, **classical(quick, seed)}
    methods["shipped"] = lambda program: solver(program.P, program.q, program.A, program.b).x
    figure, count = Figure(figsize=(13, 7.5), layout="constrained"), 2 if quick else 200
    (gradients, violations, spare), sweeps = figure.subplots(2, 3)
    _by_layer(
        gradients, violations, posters, solved(count, TRAINING_SIZE, seed + 1)[0].to(torch.float32)
    )

    errors: dict[tuple[int, ...], dict[str, float]] = {}
    for axis, (axes, (letter, values)) in enumerate(zip(sweeps, SWEEPS.items(), strict=True)):
        points = [values[0], TRAINING_SIZE[axis], values[-1]] if quick else list(values)
        sizes = [_size(axis, value) for value in points]
        for size in sizes:
            program, optimum = solved(count, size, seed + 1)
            found = {name: method(program.to(torch.float32)) for name, method in methods.items()}
            errors[size] = {
                name: float(relative_error(x, optimum).mean()) for name, x in found.items()
            }
        for name in methods:
            axes.semilogy(
                points, [min(errors[size][name], 1e3) for size in sizes], ".-", label=name
            )
        axes.axvline(TRAINING_SIZE[axis], color="0.5", linestyle=":")
        axes.set(xlabel=letter, ylabel="mean |x - x*|² / |x*|²")
    spare.axis("off")
    spare.legend(*sweeps[0].get_legend_handles_labels(), loc="center", frameon=False)
    shown = {
        "Training size": TRAINING_SIZE,
        "n = 50": _size(0, 50),
        "m = 65": _size(1, 65),
        "r = 35": _size(2, 35),
    }
    rows = [
        [
            name,
            *(f"{errors[size][name]:.1e}" for size in shown.values()),
            f"{max(e[name] for e in errors.values()):.1e}",
        ]
        for name in methods
    ]
    title = f"Mean |x - x*|² / |x*|² of {count} programs"
    return Report(title, ["Method", *shown, "Worst point"], rows, figure)


def _size(axis: int, value: int) -> tuple[int, int, int]:
    n, m, r = (value if index == axis else usual for index, usual in enumerate(TRAINING_SIZE))
    return n, m, r


def _last(model: PrimalDual, program: Program) -> Tensor:
    return model(program)[-1].x


def _by_layer(
    gradients: Axes, violations: Axes, posters: dict[str, PrimalDual], program: Program
) -> None:
    for model in posters.values():
        path = model(program)
        xs = model.minimise(program, shift_operator(program), path[-1].duals)
        gradients.plot([program.gradient(x, path[-1].duals).norm(dim=1).mean() for x in xs], ".-")
        violations.plot([program.excess(point.x).relu().mean() for point in path], ".-")
    gradients.set(xlabel="primal layer", ylabel="norm of the Lagrangian's gradient", ylim=(0, None))
    violations.set(xlabel="dual layer", ylabel="mean violation", ylim=(0, None))
