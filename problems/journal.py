"""A record of the points that a solver visits. It travels with the problem, through any split."""

import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from convexgraph.nn.operators import TensorMap


class Entry(NamedTuple):
    """One iteration on some `rows` of the whole batch, at a time from `time.perf_counter`."""

    time: float
    rows: Tensor
    controls: Tensor
    cost: Tensor
    violation: Tensor


@dataclass(frozen=True, eq=False)
class Journal:
    """`rows` are those of the problem that holds it. All its parts share the `entries`."""

    rows: Tensor
    entries: list[Entry] = field(default_factory=list)

    def note(self, controls: Tensor, cost: Tensor, violation: Tensor) -> None:
        values = (tensor.detach() for tensor in (controls, cost, violation))
        self.entries.append(Entry(time.perf_counter(), self.rows, *values))

    def map(self, function: TensorMap) -> "Journal":
        return replace(self, rows=function(self.rows, 0))
