"""The dense derivatives of a control problem at a point."""

from dataclasses import dataclass
from typing import cast

from torch import Tensor

from convexgraph.nn.pieces import Piece
from convexgraph.problems.batched import Rows, left_magnitudes, left_product, right_product
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.dynamics import Derivatives
from convexgraph.problems.point import Point
from convexgraph.problems.products import Products

# Columns in each product that builds the Hessian: fewer skip more zeros, more run faster.
_BLOCK = 100


@dataclass(frozen=True, eq=False)
class Linearisation(Rows):
    """The Jacobian of the readings and the exact Hessian of the Lagrangian, in the variables.

    They may come from a nearby point. That changes how fast the steps converge but not where
    to, since a local problem takes its gradient from the exact adjoint.

    Attributes:
        above: the sides of the units that they were taken on.
        coupling: the Hessian without `Effort` and the squared hinges, or None if that is zero.
    """

    above: Tensor
    jacobian: Tensor
    coupling: Tensor | None

    @classmethod
    def of(
        cls, problem: ControlProblem, point: Point, piece: Derivatives, *, bent: bool = True
    ) -> "Linearisation":
        """Differentiate `piece`, with the multipliers of `point`.

        Args:
            bent: include the curvature of the dynamics. Without it, this is Gauss-Newton.
        """
        smooth, force = problem.smooth, point.states
        if problem.dynamics.curved:
            force = problem.slopes(point.states, point.variables, point.hinges)[0]
        jacobian, bending = (
            piece.derivatives(force, point.held) if bent else (piece.jacobian(), None)
        )
        tracked = None
        if smooth.tracking:
            weights = smooth.tracking.curvature
            by_step = weights.unflatten(1, (problem.steps, -1))
            if not problem.dynamics.causal:
                tracked = (jacobian * weights.unsqueeze(2)).mT @ jacobian
            elif piece.is_steady and (by_step == by_step[:, :1]).all():
                tracked = _toeplitz_gram(jacobian, weights, problem.steps)
            else:
                tracked = _causal_gram(jacobian, weights, problem.steps)
        others = smooth.coupling(point.states, problem.controls(point.variables), jacobian)
        parts = [part for part in (tracked, bending, others) if part is not None]
        coupling = problem.pad(sum(parts[1:], parts[0]), 2) if parts else None
        jacobian = problem.pad(jacobian)
        return cls(point.above, jacobian, coupling)

    def push(self, step: Tensor) -> Tensor:
        """Jd."""
        return right_product(self.jacobian, step)

    def pull(self, forces: Tensor) -> Tensor:
        """J'f."""
        return left_product(forces, self.jacobian)

    def reach(self, sizes: Tensor) -> Tensor:
        """The size of what variables of these `sizes` give the last reading, `(batch, 1)`."""
        return (self.jacobian[:, -1].abs() * sizes).sum(1, keepdim=True)

    def spread(self, forces: Tensor) -> Tensor:
        """The size of the terms of J'f, from the sizes of the `forces`."""
        return left_magnitudes(forces, self.jacobian)

    def stiffness(self, sizes: Tensor) -> Tensor | float:
        """The same for the product of `coupling` with variables of these `sizes`."""
        return 0.0 if self.coupling is None else left_magnitudes(sizes, self.coupling)


# What the KKT conditions are scaled by.
Slopes = Linearisation | Products


def slopes_at(problem: ControlProblem, point: Point, piece: Derivatives) -> Slopes:
    """The exact derivatives at `point`, in the form that suits the size of `problem`."""
    if problem.dense:
        return Linearisation.of(problem, point, piece)
    return Products(problem, point.above, cast(Piece, piece))


def _causal_gram(jacobian: Tensor, weights: Tensor, steps: int) -> Tensor:
    """J' diag(w) J, from the blocks on and below the diagonal: a quarter of the arithmetic."""
    batch, readings, size = jacobian.shape
    n, m = readings // steps, size // steps
    stride = -(-_BLOCK // m)
    gram = jacobian.new_empty(batch, size, size)
    for step in range(0, steps, stride):
        start, stop = step * m, (step + stride) * m
        later = jacobian[:, step * n :, :stop]
        block = (later[:, :, start:] * weights[:, step * n :, None]).mT @ later
        gram[:, start:stop, :stop] = block
        gram[:, :start, start:stop] = block[:, :, :start].mT
    return gram


def _toeplitz_gram(jacobian: Tensor, weights: Tensor, steps: int) -> Tensor:
    """The same where nothing changes with time, so each step's term is the last one's, shifted."""
    n, m = jacobian.shape[1] // steps, jacobian.shape[2] // steps
    last = jacobian[:, -n:]
    gram = (last * weights[:, -n:, None]).mT @ last
    for start in reversed(range(0, (steps - 1) * m, m)):
        gram[:, start : start + m, :-m] += gram[:, start + m : start + 2 * m, m:]
    return gram
