"""Sequential convex programming: solve the local problem, step, and check on the true rollout."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from convexgraph.problems.certificate import FEASIBLE, proves_infeasible
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.dynamics import Derivatives
from convexgraph.problems.linearisation import Linearisation, Slopes, slopes_at
from convexgraph.problems.local import LocalProblem, localise
from convexgraph.problems.optimality import Optimality, assess, estimate
from convexgraph.problems.point import NEAR_KINK, Point
from convexgraph.problems.products import ProductProblem
from convexgraph.solvers.convexify import solve_convexified
from convexgraph.solvers.corrections import correct, shifted
from convexgraph.solvers.forecast import Forecast
from convexgraph.solvers.linearise import first_slopes, rough_slopes
from convexgraph.solvers.search import Search
from convexgraph.solvers.solution import Solution, Status
from convexgraph.solvers.steps import take_step

# A linearisation is kept while each step on it cuts the residual by this factor.
_GOOD_PROGRESS = 1e-3
# Rough curvature gives way to the exact one after this long, or if it is slow below this residual.
_ROUGH_ITERATIONS, _NEAR = 25, 1e-4


@dataclass(frozen=True)
class Sequential:
    """The iteration, with its settings.

    Attributes:
        subsolver: takes a convex local problem, a `guess` of its multipliers, and whether this is
            the `first` iteration. It returns the step and its multipliers.
        flatness: the least curvature that `subsolver` can resolve, as a share of H's diagonal.
    """

    subsolver: Callable[..., tuple[Tensor, Tensor]]
    flatness: float
    max_iterations: int
    tolerance: float

    def __call__(self, problem: ControlProblem, start: Tensor | None) -> Solution:
        """Iterate until each row's KKT residual is within `tolerance`. Finished rows drop out."""
        point = Point.at(problem, problem.centre if start is None else start)
        search, piece = Search.begin(point), point.piece(problem)
        problem.note(point.variables, point.cost, point.values)
        # The first step is always taken, so a rough gradient will do for it.
        rough = start is None or not (point.inputs.abs() < NEAR_KINK).any()
        linearisation = (first_slopes if rough else slopes_at)(problem, point, piece)
        if rough:
            optimality = estimate(problem, point, linearisation)
        else:
            optimality = assess(problem, point, piece, linearisation)
        finished, order, exact = [], [], False
        for iteration in range(1, self.max_iterations + 1):
            before = search.point
            search = self._step(problem, search, piece, linearisation, optimality, iteration == 1)
            problem.note(search.point.variables, search.point.cost, search.point.values)
            if problem.dynamics.curved or not torch.equal(search.point.above, before.above):
                piece = search.point.piece(problem)
            optimality = assess(problem, search.point, piece, linearisation)
            search, status = self._status(problem, search, optimality)
            done = (status != Status.ITERATION_LIMIT) | (iteration == self.max_iterations)
            if done.any():
                solution = Solution.at(problem, search.point, optimality, status, iteration)
                finished.append(solution.select(done))
                order.append(search.rows[done])
                if done.all():
                    break
                left = ~done
                problem, search = problem.select(left), search.select(left)
                optimality = optimality.select(left)
                linearisation = cast(Linearisation, linearisation).select(left)
                piece = search.point.piece(problem)

            slow = optimality.residual > _GOOD_PROGRESS * search.residual
            bent = problem.curved and search.point is not before
            stale = (linearisation.above != search.point.above).any(1) | bent
            if (slow & stale).any():
                late = (optimality.residual < _NEAR) & (optimality.residual > search.residual / 10)
                exact = exact or bool(late.any()) or iteration >= _ROUGH_ITERATIONS
                linearisation = (slopes_at if exact else rough_slopes)(problem, search.point, piece)
        if len(finished) == 1:
            return finished[0]
        return Solution.concatenate(finished).select(torch.cat(order).argsort())

    def _step(
        self,
        problem: ControlProblem,
        search: Search,
        piece: Derivatives,
        linearisation: Slopes,
        optimality: Optimality,
        first: bool,
    ) -> Search:
        point, (lifted, caps) = search.point, search.choose_units(problem, optimality)
        local, guess = localise(
            problem, point, piece, linearisation, optimality.gradient, lifted, caps
        )
        if first:
            # A warm start that lies on its bounds knows most of the active ones.
            sides = (local.upper == 0).double() - (local.lower == 0).double()
            guess[:, local.caps.shape[1] :] = sides * optimality.gradient.abs()
        if problem.hinges.limited:
            elastic, local = search.elastic.relax(problem, local, optimality)
            search = replace(search, elastic=elastic)
        damped = search.damp(problem, local, optimality, self.flatness)
        if isinstance(damped, ProductProblem):
            residual = max(float(optimality.residual), self.tolerance)
            reduction = min(damped.reduction, max(residual / 10, self.tolerance / residual / 30))
            damped = replace(damped, reduction=reduction)

        def attempt(earlier: Point | None = None) -> Point:
            posed = damped
            if earlier is not None:
                posed = shifted(problem, damped, linearisation, point, earlier)
            solve = partial(self.subsolver, guess=guess, first=first)
            if problem.curved and isinstance(posed, LocalProblem):
                solved = solve_convexified(solve, posed, guess, problem.scale, self.flatness)
            else:
                solved = solve(posed)
            return take_step(problem, point, optimality, solved, lifted, caps)

        trial, best = attempt(), (search.best_cost, search.best_values)
        forecast = Forecast.of(problem, local, search.elastic, optimality, (point, trial), best)
        if problem.dynamics.curved:
            trial = correct(attempt, trial, forecast)
        return search.judge(problem, trial, forecast, optimality)

    def _status(
        self, problem: ControlProblem, search: Search, optimality: Optimality
    ) -> tuple[Search, Tensor]:
        """`ITERATION_LIMIT` for the rows that should go on."""
        status = torch.full_like(search.rows, Status.ITERATION_LIMIT)
        if problem.hinges.limited and search.elastic.broken(search.point).any():
            elastic, hopeless = search.elastic.stiffen(search.point, optimality)
            search = replace(search, elastic=elastic)
            status[hopeless & (optimality.violation > FEASIBLE)] = Status.NO_FEASIBLE_POINT
            status[proves_infeasible(problem, search.point, optimality)] = Status.INFEASIBLE
        solved = (optimality.residual <= self.tolerance) & (search.competitive | problem.convex)
        status.masked_fill_(solved, Status.OPTIMAL if problem.convex else Status.LOCAL_OPTIMUM)
        return search, status.masked_fill_(optimality.residual.isnan(), Status.NUMERICAL_ERROR)
