"""The iterations of a solve, for plots and for teaching."""

from dataclasses import dataclass

import torch
from torch import Tensor

from convexgraph.problems.journal import Entry


@dataclass(frozen=True, eq=False)
class Trace:
    """Every point that the solver tried, from its start to the plan. It has no gradient.

    A row that an iteration did not work on repeats its last point, and is NaN before its first.

    Attributes:
        seconds: since the call began, `(points,)`.
        controls: `(..., points, horizon, m)`.
        cost: `(..., points)`.
        violation: the most by which a hard limit is broken, in that limit's units, `(..., points)`.
    """

    seconds: Tensor
    controls: Tensor
    cost: Tensor
    violation: Tensor

    @classmethod
    def of(cls, entries: list[Entry], began: float, like: Tensor) -> "Trace":
        """From a journal's entries, for a plan with the controls `like`."""
        batch, shape = like.shape[:-2], like.shape[-2:]
        columns = []
        for name, core in (("controls", shape), ("cost", ()), ("violation", ())):
            series = like.new_empty(batch.numel(), len(entries), *core)
            for index, entry in enumerate(entries):
                series[:, index] = series[:, index - 1] if index else torch.nan
                series[entry.rows, index] = getattr(entry, name).reshape(-1, *core).to(like.dtype)
            columns.append(series.view(*batch, len(entries), *core))
        seconds = torch.tensor([entry.time - began for entry in entries], dtype=torch.float64)
        return cls(seconds, *columns)
