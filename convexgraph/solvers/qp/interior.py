"""Mehrotra's predictor-corrector method, whose count of steps hardly depends on the active set.

Bounds count as rows with no cap. A row's value t = Bd + c meets t - softness · λ = over - under,
and along the path, λ · under = (cap - λ) · over. Both pairs are kept side by side.
"""

import torch
from torch import Tensor

from convexgraph.problems.batched import diagonal, left_product, right_product
from convexgraph.problems.local import LocalProblem
from convexgraph.problems.whitened import Whitening

_STEPS = 50
_TOLERANCE = 1e-13
_TO_BOUNDARY = 0.995


def interior_point(local: LocalProblem, guess: Tensor) -> tuple[Tensor, Tensor]:
    """A step and multipliers near the solution, with 0 or the cap where a row is not active."""
    count, size = local.rows.shape[1:]
    free, hessian = local.lower < local.upper, local.hessian()
    offsets = torch.cat([local.offsets, -local.upper, local.lower], dim=1)
    endless = torch.full_like(offsets[:, count:], torch.inf)
    caps = torch.cat([local.caps, endless.where(torch.cat([free, free], dim=1), 0.0)], dim=1)
    present = (caps > 0) & offsets.isfinite()
    paired = torch.stack([present, present & caps.isfinite()])
    offsets = offsets.where(present, 0.0)
    softness = torch.cat([local.softness, torch.zeros_like(endless)], dim=1)
    signs = offsets.new_tensor([1.0, -1.0]).view(2, 1, 1)

    def spread(step: Tensor) -> Tensor:
        return torch.cat([right_product(local.rows, step), step, -step], dim=1)

    def gather(forces: Tensor) -> Tensor:
        on_rows, up, down = forces.split_with_sizes([count, size, size], dim=1)
        return left_product(on_rows, local.rows) + up - down

    step, slacks, level = _start(local, guess, offsets)
    force = (level / slacks).minimum(caps / 2) * present
    forces = torch.stack([force, caps - force]).where(paired, 1.0)
    slacks = level / forces * paired
    least, pairs = _TOLERANCE * level, paired.sum((0, 2)).clamp_min(1).unsqueeze(1)
    for _ in range(_STEPS):
        force, products = forces[0] * present, forces * slacks
        gradient = local.gradient + local.bend(step) + gather(force)
        misfit = spread(step) + offsets - softness * force + (signs * slacks).sum(0)
        weights = (1 / (softness + (slacks / forces).sum(0))).where(present, 0.0)
        matrix = hessian.baddbmm((local.rows * weights[:, :count, None]).mT, local.rows)
        diagonal(matrix).add_(weights[:, count:].unflatten(1, (2, size)).sum(1)).mul_(1 + 1e-13)
        diagonal(matrix).mul_(torch.where(free, 1.0, 1e30))
        whitening, wanted = Whitening(matrix), -products
        for corrector in (False, True):
            shift = misfit + (signs * wanted / forces).sum(0)
            move = whitening.step(whitening.gradient(-gradient - gather(weights * shift)))
            on_forces = signs * weights * (spread(move) + shift) * paired
            on_slacks = (wanted - slacks * on_forces) / forces
            falls = torch.cat([-on_forces / forces, (-on_slacks / slacks).where(paired, 0.0)])
            length = 1 / (falls.amax((0, 2)).unsqueeze(1) / _TO_BOUNDARY).clamp_min(1)
            if not corrector:
                reached = (forces + length * on_forces) * (slacks + length * on_slacks)
                target = level * (reached.sum((0, 2)).unsqueeze(1) / pairs / level) ** 3
                wanted = (target - products - on_forces * on_slacks) * paired
        going = (level > least) & length.isfinite() & move.isfinite().all(1, keepdim=True)
        step = step.addcmul(length, move).where(going, step)
        forces = forces.addcmul(length, on_forces).where(going, forces)
        slacks = slacks.addcmul(length, on_slacks).where(going, slacks)
        level = (forces * slacks).sum((0, 2)).unsqueeze(1) / pairs
        if not (going & (level > least)).any():
            break
    # Of each pair, the one that was still shrinking fast is the one that ends at zero.
    spent = (on_forces / forces < on_slacks / slacks) & paired
    force = caps.where(spent[1], forces[0] * (present & ~spent[0]))
    on_rows, up, down = force.split_with_sizes([count, size, size], dim=1)
    bounds = (up - down).where(free, -local.lagrangian_gradient(step, on_rows))
    return step, torch.cat([on_rows, bounds], dim=1)


def _start(local: LocalProblem, guess: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A step, slacks as large as each row can move, and about what such a move costs."""
    magnitudes, widths = local.rows.abs(), local.upper - local.lower
    pushes = local.gradient.abs() + left_product(guess[:, : local.caps.shape[1]], magnitudes)
    widest = widths.nan_to_num(posinf=0.0).amax(1, keepdim=True)
    widths = widths.minimum(widest.where(widest > 0, pushes / local.hessian_diagonal))
    reach = torch.cat([right_product(magnitudes, widths), widths, widths], dim=1)
    level = (pushes * widths).mean(1, keepdim=True).clamp_min(1e-100)
    return torch.zeros_like(widths), (offsets.abs() + reach / 2).clamp_min(1e-100), level
