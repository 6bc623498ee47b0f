"""What every input-convex network here offers, given only its description."""

from typing import Any

import torch
from torch import Tensor, nn

from convexgraph.checks import as_floating
from convexgraph.nn.circuit import Circuit
from convexgraph.nn.curvature import Curvature
from convexgraph.nn.signals import Signal, curvature_of


class ConvexModule(nn.Module):
    """A network that is convex in its first argument, `(..., nodes, channels)`.

    A subclass writes `describe(x, dtype, *conditions)` alone. Its values, tangents and CVXPY form
    are all read from that description. It computes in the dtype of x, whatever its weights have.

    Attributes:
        reads: the names of its conditions, among `graph`, `context` and `edge_context`.
        monotone: whether no output falls when an input rises, if no edge weight is negative.
        affine: whether it is affine in x.
        rank: the axes of one input. With 3, the last two are described as one.
    """

    describe: Any
    reads: tuple[str, ...] = ()
    monotone, affine, rank = False, False, 2

    @property
    def curvature(self) -> Curvature:
        if any(getattr(part, "constraint", None) == "none" for part in self.modules()):
            return Curvature.UNKNOWN
        return Curvature.AFFINE if self.affine else Curvature.CONVEX

    def forward(self, x: Any, *conditions: Any, **named: Any) -> Any:
        given = [as_floating("x", part) for part in (x if isinstance(x, tuple) else (x,))]
        if (first := given[0]).ndim < self.rank:
            axes = "nodes, channels" if self.rank == 2 else "nodes, steps, channels"
            raise ValueError(f"x has shape {tuple(first.shape)}: pass (..., {axes})")
        inputs = tuple(Signal.of(part.flatten(1 - self.rank).to(first.dtype)) for part in given)
        output = self.read(
            inputs if isinstance(x, tuple) else inputs[0], first.dtype, conditions, named
        )
        if isinstance(output, tuple):
            return tuple(part.value for part in output)
        return output.value if self.rank == 2 else output.value.unflatten(-1, (first.shape[-2], -1))

    def circuit(
        self, nodes: int, channels: int, dtype: torch.dtype, *conditions: Any, **named: Any
    ) -> Circuit:
        """The network on inputs of this shape, with its non-convex inputs fixed."""
        x = Signal(nodes, channels)
        return Circuit.trace([x], self.read(x, dtype, conditions, named))

    def expression(self, x: Any, *conditions: Any, **named: Any) -> Any:
        """The output as a DCP expression of the CVXPY expression x, with the weights as they are.

        x is `(nodes, channels)`, or for one node, `(channels,)`.
        """
        return self._express(x, None, conditions, named)

    def epigraph(self, x: Any, *conditions: Any, **named: Any) -> tuple[Any, list[Any]]:
        """An affine expression, and constraints under which it is at least the network's output.

        It takes what `expression` does, and also serves smooth units, which have no DCP form.
        """
        constraints: list[Any] = []
        return self._express(x, constraints, conditions, named), constraints

    def _express(self, x: Any, constraints: Any, conditions: Any, named: dict[str, Any]) -> Any:
        from convexgraph.nn.expressions import express, matrix_of

        symbol = Signal(*(matrix := matrix_of(x)).shape)
        with torch.no_grad():
            described = self.read(symbol, torch.float64, conditions, named)
        if curvature_of(described) is Curvature.UNKNOWN:
            raise ValueError("the network has no constraint, so it has no convex CVXPY form")
        output = express(Circuit.trace([symbol], described), matrix, constraints)
        return output[0] if x.ndim == 1 else output

    def read(self, x: Any, dtype: torch.dtype, conditions: Any, named: dict[str, Any]) -> Any:
        """`describe`, with the conditions that are tensors in `dtype`."""

        def cast(value: Any) -> Any:
            floating = isinstance(value, Tensor) and value.is_floating_point()
            return value.to(dtype) if floating else value

        return self.describe(
            x, dtype, *map(cast, conditions), **{k: cast(v) for k, v in named.items()}
        )


def check_context(context: Any, nodes: int, channels: int, name: str = "context") -> Tensor:
    shape = tuple(context.shape) if isinstance(context, Tensor) else None
    if shape is None or shape[-2:] not in ((nodes, channels), (1, channels)):
        raise ValueError(f"{name} has shape {shape}: pass (..., {nodes}, {channels})")
    if not context.is_floating_point():
        raise ValueError(f"{name} is {context.dtype}: pass floating-point numbers")
    return context


def check_no_context(context: Any) -> None:
    if context is not None:
        raise TypeError(
            "the layer was built with no context, and got one argument too many: "
            "edge weights go in Graph.of(graph, nodes, weights=...)"
        )
