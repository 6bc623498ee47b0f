"""From cost terms and limits to the smooth part and the hinges of a control problem."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convexgraph.nn import Curvature
from convexgraph.problems import costs
from convexgraph.problems.analysis import is_exact
from convexgraph.problems.hinges import Block, Hinges
from convexgraph.problems.opaque import RowFunction, in_double
from convexgraph.problems.reader import Reader
from convexgraph.problems.smooth import Smooth, Squares

# What a hinge on each kind of node weighs.
_WEIGHED: dict[str, Any] = {"sensor": "readings", "actuator": "changes", "total": "totals"}


class Given(NamedTuple):
    """A built-in term, with its checked weight and target."""

    term: costs.Weighted
    weight: Tensor
    target: Tensor


def read_terms(reader: Reader, cost: costs.Cost, reference: Any, last: Tensor) -> list[Given]:
    """Read the built-in terms of `cost`.

    Args:
        last: what the controls' changes are taken from, `(..., steps, m)`; see `Smooth.changes`.
    """
    given = []
    for term in cost.terms():
        if not isinstance(term, costs.Weighted):
            continue
        node = "actuator" if term.readings == "ignored" else "sensor"
        weight, target = reader.read(f"{term.name}'s weight", term.weight, node), last
        term.check_weight(weight)
        if isinstance(term, costs.Effort):
            target = reader.read("Effort's target", term.target, node)
        elif isinstance(term, costs.Referenced) and term.reference is not None:
            target = reader.read(f"{term.name}'s reference", term.reference, node)
        elif isinstance(term, costs.Referenced):
            if reference is None:
                raise ValueError(
                    f"{term.name}'s reference is missing: pass a reference in the call"
                )
            target = reader.read("reference", reference, node)
        given.append(Given(term, weight, target))
    return given


def smooth_part(reader: Reader, cost: costs.Cost, given: list[Given]) -> Smooth:
    rows = reader.batch.numel()

    def squares(kind: type, node: str) -> Squares:
        pairs = [entry[1:] for entry in given if isinstance(entry.term, kind)]
        if not pairs:
            return Squares(
                *[reader.like.new_empty(rows, 0, reader.steps * reader.counts[node])] * 2
            )
        columns = zip(*pairs, strict=True)
        return Squares(*(torch.stack([reader.flat(t, node) for t in c], 1) for c in columns))

    def linear(kind: type, node: str) -> Tensor | None:
        weights = [reader.flat(g.weight, node) for g in given if isinstance(g.term, kind)]
        return torch.stack(weights).sum(0) if weights else None

    customs = [
        RowFunction(
            _unpadded(reader, partial(_call_custom, term.name, in_double(term.function))),
            reader.batch,
            reader.steps,
            torch.arange(rows, device=reader.like.device),
        )
        for term in cost.terms()
        if isinstance(term, costs.Custom)
    ]
    return Smooth(
        squares(costs.Tracking, "sensor"),
        squares(costs.Effort, "actuator"),
        squares(costs.Slew, "actuator"),
        linear(costs.Price, "actuator"),
        linear(costs.Total, "sensor"),
        tuple(customs),
        reader.counts["actuator"],
    )


def hinge_part(
    reader: Reader, given: list[Given], limits: dict[str, Tensor], last: Tensor, shape: Curvature
) -> tuple[Hinges, Tensor]:
    """The hinges, and the prices of the peaks' levels."""
    steps, m, rows = reader.steps, reader.counts["actuator"], reader.batch.numel()
    blocks, none = list[Block](), reader.like.new_empty(rows, 0)
    levels, weights, prices, shares = [none], [none], [none], [none]

    def add(name: str, kind: Any, node: str, sign: int, level: Tensor, weight: Tensor) -> None:
        convex = node != "sensor" or is_exact("rising" if sign > 0 else "falling", shape)
        blocks.append(Block(name, kind, _WEIGHED[node], level.shape[1], sign, convex))
        levels.append(level)
        weights.append(weight)

    def add_limit(name: str, node: str, sign: int, level: Tensor) -> None:
        present = (level := reader.flat(level, node, torch.inf)).isfinite()
        add(name, "hard", node, sign, level.where(present, 0.0), present.double())

    for term, weight, target in given:
        if isinstance(term, costs.OneSided):
            sign, kind = (1 if term.readings == "rising" else -1), ("linear", "squared")
            level, weight = sign * reader.flat(target, "sensor"), reader.flat(weight, "sensor")
            add(term.name, kind[term.power - 1], "sensor", sign, level, weight)
    for name, sign in (("floor", -1), ("ceiling", 1)):
        if name in limits:
            add_limit(name, "sensor", sign, sign * limits[name])
    for sign in (1, -1) if "rate" in limits else ():
        add_limit("rate", "actuator", sign, limits["rate"] + sign * last)
    if "budget" in limits:
        add_limit("budget", "total", 1, limits["budget"])
        shares.append(none.new_ones(rows, steps * m))
    for weight in (entry.weight for entry in given if isinstance(entry.term, costs.Peak)):
        # The price carries the weight's size, so that the level has the units of the controls.
        weight = reader.flat(weight, "actuator")
        prices.append(price := weight.amax(1, keepdim=True))
        shares.append((weight / price.where(price > 0, 1.0)).where(price > 0, 1.0))
        add("Peak", "linear", "total", 1, none.new_zeros(rows, steps), 2 * price.expand(-1, steps))
    stacked = torch.cat(shares, dim=1).view(rows, len(shares) - 1, steps * m)
    level, weight = torch.cat(levels, dim=1), torch.cat(weights, dim=1)
    return Hinges(tuple(blocks), stacked, m, level, weight), torch.cat(prices, dim=1)


def _unpadded(reader: Reader, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function`, called once for each size of layout in the batch, on the real nodes alone."""
    nodes, batch = ("sensor", "actuator"), reader.batch
    if all(reader.masks[node] is None for node in nodes) or not batch.numel():
        return function
    real = [reader.flat(reader.like.new_ones(1), node)[:, : reader.counts[node]] for node in nodes]
    kinds, kind_of = torch.cat(real, dim=1).bool().unique(dim=0, return_inverse=True)

    def total(*series: Tensor) -> Tensor:
        result = series[0].new_zeros(batch.numel())
        for index, kind in enumerate(kinds):
            inside, masks = kind_of == index, kind.split([part.shape[-1] for part in series])
            # The other rows take the values of one of this size, and their results are dropped.
            rows = torch.arange(len(inside), device=kind.device)
            rows = rows.where(inside, rows[inside][0]).view(batch)
            parts = (
                part.reshape(-1, *part.shape[-2:])[rows][..., mask.nonzero()[:, 0]]
                for part, mask in zip(series, masks, strict=True)
            )
            result = result + function(*parts).reshape(len(inside), -1).sum(1) * inside
        return result.view(batch)

    return total


def _call_custom(
    name: str, function: Callable[..., Any], states: Tensor, controls: Tensor
) -> Tensor:
    value, batch = function(states, controls), states.shape[:-2]
    if not isinstance(value, Tensor) or value.dtype != torch.float64:
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} returned {found}: compute it in torch, from its float64 arguments")
    if value.shape[: len(batch)] != batch or value.ndim > len(batch) + 2:
        raise ValueError(
            f"{name} returned shape {tuple(value.shape)} for the batch shape {tuple(batch)}: "
            "keep those axes first, and add at most two"
        )
    return value
