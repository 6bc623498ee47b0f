"""CasADi with IPOPT: single shooting in MX, which beat multiple shooting and SX at each size tried.

The model's tensors, the reference and the limits are parameters, so a new layout or history of the
same size needs no new build. The problems of a batch are solved one after another.
"""

from collections.abc import Callable
from typing import Any

import casadi as ca
import numpy as np
import torch
from torch import Tensor

from benchmarks.common import BOUNDS
from benchmarks.speed import formulas
from benchmarks.speed.tasks import Referee, Solve, Task, select
from convexgraph.nn import Circuit, Rollout
from convexgraph.nn.operators import Dense, Join, Mix, Rectify

_COMMON = {
    "print_level": 0,
    "sb": "yes",
    "tol": 1e-12,
    "bound_relax_factor": 0.0,
    "mu_strategy": "adaptive",
    "nlp_scaling_method": "none",
}
_HESSIANS = {
    "Gauss-Newton": {"mehrotra_algorithm": "yes"},
    "limited-memory": {"hessian_approximation": "limited-memory"},
}
# The optimal cost is scaled to this, at which IPOPT took the fewest iterations.
_COST = 100.0
_BUILT: dict[Any, "_Program"] = {}


def prepare(task: Task, hessian: str = "Gauss-Newton") -> Solve:
    whole, count = task.rollout(), task.start.shape[:-2].numel()
    problems = [
        (select(whole, index), {name: part[index] for name, part in task.rows().items()})
        for index in range(count)
    ]
    forms = tuple(circuit.form for circuit in whole.circuits)
    key = (forms, task.row.horizon, task.row.terms, task.row.limit, hessian)
    if key not in _BUILT:
        _BUILT[key] = _Program(task, *problems[0], hessian)
    program, values = _BUILT[key], [_values(*problem) for problem in problems]

    def solve(referee: Referee) -> tuple[Tensor, None]:
        found = referee.controls.clone()
        for index, parameters in enumerate(values):
            found[index] = program.solve(parameters, referee, index)
            if referee.late:
                break
        return found, None

    return solve


def _each(rollout: Rollout, data: dict[str, Tensor], make: Callable[[Tensor], Any]) -> list[Any]:
    """The rollout and the data with `make` applied to each tensor, and a list of its results."""
    made: list[Any] = []

    def note(tensor: Tensor, rank: int = 2) -> Any:
        made.append(make(tensor))
        return made[-1]

    return [rollout.map(note), {name: note(part) for name, part in data.items()}, made]


def _values(rollout: Rollout, data: dict[str, Tensor]) -> ca.DM:
    return ca.DM(torch.cat(_each(rollout, data, torch.flatten)[-1]).numpy())


class _Program:
    """The variables are the controls, scaled to [0, 1], and a slack for each hinge or peak."""

    def __init__(self, task: Task, rollout: Rollout, data: dict[str, Tensor], hessian: str) -> None:
        rollout, data, symbols = _each(rollout, data, lambda t: ca.MX.sym("p", *t.shape[::-1]))
        scaled, scale = ca.MX.sym("u", rollout.n_actuators, task.row.horizon), ca.MX.sym("scale")
        u, state, readings = BOUNDS[1] * scaled, rollout.initial, []
        for controls in ca.horzsplit(u):
            state = _run(rollout.cell, state, _run(rollout.drive, controls.T))
            readings.append(_run(rollout.decoder, state).T)
        predicted = ca.horzcat(*readings)
        x, slacks, rows = ca.MX.sym("x", *predicted.shape), [], []

        def above(value: ca.MX, *shape: int) -> ca.MX:
            slacks.append(ca.MX.sym("s", *shape))
            rows.append(value - slacks[-1])
            return slacks[-1]

        algebra = formulas.Algebra(
            ca.sum,
            ca.sumsqr,
            lambda value: ca.sum(above(value, *value.shape)),
            lambda value: ca.sumsqr(ca.fmax(value, 0)),
            lambda value: BOUNDS[1] * above(value / BOUNDS[1]),
            ca.sum1,
            lambda series, last: ca.diff(ca.horzcat(last, series), 1, 1),
        )
        cost = scale * formulas.cost(task.row.terms, algebra, x, u, data)
        rows += formulas.excesses(algebra, x, u, data)
        z, p = ca.veccat(scaled, *slacks), ca.veccat(*symbols, scale)
        f, g = ca.substitute([cost, ca.veccat(ca.MX(0, 1), *rows)], [x], [predicted])

        self.watch, self.slacks = _Watch(g.numel()), np.ones(z.numel() - u.numel())
        self.upper = ca.DM(np.r_[np.ones(u.numel()), np.inf * self.slacks])
        options = {"ipopt": _COMMON | _HESSIANS[hessian], "iteration_callback": self.watch}
        options |= {"print_time": False, "calc_lam_p": False, "no_nlp_grad": True}
        if hessian == "Gauss-Newton":
            chain = ca.jacobian(ca.veccat(predicted, z), z)
            outer = ca.substitute(ca.hessian(cost, ca.veccat(x, z))[0], x, predicted)
            factor, multipliers = ca.MX.sym("factor"), ca.MX.sym("multipliers", g.numel())
            upper = ca.triu(_product(chain.T, (factor * outer) @ chain))
            options["hess_lag"] = ca.Function("hessian", [z, p, factor, multipliers], [upper])
        self.solver = ca.nlpsol("mpc", "ipopt", {"x": z, "p": p, "f": f, "g": g}, options)

    def solve(self, parameters: ca.DM, referee: Referee, index: int) -> Tensor:
        start, scale = referee.controls[index], _COST / abs(float(referee.best[index]))
        self.watch.referee, self.watch.target = referee, scale * float(referee.target[index])
        guess = np.r_[start.numpy().ravel() / BOUNDS[1], self.slacks]
        found = self.solver(x0=guess, p=ca.vertcat(parameters, scale), lbx=0, ubx=self.upper, ubg=0)
        return BOUNDS[1] * torch.from_numpy(found["x"].full()[: start.numel()]).view_as(start)


class _Watch(ca.Callback):
    """Stops IPOPT at the first iterate that is accurate and feasible."""

    referee: Referee
    target: float

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.sizes = {"f": 1, "g": rows}
        self.construct("watch", {})

    def get_n_in(self) -> int:
        return ca.nlpsol_n_out()

    def get_sparsity_in(self, index: int) -> ca.Sparsity:
        size = self.sizes.get(ca.nlpsol_out(index))
        return ca.Sparsity.dense(size) if size else ca.Sparsity(0, 0)

    def eval(self, outputs: list[ca.DM]) -> list[bool]:
        _, cost, rows, *_ = outputs
        done = float(cost) <= self.target and (rows.full() <= formulas.LIMIT_TOLERANCE).all()
        return [bool(done or self.referee.late)]


def _product(left: ca.MX, right: ca.MX) -> ca.MX:
    # BLAS pays for all but the smallest products.
    return ca.mtimes(left, right, "classic") if right.shape[1] > 4 else left @ right


def _run(circuit: Circuit, *inputs: ca.MX) -> ca.MX:
    """A circuit's output. CasADi stores by columns, so every matrix here is transposed."""
    values = list(inputs)
    for slot, operator, sources in circuit.operations:
        x = values[sources[0]]
        match operator:
            case Dense(weight, bias):
                y = _product(weight.T, x) + (0 if bias is None else bias)
            case Mix(weight):
                y = ca.reshape(_product(x, weight), *circuit.shapes[slot][::-1])
            case Join():
                y = ca.vertcat(*(values[source] for source in sources))
            case Rectify(slope, smooth):
                bent = (x + ca.sqrt(x * x + 1)) / 2 if smooth else ca.fmax(x, 0)
                y = slope * x + (1 - slope) * bent
            case _:
                raise TypeError(f"{type(operator).__name__} has no CasADi form here")
        values.append(y)
    return values[-1]
