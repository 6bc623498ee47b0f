"""Cost terms. Add them with `+`; each is summed over steps and nodes."""

from collections.abc import Iterator
from numbers import Real
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor, nn

from convexgraph.checks import as_floating, check_finite

Quantity = float | Tensor
Kind = Literal["tracking", "shortfall", "effort"]


class Term(NamedTuple):
    """One term as the solvers see it. A target of None stands for the reference in the call."""

    kind: Kind
    name: str
    weight: Quantity
    target_name: str
    target: Quantity | None


class Cost(nn.Module):
    """A sum of terms. Any weight or target that is a `Parameter` is among its parameters."""

    def terms(self) -> Iterator[Term]:
        raise NotImplementedError

    def __add__(self, other: "Cost") -> "Cost":
        return _Sum(self, other) if isinstance(other, Cost) else NotImplemented

    def __radd__(self, other: int) -> "Cost":
        return self if other == 0 else NotImplemented


class _Sum(Cost):
    def __init__(self, *parts: Cost) -> None:
        super().__init__()
        self.parts = nn.ModuleList()
        for part in parts:
            self.parts.extend(part.parts if isinstance(part, _Sum) else [part])

    def terms(self) -> Iterator[Term]:
        for part in self.parts:
            yield from cast(Cost, part).terms()


class _Single(Cost):
    weight: Quantity
    _kind: Kind
    _target = "reference"

    def __init__(self, weight: Any, target: Any) -> None:
        super().__init__()
        name = type(self).__name__
        hold(self, "weight", quantity(f"{name}'s weight", weight))
        check_weight(f"{name}'s weight", torch.as_tensor(self.weight, dtype=torch.float64))
        if target is not None:
            target = quantity(f"{name}'s {self._target}", target)
        hold(self, self._target, target)

    def terms(self) -> Iterator[Term]:
        name, target = type(self).__name__, getattr(self, self._target)
        yield Term(self._kind, f"{name}'s weight", self.weight, f"{name}'s {self._target}", target)

    def extra_repr(self) -> str:
        values = {name: getattr(self, name) for name in ("weight", self._target)}
        return ", ".join(f"{name}={v}" for name, v in values.items() if isinstance(v, float))


class Tracking(_Single):
    """Σ weight · (x - r)², for readings x. Both arguments broadcast to `(..., steps, n)`.

    Args:
        reference: r; by default, the reference passed to the layer.
    """

    _kind = "tracking"

    def __init__(self, weight: Quantity = 1.0, *, reference: Quantity | None = None) -> None:
        super().__init__(weight, reference)


class Shortfall(_Single):
    """Σ weight · max(r - x, 0), for readings x. Both arguments broadcast to `(..., steps, n)`.

    Args:
        reference: r; by default, the reference passed to the layer.
    """

    _kind = "shortfall"

    def __init__(self, weight: Quantity = 1.0, *, reference: Quantity | None = None) -> None:
        super().__init__(weight, reference)


class Effort(_Single):
    """Σ weight · (u - target)², for controls u. Both arguments broadcast to `(..., steps, m)`."""

    _kind = "effort"
    _target = "target"

    def __init__(self, weight: Quantity = 1.0, target: Quantity = 0.0) -> None:
        super().__init__(weight, quantity("Effort's target", target))


def quantity(name: str, value: Any) -> Quantity:
    """A number as a float, a tensor as it is, and a list or an array as a float64 tensor."""
    if isinstance(value, Real):
        return float(value)
    return as_floating(name, value, dtype=None if isinstance(value, Tensor) else torch.float64)


def hold(module: nn.Module, name: str, value: Quantity | None) -> None:
    """Store `value` so that it moves with `module`, and trains with it if it is a `Parameter`."""
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        module.register_buffer(name, value)
    else:
        setattr(module, name, value)


def check_weight(name: str, weight: Tensor) -> None:
    """Require a finite weight that is not negative."""
    check_finite(name, weight)
    if (weight < 0).any():
        raise ValueError(
            f"{name} is {weight.min().item():.6g}, which would reward the error: pass a weight "
            "of 0 or more, such as the softplus of a learned one"
        )
