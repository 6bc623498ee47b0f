"""The linear algebra that both methods share: a quadratic under equality constraints."""

import torch
from torch import Tensor

from convexgraph.problems.batched import diagonal, leading, left_product, right_product, take_rows
from convexgraph.problems.local import LocalProblem
from convexgraph.problems.whitened import Whitening


def active_rows(
    local: LocalProblem, active: Tensor, step: Tensor, forces: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The `active` rows' indices, those rows, and their Ad + c - softness · λ; 0 as padding."""
    index, used = leading(active)
    rows = take_rows(local.rows, index).mul_(used.unsqueeze(2))
    offsets = (local.offsets - local.softness * forces).gather(1, index) * used
    return index, rows, offsets + right_product(rows, step)


def row_compliance(local: LocalProblem) -> Tensor:
    """a' diag(H)⁻¹ a: about how far a unit multiplier moves each row."""
    if not local.caps.shape[1]:
        return local.caps
    compliance = right_product(local.rows.square(), 1 / local.hessian_diagonal)
    return compliance.where(compliance > 1e-200, 1.0)


def solve_unconstrained(hessian: Tensor, gradient: Tensor) -> Tensor:
    """Solve Hd + g = 0, with H dense, or given as its diagonal."""
    if hessian.ndim == 2:
        return -gradient / hessian
    whitening = Whitening(hessian)
    return whitening.step(whitening.gradient(-gradient))


def solve_equalities(
    hessian: Tensor, gradient: Tensor, rows: Tensor, offsets: Tensor, ridge: Tensor
) -> tuple[Tensor, Tensor]:
    """Solve Hd + g + A'λ = 0 and Ad + c = ridge · λ, and return d and λ.

    Args:
        hessian: H, dense, or as its diagonal.
    """
    if not rows.shape[1]:
        return solve_unconstrained(hessian, gradient), offsets
    if hessian.ndim == 2:
        root = hessian.rsqrt()
        free, whitened = -gradient * root, rows * root.unsqueeze(1)
    else:
        whitening = Whitening(hessian)
        sides = whitening.covectors(torch.cat([-gradient.unsqueeze(1), rows], dim=1))
        free, whitened = sides[:, 0], sides[:, 1:]
    gram = whitened @ whitened.mT
    diagonal(gram).mul_(1 + 1e-14).add_(ridge)
    violations = (right_product(whitened, free) + offsets).unsqueeze(2)
    multipliers = torch.cholesky_solve(violations, torch.linalg.cholesky_ex(gram).L).squeeze(2)
    free = free - left_product(multipliers, whitened)
    return free * root if hessian.ndim == 2 else whitening.step(free), multipliers
