"""The local problem at an optimum, cut down to its active rows.

    minimise ½ d'Kd + g'd   subject to   Ad + c ≤ 0 and the active bounds

K is the exact Hessian H plus a penalty on the active rows and bounds. That leaves the solution and
its derivatives as they are, and makes K definite wherever the optimum is a strict minimum. Both
gradient paths start here, and so does the check that a stationary point is a minimum.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from convexgraph.problems.batched import diagonal, leading, left_product, take_rows
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.definite import Scaled, is_definite, least_penalty
from convexgraph.problems.linearisation import Linearisation
from convexgraph.problems.local import LEAST_CURVATURE, localise
from convexgraph.problems.point import Point

# Rows count as dependent below this singular value, and curvature as negative below this.
DEPENDENT = 1e-10
_NEGATIVE = -1e-8
_MARGIN = 100 * LEAST_CURVATURE


@dataclass(frozen=True, eq=False)
class ActiveProblem:
    """The problem in this module's docstring, for a batch.

    Attributes:
        hessian: K, `(batch, size, size)`, made definite along `flat` too.
        rows: A, `(batch, count, size)`, padded with zero rows.
        index: each row's place among the hinges and then the `held_units`.
        sides: 1 for a variable held at its upper bound, -1 at its lower bound, and else 0.
        jacobian: that of the readings.
        flat: orthonormal directions in which the cost does not rise, padded with zero columns.
        stretch: the factors from the variables to the coordinates of `flat`.
        descent: a direction of negative curvature that keeps the active rows, or else zeros.
    """

    hessian: Tensor
    rows: Tensor
    index: Tensor
    sides: Tensor
    jacobian: Tensor
    flat: Tensor
    stretch: Tensor
    descent: Tensor

    def moves_freely(self, cotangent: Tensor) -> Tensor:
        """Whether cotangent'u differs between equally good optima, `(batch,)`."""
        cotangent = cotangent / self.stretch
        return left_product(cotangent, self.flat).norm(dim=1) > 1e-5 * cotangent.norm(dim=1)


def held_units(point: Point) -> tuple[Tensor, Tensor]:
    """The indices of the units on their kinks, and which of them are not padding."""
    return leading(point.kinks != 0)


def active_sides(problem: ControlProblem, point: Point) -> Tensor:
    """See `ActiveProblem.sides`."""
    fixed = (problem.lower == problem.upper) & (point.bounds == 0)
    return point.bounds.sign() - fixed.double()


def active_hinges(problem: ControlProblem, point: Point) -> tuple[Tensor, Tensor]:
    """The curvature of each squared hinge that pushes, and which others are on their corners."""
    hinges, pushing = problem.hinges, point.hinges > 0
    on_corner = pushing & (point.hinges < hinges.caps) & ~hinges.squared
    return 2 * hinges.weight * (pushing & hinges.squared), on_corner


def active_problem(problem: ControlProblem, point: Point) -> ActiveProblem:
    """The active problem at the stationary `point`."""
    piece, (lifted, held) = point.piece(problem), held_units(point)
    linearisation, sides = Linearisation.of(problem, point, piece), active_sides(problem, point)
    local, _ = localise(problem, point, piece, linearisation, 0 * sides, lifted, held.double())
    hessian, (stiffness, on_corner) = local.hessian(), active_hinges(problem, point)
    if stiffness.any():
        index, _ = leading(stiffness > 0)
        rows = take_rows(local.rows, index)
        hessian.baddbmm_((rows * stiffness.gather(1, index).unsqueeze(2)).mT, rows)
    index, used = leading(torch.cat([on_corner, held], dim=1))
    rows = take_rows(local.rows, index) * used.unsqueeze(2)

    scaled, pinned = Scaled(hessian, rows, problem.scale), sides != 0
    unit, stiffness = rows / scaled.lengths.unsqueeze(2), scaled.stretch.square()
    flat, descent, matrix = (
        hessian[:, :, :0],
        torch.zeros_like(sides),
        hessian.baddbmm(unit.mT, unit) if unit.shape[1] else hessian.clone(),
    )
    diagonal(matrix).add_(pinned * stiffness)
    if not is_definite(matrix, _MARGIN * stiffness).all():
        matrix, flat, descent = _made_definite(scaled, pinned)
    parts = (linearisation.jacobian, flat, scaled.stretch, descent / scaled.stretch)
    return ActiveProblem(matrix, rows, index, sides, *parts)


def _made_definite(scaled: Scaled, pinned: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """K, the flat directions and a descent direction, where the least penalty is not enough."""
    penalty = scaled.rows.mT @ scaled.rows
    diagonal(penalty).add_(pinned)
    weight, strict = least_penalty(scaled.hessian, penalty, _MARGIN)
    matrix = scaled.hessian.addcmul(penalty, weight.view(-1, 1, 1))
    if strict.all():
        return scaled.restore(matrix), matrix[:, :, :0], torch.zeros_like(scaled.stretch)
    exact, flat, descent = _by_eigenvalues(scaled, pinned)
    return scaled.restore(matrix.where(strict.view(-1, 1, 1), exact)), flat, descent


def _by_eigenvalues(scaled: Scaled, pinned: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """K, the flat directions and a descent direction, from H on the space that the rows leave."""
    _, singular, right = torch.linalg.svd(scaled.rows * ~pinned.unsqueeze(1), full_matrices=False)
    basis = right * (singular > DEPENDENT).unsqueeze(2)
    blocked = basis.mT @ basis + torch.diag_embed(pinned.double())
    allowed = torch.diag_embed(torch.ones_like(scaled.stretch)) - blocked
    values, vectors = torch.linalg.eigh(allowed @ scaled.hessian @ allowed + blocked)
    flat = vectors * (values <= LEAST_CURVATURE).unsqueeze(1)
    matrix = scaled.hessian.baddbmm(flat * (1 - values).unsqueeze(1), flat.mT)
    weight, _ = least_penalty(matrix, blocked, LEAST_CURVATURE / 2, (1, 1e2, 1e4, 1e6, 1e8))
    matrix = matrix.addcmul(blocked, 2 * weight.view(-1, 1, 1))
    return matrix, flat, vectors[:, :, 0] * (values[:, :1] < _NEGATIVE)
