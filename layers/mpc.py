"""One step of model predictive control as a differentiable layer."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from convexgraph.checks import check_count, check_finite
from convexgraph.data import History, Layout, common_dtype
from convexgraph.layers.implicit import ADJOINTS, attach_gradients
from convexgraph.layers.plan import Duals, Plan, SolveError, describe_rows, row_names, statuses
from convexgraph.nn import ICGRNN
from convexgraph.problems.assembly import assemble, split_bounds
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.costs import Cost, Quantity, hold
from convexgraph.solvers import SOLVERS, Solver, Status

MAX_SIZE = 8000
# Rows are solved together in groups whose dense matrices have about this many entries each.
_GROUP_ENTRIES = 2**21


class MPCLayer(nn.Module):
    """Finds the controls that minimise a cost under a model, and differentiates the answer.

        minimise cost(x, u)   subject to   x = model(layout, past, u),  lower ≤ u ≤ upper

    The solve always runs in float64. The layer keeps no state between calls.

    Args:
        cost: a sum of terms. It may be left out here and passed in each call.
        horizon: the number of steps to plan.
        bounds: `(lower, upper)`: numbers, tensors that broadcast to `(..., horizon, m)`, or None
            for no bound. By default, the range of controls that the model was trained on.
        solver: `"newton"`, `"cone"`, `"adam"`, or a `Newton`, `Cone` or `Adam` with settings.
        gradient: `"cone"`, the adjoint of a CvxpyLayer, or `"kkt"`, a native linear solve.
        on_failure: `"raise"` raises `SolveError` if a row does not converge. `"mask"` returns its
            last iterate with `ok` false, and lets no gradient through it.
    """

    lower: Quantity | None
    upper: Quantity | None

    def __init__(
        self,
        model: ICGRNN,
        cost: Cost | None = None,
        *,
        horizon: int = 10,
        bounds: tuple[Any, Any] | None = None,
        solver: str | Solver = "newton",
        gradient: Literal["cone", "kkt"] = "cone",
        on_failure: Literal["raise", "mask"] = "raise",
    ) -> None:
        super().__init__()
        if not isinstance(model, ICGRNN):
            raise TypeError(f"model must be an ICGRNN, not a {type(model).__name__}")
        check_count("horizon", horizon)
        _check_choice("gradient", gradient, ADJOINTS)
        _check_choice("on_failure", on_failure, ("raise", "mask"))
        if isinstance(solver, type) or not isinstance(solver, Solver):
            _check_choice("solver", solver, SOLVERS)
            solver = SOLVERS[str(solver)]()
        self.model, self.cost = model, None if cost is None else _checked(cost)
        self.horizon, self.solver = int(horizon), solver
        self.gradient, self.on_failure = gradient, on_failure
        limits = (None, None) if bounds is None else split_bounds(bounds)
        for name, limit in zip(("lower", "upper"), limits, strict=True):
            hold(self, name, limit)

    def forward(
        self,
        layout: Layout,
        past: History,
        reference: Quantity | None = None,
        *,
        cost: Cost | None = None,
        bounds: tuple[Any, Any] | None = None,
        warm_start: Plan | Tensor | None = None,
    ) -> Plan:
        """Plan from the end of `past`. The batch axes of all arguments broadcast.

        Args:
            reference: the readings to aim for; it broadcasts to `(..., horizon, n)`.
            cost: replaces the layer's cost in this call.
            bounds: replace the layer's bounds in this call.
            warm_start: a plan, or controls, to start from. In a loop, pass `plan.shifted()`.
        """
        if isinstance(layout, Layout):
            _check_size(self.horizon, layout)
        rollout = self.model.condition(layout, past, dtype=torch.float64)
        if isinstance(warm_start, Plan):
            warm_start = warm_start.controls
        problem, start, batch = assemble(
            rollout,
            self.horizon,
            _checked(self.cost if cost is None else cost),
            reference,
            self._bounds() if bounds is None else split_bounds(bounds),
            trained_range=self.model.scales.control_range,
            start=warm_start,
        )
        for name, parameter in self.model.named_parameters():
            check_finite(f"the model's {name}", parameter)
        names = row_names(batch)
        width = self.horizon * max(layout.n_sensors, layout.n_actuators)
        group = max(1, _GROUP_ENTRIES // max(width**2, problem.units.count))
        parts = []
        for first in range(0, len(problem) or 1, group):
            rows = slice(first, first + group)
            part = problem if len(problem) <= group else problem.select(rows)
            parts.append(self._solve(part, None if start is None else start[rows], names[rows]))
        controls, states, value, duals, status, residual, iterations = map(
            torch.cat, zip(*parts, strict=True)
        )

        given = [*layout.tensors().values(), *past.tensors().values(), reference]
        dtype = common_dtype(*(tensor for tensor in given if isinstance(tensor, Tensor)))
        controls, states, duals = (
            flat.reshape(*batch, self.horizon, flat.shape[1] // self.horizon).to(dtype)
            for flat in (controls, states, duals)
        )
        return Plan(
            controls,
            states,
            value.view(batch).to(dtype),
            Duals((-duals).relu(), duals.relu()),
            (status == Status.LOCAL_OPTIMUM).view(batch),
            statuses(status, batch),
            residual.view(batch).to(dtype),
            iterations.view(batch),
        )

    def extra_repr(self) -> str:
        return f"horizon={self.horizon}, solver={self.solver}, gradient={self.gradient!r}"

    def _bounds(self) -> tuple[Quantity, Quantity]:
        if self.lower is None or self.upper is None:
            lower, upper = self.model.scales.control_range
            return lower, upper
        return self.lower, self.upper

    def _solve(
        self, problem: ControlProblem, start: Tensor | None, names: list[str]
    ) -> list[Tensor]:
        if len(problem) == 0:
            # Nothing to solve, but the empty outputs still belong to the autograd graph.
            start = problem.centre
            states = problem.units.evaluate(start)[0]
            cost, counts = problem.cost(states, start), start.new_empty(0, dtype=torch.long)
            return [start + cost.unsqueeze(1), states, cost, start, counts, cost.detach(), counts]
        with torch.inference_mode():
            solution = self.solver.solve(problem, start)
        failed = (solution.status != Status.LOCAL_OPTIMUM) & (solution.status != Status.APPROXIMATE)
        if self.on_failure == "raise" and failed.any():
            raise SolveError(describe_rows(solution, failed, names))
        outputs = attach_gradients(problem, solution, self.gradient, names)
        return [
            *outputs,
            solution.point.bounds,
            solution.status,
            solution.residual,
            solution.iterations,
        ]


def _checked(cost: Any) -> Cost:
    if cost is None:
        raise ValueError("there is no cost: pass one to MPCLayer, or as cost= in the call")
    if not isinstance(cost, Cost):
        raise TypeError(f"cost must be a sum of terms such as Tracking(), not {cost!r:.60}")
    return cost


def _check_choice(name: str, value: Any, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}: choose from {', '.join(map(repr, choices))}")


def _check_size(horizon: int, layout: Layout) -> None:
    nodes = max(layout.n_sensors, layout.n_actuators)
    if horizon * nodes > MAX_SIZE:
        raise ValueError(
            f"horizon {horizon} with {nodes} nodes needs dense matrices of side {horizon * nodes}, "
            f"and the limit is {MAX_SIZE}: shorten the horizon"
        )
