"""Hard limits, as users give them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convexgraph.checks import Quantity, check_finite, first_index, quantity

# Limits by name: "lower" and "upper" (the bounds), and any of `ROW_LIMITS`.
Limits = dict[str, Quantity]
ROW_LIMITS = ("floor", "ceiling", "budget", "rate")


def read_limits(bounds: Any, **others: Any) -> Limits:
    """Check the limits that are not None. In the pair `bounds`, None stands for no bound."""
    limits = {name: quantity(name, value) for name, value in others.items() if value is not None}
    if bounds is not None:
        for name, bound, default in zip(
            ("lower", "upper"), bound_pair(bounds), (-1, 1), strict=True
        ):
            limits[name] = default * torch.inf if bound is None else quantity(title(name), bound)
    numbers = {name: value for name, value in limits.items() if isinstance(value, float)}
    check_limits({name: torch.tensor(v, dtype=torch.float64) for name, v in numbers.items()})
    return limits


def bound_pair(bounds: Any) -> Sequence[Any]:
    """Require `(lower, upper)`."""
    if not isinstance(bounds, Sequence) or len(bounds) != 2:
        raise TypeError(f"bounds must be a pair (lower, upper), not {bounds!r:.60}")
    return bounds


def check_limits(limits: dict[str, Tensor]) -> None:
    """Refuse limits that nothing could meet, whatever the model. Their shapes must broadcast."""
    for name, limit in limits.items():
        check_finite(title(name), limit, allow_infinite=True)
    if "lower" in limits and "upper" in limits:
        lower, upper = torch.broadcast_tensors(limits["lower"], limits["upper"])
        crossed = (lower > upper) | lower.isposinf() | upper.isneginf()
        if crossed.any():
            index = first_index(crossed)
            raise ValueError(
                f"the bounds cross{f' at index {index}' if index else ''}: no value lies between "
                f"lower = {lower[index].item():.6g} and upper = {upper[index].item():.6g}"
            )
    if "rate" in limits and (limits["rate"] < 0).any():
        raise ValueError(f"rate is {limits['rate'].min().item():.6g}: pass a size of 0 or more")
    for name, wrong in (("floor", torch.inf), ("ceiling", -torch.inf), ("budget", -torch.inf)):
        if name in limits and (limits[name] == wrong).any():
            raise ValueError(f"{name} holds {wrong}, which nothing meets: {-wrong} means no limit")


def title(name: str) -> str:
    """What errors call a limit."""
    return f"the {name} bound" if name in ("lower", "upper") else name
