"""Figure 3 and table 2: closed-loop control of the true plant, with each model."""

from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from convexgraph.control import Episode, closed_loop
from convexgraph.progress import progress_bar
from convexgraph.reproduce import cases
from convexgraph.reproduce.cases import GOALS, MODELS, TRACKING, TRUE, Case, Report
from convexgraph.solvers import Adam

# Steps and first learning rate as in the paper, by the main cost term of each of `GOALS`.
PAPER_ADAM = {"Tracking": (3000, 0.005), "Shortfall": (1000, 0.001)}


@torch.no_grad()
def run(case: Case, model: str, *, correction: float | None = None, **settings: Any) -> Episode:
    """Control the plant from rest. A solve that fails still acts, with its last iterate."""
    mpc, steps = case.layer(model, on_failure="mask", **settings), case.steps
    options: Any = {} if correction is None else {"correction": correction}
    return closed_loop(mpc, case.plant(case.layout), case.reference, steps=steps, **options)


def objective(case: Case, episode: Episode) -> float:
    """The paper's objective on the true plant, for each step. For tracking, it has no effort."""
    error = episode.states - case.reference[: case.steps]
    if case.goal == TRACKING:
        return float(error.square().sum()) / case.steps
    return float((-error).relu().sum() + case.price * episode.controls.square().sum()) / case.steps


def tracking_error(case: Case, episode: Episode) -> float:
    """The RMS error over the reference's RMS."""
    reference = case.reference[: case.steps]
    return float((episode.states - reference).norm() / reference.norm())


def figure3(quick: bool, seed: int) -> Report:
    """One tracking run under each model."""
    case = cases.draw_case(TRACKING, seed, 8 if quick else 60)
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    axes, rows = figure.subplots(2, 3, sharex=True, sharey="row"), []
    steps, reference = range(1, case.steps + 1), case.reference[: case.steps]
    shown = reference.mean(0).argsort(descending=True)[:: case.layout.n_sensors // 4][:4]
    for model, readings, controls in zip(MODELS, *axes, strict=True):
        episode = run(case, model)
        readings.plot(steps, episode.states[:, shown], color="C0", linewidth=2.5)
        readings.plot(steps, reference[:, shown], color="black", linestyle="--", linewidth=1)
        readings.set(title=f"{model}: {tracking_error(case, episode):.2%} RMS error")
        controls.plot(steps, episode.controls[:, :4], linewidth=1)
        controls.set(xlabel="step")
        rows.append(
            [model, f"{objective(case, episode):.3g}", f"{tracking_error(case, episode):.2%}"]
        )
    axes[0, 0].legend([axes[0, 0].lines[0], axes[0, 0].lines[-1]], ["plant", "reference"])
    axes[0, 0].set(ylabel="four sensors' readings")
    axes[1, 0].set(ylabel="four heaters' controls")
    return Report("Tracking on one layout", ["Model", "Objective", "RMS error"], rows, figure)


def table2(quick: bool, seed: int) -> Report:
    """Both goals under Newton's method, with the offset correction and without."""
    columns: dict[str, Any] = {name: (name, {}) for name in MODELS}
    columns |= {f"{name}, uncorrected": (name, {"correction": 0.0}) for name in MODELS[1:]}
    return _table(dict.fromkeys(GOALS, columns), seed, *((2, 4) if quick else (10, 40)))


def table2_adam(quick: bool, seed: int) -> Report:
    """The paper's controller, which has no correction, beside Newton's method on short runs."""
    columns: dict[str, dict[str, Any]] = {}
    for goal, (steps, lr) in zip(GOALS, PAPER_ADAM.values(), strict=True):
        solvers = {"Newton": "newton", "Adam": Adam(20 if quick else steps, lr)}
        columns[goal] = {TRUE: (TRUE, {})} | {
            f"{name}, {title}": (name, {"solver": solver, "correction": 0.0})
            for title, solver in solvers.items()
            for name in MODELS[1:]
        }
    return _table(columns, seed, *((1, 2) if quick else (5, 8)))


def _table(columns: dict[str, Any], seed: int, layouts: int, steps: int) -> Report:
    figure, rows = Figure(figsize=(11, 3.6), layout="constrained"), []
    total = layouts * sum(map(len, columns.values()))
    with progress_bar("controlling", total, shown=True) as advance:
        for goal, axes in zip(GOALS, figure.subplots(1, 2, sharey=True), strict=True):
            drawn = [cases.draw_case(goal, seed + index, steps) for index in range(layouts)]
            scores = {}
            for place, (title, (model, settings)) in enumerate(columns[goal].items()):
                episodes = []
                for case in drawn:
                    episodes.append(run(case, model, **settings))
                    advance(f"{goal}, {title}")
                scores[title] = np.array(list(map(objective, drawn, episodes)))
                ratios, errors = scores[title] / scores[TRUE], map(tracking_error, drawn, episodes)
                solved = sum(bool(plan.ok) for episode in episodes for plan in episode.plans)
                rows.append(
                    [
                        goal,
                        title,
                        f"{scores[title].mean():.4g}",
                        cases.spread(ratios.tolist(), ".2f" if goal == TRACKING else ".4f"),
                        cases.spread(list(errors), ".2%") if goal == TRACKING else "",
                        f"{solved} of {layouts * steps}",
                    ]
                )
                axes.plot(100 * (ratios - 1), [place] * layouts, "o", color=cases.COLOURS[model])
            axes.set_yticks(range(len(scores)), list(scores))
            axes.set(title=goal.capitalize(), xlabel="% above the true plant's objective")
    header = ["Goal", "Controller", "Objective", "Over the true plant's", "RMS error", "Optimal"]
    return Report(
        f"{steps} closed-loop steps: mean (range) of {layouts} layouts", header, rows, figure
    )
