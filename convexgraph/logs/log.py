"""A plant's log on an even grid of times, and what a model remembers of it."""

import operator
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from convexgraph.checks import as_floating
from convexgraph.data import History, Layout, Recording, check_history

KINDS = ("sensors", "controls", "disturbances")
Timing = Literal["after", "before"]


@dataclass(frozen=True)
class Schema:
    """What a log's columns are called, and how its rows were read. See `read_log`.

    Attributes:
        time: the columns that hold the time, or none if the rows are evenly spaced.
        step: the time between two steps.
        max_gap: the longest time without a value that is bridged.
        dated: whether the times were dates, so that those two are in seconds.
    """

    sensors: tuple[str, ...]
    controls: tuple[str, ...]
    disturbances: tuple[str, ...] = ()
    time: tuple[str, ...] = ()
    step: float = 1.0
    max_gap: float | None = None
    controls_act: Timing = "before"
    dated: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        for kind in (*KINDS, "time"):
            object.__setattr__(self, kind, tuple(getattr(self, kind)))

    @property
    def names(self) -> tuple[str, ...]:
        return self.sensors + self.controls + self.disturbances

    @property
    def time_unit(self) -> str:
        """The unit of `step`, in words."""
        return "s" if self.dated else f"units of {self.time[0]}" if self.time else "steps"

    @property
    def sizes(self) -> tuple[int, int, int]:
        """n, m and d."""
        return len(self.sensors), len(self.controls), len(self.disturbances)


@dataclass(frozen=True, eq=False)
class Log:
    """Evenly spaced steps in float64, in which `controls[t]` produced `states[t]`.

    Attributes:
        times: `(steps,)`. Dates become seconds since their file's first row.
        values: readings, controls and disturbances side by side, `(steps, n + m + d)`.
        starts: the first step of each unbroken run. A new file or a long gap begins one.
        notes: what was done to the files that their owner should know.
        unfinished: why the last rows of the last file are not among the steps, if they are not.
    """

    schema: Schema
    times: Tensor
    values: Tensor
    starts: tuple[int, ...] = (0,)
    notes: tuple[str, ...] = ()
    unfinished: str = ""

    @classmethod
    def of(cls, states: Any, controls: Any, disturbances: Any = None) -> "Log":
        """A log of arrays `(steps, columns)`, or of a batch of runs `(..., steps, columns)`.

        As in a `History`, `controls[t]` produced `states[t]`. A vector is one column.
        """
        given = {"states": states, "controls": controls, "disturbances": disturbances}
        parts = [
            as_floating(name, array if isinstance(array, Tensor) else _array(array), torch.float64)
            for name, array in given.items()
            if array is not None or name != "disturbances"
        ]
        parts = [(p[:, None] if p.ndim == 1 else p).detach().cpu() for p in parts]
        batch = check_history(None, History(*parts))
        values = torch.cat([part.expand(*batch, -1, -1) for part in parts], dim=-1)
        names: list[Any] = [
            [f"{kind[:-1]} {index}" for index in range(part.shape[-1])]
            for kind, part in zip(KINDS, parts, strict=False)
        ]
        if not (names[0] and names[1] and batch.numel()):
            raise ValueError("a log needs at least one run, one sensor and one control")
        steps, values = values.shape[-2], values.flatten(end_dim=-2)
        times = torch.arange(len(values), dtype=torch.float64) % steps
        return cls(Schema(*names), times, values, tuple(range(0, len(values), steps)))

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"Log({len(self)} steps in {len(self.starts)} runs, {self.schema})"

    @property
    def states(self) -> Tensor:
        return series_of(self.values, self.schema).states

    @property
    def controls(self) -> Tensor:
        return series_of(self.values, self.schema).controls

    @property
    def disturbances(self) -> Tensor | None:
        return series_of(self.values, self.schema).disturbances

    @property
    def runs(self) -> list[tuple[int, int]]:
        """The first step of each unbroken run, and the step after its last."""
        return list(pairwise((*self.starts, len(self))))

    def history(self, t: int | None = None) -> History:
        """The steps before step `t`, back to the start of their run. By default, up to the end.

        What followed is `controls[t:]` and `states[t:]`. A negative `t` counts from the end.
        """
        if t is None and self.unfinished:
            raise ValueError(f"{self.unfinished}, so the plant's present state is unknown")
        end = len(self) if t is None else operator.index(t)
        end += len(self) if end < 0 else 0
        if not 0 < end <= len(self):
            raise ValueError(f"t is {t}, but the log has {len(self)} steps: pass 1 to {len(self)}")
        start = self.starts[bisect_left(self.starts, end) - 1]
        return series_of(self.values[start:end].clone(), self.schema)

    def recordings(self, layout: Layout) -> list[Recording]:
        """One for each run, to fit a model that reads positions, such as an `ICGRNN`."""
        if self.schema.disturbances:
            raise ValueError("a Recording holds no disturbances: read the log without them")
        return [Recording(layout, self.states[a:b], self.controls[a:b]) for a, b in self.runs]

    def part(self, runs: list[tuple[int, int]]) -> "Log":
        """The log of these ranges of steps, each as a run of its own."""
        sizes = torch.tensor([0] + [end - start for start, end in runs])
        rows = torch.cat([torch.arange(*run) for run in [(0, 0), *runs]])
        starts = tuple(sizes.cumsum(0)[:-1].tolist()) or (0,)
        return replace(self, times=self.times[rows], values=self.values[rows], starts=starts)


def series_of(values: Tensor, schema: Schema) -> History:
    """`(..., steps, n + m + d)` as its three parts."""
    states, controls, disturbances = values.split_with_sizes(schema.sizes, dim=-1)
    return History(states, controls, disturbances if schema.disturbances else None)


def _array(value: Any) -> Any:
    return value.to_numpy() if hasattr(value, "to_numpy") else value
