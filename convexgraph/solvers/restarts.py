"""What follows a solve of a problem that is not convex: check for a minimum, or start again."""

from dataclasses import replace

import torch
from torch import Tensor

from convexgraph.problems.active import active_problem
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.large_active import solve_adjoint
from convexgraph.problems.point import ON_KINK, Point
from convexgraph.problems.products import signs
from convexgraph.solvers.sequential import Sequential
from convexgraph.solvers.solution import Solution, Status

# How far each new start lies from a doubtful point, as a share of the variables' scale.
_KICKS = (1e-2, -1e-2, 1e-4, -1e-4)
_ESCAPES = 12
# Where new starts lie in the usual range, from -1/2 to 1/2, after no feasible point was found.
_FRESH_STARTS = (0.0, 0.4, -0.4)
_COST_ROUNDING = 1e-12


def minimise(iterate: Sequential, problem: ControlProblem, start: Tensor | None) -> Solution:
    """Solve, and see that no row is left at a saddle, on a ridge, or short of a feasible point."""
    solution = iterate(problem, start)
    if problem.convex:
        return solution
    for place in _FRESH_STARTS[start is None :] if problem.hinges.limited else ():
        rows = (solution.status == Status.NO_FEASIBLE_POINT).nonzero().squeeze(1)
        if len(rows):
            part = problem.select(rows)
            retry = _solve_from(iterate, part, part.pad(part.centre) + place * part.scale)
            solution = _merge(solution, rows, retry, retry.ok | (retry.status == Status.INFEASIBLE))
    return _escape(iterate, problem, solution)


def _escape(iterate: Sequential, problem: ControlProblem, solution: Solution) -> Solution:
    """Start again beside each doubtful point, until that has failed to help in every direction."""
    rows = solution.ok.nonzero().squeeze(1)
    failures = torch.zeros_like(rows)
    for attempt in range(_ESCAPES):
        if not len(rows):
            break
        part = problem if len(rows) == len(problem) else problem.select(rows)
        point = solution.point if part is problem else solution.point.select(rows)
        direction, saddle = _doubt(part, point)
        spent = (failures == len(_KICKS)) | (attempt == _ESCAPES - 1)
        solution.status[rows[saddle & spent]] = Status.SADDLE_POINT
        again = direction.any(1) & ~spent
        rows, failures = rows[again], failures[again]
        if len(rows):
            part, point, direction = part.select(again), point.select(again), direction[again]
            kick = direction / (direction / part.scale).abs().amax(1, keepdim=True)
            kick = kick * kick.new_tensor(_KICKS)[failures].unsqueeze(1)
            retry = _solve_from(iterate, part, point.variables + kick)
            better = retry.ok & (retry.point.cost < point.cost - _COST_ROUNDING * point.cost.abs())
            solution, failures = _merge(solution, rows, retry, better), (failures + 1) * ~better
    return solution


def _doubt(problem: ControlProblem, point: Point) -> tuple[Tensor, Tensor]:
    """A direction in which the cost may fall, or zeros, and whether it curves downwards there."""
    direction = torch.zeros_like(point.variables)
    uneven = torch.arange(1, direction.shape[1] + 1).to(direction).square().sin()
    if problem.curved and not problem.dense:
        # Conjugate gradients cannot solve for a random vector without meeting such a direction.
        found = solve_adjoint(problem, point, signs(direction, 1)[0] / problem.scale)
        direction = found.direction if found.end == "curved" else direction
    elif problem.curved:
        active = active_problem(problem, point)
        direction = active.descent
    saddle = direction.any(1)
    if problem.opaque and active.flat.shape[2]:
        # Where a user's function has no curvature, such as u⁴ at 0, this may even be a maximum.
        direction = direction.where(saddle.unsqueeze(1), active.flat @ uneven / active.stretch)
    on_kink = (point.inputs.abs() <= ON_KINK) & (point.kinks == 0)
    if on_kink.any():
        # A kink with a negative cap is a ridge, and the gradient was checked on one side alone.
        force = problem.slopes(point.states, point.variables, point.hinges)[0]
        caps = point.piece(problem).pull_with_caps(force, point.held)[1]
        ridge = (on_kink & (caps < 0)).any(1) & ~saddle
        direction = (uneven * problem.scale).where(ridge.unsqueeze(1), direction)
    return direction, saddle


def _solve_from(iterate: Sequential, problem: ControlProblem, variables: Tensor) -> Solution:
    return iterate(problem, problem.controls(variables.clamp(problem.lower, problem.upper)))


def _merge(solution: Solution, rows: Tensor, retry: Solution, better: Tensor) -> Solution:
    iterations = solution.iterations.index_add(0, rows, retry.iterations)
    return replace(solution.overwritten(rows[better], retry.select(better)), iterations=iterations)
