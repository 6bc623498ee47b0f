"""Cutting a log into windows of history and future, and into training and held-out parts."""

import torch
from torch import Tensor

from convexgraph.data import History
from convexgraph.logs.log import Log, Schema, series_of
from convexgraph.nn import Model


def window_starts(log: Log, span: int, most: int | None = None) -> Tensor:
    """Where `span` steps fit within a run. Of more than `most`, a fixed random sample."""
    starts = torch.cat([torch.arange(a, max(a, b - span + 1)) for a, b in log.runs])
    if most is None or len(starts) <= most:
        return starts
    # An even stride could meet a daily rhythm always at the same hour.
    chosen = torch.randperm(len(starts), generator=torch.Generator().manual_seed(0))[:most]
    return starts[chosen.sort().values]


def windows(log: Log, span: int, most: int | None = None) -> Tensor:
    """The values in those windows, `(windows, span, n + m + d)`."""
    return log.values[window_starts(log, span, most)[:, None] + torch.arange(span)]


def past_and_future(values: Tensor, schema: Schema, horizon: int) -> tuple[History, History]:
    return series_of(values[:, :-horizon], schema), series_of(values[:, -horizon:], schema)


@torch.no_grad()
def predictions(model: Model, past: History, future: History) -> Tensor:
    return model(None, past, future.controls, future.disturbances)


def split(log: Log, share: float, window: int) -> tuple[Log, Log]:
    """The log before its last `share`, and that share with the `window` steps that lead up to it.

    Those steps are only ever history, and never predicted.
    """
    cut = len(log) - round(share * len(log))
    before = [(a, min(b, cut)) for a, b in log.runs if a < cut]
    return log.part(before), log.part([(max(a, cut - window), b) for a, b in log.runs if b > cut])


def last_quarter(log: Log, window: int, horizon: int) -> tuple[Log, Log]:
    """`split`, so that the second part holds a quarter of the predictions."""
    starts = window_starts(log, window + horizon)
    return split(log, 1 - (int(starts[3 * len(starts) // 4]) + window) / len(log), window)


def relative(errors: Tensor, ranges: Tensor) -> float:
    """The RMS of errors `(..., n)`, as shares of the sensors' ranges. NaN becomes infinity."""
    width = (ranges[1] - ranges[0])[: errors.shape[-1]]
    return float((errors / width)[..., width > 0].square().mean().sqrt().nan_to_num(torch.inf))
