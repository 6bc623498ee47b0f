"""How wrong the usual shortcuts are, on the small problems of `census` and `exactness`."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import median
from unittest import mock

import torch
from torch import Tensor

import convexgraph as cg
from benchmarks import census, exactness
from benchmarks.common import print_table
from benchmarks.oracles import replayed, solve_epigraph, written_cost
from benchmarks.random_problems import Problem, draw_problem
from convexgraph.nn.pieces import Piece
from convexgraph.problems.control import ControlProblem
from convexgraph.solvers import Solution

EPIGRAPHS = 40


class WithoutKinks:
    """The right optimum, whose KKT system then leaves out the units on their kinks."""

    def solve(self, problem: ControlProblem, start: Tensor | None) -> Solution:
        solution = cg.Newton().solve(problem, start)
        self.dropped = solution.point.held is not None
        return replace(solution, point=replace(solution.point, kinks=0 * solution.point.kinks))


def report(seed: int) -> None:
    small = [draw_problem(seed + index) for index in range(census.COUNT - census.LARGE)]
    convex = [exactness.convex_problem(seed + index) for index in range(exactness.COUNT)]
    tracking = [p for p in small if any(isinstance(t, cg.Tracking) for t in p.cost.terms())]
    errors = defaultdict(list)
    for problem in [*small, *convex]:
        for name, error in gradient_errors(problem):
            errors[name].append(error)
    for problem in tracking[:EPIGRAPHS]:
        for name, error in epigraph_errors(problem):
            errors[name].append(error)
    rows = (
        [
            name,
            len(found),
            f"{median(found):.1e}",
            f"{max(found):.1e}",
            sum(e > 1e-4 for e in found),
        ]
        for name, found in sorted(errors.items())
    )
    print_table(["Shortcut", "Problems", "Median error", "Worst", "Above 1e-4"], rows)


def gradient_errors(problem: Problem) -> Iterator[tuple[str, float]]:
    """Relative errors of a gradient in the heaters' positions, for the shortcuts that apply."""
    positions = problem.layout.actuators.clone().requires_grad_()
    arguments = (cg.Layout(problem.layout.sensors, positions), problem.past, problem.reference)

    def gradient(controls: Tensor) -> Tensor:
        loss = (controls * census.projection(problem)).sum()
        return torch.autograd.grad(loss, positions, retain_graph=True)[0]

    try:
        plan = problem.layer()(*arguments)
        exact = gradient(plan.controls)
    except cg.SolveError:
        return
    if exact.norm() < 1e-6 * problem.limits["bounds"][1]:
        return

    def attempt(name: str, controls: Callable[[], Tensor]) -> tuple[str, float]:
        try:
            with warnings.catch_warnings(action="ignore"):
                error = float((gradient(controls()) - exact).norm() / exact.norm())
        except RuntimeError:  # a SolveError, or a failed factorisation in Moreau
            return f"{name}: no gradient", math.inf
        return name, math.inf if math.isnan(error) else error

    if problem.model.config["smooth"]:
        again = problem.layer(gradient="kkt")(*arguments)
        with mock.patch.object(Piece, "derivatives", lambda piece, *_: (piece.jacobian(), None)):
            result = attempt("Gauss-Newton Hessian", lambda: again.controls)
        yield result
        return
    solver = WithoutKinks()
    again = problem.layer(solver=solver, gradient="kkt")(*arguments)
    if solver.dropped:
        yield attempt("KKT without kinks", lambda: again.controls)
    program = problem.layer().problem(*arguments, at=plan)
    yield attempt("cvxpylayers defaults", lambda: program.layer(solver=None)(*program.values)[0])
    yield attempt("the same, own back end", lambda: program.layer()(*program.values)[0])


def epigraph_errors(problem: Problem) -> Iterator[tuple[str, float]]:
    """What comes of putting the epigraph's readings into a tracking cost."""
    _, promised, controls = solve_epigraph(problem)
    states, plan = replayed(problem, controls), problem.layer()(*problem.arguments)
    missed = (promised - torch.tensor(states[0].value)).norm() / plan.states.norm()
    yield "naive epigraph: readings", float(missed)
    yield (
        "naive epigraph: cost",
        written_cost(problem, *states).value / abs(plan.cost.item()) - float(plan.cost.sign()),
    )
