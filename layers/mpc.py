"""One step of model predictive control as a differentiable layer."""

import copy
import math
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from convexgraph.checks import Quantity, check_choice, check_count, hold
from convexgraph.data import History, Layout, common_dtype, given_tensors
from convexgraph.layers.method import Method
from convexgraph.layers.plan import Duals, Plan, row_names
from convexgraph.layers.trace import Trace
from convexgraph.problems.analysis import Analysis, analyse
from convexgraph.problems.assembly import Predictor, assemble, curvature_of
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.costs import Cost
from convexgraph.problems.journal import Journal
from convexgraph.problems.limits import ROW_LIMITS, Limits, read_limits
from convexgraph.solvers import Newton, Solver, Status
from convexgraph.solvers.solution import statuses

if TYPE_CHECKING:
    from convexgraph.problems.export.program import Program
    from convexgraph.problems.export.readings import Lift

_SETTINGS = ("solver", "gradient", "polish", "trace", "on_failure")
_LIMITS = ("lower", "upper", *ROW_LIMITS)


class MPCLayer(nn.Module):
    """Finds the controls that minimise a cost under a model, and differentiates the answer.

        minimise cost(x, u)   subject to   x = model(layout, past, u)  and the hard limits

    The solve always runs in float64. No call depends on an earlier one. Limits are numbers or
    tensors that broadcast to `(..., horizon, nodes)`, and an infinite entry is no limit.

    Args:
        model: an `ICGRNN`, a model of a log, a `LinearModel`, or any twice-differentiable torch
            function or module from `(layout, past, controls)` to readings. If a call has a
            forecast, the function also gets `disturbances=`, `(..., horizon, d)`.
        cost: a sum of terms. It may be left out here and passed in each call.
        horizon: the number of steps to plan.
        bounds: `(lower, upper)` on the controls, with None for no bound. By default, the range of
            controls that the model was trained on, if it knows one. A control that never
            moved in training stays at its value, whatever the bounds.
        floor: the least value of each reading.
        ceiling: the greatest value of each reading.
        budget: the greatest sum of the controls in a step, `(..., horizon, 1)`.
        rate: the greatest change of each control in a step, from the last one of the history on.
        solver: `"newton"`, `"cone"`, `"adam"`, `"learned"`, or such an object with settings.
        gradient: `"cone"`, the adjoint of a CvxpyLayer; `"kkt"`, a native linear solve; or
            `"backprop"`, through the iterations of an approximate solver.
        polish: let Newton's method finish an approximate solve, which gives it a true gradient.
        trace: record the iterations in `plan.trace`.
        on_failure: `"raise"` raises `SolveError` if a row is not solved. `"mask"` returns its
            last iterate with `ok` false, and lets no gradient through it.
    """

    def __init__(
        self,
        model: Predictor,
        cost: Cost | None = None,
        *,
        horizon: int = 10,
        bounds: tuple[Any, Any] | None = None,
        floor: Quantity | None = None,
        ceiling: Quantity | None = None,
        budget: Quantity | None = None,
        rate: Quantity | None = None,
        solver: str | Solver = "newton",
        gradient: Literal["cone", "kkt", "backprop"] = "cone",
        polish: bool = False,
        trace: bool = False,
        on_failure: Literal["raise", "mask"] = "raise",
    ) -> None:
        super().__init__()
        if not callable(model) or isinstance(model, Cost | type):
            raise TypeError(
                "model must be one from fit, load or pretrained, a LinearModel, or a function of "
                f"layout, past and controls, not {model!r:.60}"
            )
        check_count("horizon", horizon)
        self._configure(solver, gradient, polish, trace, on_failure)
        self.model, self.cost = model, None if cost is None else _checked(cost)
        self.horizon = int(horizon)
        limits = read_limits(bounds, floor=floor, ceiling=ceiling, budget=budget, rate=rate)
        for name in _LIMITS:
            hold(self, name, limits.get(name))

    def using(self, **settings: Any) -> "MPCLayer":
        """A layer that shares this one's model, cost and limits, with other settings.

        Args:
            settings: any of `solver`, `gradient`, `polish`, `trace` and `on_failure`.
        """
        for name in settings:
            check_choice("a setting", name, _SETTINGS)
        layer = copy.copy(self)
        layer._configure(**{name: getattr(self, name) for name in _SETTINGS} | settings)
        return layer

    @property
    def bounds(self) -> tuple[Quantity | None, Quantity | None]:
        """The constructor's bounds. For others, pass `bounds=` in a call."""
        return getattr(self, _LIMITS[0]), getattr(self, _LIMITS[1])

    def forward(
        self,
        layout: Layout | None,
        past: History,
        reference: Quantity | None = None,
        *,
        cost: Cost | None = None,
        bounds: tuple[Any, Any] | None = None,
        floor: Quantity | None = None,
        ceiling: Quantity | None = None,
        budget: Quantity | None = None,
        rate: Quantity | None = None,
        disturbances: Quantity | None = None,
        offset: Quantity | None = None,
        warm_start: Plan | Tensor | None = None,
    ) -> Plan:
        """Plan from the end of `past`. The batch axes of all arguments broadcast.

        A cost or a limit given here replaces the layer's own in this call.

        Args:
            reference: the readings to aim for; it broadcasts to `(..., horizon, n)`.
            disturbances: their forecast; it broadcasts to `(..., horizon, d)`. Each row acts
                together with that step's controls.
            offset: a correction, `(..., n)`, that is added to the model's readings at every step.
            warm_start: a plan, or controls, to start from. In a loop, pass `plan.shifted()`.
        """
        began = time.perf_counter()
        cost, limits = self._settings(cost, bounds, floor, ceiling, budget, rate)
        problem, start, batch = self._assemble(
            layout, past, reference, cost, limits, warm_start, offset, disturbances
        )
        if self.trace:
            rows = torch.arange(len(problem), device=past.states.device)
            problem = replace(problem, journal=Journal(rows))
        method = Method(self.solver, self.gradient, self.polish, self.on_failure)
        solved = method.solve(problem, cost, start, row_names(batch))
        status, iterations, value, residual, gap, *series = solved

        given = [*given_tensors(layout, past).values(), reference]
        dtype = common_dtype(*(tensor for tensor in given if isinstance(tensor, Tensor)))
        controls, states, *duals = (
            flat.reshape(*batch, self.horizon, flat.shape[1] // self.horizon).to(dtype)
            for flat in series
        )
        return Plan(
            controls,
            states,
            value.view(batch).to(dtype),
            Duals(*duals),
            (status <= Status.LOCAL_OPTIMUM).view(batch),
            statuses(status, batch),
            residual.view(batch).to(dtype),
            gap.view(batch).to(dtype),
            iterations.view(batch),
            Trace.of(problem.journal.entries, began, controls) if problem.journal else None,
        )

    def explain(self, **changes: Any) -> Analysis:
        """Say whether the problem is convex, and if not, which terms and limits break that.

        Args:
            changes: a cost or limits, as in a call.
        """
        return analyse(curvature_of(self.model), *self._settings(**changes))

    def problem(
        self,
        layout: Layout | None,
        past: History,
        reference: Quantity | None = None,
        *,
        lift: "Lift" = "active",
        at: Plan | Tensor | None = None,
        disturbances: Quantity | None = None,
        offset: Quantity | None = None,
        **changes: Any,
    ) -> "Program":
        """This step as a convex CVXPY problem, to solve, extend and differentiate yourself.

        Args:
            lift: the units that get an epigraph variable, while the others follow their tangents:
                `"none"`, `"active"` (those on their kinks), a number (those nearest), or `"all"`.
            at: the plan or the controls to linearise at; by default, where `"newton"` ends.
            changes: a cost or limits, as in a call.
        """
        from convexgraph.problems.export.program import build

        cost, limits = self._settings(**changes)
        problem, point, batch = self._assemble(
            layout, past, reference, cost, limits, at, offset, disturbances
        )
        problem = problem.densely("a CVXPY problem")
        if problem.smooth.customs and layout is not None and layout.padded:
            raise ValueError("a Custom term's expression would see the padding: export each layout")
        if not len(problem):
            raise ValueError(f"the batch has shape {tuple(batch)}: a cone problem needs a row")
        if point is None:
            with torch.inference_mode():
                solution = Newton().solve(problem.copy(), None)
            point = problem.controls(solution.point.variables).clone()
        return build(problem, cost, point, lift, batched=bool(batch))

    def extra_repr(self) -> str:
        return f"horizon={self.horizon}, solver={self.solver}, gradient={self.gradient!r}"

    def _configure(
        self, solver: str | Solver, gradient: str, polish: bool, trace: bool, on_failure: str
    ) -> None:
        method = Method.of(solver, gradient, polish, on_failure)
        self.solver, self.gradient, self.on_failure = method.solver, gradient, on_failure
        self.polish, self.trace = bool(polish), bool(trace)

    def _settings(
        self,
        cost: Cost | None = None,
        bounds: Any = None,
        floor: Any = None,
        ceiling: Any = None,
        budget: Any = None,
        rate: Any = None,
    ) -> tuple[Cost, Limits]:
        own = {name: limit for name in _LIMITS if (limit := getattr(self, name)) is not None}
        given = read_limits(bounds, floor=floor, ceiling=ceiling, budget=budget, rate=rate)
        limits = {
            name: limit
            for name, limit in (own | given).items()
            if name not in ROW_LIMITS or isinstance(limit, Tensor) or math.isfinite(limit)
        }
        return _checked(self.cost if cost is None else cost), limits

    def _assemble(
        self,
        layout: Layout | None,
        past: History,
        reference: Quantity | None,
        cost: Cost,
        limits: Limits,
        start: Plan | Tensor | None,
        offset: Quantity | None,
        disturbances: Quantity | None,
    ) -> tuple[ControlProblem, Tensor | None, torch.Size]:
        controls = start.controls if isinstance(start, Plan) else start
        given = (cost, reference, limits, controls, offset, disturbances)
        return assemble(self.model, layout, past, self.horizon, *given)


def _checked(cost: Any) -> Cost:
    if cost is None:
        raise ValueError("there is no cost: pass one to MPCLayer, or as cost= in the call")
    if not isinstance(cost, Cost):
        raise TypeError(f"cost must be a sum of terms such as Tracking(), not {cost!r:.60}")
    return cost
