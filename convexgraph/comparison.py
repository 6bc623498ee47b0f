"""Several solvers on one problem: what each reaches, how soon, and how right its gradient is."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from convexgraph.data import History, Layout
from convexgraph.layers import MPCLayer, Plan, SolveError
from convexgraph.solvers import Solver, Status, Unrolled
from convexgraph.tables import print_table

Setting = str | Solver | Mapping[str, Any]
DEFAULT_SOLVERS: dict[str, dict[str, Any]] = {
    "newton": {"solver": "newton", "gradient": "kkt"},
    "cone": {"solver": "cone", "gradient": "cone"},
    "adam": {"solver": "adam"},
    "learned": {"solver": "learned"},
}
# A first call may compile or import, so all but long approximate solves are timed again.
_SHORT = 2.0


@dataclass(frozen=True, eq=False)
class Outcome:
    """One solver's row. A number that does not exist is NaN, and `note` says why.

    Attributes:
        plan: with its trace, or None if the solver refused the problem.
        above: (cost - least) / |least|, for the least cost of any solved plan.
        seconds: the time of the call; `backward_seconds` is that of the gradient.
        gradient_error: relative, for a random projection of the controls.
    """

    plan: Plan | None = None
    gradient: str = ""
    above: float = math.nan
    seconds: float = math.nan
    backward_seconds: float = math.nan
    gradient_error: float = math.nan
    note: str = ""


@dataclass(frozen=True, eq=False)
class Comparison:
    """The `outcomes` by name, and the `least` cost of any solved plan, or NaN."""

    outcomes: dict[str, Outcome] = field(default_factory=dict)
    least: float = math.nan

    def print(self) -> None:
        """Show a table with one column for each solver."""
        columns = {name: _cells(outcome) for name, outcome in self.outcomes.items()}
        titles = dict.fromkeys(title for column in columns.values() for title in column)
        rows = ([title, *(c.get(title, "") for c in columns.values())] for title in titles)
        print_table(["", *columns], rows)


def compare(
    mpc: MPCLayer,
    layout: Layout | None,
    past: History,
    reference: Any = None,
    *,
    solvers: Sequence[str | Solver] | Mapping[str, Setting] | None = None,
    gradients: bool = True,
    seed: int = 0,
    show: bool = True,
    **changes: Any,
) -> Comparison:
    """Solve one problem in float64 with each of `solvers`, from a cold start.

    Gradients are taken in the actuators' positions, or with no layout, in the history's readings.
    Each is held against the gradient at the best optimum, by the exact path that it did not take.

    Args:
        solvers: names or solver objects, or by titles of your own, those or settings for
            `mpc.using`. An approximate solver gets `gradient="backprop"` unless it is polished.
        show: print the table.
        changes: a cost or limits, as in a call of `mpc`.
    """
    gradients = gradients and not torch.is_inference_mode_enabled()
    layers = {name: _layer(mpc, setting) for name, setting in _named(solvers).items()}
    past = History(*(series.detach().double() for series in past.tensors().values()))
    layout = layout and layout.detached(torch.float64)
    leaf = past.states if layout is None else layout.actuators
    leaf.requires_grad_(gradients)

    def solve(layer: MPCLayer, start: Plan | None = None) -> Plan:
        with torch.set_grad_enabled(gradients):
            return layer(layout, past, reference, **changes | {"warm_start": start})

    def slope(plan: Plan) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        weights = torch.randn(plan.controls.shape, generator=generator, device="cpu")
        if not plan.controls.requires_grad:
            return torch.zeros_like(leaf)
        return torch.autograd.grad(plan.controls, leaf, weights.to(leaf), materialize_grads=True)[0]

    exact = mpc.using(solver="newton", gradient="kkt", polish=False, on_failure="mask")
    best = solve(exact)
    if best.cost.ndim:
        raise ValueError(
            f"the arguments have batch shape {tuple(best.cost.shape)}: pass one problem"
        )
    outcomes, slopes = {}, {}
    for name, layer in layers.items():
        outcomes[name], slopes[name] = _run(layer, solve, slope if gradients else None)
        if (plan := outcomes[name].plan) is not None and plan.status <= Status.APPROXIMATE:
            finished = solve(exact, plan)
            best = (
                finished if finished.ok and not (best.ok and best.cost <= finished.cost) else best
            )
    least = best.cost.item() if best.ok else math.nan

    @cache
    def true_slope(gradient: str) -> Tensor:
        return slope(solve(exact.using(gradient=gradient), best))

    for name, outcome in outcomes.items():
        error, note = math.nan, outcome.note
        if (found := slopes[name]) is not None and best.ok:
            try:
                true = true_slope("cone" if outcome.gradient == "kkt" else "kkt")
                error = float((found - true).norm() / true.norm()) if (found != true).any() else 0.0
            except SolveError as refusal:
                note = str(refusal)
        cost = math.nan if outcome.plan is None else outcome.plan.cost.item()
        above = (cost - least) / abs(least) if least else math.nan
        outcomes[name] = replace(outcome, above=above, gradient_error=error, note=note)
    comparison = Comparison(outcomes, least)
    if show:
        comparison.print()
    return comparison


def _named(solvers: Any) -> dict[str, Setting]:
    if solvers is None or (isinstance(solvers, Mapping) and solvers):
        return dict(solvers or DEFAULT_SOLVERS)
    if isinstance(solvers, str) or not isinstance(solvers, Sequence) or not solvers:
        raise TypeError(f'solvers must be a list such as ["newton", "adam"], not {solvers!r:.60}')
    return {str(solver): solver for solver in solvers}


def _layer(mpc: MPCLayer, setting: Setting) -> MPCLayer:
    own = dict(setting) if isinstance(setting, Mapping) else {"solver": setting}
    gradient = "cone" if mpc.gradient == "backprop" else mpc.gradient
    layer = mpc.using(**{"gradient": gradient, "polish": False} | own)
    if isinstance(layer.solver, Unrolled) and not layer.polish and "gradient" not in own:
        layer = layer.using(gradient="backprop")
    return layer.using(trace=True, on_failure="mask")


def _run(layer: MPCLayer, solve: Any, slope: Any) -> tuple[Outcome, Tensor | None]:
    for _ in range(2):
        began, found, note = time.perf_counter(), None, ""
        try:
            plan = solve(layer)
        except (ValueError, SolveError) as refusal:
            return Outcome(note=str(refusal)), None
        middle = time.perf_counter()
        try:
            found = slope(plan) if slope and plan.status <= Status.APPROXIMATE else None
        except (ValueError, SolveError) as refusal:
            note = str(refusal)
        backward = math.nan if found is None else time.perf_counter() - middle
        if time.perf_counter() - began > _SHORT and isinstance(layer.solver, Unrolled):
            break
    times = {"seconds": middle - began, "backward_seconds": backward}
    return Outcome(plan.detached(), layer.gradient, note=note, **times), found


def _cells(outcome: Outcome) -> dict[str, str]:
    cells = {}
    if (plan := outcome.plan) is not None and plan.trace is not None:
        numbers = {
            "Cost": (plan.cost.item(), ".8g"),
            "Above the best": (outcome.above, ".1e"),
            "Certified gap": (plan.gap.item(), ".1e"),
            "Violation": (plan.trace.violation[-1].item(), ".1e"),
            "KKT residual": (plan.residual.item(), ".1e"),
            "Iterations": (plan.iterations.item(), "d"),
            "Solve (s)": (outcome.seconds, ".3g"),
            "Backward (s)": (outcome.backward_seconds, ".3g"),
            "Gradient error": (outcome.gradient_error, ".1e"),
        }
        cells = {title: "-" if math.isnan(x) else f"{x:{f}}" for title, (x, f) in numbers.items()}
        cells = {"Status": str(plan.status), **cells, "Gradient by": outcome.gradient}
    return cells | ({"Note": outcome.note} if outcome.note else {})
