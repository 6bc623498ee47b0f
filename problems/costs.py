"""Cost terms. Add them with `+`; each is summed over steps and nodes."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from convexgraph.checks import Quantity, check_choice, check_finite, hold, quantity

# How a term changes when a reading grows.
Trend = Literal["rising", "falling", "ignored", "mixed"]


class Cost(nn.Module):
    """A sum of terms. Any weight or target that is a `Parameter` is among its parameters."""

    def terms(self) -> Iterator["Term"]:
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

    def terms(self) -> Iterator["Term"]:
        for part in self.parts:
            yield from cast(Cost, part).terms()


class Term(Cost):
    """One term.

    Attributes:
        convex: whether it is convex in readings and controls together.
        readings: how it changes when a reading grows.
    """

    convex = True
    readings: Trend = "ignored"

    @property
    def name(self) -> str:
        return type(self).__name__

    def terms(self) -> Iterator["Term"]:
        yield self

    def extra_repr(self) -> str:
        values = {k: getattr(self, k, None) for k in ("weight", "reference", "target", "power")}
        return ", ".join(f"{k}={v}" for k, v in values.items() if isinstance(v, float | int))


class Weighted(Term):
    """A term whose weight broadcasts to the shape of the readings, or of the controls."""

    weight: Quantity

    def __init__(self, weight: Quantity = 1.0) -> None:
        super().__init__()
        hold(self, "weight", quantity(f"{self.name}'s weight", weight))
        self.check_weight(torch.as_tensor(self.weight, dtype=torch.float64))

    def check_weight(self, weight: Tensor) -> None:
        """Require a finite weight that is not negative."""
        check_finite(f"{self.name}'s weight", weight)
        if not isinstance(self, Price) and (weight < 0).any():
            raise ValueError(
                f"{self.name}'s weight is {weight.min().item():.6g}, which would reward the error: "
                "pass a weight of 0 or more, such as the softplus of a learned one"
            )


class Referenced(Weighted):
    """A term on the readings. Its `reference` is by default the one passed to the layer."""

    reference: Quantity | None

    def __init__(self, weight: Quantity = 1.0, *, reference: Quantity | None = None) -> None:
        super().__init__(weight)
        name = f"{self.name}'s reference"
        hold(self, "reference", None if reference is None else quantity(name, reference))


class Tracking(Referenced):
    """Σ weight · (x - r)², for readings x and the reference r."""

    readings: Trend = "mixed"


class OneSided(Referenced):
    """A term that counts only on one side of the reference, to the `power` 1 or 2."""

    def __init__(self, weight: Quantity, reference: Quantity | None, power: int) -> None:
        super().__init__(weight, reference=reference)
        if isinstance(power, bool | Tensor) or power not in (1, 2):
            raise ValueError(f"{self.name}'s power is {power!r}: choose 1 or 2")
        self.power = int(power)


class Shortfall(OneSided):
    """Σ weight · max(r - x, 0) ^ power, for readings x and the reference r."""

    readings: Trend = "falling"

    def __init__(
        self, weight: Quantity = 1.0, *, reference: Quantity | None = None, power: int = 1
    ) -> None:
        super().__init__(weight, reference, power)


class Excess(OneSided):
    """Σ weight · max(x - r, 0) ^ power, for readings x and the reference r."""

    readings: Trend = "rising"

    def __init__(
        self, weight: Quantity = 1.0, *, reference: Quantity | None = None, power: int = 2
    ) -> None:
        super().__init__(weight, reference, power)


class Total(Weighted):
    """Σ weight · x, for readings x."""

    readings: Trend = "rising"


class Effort(Weighted):
    """Σ weight · (u - target)², for controls u."""

    target: Quantity

    def __init__(self, weight: Quantity = 1.0, target: Quantity = 0.0) -> None:
        super().__init__(weight)
        hold(self, "target", quantity("Effort's target", target))


class Slew(Weighted):
    """Σ weight · (uₖ - uₖ₋₁)². The first change is from the last control of the history."""


class Price(Weighted):
    """Σ weight · u. This weight alone may be negative."""


class Peak(Weighted):
    """The largest, over the steps, of the total Σ weight · u in a step."""


class Custom(Term):
    """A term of your own: `function(states, controls)`, twice differentiable, in torch.

    It gets float64 tensors `(..., steps, n)` and `(..., steps, m)`, and returns the batch axes
    followed by at most two more, which are summed. Gradients reach every tensor that it uses.

    Args:
        convex: declares it convex in both arguments together.
        readings: declares that it is `"rising"` or `"falling"` in each reading, or that the
            readings are `"ignored"`. With `convex`, that lets a problem be solved globally.
        expression: the same function of two CVXPY expressions, which `MPCLayer.problem` needs.
    """

    def __init__(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        *,
        convex: bool = False,
        readings: Trend = "mixed",
        expression: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        super().__init__()
        if not callable(function):
            raise TypeError(f"Custom takes a function of states and controls, not {function!r:.60}")
        check_choice("readings", readings, ("rising", "falling", "ignored", "mixed"))
        self.function, self.expression = function, expression
        self.convex, self.readings = bool(convex), readings

    @property
    def name(self) -> str:
        return f"Custom({getattr(self.function, '__name__', type(self.function).__name__)})"
