"""Small convex problems, against the full epigraph in plain CVXPY with Clarabel."""

from typing import NamedTuple

import numpy as np

import convexgraph as cg
from benchmarks.common import print_table
from benchmarks.curved import KINDS, curved_model, units_on_kinks
from benchmarks.oracles import cost_scale, solve_epigraph
from benchmarks.random_problems import Problem, draw_problem

COUNT = 200


class Outcome(NamedTuple):
    optimal: bool
    on_kink: bool
    error: float
    gap: float


def convex_problem(seed: int) -> Problem:
    """A quarter are on shipped models, a quarter on smooth random ones, and half on PReLU ones."""
    model, kind = None, (None, 2, 0, 1, None, 3, 0, 1)[seed % 8]
    if kind is not None:
        model = curved_model(seed, **KINDS[kind]).requires_grad_(False)
    size = tuple(np.random.default_rng(seed).integers((3, 2, 3), (8, 7, 7)).tolist())
    return draw_problem(seed, size, convex=True, model=model)


def compare(problem: Problem) -> Outcome:
    """The error is relative to the optimum or, if that is nearly 0, to a share of usual costs."""
    plan, optimum = problem.layer(on_failure="mask")(*problem.arguments), solve_epigraph(problem)[0]
    error = (plan.cost.item() - optimum) / max(abs(optimum), 1e-6 * cost_scale(problem))
    if abs(error) > 1e-7:
        print(f"{problem}: ours is {error:+.0e} from Clarabel's, with gap {plan.gap:.0e}")
    kinks = units_on_kinks(problem.model, problem.layout, problem.past, plan.controls)
    return Outcome(plan.status is cg.Status.OPTIMAL, kinks > 0, abs(error), plan.gap.item())


def report(seed: int) -> None:
    optimal, on_kink, errors, gaps = zip(
        *(compare(convex_problem(seed + index)) for index in range(COUNT)), strict=True
    )
    header = ["Problems", "OPTIMAL", "On a kink", "Within 1e-7", "Worst error", "Worst gap"]
    close = sum(error <= 1e-7 for error in errors)
    row = [COUNT, sum(optimal), sum(on_kink), close, f"{max(errors):.0e}", f"{max(gaps):.0e}"]
    print_table(header, [row])
