"""Sequential convex programming: solve the local problem, step, and check on the true rollout."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from convexgraph.nn.pieces import Piece, Units
from convexgraph.problems.batched import right_product
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.local import Linearisation, LocalProblem, localise
from convexgraph.problems.optimality import assess, estimate
from convexgraph.problems.point import Point
from convexgraph.solvers.search import NEAR_KINK, Search
from convexgraph.solvers.solution import Solution, Status

# Takes a local problem, a guess of its multipliers, and whether this is the first iteration.
# Returns the step and its multipliers.
Subsolver = Callable[[LocalProblem, Tensor, bool], tuple[Tensor, Tensor]]

_ON_KINK = 1e-11
# Large Jacobians are taken in float32 at first. A solve that goes on for long gets float64.
_SINGLE_PRECISION_ENTRIES = 40_000
_SINGLE_PRECISION_ITERATIONS = 8
# If at most this share of the units changes sides over the horizon, the first linearisation is the
# time-invariant one at the first step, which is several times cheaper.
_NEARLY_STEADY = 0.02
# A linearisation is kept while each step on it cuts the residual by this factor.
_GOOD_PROGRESS = 1e-3


def minimise(
    problem: ControlProblem,
    start: Tensor | None,
    subsolver: Subsolver,
    max_iterations: int,
    tolerance: float,
    flatness: float,
) -> Solution:
    """Iterate until each row's KKT residual is within `tolerance`. Finished rows drop out.

    Args:
        flatness: the least curvature that `subsolver` can resolve, as a share of H's diagonal.
    """
    search = Search.begin(Point.at(problem, problem.centre if start is None else start))
    piece = Piece(problem.units, search.point.above)
    if start is not None and (search.point.inputs.abs() < NEAR_KINK).any():
        linearisation = _linearise(problem, piece, 0)
        optimality = assess(problem, search.point, piece, linearisation.magnitudes)
    else:
        # The first step is always taken, so a rough gradient will do for it.
        linearisation = _linearise(problem, _steadied(piece), 0)
        optimality = estimate(problem, search.point, linearisation)
    finished, order = [], []
    for iteration in range(1, max_iterations + 1):
        lifted, caps = search.choose_units(optimality)
        local, guess = localise(
            problem, search.point, piece, linearisation, optimality.gradient, lifted, caps
        )
        damped = search.damp(problem, local, optimality, flatness)
        step, multipliers = subsolver(damped, guess, iteration == 1)
        trial = _take_step(problem, search.point, step, multipliers, lifted, caps)
        predicted = search.point.cost + _change(local, trial.controls - search.point.controls)
        search = search.judge(problem, trial, predicted, optimality)
        if not torch.equal(trial.above, piece.above):
            piece = Piece(problem.units, trial.above)

        optimality = assess(problem, trial, piece, linearisation.magnitudes)
        solved = (optimality.residual <= tolerance) & search.competitive
        broken = optimality.residual.isnan()
        done = solved | broken | (iteration == max_iterations)
        if done.any():
            status = torch.where(broken, Status.NUMERICAL_ERROR, Status.ITERATION_LIMIT)
            status = status.masked_fill(solved, Status.LOCAL_OPTIMUM)
            last = replace(trial, bounds=optimality.bounds)
            count = torch.full_like(status, iteration)
            finished.append(Solution(last, status, optimality.residual, count).select(done))
            order.append(search.rows[done])
            if done.all():
                break
            left = ~done
            problem, search = problem.select(left), search.select(left)
            optimality, linearisation = optimality.select(left), linearisation.select(left)
            piece = Piece(problem.units, search.point.above)

        slow = optimality.residual > _GOOD_PROGRESS * search.residual
        stale = (linearisation.above != piece.above).any(1)
        if (slow & stale).any() or iteration == _SINGLE_PRECISION_ITERATIONS:
            linearisation = _linearise(problem, piece, iteration)
    if len(finished) == 1:
        return finished[0]
    return Solution.concatenate(finished).select(torch.cat(order).argsort())


def _steadied(piece: Piece) -> Piece:
    steady = piece.steady()
    near = (steady ^ piece.above).sum() <= _NEARLY_STEADY * steady.numel()
    return Piece(piece.units, steady) if near else piece


def _linearise(problem: ControlProblem, piece: Piece, iteration: int) -> Linearisation:
    entries = problem.lower.numel() * problem.steps * problem.rollout.n_sensors
    costly = entries >= _SINGLE_PRECISION_ENTRIES and not piece.is_steady
    if costly and iteration < _SINGLE_PRECISION_ITERATIONS:
        rounded = Units(problem.rollout.map(lambda tensor, _: tensor.float()), problem.steps)
        linearisation = Linearisation.of(problem, Piece(rounded, piece.above))
        # Units far from 1 would leave float32's range.
        largest = linearisation.magnitudes.amax((1, 2))
        if ((largest > 1e-20) & (largest < 1e20)).all():
            return linearisation
    return Linearisation.of(problem, piece)


def _take_step(
    problem: ControlProblem,
    point: Point,
    step: Tensor,
    multipliers: Tensor,
    lifted: Tensor,
    caps: Tensor,
) -> Point:
    sizes = [part.shape[1] for part in (point.hinges, lifted, step)]
    hinges, kinks, bounds = multipliers.nan_to_num(0.0, 0.0, 0.0).split_with_sizes(sizes, dim=1)
    controls = (point.controls + step.nan_to_num(0.0, 0.0, 0.0)).clamp(problem.lower, problem.upper)
    # Put held controls exactly on their bounds. A multiplier that points elsewhere is rounding.
    limits = problem.lower.where(bounds < 0, problem.upper)
    bounds = bounds * ((limits - controls).abs() < 1e-4 * problem.scale)
    controls = limits.where(bounds != 0, controls)
    states, inputs = problem.units.evaluate(controls)
    above = (inputs > _ON_KINK) | (point.above & (inputs > -_ON_KINK))
    # A held unit that ends just across its kink has its multiplier counted from the other side.
    held = (kinks > 0) & (kinks < caps)
    flipped = above.gather(1, lifted) ^ point.above.gather(1, lifted)
    kinks = (kinks - caps * flipped) * point.across(lifted) * held
    kinks = torch.zeros_like(inputs).scatter_(1, lifted, kinks)
    hinges = hinges.clamp_min(0).minimum(problem.hinge_weights)
    cost = problem.cost(states, controls)
    if hinges.shape[1]:
        # No term is negative, so meeting every hinge at no other cost is optimal, with no force.
        met = problem.hinges(states) <= _ON_KINK * states.abs().amax(1, keepdim=True)
        met = (met | (problem.hinge_weights == 0)).all(1)
        forced = ~(met & (problem.smooth_cost(states, controls) == 0)).unsqueeze(1)
        hinges, kinks = hinges * forced, kinks * forced
    return Point(controls, states, cost, inputs, above, hinges, kinks, bounds)


def _change(local: LocalProblem, step: Tensor) -> Tensor:
    """How much `step` changes the local problem's objective."""
    crossing = (local.offsets + right_product(local.rows, step)).relu() - local.offsets.relu()
    slope = local.gradient + local.bend(step) / 2
    return (slope * step).sum(1) + (local.caps * crossing).sum(1)
