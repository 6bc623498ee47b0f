"""The two kinds of dynamics that solvers see: a network's circuits, and any torch function.

Both map flat controls `(batch, steps · m)` to flat readings, and to the inputs of their units.
"""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from convexgraph.nn import Curvature, Rollout
from convexgraph.nn.operators import TensorMap
from convexgraph.nn.pieces import Piece
from convexgraph.nn.units import Units
from convexgraph.problems.opaque import (
    RowFunction,
    dense_hessian,
    dense_jacobian,
    gradients,
    recording,
)


@dataclass(frozen=True, eq=False)
class Network:
    """Dynamics read from a `Rollout`, whose tensors have one batch axis or none."""

    rollout: Rollout
    steps: int
    causal = True

    @cached_property
    def units(self) -> Units:
        return Units(self.rollout, self.steps)

    @property
    def curvature(self) -> Curvature:
        return self.rollout.curvature

    @property
    def curved(self) -> bool:
        """Whether the second derivatives can be other than zero."""
        return self.units.any_smooth

    def evaluate(self, controls: Tensor, sides: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.units.evaluate(controls, sides)

    def traced(self, controls: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
        """`evaluate`, for one gradient in the controls with a graph, and then one backward pass."""
        from convexgraph.nn.traced import traced

        return traced(self.units, controls, sides)

    def near(self, controls: Tensor, inputs: Tensor, sides: Tensor) -> Piece:
        return Piece(self.units, sides, inputs)

    def map(self, function: TensorMap) -> "Network":
        return Network(self.rollout.map(function), self.steps)


@dataclass(frozen=True, eq=False)
class Opaque:
    """Dynamics of unknown curvature. They have no units."""

    function: RowFunction
    curvature = Curvature.UNKNOWN
    curved = True
    causal = False

    def evaluate(self, controls: Tensor, sides: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.function(controls), controls[:, :0]

    traced = evaluate

    def near(self, controls: Tensor, inputs: Tensor, sides: Tensor) -> "OpaquePiece":
        return OpaquePiece(self.function, controls)

    def map(self, function: TensorMap) -> "Opaque":
        return Opaque(self.function.map(function))


class OpaquePiece:
    """What a `Piece` offers, from autograd."""

    is_steady = False

    def __init__(self, function: RowFunction, controls: Tensor) -> None:
        with recording(controls) as (self._controls,):
            self._states = function(self._controls)

    def pull(self, readings: Tensor, inputs: Tensor | None = None) -> Tensor:
        with recording():
            return gradients(self._states * readings.clone(), self._controls)[0]

    def pull_with_caps(self, readings: Tensor, inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.pull(readings), readings[:, :0]

    def unit_rows(self, chosen: Tensor) -> Tensor:
        return self._controls.new_empty(*chosen.shape, self._controls.shape[1])

    def jacobian(self) -> Tensor:
        with recording():
            return dense_jacobian(self._states, self._controls)

    def derivatives(self, readings: Tensor, inputs: Tensor | None) -> tuple[Tensor, Tensor | None]:
        with recording():
            hessian = dense_hessian(self._states * readings.clone(), self._controls)
        return self.jacobian(), hessian


Dynamics = Network | Opaque
Derivatives = Piece | OpaquePiece
