"""A row's cost and limit, written once for torch, CVXPY and CasADi."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.common import BOUNDS
from benchmarks.speed.rows import Term

# A limit counts as met within this share of the bounds' width, or of a reading's unit.
LIMIT_TOLERANCE = 1e-8
QUADRATIC = {"Tracking", "Total", "Effort", "Slew", "Price"}


class Algebra(NamedTuple):
    """Operations on series of steps and nodes. All but the last two give one number a problem."""

    total: Callable[[Any], Any]
    squares: Callable[[Any], Any]
    positive_total: Callable[[Any], Any]
    positive_squares: Callable[[Any], Any]
    largest: Callable[[Any], Any]
    step_totals: Callable[[Any], Any]
    changes: Callable[[Any, Any], Any]


TORCH = Algebra(
    lambda x: x.sum((-2, -1)),
    lambda x: x.square().sum((-2, -1)),
    lambda x: x.relu().sum((-2, -1)),
    lambda x: x.relu().square().sum((-2, -1)),
    lambda x: x.amax((-2, -1)),
    lambda u: u.sum(-1, keepdim=True),
    lambda u, last: torch.diff(u, dim=-2, prepend=last.expand_as(u[..., :1, :])),
)


def cost(terms: Sequence[Term], of: Algebra, x: Any, u: Any, data: Mapping[str, Any]) -> Any:
    """The cost of readings x and controls u. `data` is as in a `Task`."""
    formulas = {
        "Tracking": lambda _: of.squares(data["reference"] - x),
        "Shortfall": lambda _: of.positive_total(data["reference"] - x),
        "Excess": lambda _: of.positive_squares(x - data["reference"]),
        "Total": lambda _: of.total(x),
        "Effort": lambda target: of.squares(u - target if target else u),
        "Slew": lambda _: of.squares(of.changes(u, data["last"])),
        "Price": lambda _: of.total(u),
        "Peak": lambda _: of.largest(of.step_totals(u)),
    }
    first, *others = (weight * formulas[name](target) for name, weight, target in terms)
    return sum(others, first)


def excesses(of: Algebra, x: Any, u: Any, data: Mapping[str, Any]) -> list[Any]:
    """What the limit in `data`, if there is one, keeps at or below 0."""
    if "floor" in data:
        return [data["floor"] - x]
    if "ceiling" in data:
        return [x - data["ceiling"]]
    if "budget" in data:
        return [(of.step_totals(u) - data["budget"]) / BOUNDS[1]]
    if "rate" in data:
        changes = of.changes(u, data["last"])
        return [(sign * changes - data["rate"]) / BOUNDS[1] for sign in (1, -1)]
    return []


def violation(x: Tensor, u: Tensor, data: Mapping[str, Tensor]) -> Tensor:
    """By how much each problem breaks its bounds or its limit."""
    parts = [(u - u.clamp(*BOUNDS)).abs() / BOUNDS[1], *excesses(TORCH, x, u, data)]
    return torch.stack([TORCH.largest(part) for part in parts]).amax(0)
