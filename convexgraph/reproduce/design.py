"""Figures 4 and 5: heater placement with each model, scored on the true plant."""

import numpy as np
import torch
from matplotlib.figure import Figure

from convexgraph.data import History, Layout
from convexgraph.design import Design, optimize_design
from convexgraph.plots import draw_paths
from convexgraph.progress import progress_bar
from convexgraph.reproduce import cases
from convexgraph.reproduce.cases import GOALS, LEAST_INPUT, MODELS, TRUE, Case, Report


def _draw(goal: str, seed: int) -> Case:
    return cases.draw_case(goal, seed, heaters=(8, 20), moved=True)


def _design(case: Case, model: str, steps: int) -> Design:
    design = optimize_design(
        case.layer(model),
        case.layout,
        None,
        case.reference,
        steps=steps,
        check_every=25,
        progress=False,
    )
    if design.interrupted:
        raise KeyboardInterrupt
    return design


@torch.no_grad()
def _score(case: Case, layout: Layout) -> float:
    """The least cost that this layout allows on the true plant."""
    return case.layer(TRUE)(layout, History.rest(layout), case.reference).cost.item()


def figure4(quick: bool, seed: int) -> Report:
    """Input minimisation from one start."""
    case, figure, rows = _draw(LEAST_INPUT, seed), Figure((12, 4.6), layout="constrained"), []
    before = _score(case, case.layout)
    for model, axes in zip(MODELS, figure.subplots(1, 3), strict=True):
        design = _design(case, model, 5 if quick else 100)
        after = _score(case, design.layout)
        draw_paths(axes, design)
        axes.set(title=f"{model}: true cost {before:.1f} to {after:.1f}")
        rows.append([model, *(f"{value:.2f}" for value in (before, after, design.loss))])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    header = ["Designer", "True cost before", "True cost after", "Its own estimate"]
    return Report("Input minimisation from one start", header, rows, figure)


def figure5(quick: bool, seed: int) -> Report:
    """Both goals from several starts: each model's share of the true-plant designer's gain."""
    layouts, steps = (1, 5) if quick else (10, 100)
    figure, rows = Figure(figsize=(11, 3.8), layout="constrained"), []
    with progress_bar("designing", layouts * len(GOALS) * len(MODELS), shown=True) as advance:
        for goal, axes in zip(GOALS, figure.subplots(1, 2), strict=True):
            drawn, gains = [_draw(goal, seed + index) for index in range(layouts)], {}
            before = np.array([_score(case, case.layout) for case in drawn])
            for place, model in enumerate(MODELS):
                designs = []
                for case in drawn:
                    designs.append(_design(case, model, steps))
                    advance(f"{goal}, {model}")
                after = np.array(list(map(_score, drawn, (d.layout for d in designs))))
                gains[model], hoped = before - after, np.array([d.loss for d in designs])
                columns = (after / before, gains[model] / gains[TRUE], (after - hoped) / before)
                worst = max((d for design in designs for d in design.disagreements), default=np.nan)
                cells = (cases.spread(column.tolist(), ".1%") for column in columns)
                rows.append([goal, model, *cells, f"{worst:.0e}"])
                places = np.arange(1, layouts + 1) + (place - 1) / 4
                axes.bar(places, after / before, 0.25, color=cases.COLOURS[model], label=model)
            axes.set(title=goal.capitalize(), xlabel="layout", xticks=range(1, layouts + 1))
            axes.set(ylabel="true cost, over that of the start")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    header = ["Goal", "Designer", "Cost left", "Share of the gain", "Optimism", "Cone against KKT"]
    return Report(f"{steps} design steps: mean (range) of {layouts} layouts", header, rows, figure)
