"""Networks made of other networks. They refuse, when they are built, what would not be convex."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn

from convexgraph.nn.gn_block import PICGN
from convexgraph.nn.module import ConvexModule
from convexgraph.nn.regularisers import Dropout
from convexgraph.nn.signals import Signal

CONDITIONS = ("graph", "context", "edge_context")


class Sequential(ConvexModule):
    """Layers in a row. Call it with x and those conditions that any layer reads, in their order.

    Once a layer has made the signal convex, all later ones must be monotone. Besides convex
    modules it takes torch's `Linear`, `ReLU`, `LeakyReLU`, `Dropout` and `Identity`.
    """

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        names = [f"layer {index} ({type(layer).__name__})" for index, layer in enumerate(layers)]
        self._names, self.layers = names, nn.ModuleList(map(adopt, layers, names))
        parts = self._parts()
        check_chain(zip(names, parts, strict=True))
        self.reads = reads_of(parts)
        self.monotone = all(part.monotone for part in parts)
        self.affine = all(part.affine for part in parts)

    def describe(self, x: Any, dtype: torch.dtype, *conditions: Any, **named: Any) -> Any:
        given = bind(self, conditions, named)
        for name, layer in zip(self._names, self._parts(), strict=True):
            x = apply(layer, name, x, dtype, given)
        return x

    def _parts(self) -> list[ConvexModule]:
        return cast(list[ConvexModule], list(self.layers))


class Skip(Sequential):
    """A `Sequential` whose output is followed by the channels of its input."""

    def describe(self, x: Signal, dtype: torch.dtype, *conditions: Any, **named: Any) -> Signal:
        return super().describe(x, dtype, *conditions, **named).join(x)


def adopt(layer: Any, name: str) -> ConvexModule:
    """`layer` as a convex module."""
    if isinstance(layer, ConvexModule) and layer.rank == 2:
        return layer
    kind = type(layer)
    if kind in (nn.Dropout, nn.Identity):
        return Dropout(getattr(layer, "p", 0.0)).train(layer.training)
    if kind is nn.Linear and isinstance(layer.weight, nn.Parameter):
        return _Linear(layer)
    if kind is nn.ReLU or (kind is nn.LeakyReLU and 0 <= layer.negative_slope <= 1):
        return _Rectifier(getattr(layer, "negative_slope", 0.0))
    cause = "is not known to be convex and non-decreasing: use a layer of convexgraph.nn"
    if isinstance(layer, nn.BatchNorm1d):
        cause = "can learn a negative scale, which breaks convexity: use convexgraph.nn.BatchNorm"
    elif isinstance(layer, nn.Linear):
        cause = "computes its weight or its output in a way of its own: use a plain Linear"
    elif isinstance(layer, ConvexModule):
        cause = "takes sequences: make it the outermost network"
    raise ValueError(f"{name} {cause}")


def check_chain(layers: Iterable[tuple[str, ConvexModule]], bent_by: str | None = None) -> None:
    """Refuse a layer that may fall, after one that is not affine."""
    for name, layer in layers:
        if bent_by and not layer.monotone:
            raise ValueError(
                f"{name} can have negative weights, and its input from {bent_by} is convex, so "
                "the result would not be: use a layer that is built with monotone=True"
            )
        bent_by = bent_by if layer.affine else name


def reads_of(layers: Iterable[ConvexModule]) -> tuple[str, ...]:
    wanted = {name for layer in layers for name in layer.reads}
    return tuple(name for name in CONDITIONS if name in wanted)


def bind(
    network: ConvexModule, conditions: tuple[Any, ...], named: dict[str, Any]
) -> dict[str, Any]:
    """The network's conditions by name."""
    given = dict(zip(network.reads, conditions, strict=False)) | named
    if given.keys() != set(network.reads) or len(conditions) + len(named) != len(given):
        raise TypeError(
            f"the network takes x and then {', '.join(network.reads) or 'nothing more'}"
        )
    return given


def apply(layer: ConvexModule, name: str, x: Any, dtype: torch.dtype, given: dict[str, Any]) -> Any:
    """Describe `layer` with the conditions that it reads, and name it in any error."""
    if isinstance(x, tuple) and not isinstance(layer, PICGN | Sequential):
        raise ValueError(f"{name} takes nodes alone, not the pair (nodes, edges): call it apart")
    try:
        return layer.describe(x, dtype, **{key: given[key] for key in layer.reads})
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


class _Linear(ConvexModule):
    affine = True

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def describe(self, x: Signal, dtype: torch.dtype) -> Signal:
        return x.dense(self.weight.to(dtype), None if self.bias is None else self.bias.to(dtype))


class _Rectifier(ConvexModule):
    slope: Tensor
    monotone = True

    def __init__(self, slope: float) -> None:
        super().__init__()
        self.register_buffer("slope", torch.tensor(slope, dtype=torch.float64), persistent=False)

    def describe(self, x: Signal, dtype: torch.dtype) -> Signal:
        return x.rectify(self.slope.to(dtype).expand(x.channels))
