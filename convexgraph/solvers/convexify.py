"""Local problems whose exact Hessian is indefinite, solved through a convex one nearby."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from convexgraph.problems.batched import diagonal, leading, left_product, right_product, take_rows
from convexgraph.problems.definite import Scaled, is_definite, least_penalty
from convexgraph.problems.local import LocalProblem


def solve_convexified(
    solve: Callable[[LocalProblem], tuple[Tensor, Tensor]],
    local: LocalProblem,
    guess: Tensor,
    scale: Tensor,
    flatness: float,
) -> tuple[Tensor, Tensor]:
    """Return the step and its multipliers. They are exact if `guess` has the right active set.

    The Hessian loses its ties to the variables on bounds, and gains the curvature of the squared
    hinges that push and a penalty on the other active rows. If it is still indefinite, its negative
    eigenvalues change sign.
    """
    hessian, count = local.hessian().nan_to_num(0.0, 0.0, 0.0), local.caps.shape[1]
    curved = ~is_definite(hessian, 0.0)
    if not curved.any():
        return solve(local)
    forces, bounds = guess[:, :count], guess[:, count:]
    active = (forces > 0) & (forces < local.caps) & curved.unsqueeze(1)
    index, used = leading(active)
    rows = take_rows(local.rows, index) * used.unsqueeze(2)
    softness, offsets = local.softness.gather(1, index), local.offsets.gather(1, index)
    soft = (softness > 0) & used
    weights = (1 / softness).where(soft, 0.0)
    hessian.baddbmm_((rows * weights.unsqueeze(2)).mT, rows)

    free = (bounds == 0) & (local.lower < local.upper)
    rows = rows * (soft.unsqueeze(2) | free.unsqueeze(1))
    scaled = Scaled(hessian, rows * ~soft.unsqueeze(2), scale)
    matrix = scaled.hessian * (free.unsqueeze(1) & free.unsqueeze(2))
    diagonal(matrix).add_(~free).add_(flatness)
    penalty = scaled.rows.mT @ scaled.rows
    weight, found = least_penalty(
        matrix, penalty, flatness / 2, (1, 1e2, 1e4) if used.any() else (1,)
    )
    matrix.addcmul_(penalty, 2 * weight.view(-1, 1, 1))
    if not found.all():
        values, vectors = torch.linalg.eigh(matrix[~found])
        matrix[~found] = (vectors * values.abs().clamp_min(flatness).unsqueeze(1)) @ vectors.mT
    weights = weights.where(soft, 2 * weight.unsqueeze(1) / scaled.lengths.square())
    moved = active & (local.softness > 0)
    convex = replace(
        local,
        coupling=scaled.restore(matrix).where(curved.view(-1, 1, 1), hessian),
        curvature=torch.zeros_like(local.curvature),
        gradient=local.gradient + left_product(weights * offsets, rows),
        caps=local.caps.masked_fill(moved, 0.0),
    )
    step, multipliers = solve(convex)
    pushes = (local.offsets + right_product(local.rows, step)).relu() / local.softness
    multipliers[:, :count] = pushes.where(moved, multipliers[:, :count])
    return step, multipliers
