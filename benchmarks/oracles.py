"""Costs and limits written out again from their formulas, and what plain CVXPY makes of them."""

import warnings
from typing import Any

import cvxpy as cp
import numpy as np
import torch
from torch import Tensor

import convexgraph as cg
from benchmarks.random_problems import Problem
from convexgraph.nn.expressions import epigraph

_TIGHT = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), 1e-12)
_SETTINGS = [
    {
        "equilibrate_enable": scaled,
        "static_regularization_constant": ridge,
        "max_step_fraction": step,
    }
    for step in (0.7, 0.95)
    for ridge in (1e-11, 1e-8, 1e-13)
    for scaled in (False, True)
]
_RADIUS = 1e-4


def written_cost(problem: Problem, states: Any, controls: Any) -> cp.Expression:
    """The cost of CVXPY expressions, or of arrays."""
    error, total = states - problem.reference.detach().numpy(), cp.Constant(0)
    for term in problem.cost.terms():
        weight = np.broadcast_to(
            term.weight, (error if term.readings != "ignored" else controls).shape
        )
        if isinstance(term, cg.Peak):
            total += cp.max(cp.sum(cp.multiply(weight, controls), axis=1))
            continue
        if isinstance(term, cg.Shortfall | cg.Excess):
            part = cp.pos(error if isinstance(term, cg.Excess) else -error)
            power = term.power
        elif isinstance(term, cg.Effort):
            part, power = controls - np.asarray(term.target), 2
        else:
            others = {cg.Tracking: error, cg.Slew: _changes(problem, controls), cg.Price: controls}
            part, power = others[type(term)], 1 if isinstance(term, cg.Price) else 2
        if power == 2:
            total += cp.sum_squares(cp.multiply(np.sqrt(weight), part))
        else:
            total += cp.sum(cp.multiply(weight, part))
    return total


def written_limits(problem: Problem, states: Any, controls: Any) -> dict[str, cp.Expression]:
    """By how much each limit is broken, under the names of `cg.Duals`."""
    lower, upper = problem.limits["bounds"]
    excess = {"lower": lower - controls, "upper": controls - upper}
    for name, limit in list(problem.limits.items())[1:]:
        values = {
            "floor": -states,
            "ceiling": states,
            "budget": cp.sum(controls, axis=1, keepdims=True),
            "rate": cp.abs(_changes(problem, controls)),
        }[name]
        excess[name] = values - np.broadcast_to(-limit if name == "floor" else limit, values.shape)
    return excess


@torch.no_grad()
def replayed(problem: Problem, controls: Tensor) -> tuple[cp.Constant, cp.Constant]:
    """The model's readings for `controls`, and those controls."""
    states = problem.model(problem.layout, problem.past, controls)
    return cp.Constant(states.numpy()), cp.Constant(controls.detach().numpy())


def cost_scale(problem: Problem) -> float:
    """A cost's usual size: the largest at the planted controls and at the bounds."""
    ends = (problem.planted, *(0 * problem.planted + end for end in problem.limits["bounds"]))
    return max(abs(written_cost(problem, *replayed(problem, u)).value) for u in ends)


def solve_epigraph(problem: Problem) -> tuple[float, Tensor, Tensor]:
    """The cost, the readings and the controls of the full epigraph, by Clarabel."""
    controls = problem.limits["bounds"][1] * cp.Variable(problem.planted.shape)
    states, constraints = epigraph(problem.model.condition(problem.layout, problem.past), controls)
    constraints += [part <= 0 for part in written_limits(problem, states, controls).values()]
    cost = written_cost(problem, states, controls)
    _solve(cost / cost_scale(problem), constraints)
    return float(cost.value), torch.tensor(states.value), torch.tensor(controls.value)


def faults(problem: Problem, plan: cg.Plan) -> list[str]:
    """What is wrong with a plan that claims to be a local optimum.

    The last check linearises the model by autograd, lets Clarabel find the best step within 1e-4 of
    the controls' range, and tries that step on the model. It may gain at most a thousandth of what
    a random step of that size changes.
    """
    at = plan.controls.detach()
    (states, controls), found = replayed(problem, at), []
    lower, upper = problem.limits["bounds"]
    cost, reach = written_cost(problem, states, controls).value, np.abs(states.value).max()
    if np.abs(states.value - plan.states.detach().numpy()).max() > 1e-10 * reach:
        found.append("readings")
    if abs(cost - plan.cost.item()) > 1e-10 * cost_scale(problem):
        found.append("cost")
    for name, excess in written_limits(problem, states, controls).items():
        if excess.value.max() > 1e-8 * (reach if name in ("floor", "ceiling") else upper - lower):
            found.append(name)

    if found:
        return found

    def merit(controls: Tensor) -> float:
        # A step along a curved limit leaves it a little, which its multiplier must pay for.
        pair = replayed(problem, controls.clamp(lower, upper))
        broken = written_limits(problem, *pair).items()
        fines = (getattr(plan.duals, name).numpy() * part.value.clip(0) for name, part in broken)
        return written_cost(problem, *pair).value + 2 * sum(fine.sum() for fine in fines)

    radius, generator = _RADIUS * (upper - lower), torch.Generator().manual_seed(0)
    signs = torch.randn(4, *at.shape, generator=generator).sign()
    change = max(abs(merit(at + radius * sign) - cost) for sign in signs)
    change = max(change, 1e-9 * cost_scale(problem))
    rollout, step = problem.model.condition(problem.layout, problem.past), cp.Variable(at.numel())
    jacobian = torch.func.jacrev(rollout, chunk_size=100)(at).detach().reshape(-1, at.numel())
    moved = (
        states + cp.reshape(radius * jacobian.numpy() @ step, states.shape, order="C"),
        controls + cp.reshape(radius * step, at.shape, order="C"),
    )
    limits = [part <= 0 for part in written_limits(problem, *moved).values()]
    _solve(written_cost(problem, *moved) / cost_scale(problem), [cp.abs(step) <= 1, *limits], 1e-9)
    best = torch.tensor(moved[1].value) - at
    least = min(merit(at + share * best) for share in (1, 0.1))
    return ["a better plan nearby"] if least < cost - 1e-3 * change else []


def _changes(problem: Problem, controls: Any) -> cp.Expression:
    return cp.diff(cp.vstack([problem.past.controls[-1:].detach().numpy(), controls]))


def _solve(cost: cp.Expression, constraints: list[cp.Constraint], aim: float = 1e-8) -> None:
    """Try Clarabel's settings in turn, and keep the answer that it rates best itself.

    No one setting gives seven digits on all of these long chains of cones.
    """
    best = (np.inf,)
    for factor in (1e3, 1.0, 1e6):
        problem = cp.Problem(cp.Minimize(factor * cost), constraints)
        data, chain, inverse = problem.get_problem_data(cp.CLARABEL, solver_opts={})
        for settings in _SETTINGS:
            if best[0] <= aim:
                break
            found = chain.solve_via_data(problem, data, solver_opts=_TIGHT | settings)
            if "Solved" not in str(found.status):
                continue
            # How far the cost can be off: the duality gap, and the broken rows at their prices.
            x, s, z = (np.array(part) for part in (found.x, found.s, found.z))
            misfit = np.abs(data["A"] @ x + s - data["b"]) @ np.abs(z)
            error = abs(found.obj_val - found.obj_val_dual) + misfit + abs(s @ z)
            error /= max(abs(found.obj_val), 1e-6 * factor)
            best = (error, problem, found, chain, inverse) if error < best[0] else best
    if len(best) == 1:
        raise cp.SolverError("Clarabel failed at every setting")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Solution may be inaccurate")
        best[1].unpack_results(*best[2:])
