"""The local problem at an optimum, cut down to its active rows. Both gradient paths start here.

    minimise ½ d'Kd + g'd   subject to   Ad + c ≤ 0 and the active bounds

K is the Hessian H plus a penalty on the active rows and bounds. That leaves the solution and its
derivatives as they are, and makes K definite wherever the optimum is unique.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from convexgraph.nn.pieces import Piece
from convexgraph.problems.batched import diagonal, leading, left_product, take_rows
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
    """

    hessian: Tensor
    rows: Tensor
    index: Tensor
    sides: Tensor
    flat: Tensor

    def moves_freely(self, cotangent: Tensor) -> Tensor:
        """Whether cotangent'u differs between equally good optima, `(batch,)`."""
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

    hessian = local.hessian()
    largest = diagonal(hessian).amax(1, keepdim=True)
    penalty = largest.where(largest > 0, 1.0)
    directions = torch.nn.functional.normalize(rows, dim=2, eps=1e-300)
    hessian += directions.mT @ (directions * penalty.unsqueeze(2))
    diagonal(hessian).add_(penalty * pinned)
    flat = hessian[:, :, :0]
    if ((local.curvature <= LEAST_CURVATURE * penalty) & ~pinned).any():
        eigenvalues, eigenvectors = torch.linalg.eigh(hessian)
        flat = eigenvectors * (eigenvalues <= LEAST_CURVATURE * penalty).unsqueeze(1)
        hessian += flat @ (flat.mT * penalty.unsqueeze(2))
    sides = torch.where(point.bounds > 0, 1.0, -1.0).double() * pinned
    return ActiveProblem(hessian, rows, index, sides, flat), lifted
