"""Cutting recordings into windows of history and future, and scoring predictions on them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from convexgraph.checks import check_count
from convexgraph.data import History, Layout, Recording, check_history
from convexgraph.nn.learned import Learned

_WINDOWS_AT_ONCE = 64


def group_runs(name: str, data: Recording | Sequence[Recording], least: int) -> list[Recording]:
    """Stack runs of equal size along one batch axis. Each run needs `least` steps."""
    groups, layouts = defaultdict(list), {}
    for index, run in enumerate([data] if isinstance(data, Recording) else data):
        if not isinstance(run, Recording):
            raise TypeError(f"{name}[{index}] must be a Recording, not a {type(run).__name__}")
        if run.states.shape[-2] < least:
            raise ValueError(
                f"{name}[{index}] has {run.states.shape[-2]} steps, and history and horizon "
                f"together need {least}: shorten the horizon, or record for longer"
            )
        batch = check_history(run.layout, History(run.states, run.controls))
        parts = (run.layout.sensors, run.layout.actuators, run.states, run.controls)
        if batch.numel():
            flat = [p.detach().expand(*batch, -1, -1).reshape(-1, *p.shape[-2:]) for p in parts]
            key = (run.states.shape[-2:], run.layout.n_actuators, graph_rule(run.layout))
            groups[key].append(flat)
            layouts[key] = run.layout
    if not groups:
        raise ValueError(f"{name} holds no run: pass at least one Recording")
    stacked = ([_stack(parts) for parts in zip(*runs, strict=True)] for runs in groups.values())
    return [
        Recording(replace(layout, sensors=parts[0], actuators=parts[1]), *parts[2:])
        for layout, parts in zip(layouts.values(), stacked, strict=True)
    ]


def graph_rule(layout: Layout) -> tuple[object, ...]:
    """Equal for layouts whose edges are chosen alike."""
    edges = None if layout.edges is None else layout.edges.long().numpy(force=True).tobytes()
    return layout.neighbours, layout.radius, edges


def hold_out(groups: Sequence[Recording], least: int) -> tuple[list[Recording], list[Recording]]:
    """Split off the last fifth of each run, and at least `least` steps of it, for validation."""
    before, after = [], []
    for run in groups:
        steps = run.states.shape[1]
        cut = steps - max(least, steps // 5)
        if cut < least:
            raise ValueError(
                f"a run of {steps} steps is too short to split into training and validation, "
                f"which need {least} steps each: pass validation=, or shorten the horizon"
            )
        before.append(Recording(run.layout, run.states[:, :cut], run.controls[:, :cut]))
        after.append(Recording(run.layout, run.states[:, cut:], run.controls[:, cut:]))
    return before, after


def random_windows(
    groups: Sequence[Recording], span: int, count: int, rng: np.random.Generator
) -> tuple[Recording, Tensor, Tensor]:
    """One group, and the runs and first steps of `count` windows in it. All are as likely."""
    shapes = [(len(g.states), g.states.shape[1] - span + 1) for g in groups]
    sizes = np.prod(shapes, axis=1)
    chosen = rng.choice(len(groups), p=sizes / sizes.sum())
    rows, starts = (torch.from_numpy(rng.integers(size, size=count)) for size in shapes[chosen])
    return groups[chosen], rows, starts


@torch.no_grad()
def prediction_error(model: Learned, data: Recording | Sequence[Recording], horizon: int) -> float:
    """RMS error of `horizon`-step predictions, over the standard deviation of the readings.

    The predictions start every `horizon` steps, and all their steps count.
    """
    check_count("horizon", horizon)
    groups = group_runs("data", data, model.window + horizon)
    total, count = 0.0, 0
    for run in groups:
        starts = torch.arange(0, run.states.shape[1] - model.window - horizon + 1, horizon)
        windows = torch.cartesian_prod(torch.arange(len(run.states)), starts)
        for part in windows.split(_WINDOWS_AT_ONCE):
            errors = window_errors(model, run, part[:, 0], part[:, 1], model.window, horizon)
            total, count = total + float(errors.double().square().sum()), count + errors.numel()
    deviation = float(torch.cat([run.states.flatten() for run in groups]).double().std())
    if not deviation > 0:
        raise ValueError(
            "the readings to score on never change, so a relative error has no meaning"
        )
    return float((total / count) ** 0.5 / deviation)


def window_errors(
    model: nn.Module, run: Recording, rows: Tensor, starts: Tensor, window: int, horizon: int
) -> Tensor:
    """Prediction errors on the windows that begin at `starts` in the runs `rows`."""
    times = starts[:, None] + torch.arange(window + horizon)
    states, controls = run.states[rows[:, None], times], run.controls[rows[:, None], times]
    sensors, actuators = (positions[rows] for positions in run.layout.tensors().values())
    layout = replace(run.layout, sensors=sensors, actuators=actuators)
    past = History(states[:, :window], controls[:, :window])
    return model(layout, past, controls[:, window:]) - states[:, window:]


def _stack(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))
