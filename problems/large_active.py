"""The adjoint system of `active`, solved from products, for one batch row."""

from typing import NamedTuple

import torch
from torch import Tensor

from convexgraph.problems.active import active_hinges, active_sides, held_units
from convexgraph.problems.batched import positive
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.krylov import End, Penalised
from convexgraph.problems.point import Point
from convexgraph.problems.products import Sweeps

_TOLERANCE = 1e-10
_ROUNDS, _CG_STEPS = 60, 3000
_FIRST_LEVEL, _GROWTH, _LAST_LEVEL = 100.0, 10.0, 1e8


class Adjoint(NamedTuple):
    """p, y on all hinges and held units, and z. If `end` is `"curved"`, p is that direction."""

    direction: Tensor
    on_rows: Tensor
    on_bounds: Tensor
    end: End


def solve_adjoint(problem: ControlProblem, point: Point, cotangent: Tensor) -> Adjoint:
    """Solve Hp + A'y + z = cotangent and Ap = 0 by the method of multipliers."""
    lifted, held = held_units(point)
    sweeps, free = (
        Sweeps.at(problem, point, point.piece(problem), lifted),
        active_sides(problem, point) == 0,
    )
    stiffness, cornered = active_hinges(problem, point)
    stiffness, holding = torch.cat([stiffness, 0.0 * held], 1), torch.cat([cornered, held], dim=1)
    curvature = problem.pad(problem.smooth.effort.curvature)
    diagonal = positive((sweeps.diagonal(stiffness) + curvature) * problem.scale**2, 1.0)
    diagonal = diagonal / problem.scale**2
    compliance = sweeps.compliance(diagonal) if holding.shape[1] else stiffness
    direction, forces, level = (
        torch.zeros_like(cotangent),
        torch.zeros_like(stiffness),
        _FIRST_LEVEL,
    )
    wanted = _TOLERANCE * float((cotangent * free / diagonal.sqrt()).norm())
    moves, before = forces, torch.inf
    for _ in range(_ROUNDS):
        rest = cotangent - curvature * direction
        rest -= sweeps.apply(direction, lambda moved: stiffness * moved + forces)  # noqa: B023
        dual = float((rest * free / diagonal.sqrt()).norm())
        primal = float((moves / compliance.sqrt()).norm())
        if max(dual, primal) <= wanted:
            return Adjoint(direction, forces, rest * ~free, "solved")
        level = min(level * _GROWTH, _LAST_LEVEL) if primal > before / 8 else level
        penalty = holding * level / compliance
        system = Penalised(sweeps, stiffness + penalty, curvature, free, compliance)
        rest -= sweeps.pull(penalty * moves)
        tolerance = max(1e-2 / level if holding.any() else 0.0, wanted / max(dual, primal) / level)
        move, end, last = system.solve(rest, tolerance, _CG_STEPS)
        if end == "curved" and holding.any() and level < _LAST_LEVEL:
            # H need only be positive where the rows leave room, so the penalty may be too weak.
            level *= _GROWTH
        elif end != "solved":
            return Adjoint(last, forces, rest, end)
        else:
            direction, before = direction + move, primal or torch.inf
            moves = sweeps.moves(direction) * holding
            forces = forces + penalty * moves
    return Adjoint(direction, forces, rest, "limit")
