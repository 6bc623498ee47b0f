"""An augmented Lagrangian method, with semismooth Newton steps and an exact line search.

Rows and bounds are treated alike, as values t = (Ad + c, d). With penalty ρ and multiplier λ, each
is active between two corners if it is a hinge, and outside them if it is a bound.
"""

import torch
from torch import Tensor

from convexgraph.problems.batched import diagonal, right_product
from convexgraph.problems.local import LocalProblem
from convexgraph.solvers.qp.equalities import active_rows, row_compliance, solve_equalities

_NEWTON_STEPS = 90
_FIRST_PENALTY, _NEAR_PENALTY, _PENALTY_GROWTH, _LAST_PENALTY = 10.0, 1e5, 10.0, 1e10
_TOLERANCE = 1e-13


def augmented_lagrangian(
    local: LocalProblem, multipliers: Tensor, start: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the step, its multipliers, and for each batch row whether they settled.

    Args:
        multipliers: a guess of them.
        start: a step near the solution, if one is known.
    """
    count = local.caps.shape[1]
    # In these units every value costs about the same to move, so one penalty suits all.
    stiffness = torch.cat([1 / row_compliance(local), local.hessian_diagonal], dim=1)
    upper = torch.cat([torch.zeros_like(local.caps), local.upper], dim=1)
    softness = torch.cat([local.softness, torch.zeros_like(local.upper)], dim=1)
    is_bound = torch.arange(upper.shape[1], device=upper.device) >= count
    values = torch.cat([local.offsets, torch.zeros_like(local.upper)], dim=1)
    if start is not None:
        values = values + torch.cat([right_product(local.rows, start), start], dim=1)
    level = torch.full_like(upper[:, :1], _FIRST_PENALTY if start is None else _NEAR_PENALTY)
    finished, updated = torch.zeros_like(level, dtype=torch.bool), True
    before = torch.full_like(level, torch.inf)
    for _ in range(_NEWTON_STEPS):
        if updated:
            give = 1 / (level * stiffness)
            penalty = 1 / (give + softness)
            second = torch.cat([local.caps / penalty[:, :count], local.lower], dim=1)
            corners = torch.stack([upper, second], dim=1) - (multipliers * give).unsqueeze(1)
        past_first, past_second = (values.unsqueeze(1) > corners).unbind(1)
        active = torch.where(is_bound, past_first | ~past_second, past_first & ~past_second)
        target, found = _newton(local, multipliers, penalty, active, past_first, past_second)
        move = target - values[:, count:]
        change = torch.cat([right_product(local.rows, move), move], dim=1)
        curvature = (local.bend(move) * move).sum(1) + (penalty * change.square() * active).sum(1)
        gaps = corners - values.unsqueeze(1)
        length, clear = line_search(gaps, change, penalty, curvature.unsqueeze(1))
        values = values.addcmul(length, change)
        # A value that ends on a corner passes it again and again, by rounding alone.
        clear |= move.abs().amax(1, True) <= _TOLERANCE * target.abs().amax(1, True)
        updated = bool(clear.any())
        if updated:
            root = stiffness.sqrt()
            error = ((found - multipliers).abs() / root).amax(1, keepdim=True) / level
            primal, dual = ((part.abs()).amax(1, True) for part in (values * root, found / root))
            multipliers = found.where(clear, multipliers)
            # Where H is nearly flat the multipliers dwarf the values, and rounding sets the limit.
            stalled = (error > before / 2) & (error <= _TOLERANCE * dual)
            finished |= clear & (stalled | ~(error > _TOLERANCE * primal))
            before = error.where(clear, before)
            if finished.all():
                break
            grown = (level * _PENALTY_GROWTH).clamp_max(_LAST_PENALTY)
            level = grown.where(clear & ~finished, level)
    multipliers[:, :count].clamp_(torch.zeros_like(local.caps), local.caps)
    return values[:, count:], multipliers, finished.squeeze(1)


def _newton(
    local: LocalProblem,
    multipliers: Tensor,
    penalty: Tensor,
    active: Tensor,
    past_first: Tensor,
    past_second: Tensor,
) -> tuple[Tensor, Tensor]:
    """The minimiser if nothing changed sides, and the multipliers there."""
    count = local.caps.shape[1]
    forces = local.caps.where(past_second[:, :count], (multipliers * active)[:, :count])
    pinned = active[:, count:]
    step = local.upper.where(past_first[:, count:], local.lower).where(pinned, 0.0)
    gradient = local.lagrangian_gradient(step, forces) + multipliers[:, count:] * pinned
    hessian = springs = penalty[:, count:] * pinned
    if local.coupling is None:
        hessian = springs + local.curvature
    else:
        hessian = local.hessian()
        diagonal(hessian).add_(springs)
    index, rows, offsets = active_rows(local, active[:, :count], step, forces)
    ridge = 1 / penalty.gather(1, index)
    move, change = solve_equalities(hessian, gradient, rows, offsets, ridge)
    bounds = multipliers[:, count:] * pinned + springs * move
    return step + move, torch.cat([forces.scatter_add_(1, index, change), bounds], dim=1)


def line_search(
    gaps: Tensor, change: Tensor, penalty: Tensor, curvature: Tensor
) -> tuple[Tensor, Tensor]:
    """Minimise the piecewise quadratic along a Newton step, which would end at length 1.

    Args:
        gaps: from each value to its two corners, `(batch, 2, values)`.
        curvature: the second derivative at length 0.

    Returns the length, and whether the full step passes no corner.
    """
    passed = ((gaps < 0) ^ (gaps < change.unsqueeze(1))).flatten(1)
    counts = passed.sum(1, keepdim=True)
    most = int(counts.max())
    if most == 0:
        return torch.ones_like(curvature), counts == 0
    jumps = penalty * change * change.abs()
    jumps = torch.cat([jumps, -jumps], dim=1) * passed
    places = (gaps / change.unsqueeze(1)).flatten(1).where(passed, 1.0)
    places, order = places.topk(most, dim=1, largest=False)
    jumps = jumps.gather(1, order)
    # The derivative at length t is curvature · (t - 1) + Σ jump · (t - place)₊.
    rates = torch.cat([curvature, jumps], dim=1).cumsum(1)
    shifts = torch.cat([curvature, jumps * places], dim=1).cumsum(1)
    last = (rates[:, 1:] * places < shifts[:, 1:]).sum(1, keepdim=True)
    rate, shift = rates.gather(1, last), shifts.gather(1, last)
    return torch.where(rate > shift, shift / rate, 1.0), counts == 0
