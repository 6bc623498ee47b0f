"""The local problem: a control problem near a point, as a convex problem in the step d.

    minimise ½ d'Hd + g'd + Σᵢ capᵢ (aᵢ'd + cᵢ)₊   subject to   lower ≤ d ≤ upper

Its rows aᵢ are the cost's hinges, and then the kinks of the lifted units. A unit with input z and
slope a gives its current linear piece plus (1 - a)(±z)₊, with the sign that points across the kink.
So it is one more hinge, whose cap is (1 - a) times the Lagrangian's derivative in its output. Only
a unit with a positive cap can hold the optimum on its kink, and only those need lifting.

The network is piecewise linear, so H, which is Gauss-Newton's, is also the exact Hessian.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from convexgraph.nn.pieces import Piece
from convexgraph.problems.batched import Rows, diagonal, left_product
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.point import Point

# A direction with less than this share of its controls' own curvature counts as flat.
LEAST_CURVATURE = 1e-11
# Columns in each product that builds the Hessian: fewer skip more zeros, more run faster.
_BLOCK = 100


@dataclass(frozen=True, eq=False)
class LocalProblem(Rows):
    """The problem in this module's docstring, for a batch, in float64.

    Multipliers of it are `(batch, rows + size)`: the rows' within [0, cap], and then the bounds',
    positive at `upper` and negative at `lower`.

    Attributes:
        coupling: the dense part of H, `(batch, size, size)`, or None if H is diagonal.
        curvature: the diagonal part of H.
        rows: a, `(batch, rows, size)`.
        offsets: c.
        caps: a row with cap 0 has no effect.
    """

    coupling: Tensor | None
    curvature: Tensor
    gradient: Tensor
    rows: Tensor
    offsets: Tensor
    caps: Tensor
    lower: Tensor
    upper: Tensor

    @property
    def hessian_diagonal(self) -> Tensor:
        return self.curvature if self.coupling is None else self.curvature + diagonal(self.coupling)

    def hessian(self) -> Tensor:
        """H, as a new dense tensor."""
        if self.coupling is None:
            return torch.diag_embed(self.curvature)
        hessian = self.coupling.clone()
        diagonal(hessian).add_(self.curvature)
        return hessian

    def bend(self, step: Tensor) -> Tensor:
        """Hd."""
        product = self.curvature * step
        return product if self.coupling is None else product + left_product(step, self.coupling)

    def lagrangian_gradient(self, step: Tensor, multipliers: Tensor) -> Tensor:
        """Hd + g + A'λ, given the rows' multipliers λ."""
        gradient = self.gradient + self.bend(step)
        if multipliers.shape[1]:
            gradient += left_product(multipliers, self.rows)
        return gradient


@dataclass(frozen=True, eq=False)
class Linearisation(Rows):
    """The dense derivatives of one piece.

    They may be rounded to float32, or come from a nearby piece. That changes how fast the steps
    converge but not where to, since a local problem takes its gradient from the exact adjoint.

    Attributes:
        above: the piece that they were taken on.
        magnitudes: the Jacobian's absolute values.
        coupling: the Hessian of the tracking terms, or None if there are none.
    """

    above: Tensor
    jacobian: Tensor
    magnitudes: Tensor
    coupling: Tensor | None

    @classmethod
    def of(cls, problem: ControlProblem, piece: Piece) -> "Linearisation":
        """Differentiate `piece`, in its own dtype."""
        jacobian, coupling = piece.jacobian().double(), None
        if problem.tracking.weight.shape[1]:
            weights = problem.tracking.curvature
            by_step = weights.unflatten(1, (problem.steps, -1))
            invariant = piece.is_steady and (by_step == by_step[:, :1]).all()
            gram = _toeplitz_gram if invariant else _causal_gram
            coupling = gram(jacobian, weights, problem.steps)
        return cls(piece.above, jacobian, jacobian.abs(), coupling)


def localise(
    problem: ControlProblem,
    point: Point,
    piece: Piece,
    linearisation: Linearisation,
    gradient: Tensor,
    lifted: Tensor,
    caps: Tensor,
) -> tuple[LocalProblem, Tensor]:
    """The local problem at `point`, and the point's multipliers for it.

    Args:
        piece: the piece of `point`.
        gradient: the Lagrangian's gradient at `point`, without the bounds' part.
        lifted: indices of units, `(batch, count)`, among them all that are held on their kinks.
        caps: their caps.
    """
    across = point.across(lifted)
    hinges, (batch, size) = point.hinges.shape[1], gradient.shape
    rows = gradient.new_empty(batch, hinges + lifted.shape[1], size)
    if hinges:
        jacobian = linearisation.jacobian.unsqueeze(1)
        block = rows[:, :hinges].unflatten(1, (-1, jacobian.shape[2]))
        torch.neg(jacobian.expand_as(block), out=block)
    rows[:, hinges:] = across.unsqueeze(2) * piece.unit_rows(lifted)
    multipliers = torch.cat([point.hinges, across * point.kinks.gather(1, lifted)], dim=1)
    local = LocalProblem(
        linearisation.coupling,
        problem.effort.curvature,
        gradient - left_product(multipliers, rows),
        rows,
        torch.cat([problem.hinges(point.states), across * point.inputs.gather(1, lifted)], dim=1),
        torch.cat([problem.hinge_weights, caps], dim=1),
        problem.lower - point.controls,
        problem.upper - point.controls,
    )
    return local, torch.cat([multipliers.clamp_min(0).minimum(local.caps), point.bounds], dim=1)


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
