"""References, costs, limits and forecasts that change with time, as each plan sees them."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convexgraph.checks import check_finite, quantity
from convexgraph.problems.costs import Cost, Term
from convexgraph.problems.limits import ROW_LIMITS, bound_pair

# From the step, to the argument for the plan that is made there.
Schedule = Callable[[int], Any]


def schedule(name: str, value: Any, horizon: int) -> Schedule:
    """Read the argument `name` of an MPC layer, with time in place of the horizon's axis.

    The last entry of a trajectory holds beyond its end. A function is a schedule already.
    """
    if isinstance(value, Cost):
        return lambda step: sum(_slid(term, step, horizon) for term in value.terms())
    if callable(value):
        return value
    if value is None:
        return lambda _: None
    if name == "bounds":
        sides = [schedule("a bound", side, horizon) for side in bound_pair(value)]
        return lambda step: tuple(side(step) for side in sides)
    series = quantity(name, value)
    if isinstance(series, Tensor):
        check_finite(name, series, allow_infinite=name in ("a bound", *ROW_LIMITS))
    return lambda step: _ahead(series, step, horizon)


def _ahead(series: Any, step: int, horizon: int) -> Any:
    if not isinstance(series, Tensor) or series.ndim < 2 or series.shape[-2] == 0:
        return series
    times = torch.arange(step, step + horizon, device=series.device)
    return series[..., times.clamp_max(series.shape[-2] - 1), :]


def _slid(term: Term, step: int, horizon: int) -> Term:
    """A copy whose own attributes hide the parameters and buffers that it shares with `term`."""
    slid = copy.copy(term)
    for named in (term.named_parameters, term.named_buffers):
        tensors = named(recurse=False, remove_duplicate=False)
        vars(slid).update({name: _ahead(tensor, step, horizon) for name, tensor in tensors})
    return slid
