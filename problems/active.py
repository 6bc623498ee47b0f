"""The local problem at an optimum, cut down to its active rows. Both gradient paths start here.

    minimise ½ d'Kd + g'd   subject to   Ad + c ≤ 0 and the active bounds

K is the Hessian H plus a penalty on the active rows and bounds. That leaves the solution and its
derivatives as they are, and makes K definite wherever the optimum is unique.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from convexgraph.nn.pieces import Piece
from convexgraph.problems.batched import diagonal, leading, left_product, positive, take_rows
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.local import LEAST_CURVATURE, Linearisation, localise
from convexgraph.problems.point import Point


@dataclass(frozen=True, eq=False)
class ActiveProblem:
    """The problem in this module's docstring, for a batch.

    Attributes:
        hessian: K, `(batch, size, size)`, made definite along `flat` too.
        rows: A, `(batch, count, size)`, padded with zero rows.
        index: each row's place among the local problem's rows.
        sides: 1 for a control held at its upper bound, -1 at its lower bound, and else 0.
        flat: orthonormal directions along which the cost stays optimal, padded with zero columns.
        stretch: the factors from the controls to the coordinates of `flat`.
    """

    hessian: Tensor
    rows: Tensor
    index: Tensor
    sides: Tensor
    flat: Tensor
    stretch: Tensor

    def moves_freely(self, cotangent: Tensor) -> Tensor:
        """Whether cotangent'u differs between equally good optima, `(batch,)`."""
        cotangent = cotangent / self.stretch
        return left_product(cotangent, self.flat).norm(dim=1) > 1e-5 * cotangent.norm(dim=1)


def active_problem(
    problem: ControlProblem, point: Point, piece: Piece, pinned: Tensor
) -> tuple[ActiveProblem, Tensor]:
    """The active problem at the optimum `point`, and the units that it lifts."""
    lifted, held = leading(point.kinks != 0)
    linearisation, zeros = Linearisation.of(problem, piece), torch.zeros_like(point.controls)
    local, _ = localise(problem, point, piece, linearisation, zeros, lifted, held.double())
    on_corner = (point.hinges > 0) & (point.hinges < problem.hinge_weights)
    index, used = leading(torch.cat([on_corner, held], dim=1))
    rows = take_rows(local.rows, index) * used.unsqueeze(2)

    # Flatness is judged with H scaled to a unit diagonal, so uneven weights do not count as flat.
    stiffness = positive(local.hessian_diagonal, 1.0)
    root = stiffness.sqrt().unsqueeze(1)
    directions = torch.nn.functional.normalize(rows / root, dim=2, eps=1e-300)
    scaled = (local.hessian() / (root * root.mT)).baddbmm_(directions.mT, directions)
    diagonal(scaled).add_(pinned)
    flat = scaled[:, :, :0]
    if ((local.curvature <= LEAST_CURVATURE * stiffness) & ~pinned).any():
        eigenvalues, eigenvectors = torch.linalg.eigh(scaled)
        flat = eigenvectors * (eigenvalues <= LEAST_CURVATURE).unsqueeze(1)
        scaled.baddbmm_(flat, flat.mT)
    sides = torch.where(point.bounds > 0, 1.0, -1.0).double() * pinned
    return ActiveProblem(
        scaled * (root * root.mT), rows, index, sides, flat, root.squeeze(1)
    ), lifted
