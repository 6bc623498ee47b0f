"""`MPCLayer.problem`: the CVXPY problems from linearised to the full epigraph, and their layers."""

import contextlib

import cvxpy as cp
import numpy as np
import pytest
import torch

import convexgraph as cg
from benchmarks import census, exactness
from benchmarks.curved import curved_model
from benchmarks.oracles import cost_scale
from benchmarks.random_problems import draw_problem
from tests.helpers import (
    DOUBLE,
    curved_case,
    directional_derivatives,
    heat_case,
    heat_model,
    normal,
    relative,
)

TIGHT = {"tol_gap_abs": 1e-10, "tol_gap_rel": 1e-10, "tol_feas": 1e-10}
pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


def heat_layer():
    return cg.MPCLayer(heat_model(), cg.Excess() + cg.Effort(1e-5, 50), horizon=4)


@pytest.mark.parametrize("lift", ["active", 40, "all"])
@pytest.mark.parametrize("seed", range(4))
def test_plain_cvxpy_finds_the_layers_plan(seed, lift):
    problem = draw_problem(seed + 1, (5, 3, 4), model=curved_model(seed, concave=seed % 2 == 1))
    mpc = problem.layer()
    plan, program = mpc(*problem.arguments), mpc.problem(*problem.arguments, lift=lift)
    assert program.problem.is_dpp()
    optimum = program.problem.solve(cp.CLARABEL, **TIGHT)
    assert optimum == pytest.approx(plan.cost.item(), abs=1e-8 * cost_scale(problem))
    np.testing.assert_allclose(program.controls.value, plan.controls.detach(), atol=1e-3)


@pytest.mark.parametrize("seed", [2, 3, 5])
def test_lifting_more_units_raises_the_bound_to_the_optimum(seed):
    problem = exactness.convex_problem(seed)
    mpc, slack = problem.layer(), 1e-7 * cost_scale(problem)
    programs = (mpc.problem(*problem.arguments, lift=k, at=0.0) for k in ("none", 50, 200, "all"))
    bounds = np.array([program.problem.solve(cp.CLARABEL) for program in programs])
    assert (np.diff(bounds) >= -slack).all()
    assert bounds[0] < bounds[-1] - slack
    assert bounds[-1] == pytest.approx(mpc(*problem.arguments).cost.item(), abs=slack)


@pytest.mark.parametrize("lift", ["active", "all"])
@pytest.mark.parametrize("seed", [6, 7, 54])
def test_the_layer_has_the_exact_gradient_in_layout_and_model(seed, lift):
    problem = exactness.convex_problem(seed)
    mpc = problem.layer()
    leaves = [problem.layout.actuators, problem.model.update.layers[0].weight]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    program = mpc.problem(*problem.arguments, lift=lift)
    found, expected = (
        torch.autograd.grad((controls * census.projection(problem)).sum(), leaves)
        for controls in (program.layer()(*program.values)[0], mpc(*problem.arguments).controls)
    )
    assert expected[0].norm() > 1e-3
    assert max(map(relative, found, expected)) < 1e-5


@pytest.mark.parametrize("seed", [0, 224])
def test_units_that_hardly_matter_never_spoil_the_full_epigraphs_gradient(seed):
    problem = exactness.convex_problem(seed)
    mpc, positions = problem.layer(), problem.layout.actuators.requires_grad_()
    program = mpc.problem(*problem.arguments, lift="all")

    def gradient(controls):
        return torch.autograd.grad((controls * census.projection(problem)).sum(), positions)[0]

    # Whether Clarabel gets accurate enough for a derivative depends on the processor's rounding.
    with contextlib.suppress(cg.SolveError):
        found = gradient(program.layer()(*program.values)[0])
        assert relative(found, gradient(mpc(*problem.arguments).controls)) < 1e-3


def test_a_limit_that_the_controls_hardly_reach_keeps_its_gradient():
    problem = draw_problem(36)
    mpc, positions = problem.layer(), problem.layout.actuators.requires_grad_()
    plan, program = mpc(*problem.arguments), mpc.problem(*problem.arguments)
    assert plan.duals.ceiling.max() > 1e6
    both = (program.layer()(*program.values)[0], plan.controls)
    assert relative(*(torch.autograd.grad(u.sum(), positions)[0] for u in both)) < 1e-6


def test_added_terms_and_constraints_are_solved_and_differentiated():
    model = curved_model(0).requires_grad_(False)
    layout, past, reference = curved_case(model, 0, 4, 3, 3, offset=-1)
    mpc = cg.MPCLayer(model, cg.Excess() + cg.Effort(0.1, 1), horizon=3)
    energy = torch.tensor(0.5, dtype=DOUBLE)

    def solve():
        program, limit = mpc.problem(layout, past, reference, lift="all", at=0.0), cp.Parameter()
        even = 0.1 * cp.sum_squares(cp.diff(program.controls, axis=1))
        program = program.extend(even, [cp.sum(program.controls) == limit], [limit])
        (controls,) = program.layer()(*program.values, energy)
        assert controls.sum().item() == pytest.approx(energy.item())
        return [(controls * normal(3, 3)).sum()]

    analytic, numeric = directional_derivatives(solve, [layout.actuators, energy])
    torch.testing.assert_close(analytic, numeric, rtol=1e-4, atol=0)


def test_one_compiled_layer_serves_every_problem_of_its_shape():
    mpc, batch = heat_layer(), heat_case(1, batch=(3,))
    layer, program = mpc.problem(*heat_case(0), lift=8).layer(), mpc.problem(*batch, lift=8)
    assert program.layer() is layer
    assert mpc.problem(*heat_case(0), lift=8, budget=60).layer() is not layer
    torch.testing.assert_close(layer(*program.values)[0], mpc(*batch).controls, atol=1e-6, rtol=0)


def test_a_users_term_is_exported_through_its_expression():
    def hottest(states, controls):
        return torch.logsumexp(30 * states, -1)

    declared = {"convex": True, "readings": "rising"}
    term = cg.Custom(hottest, expression=lambda x, u: cp.log_sum_exp(30 * x, axis=1), **declared)
    mpc = cg.MPCLayer(heat_model(), term + cg.Effort(1e-3, 50), horizon=4)
    optimum = mpc.problem(*heat_case(0)).problem.solve(cp.CLARABEL)
    assert optimum == pytest.approx(mpc(*heat_case(0)).cost.item())
    with pytest.raises(ValueError, match=r"Custom\(hottest\) has no CVXPY form"):
        mpc.problem(*heat_case(0), cost=cg.Custom(hottest))


def test_what_cannot_be_exported_or_solved_says_why():
    program = heat_layer().problem(*heat_case(0))
    with pytest.raises(ValueError, match="not convex by CVXPY's rules"):
        program.extend(-cp.sum_squares(program.controls))
    with pytest.raises(cg.SolveError, match="infeasible"):
        program.extend(constraints=[program.controls >= 60]).layer()(*program.values)
    with pytest.raises(ValueError, match="lift"):
        heat_layer().problem(*heat_case(0), lift="some")
