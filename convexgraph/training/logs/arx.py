"""Least-squares ARX models of every order and several ridge strengths."""

from collections.abc import Iterator

import torch
from torch import Tensor

from convexgraph.data import History
from convexgraph.logs import Log
from convexgraph.nn.logged import ARX
from convexgraph.training.logs.windows import (
    last_quarter,
    past_and_future,
    relative,
    window_starts,
    windows,
)

# For columns that are scaled to [-1, 1], and a mean squared error.
RIDGES = (1e-12, *(10 ** (power / 2) for power in range(-16, -1)))
_VALUES_AT_ONCE = 2_000_000
_MOST_ROWS, _MOST_REGRESSORS, _SCORED_WINDOWS = 50_000, 1000, 300


def arx_models(
    log: Log, order: int, ranges: Tensor, ridges: tuple[float, ...] = RIDGES
) -> Iterator[ARX]:
    """One model with an intercept for each ridge strength. `ranges` scales the columns."""
    schema, (n, *_), half = log.schema, log.schema.sizes, (ranges[1] - ranges[0]) / 2
    factor, columns = (half > 0) / half.where(half > 0, 1.0), len(half)
    starts, size = window_starts(log, order + 1, _MOST_ROWS), order * columns
    # Lag 0 of the readings is the row before the target; that of the inputs is the target's own.
    lags = torch.arange(order - 1, -1, -1)[:, None] + (torch.arange(columns) >= n)
    moments = half.new_zeros(size + n + 1, size + n + 1)
    for part in starts.split(max(1, _VALUES_AT_ONCE // size)):
        earlier = log.values[part[:, None, None] + lags, torch.arange(columns)]
        target = (log.states[part + order] - ranges[0, :n]) * factor[:n]
        rows = [((earlier - ranges[0]) * factor).flatten(1), target, half.new_ones(len(part), 1)]
        moments += (whole := torch.cat(rows, dim=1)).T @ whole / len(starts)
    mean = moments[-1, :-1]
    covariance = moments[:-1, :-1] - mean.outer(mean)
    spreads, axes = torch.linalg.eigh(covariance[:size, :size])
    for ridge in ridges:
        weights = (covariance[size:, :size] @ axes / (spreads.relu() + ridge)) @ axes.T
        constant = ranges[0, :n] + half[:n] * (mean[size:] - weights @ mean[:size])
        weights = half[:n, None, None] * weights.view(n, order, columns) * factor
        model = ARX(schema, order)
        for matrix, block in zip(
            (model.A, model.B, model.E), weights.split_with_sizes(schema.sizes, 2), strict=True
        ):
            if matrix is not None:
                matrix.copy_(block.flatten(1))
        model.intercept = constant - weights.sum(1) @ ranges[0]
        model.ranges = ranges.clone()
        yield model


def arx_errors(model: ARX, past: History, future: History) -> Tensor:
    """The model's errors by its plain recursion, which is quicker than its rollout here."""
    order, n = model.window, past.states.shape[-1]
    push = torch.as_tensor(model.intercept)
    for matrix, name in ((model.B, "controls"), (model.E, "disturbances")):
        if matrix is not None:
            series = torch.cat(
                [getattr(past, name)[:, past.steps - order + 1 :], getattr(future, name)], 1
            )
            lagged = series.unfold(1, order, 1).flip(-1).mT.flatten(2)
            push = push + lagged @ matrix.T
    recent, readings = past.states[:, -order:].flip(1).flatten(1), []
    for step in push.unbind(1):
        readings.append(step + recent @ model.A.T)
        recent = torch.cat([readings[-1], recent[:, :-n]], dim=1)
    return torch.stack(readings, dim=1) - future.states


def best_arx(
    log: Log, ranges: Tensor, window: int, horizon: int
) -> tuple[ARX, float, tuple[History, History]]:
    """Choose order and ridge by multi-step error on the log's last part, and then fit all of it.

    Returns:
        The model; and the error of the one that had not seen the last part, and that part.
    """
    span = window + horizon
    earlier, later = last_quarter(log, window, horizon)
    scored = past_and_future(windows(later, span, _SCORED_WINDOWS), log.schema, horizon)
    longest = max(1, min(window, _MOST_REGRESSORS // len(log.schema.names)))
    orders = {min(longest, round(1.15**power)) for power in range(60)}
    error, order, ridge = min(
        (relative(arx_errors(model, *scored), ranges), order, ridge)
        for order in orders
        for ridge, model in zip(RIDGES, arx_models(earlier, order, ranges), strict=True)
    )
    return next(arx_models(log, order, ranges, (ridge,))), error, scored


def is_stable(model: ARX) -> bool:
    """Whether its rollouts stay bounded."""
    n, size = model.A.shape
    shift = torch.eye(size - n, size, dtype=model.A.dtype)
    return bool(torch.linalg.eigvals(torch.cat([model.A, shift])).abs().max() < 1)
