"""Seeded random models, costs, limits and scales, against formulas and plain CVXPY."""

import pytest
import torch

import convexgraph as cg
from benchmarks import census, exactness
from benchmarks.curved import KINDS, curved_model
from benchmarks.oracles import cost_scale, faults, replayed, solve_epigraph, written_cost
from benchmarks.random_problems import draw_problem


def random_problem(seed):
    model = curved_model(seed, **KINDS[seed // 2 % 4]).requires_grad_(False) if seed % 2 else None
    return draw_problem(seed, (3 + seed % 4, 2 + seed % 3, 4), model=model)


@pytest.mark.parametrize("seed", range(24))
def test_both_solvers_end_at_a_true_local_optimum(seed):
    problem = random_problem(seed)
    plan = problem.layer(solver=("newton", "newton", "cone")[seed // 3 % 3])(*problem.arguments)
    assert faults(problem, plan) == []
    assert plan.gap.isnan() == (plan.status is cg.Status.LOCAL_OPTIMUM)


def test_the_oracle_finds_fault_with_an_unfinished_plan():
    problem = draw_problem(1)
    plan = problem.layer(solver=cg.Newton(1), on_failure="mask")(*problem.arguments)
    assert faults(problem, plan)


@pytest.mark.parametrize("seed", range(101, 115))
def test_gradients_in_everything_match_differences(seed):
    assert {result.verdict for result in census.check(random_problem(seed)).values()} == {"agree"}


def test_convex_optima_are_those_of_the_full_epigraph():
    outcomes = [exactness.compare(exactness.convex_problem(seed)) for seed in range(2, 34, 4)]
    assert all(outcome.optimal and outcome.gap <= 1e-8 for outcome in outcomes)
    assert max(outcome.error for outcome in outcomes) <= 1e-7
    assert any(outcome.on_kink for outcome in outcomes)


@pytest.mark.parametrize("seed", range(8))
def test_the_gap_of_an_unfinished_plan_covers_its_true_distance(seed):
    problem = exactness.convex_problem(seed)
    optimum = problem.layer()(*problem.arguments).cost
    for iterations in (1, 2):
        solver = cg.Newton(iterations)
        plan = problem.layer(solver=solver, on_failure="mask")(*problem.arguments, warm_start=0.0)
        # The gap is relative to the larger of the cost and the bound.
        size = plan.cost.abs().maximum(optimum.abs())
        assert plan.cost - optimum <= plan.gap.nan_to_num() * size + 1e-12 * cost_scale(problem)


def test_the_naive_epigraph_promises_readings_that_the_model_does_not_give():
    problem = next(p for p in map(random_problem, range(1, 99, 8)) if "Tracking" in str(p))
    promised, _, controls = solve_epigraph(problem)
    ours = problem.layer()(*problem.arguments).cost.item()
    assert promised < 0.99 * ours
    assert written_cost(problem, *replayed(problem, controls)).value > 1.01 * ours


@pytest.mark.parametrize("seed", range(12))
def test_each_dual_is_the_costs_derivative_in_its_limit(seed):
    problem = random_problem(seed)
    limits = {name: limit for name, limit in problem.limits.items() if name != "bounds"}
    limits |= dict(zip(("lower", "upper"), problem.limits["bounds"], strict=True))
    plan = problem.layer()(*problem.arguments)
    for name, limit in limits.items():
        costs = []
        for step in (1e-7, -1e-7):
            moved = limits | {name: limit + step}
            bounds = (moved.pop("lower"), moved.pop("upper"))
            again = problem.layer()(*problem.arguments, bounds=bounds, warm_start=plan, **moved)
            costs.append(again.cost)
        duals = getattr(plan.duals, name)
        slope = duals.sum() if name in ("lower", "floor") else -duals.sum()
        assert (duals >= 0).all()
        tolerance = {"rtol": 1e-3, "atol": 1e-5 * cost_scale(problem)}
        torch.testing.assert_close((costs[0] - costs[1]) / 2e-7, slope, **tolerance)
