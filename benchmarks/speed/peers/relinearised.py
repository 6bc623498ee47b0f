"""Plain cvxpylayers: linearise with `torch.func.jacfwd`, solve the QP, search the line, and repeat.

The QP is DPP and is compiled once. Its quadratic terms are one `quad_form` of a parameter, which
solves two to three times faster than a sum of squares, and on Moreau, which beat diffcp. A batch's
solved problems leave the loop. The gradient is that of the last QP.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import cvxpy as cp
import moreau
import torch
from cvxpylayers.torch import CvxpyLayer
from torch import Tensor

from benchmarks.common import BOUNDS
from benchmarks.speed import formulas
from benchmarks.speed.formulas import LIMIT_TOLERANCE, QUADRATIC, TORCH
from benchmarks.speed.rows import Term
from benchmarks.speed.tasks import NotApplicableError, Referee, Solve, Task, select, tangent
from convexgraph.nn import Rollout

_METHODS = {
    "active set": {"solver": "active_set", "max_iter": 50_000},
    "interior point": {"solver": "ipm", "ipm_settings": moreau.IPMSettings(tol_feas=1e-9)},
}
# What the optimal cost is scaled to. From 1 up, the active-set method's gradient was wrong on some
# problems with few active bounds. DPP lets no parameter scale a hinge, so those get a fixed factor.
_COSTS, _HINGE_FACTOR = {"active set": 0.01, "interior point": 100.0}, 100.0
# The Jacobians of so many problems at a time stay in the cache, which more than halves their time.
_CHUNK = 16
_ITERATIONS, _HALVINGS = 100, 12


def prepare(task: Task, method: str = "active set") -> Solve:
    if task.row.gradient and method == "interior point":
        raise NotApplicableError("its gradient is 60 % off at paper size, even at 1e-12")
    task, leaf = task.live()
    whole, data, terms = task.rollout(), task.rows(), task.row.terms
    shapes = tuple((name, part.shape[1:]) for name, part in data.items())
    others = tuple(term for term in terms if term.name not in QUADRATIC)
    layer = _compile(others, shapes, task.start.shape[-2:], method)
    step = partial(_step, layer, *_quadratic(task, data))
    # One problem keeps each QP's graph. A batch, whose problems end apart, solves one more QP.
    single = len(data["last"]) == 1

    def solve(referee: Referee) -> tuple[Tensor, Tensor | None]:
        controls, rows = referee.controls.clone(), torch.arange(len(referee.controls))
        scale = _COSTS[method] / referee.best.abs().unsqueeze(1)
        scale = torch.full_like(scale, _HINGE_FACTOR) if others else scale
        for _ in range(_ITERATIONS):
            with torch.set_grad_enabled(task.row.gradient and single):
                rollout, some = select(whole, rows), {k: part[rows] for k, part in data.items()}
                aim = step(rollout, controls[rows], some, scale[rows])
            controls[rows], *found, moved = _search(terms, rollout, some, controls[rows], aim)
            referee.offer(controls[rows], *found, rows=rows)
            rows = rows[moved & referee.open[rows]]
            if referee.late or not len(rows):
                break
        if not task.row.gradient or referee.late:
            return referee.controls, None
        last = aim if single else step(whole, controls, data, scale)
        return referee.controls, task.pull(last, leaf)

    return solve


def _quadratic(task: Task, data: dict[str, Tensor]) -> tuple[Callable[..., Tensor], float, Tensor]:
    """The quadratic terms' cost, and its curvatures in each reading and in the controls."""
    terms = [term for term in task.row.terms if term.name in QUADRATIC]
    cost, first = partial(formulas.cost, terms, TORCH), {k: part[0] for k, part in data.items()}
    hessian = torch.func.jacrev(torch.func.grad(lambda u: cost(first["reference"], u, first)))
    size, tracking = first["last"].numel() * task.row.horizon, terms[0].name == "Tracking"
    zeros = first["last"].new_zeros(task.start.shape[-2:])
    return cost, 2 * terms[0].weight * tracking, hessian(zeros).reshape(size, size)


def _step(
    layer: tuple[CvxpyLayer, list[str]],
    cost: Callable[..., Tensor],
    on_readings: float,
    on_controls: Tensor,
    rollout: Rollout,
    controls: Tensor,
    data: dict[str, Tensor],
    scale: Tensor,
) -> Tensor:
    """The controls that solve the QP at `controls`."""
    chunks = [slice(first, first + _CHUNK) for first in range(0, len(controls), _CHUNK)]
    parts = [tangent(select(rollout, chunk), controls[chunk]) for chunk in chunks]
    jacobian, states = map(torch.cat, zip(*parts, strict=True))
    slopes = torch.func.grad(lambda x, u: cost(x, u, data).sum(), (0, 1))(states, controls)
    gradient = (slopes[0].flatten(1).unsqueeze(1) @ jacobian).squeeze(1) + slopes[1].flatten(1)
    hessian = on_controls.expand(len(controls), -1, -1)
    hessian = hessian + on_readings * jacobian.mT @ jacobian if on_readings else hessian
    values = data | {
        "hessian": scale[..., None] * BOUNDS[1] ** 2 / 2 * hessian,
        "gradient": scale * BOUNDS[1] * gradient,
        "jacobian": BOUNDS[1] * jacobian,
        "states": states,
        "controls": controls,
        "zero": controls.new_zeros(()),
    }
    (change,) = layer[0](*(values[name] for name in layer[1]))
    return controls + BOUNDS[1] * change.view_as(controls)


@torch.no_grad()
def _search(
    terms: tuple[Term, ...], rollout: Rollout, data: dict[str, Tensor], start: Tensor, aim: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Halve each step until the cost falls; from beyond a limit, take it whole.

    Returns the controls, their costs and violations, and whether each step was taken.
    """

    def measure(controls: Tensor) -> tuple[Tensor, Tensor]:
        states = rollout(controls)
        cost = formulas.cost(terms, TORCH, states, controls, data)
        return cost, formulas.violation(states, controls, data)

    (before, broken), aim = measure(start), aim.clamp(*BOUNDS)
    for _ in range(_HALVINGS):
        cost, violation = measure(aim)
        moved = (cost < before) | (broken > LIMIT_TOLERANCE)
        if moved.all():
            break
        aim = aim.where(moved.view(-1, 1, 1), (start + aim) / 2)
    return aim, cost, violation, moved


@lru_cache(maxsize=4)
def _compile(
    terms: tuple[Term, ...], shapes: tuple[tuple[str, torch.Size], ...], plan: torch.Size, how: str
) -> tuple[CvxpyLayer, list[str]]:
    """The QP in the scaled change of the controls, and the names of the parameters that it uses."""
    readings, size = dict(shapes)["reference"], plan.numel()
    more = {"gradient": (size,), "jacobian": (readings.numel(), size), "states": readings}
    sizes = dict(shapes) | more | {"controls": plan}
    given = {name: cp.Parameter(tuple(shape), name=name) for name, shape in sizes.items()}
    change, hessian = cp.Variable(size), cp.Parameter((size, size), PSD=True, name="hessian")
    x = given["states"] + cp.reshape(given["jacobian"] @ change, tuple(readings), order="C")
    u = given["controls"] + BOUNDS[1] * cp.reshape(change, tuple(plan), order="C")
    # The active-set method refuses a variable's bound that is a constant.
    zero = cp.Parameter(nonneg=True, name="zero")
    algebra = formulas.Algebra(
        cp.sum,
        cp.sum_squares,
        lambda value: cp.sum(cp.maximum(value, zero)),
        lambda value: cp.sum_squares(cp.maximum(value, zero)),
        cp.max,
        partial(cp.sum, axis=1, keepdims=True),
        lambda series, last: cp.diff(cp.vstack([last, series])),
    )
    cost = cp.quad_form(change, hessian) + given["gradient"] @ change
    if terms:
        cost += _HINGE_FACTOR * formulas.cost(terms, algebra, x, u, given)
    limits = [u / BOUNDS[1] >= 0, u / BOUNDS[1] <= 1]
    limits += [excess <= 0 for excess in formulas.excesses(algebra, x, u, given)]
    problem = cp.Problem(cp.Minimize(cost), limits)
    used = problem.parameters()
    layer = CvxpyLayer(problem, used, [change], solver=cp.MOREAU, solver_args=_METHODS[how])
    return layer, [parameter.name() for parameter in used]
