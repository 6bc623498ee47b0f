"""A cheap first guess of the active bounds."""

import torch
from torch import Tensor

from convexgraph.problems.batched import diagonal
from convexgraph.problems.local import LocalProblem

_STEPS = 20
_PENALTY = 0.17
_RELAXATION = 1.8


def guess_bounds(local: LocalProblem) -> Tensor:
    """The signs of the bounds' multipliers, if the problem's rows are left out.

    Douglas-Rachford splitting in float32. One factorisation serves all steps, and the penalty
    keeps it well conditioned even if H is singular.
    """
    if local.coupling is None:
        return torch.zeros_like(local.gradient)
    stiffness = local.hessian_diagonal
    mean = stiffness.mean(1, keepdim=True)
    penalty = _PENALTY * stiffness / mean
    matrix = torch.mul(
        local.coupling,
        1 / mean.unsqueeze(2),
        out=torch.empty_like(local.coupling, dtype=torch.float32),
    )
    diagonal(matrix).add_(local.curvature / mean + penalty)
    factor = torch.linalg.cholesky_ex(matrix.mT).L
    parts = (penalty, -local.gradient / mean, local.lower, local.upper)
    penalty, descent, lower, upper = (part.float().unsqueeze(2) for part in parts)
    shadow = torch.zeros_like(descent)
    for _ in range(_STEPS):
        inside = shadow.clamp(lower, upper)
        reflected = descent.addcmul(penalty, shadow.lerp(inside, 2.0))
        half = torch.linalg.solve_triangular(factor, reflected, upper=False)
        free = torch.linalg.solve_triangular(factor.mT, half, upper=True)
        shadow.add_(free.sub_(inside), alpha=_RELAXATION)
    return ((shadow > upper).double() - (shadow < lower).double()).squeeze(2)
