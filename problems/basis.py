"""Active rows that depend on each other, cut down to a basis that holds the optimum alone.

Where a rate limit ends exactly on a bound, say, the multipliers are not unique and the optimum has
a corner. An adjoint on all such rows belongs to neither side of it. Moving the multipliers along
each dependence until one of them reaches the end of its range (Carathéodory) leaves the rows of
one smooth piece.
"""

from dataclasses import replace

import torch
from torch import Tensor

from convexgraph.problems.active import DEPENDENT, ActiveProblem, held_units
from convexgraph.problems.batched import diagonal
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.point import Point

# Rows whose Gram matrix has a pivot below this are looked at more closely.
_DOUBTFUL = 1e-12


def on_basis(problem: ControlProblem, point: Point, active: ActiveProblem) -> ActiveProblem:
    """`active` without the rows and bounds that the others make redundant."""
    if not active.rows.shape[1]:
        return active
    rows = active.rows * problem.scale.unsqueeze(1)
    lengths = rows.norm(dim=2)
    rows = rows / lengths.clamp_min(1e-300).unsqueeze(2)
    free = rows * (active.sides == 0).unsqueeze(1)
    gram = free @ free.mT
    diagonal(gram).add_(lengths == 0)
    factor, failed = torch.linalg.cholesky_ex(gram)
    doubtful = (failed > 0) | (diagonal(factor).square().amin(1) < _DOUBTFUL)
    if not doubtful.any():
        return active

    kinks = point.kinks.gather(1, held_units(point)[0]).abs()
    forces = torch.cat([point.hinges, kinks], dim=1).gather(1, active.index) * lengths
    caps = torch.cat([problem.hinges.caps, kinks + torch.inf], dim=1).gather(1, active.index)
    kept, sides = torch.ones_like(lengths), active.sides.clone()
    for row in doubtful.nonzero()[:, 0].tolist():
        used = lengths[row].nonzero()[:, 0]
        bounds = (sides[row] * (problem.lower[row] < problem.upper[row])).nonzero()[:, 0]
        left, singular, _ = torch.linalg.svd(free[row, used])
        null = left[:, int((singular > DEPENDENT).sum()) :].T
        on_bounds = -null @ rows[row, used][:, bounds] * sides[row, bounds]
        held = (point.bounds[row] * problem.scale[row])[bounds].abs()
        dropped = _redundant(
            torch.cat([null, on_bounds], dim=1),
            torch.cat([forces[row, used], held]),
            torch.cat([(caps * lengths)[row, used], held + torch.inf]),
        )
        kept[row, used[dropped[: len(used)]]] = 0
        sides[row, bounds[dropped[len(used) :]]] = 0
    return replace(active, rows=active.rows * kept.unsqueeze(2), sides=sides)


def _redundant(null: Tensor, forces: Tensor, caps: Tensor) -> Tensor:
    """One multiplier for each row of `null`, the directions in which `forces` may move."""
    dropped = torch.zeros_like(forces, dtype=torch.bool)
    while len(null):
        direction, null = null[0] / null[0].abs().max(), null[1:]
        moving = (direction.abs() > 100 * DEPENDENT) & ~dropped
        room = forces.minimum(caps - forces) / direction.abs()
        first = int(room.where(moving, torch.inf).argmin())
        end = 0.0 if 2 * forces[first] <= caps[first] else caps[first]
        forces = forces + (end - forces[first]) / direction[first] * direction
        null = null - torch.outer(null[:, first] / direction[first], direction)
        dropped[first] = True
    return dropped
