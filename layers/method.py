"""How a layer solves an assembled problem, and gives the answer its gradients."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from convexgraph.checks import check_choice
from convexgraph.layers.implicit import ADJOINTS, attach_gradients
from convexgraph.layers.plan import describe_rows, flat_duals
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.costs import Cost
from convexgraph.problems.declarations import check_declarations
from convexgraph.problems.dynamics import Network
from convexgraph.problems.errors import SolveError
from convexgraph.problems.point import Point
from convexgraph.solvers import SOLVERS, Polished, Solution, Solver, Status, Unrolled

# Rows are solved together in groups whose dense matrices have about this many entries each.
_GROUP_ENTRIES = 2**21


@dataclass(frozen=True)
class Method:
    """The settings of these names in `MPCLayer`."""

    solver: Solver
    gradient: str
    polish: bool
    on_failure: str

    @classmethod
    def of(cls, solver: str | Solver, gradient: str, polish: bool, on_failure: str) -> "Method":
        """Check the settings as users give them."""
        check_choice("gradient", gradient, (*ADJOINTS, "backprop"))
        check_choice("on_failure", on_failure, ("raise", "mask"))
        if isinstance(solver, type) or not isinstance(solver, Solver):
            check_choice("solver", solver, SOLVERS)
            solver = SOLVERS[str(solver)]()
        if gradient == "backprop" and (polish or not isinstance(solver, Unrolled)):
            raise ValueError(
                'gradient="backprop" goes through the steps of an approximate solver such as '
                '"adam", with no polish: use "cone" or "kkt" for an exact solve'
            )
        return cls(solver, gradient, bool(polish), on_failure)

    def solve(
        self, problem: ControlProblem, cost: Cost, start: Tensor | None, names: list[str]
    ) -> list[Tensor]:
        """Each row's status, iterations, cost, residual, gap, controls, readings and duals.

        Args:
            names: what errors call the rows.
        """
        group, parts = _group_size(problem), []
        for first in range(0, len(problem) or 1, group):
            some = slice(first, first + group)
            part = problem if len(problem) <= group else problem.select(some)
            begin = None if start is None else start[some]
            parts.append(self._solve_group(part, cost, begin, names[some]))
        return [torch.cat(field) for field in zip(*parts, strict=True)]

    def _solve_group(
        self, problem: ControlProblem, cost: Cost, start: Tensor | None, names: list[str]
    ) -> list[Tensor]:
        solver, unrolled = Polished(self.solver) if self.polish else self.solver, None
        if self.gradient == "backprop" and isinstance(solver, Unrolled) and len(problem):
            unrolled, steps = solver.unroll(problem.copy(), start), solver.steps
        with torch.inference_mode():
            if unrolled is not None:
                solution = Solution.approximate(problem, unrolled.detach(), steps)
            elif len(problem):
                problem, solution = _solve_rescaling(solver, problem, start)
            else:
                point = Point.at(problem, problem.centre)
                counts = point.cost.long()
                solution = Solution(point, counts, point.cost, point.cost, counts)
            if len(problem):
                problem.note(solution.point.variables, solution.point.cost, solution.point.values)
        failed = solution.status > Status.APPROXIMATE
        if self.on_failure == "raise" and failed.any():
            raise SolveError(describe_rows(solution, failed, names))
        if problem.convex and problem.smooth.customs and len(problem):
            check_declarations(problem, cost, solution.point)
        if unrolled is None:
            controls, states, value = attach_gradients(problem, solution, self.gradient, names)
        else:
            controls, states, value = _unrolled_outputs(problem.copy(), unrolled, failed)
        scalars = [solution.status, solution.iterations, value, solution.residual, solution.gap]
        return [*scalars, controls, states, *flat_duals(problem, solution.point)]


def _solve_rescaling(
    solver: Solver, problem: ControlProblem, start: Tensor | None
) -> tuple[ControlProblem, Solution]:
    """Solve, and try a row again if steps that were far too short may have stopped it.

    A control with no bound takes its scale from the history, which may hold mere rounding. The
    second try has the scale 1, as after a history at rest.
    """
    solution = solver.solve(problem, start)
    stuck = solution.status == Status.ITERATION_LIMIT
    stuck |= solution.status == Status.NO_FEASIBLE_POINT
    if not stuck.any():
        return problem, solution
    small = stuck.unsqueeze(1) & (problem.scale < 1) & (problem.upper - problem.lower).isinf()
    if not len(rows := small.any(1).nonzero().squeeze(1)):
        return problem, solution
    with torch.inference_mode(False):
        wider = replace(problem, scale=problem.scale.masked_fill(small.clone(), 1.0))
    again = solver.solve(wider.select(rows), None if start is None else start[rows])
    again = replace(again, iterations=again.iterations + solution.iterations[rows])
    return wider, solution.overwritten(rows, again)


def _unrolled_outputs(
    problem: ControlProblem, controls: Tensor, failed: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    point = Point.at(problem, controls)
    if failed.any() and point.cost.requires_grad:
        raise SolveError(
            'a row is not finite, and gradient="backprop" cannot keep it out of the others\' '
            "gradients: leave it out of the batch"
        )
    return controls, point.states, point.cost


def _group_size(problem: ControlProblem) -> int:
    if not isinstance(problem.dynamics, Network) or problem.opaque:
        # A user's function sees the whole batch in each call.
        return max(1, len(problem))
    if not problem.dense:
        return 1
    size, readings = problem.lower.shape[1], problem.steps * problem.dynamics.rollout.n_sensors
    entries = size * max(size, readings, len(problem.hinges))
    return max(1, _GROUP_ENTRIES // max(entries, problem.dynamics.units.count))
