"""Every solver against answers that come from elsewhere."""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
import torch

import convexgraph as cg
from benchmarks.curved import curved_model, units_on_kinks
from convexgraph.nn.expressions import epigraph
from convexgraph.problems.assembly import assemble
from convexgraph.problems.cone import cone_problem
from convexgraph.problems.linearisation import Linearisation
from convexgraph.problems.local import LocalProblem
from convexgraph.problems.point import Point
from convexgraph.solvers import qp
from convexgraph.solvers.cone import solve_by_cone
from convexgraph.solvers.qp import solve_compiled, solve_local
from convexgraph.solvers.qp.interior import interior_point
from tests.helpers import COSTS, curved_case, heat_case, heat_model, normal

exact_solvers = pytest.mark.parametrize("solver", ["newton", "cone"])
TIGHT = {"tol_gap_abs": 1e-11, "tol_gap_rel": 1e-11, "tol_feas": 1e-11}
SUBSOLVERS = {
    "first": lambda local, guess: solve_local(local, guess, True),
    "later": lambda local, guess: solve_local(local, guess, False),
    "augmented": lambda local, guess: solve_compiled(local, guess, penalty=10.0)[:2],
    "interior": interior_point,
    "cone": lambda local, guess: solve_by_cone(local, guess, True),
}


@pytest.mark.parametrize("method", SUBSOLVERS)
@pytest.mark.parametrize("rows", [0, 6, 30])
@pytest.mark.parametrize("dense", [False, True])
def test_local_problems_match_clarabel(method, rows, dense):
    size, batch = 12, 6
    root, matrix = normal(batch, 8, size, seed=1), normal(batch, rows, size, seed=2)
    matrix[:, 1:2] = matrix[:, :1]
    lower, upper = -normal(batch, size, seed=3).abs(), normal(batch, size, seed=4).abs()
    lower[:, 0], upper[:, 0], upper[:, 1] = 0, 0, torch.inf
    caps, softness = normal(batch, rows, seed=8).relu(), torch.zeros_like(matrix[..., 0])
    caps[:, 2::3], softness[:, 2::3] = torch.inf, 0.7
    local = LocalProblem(
        root.mT @ root if dense else None,
        0.01 + normal(batch, size, seed=5).abs(),
        3 * normal(batch, size, seed=6),
        matrix,
        normal(batch, rows, seed=7),
        caps,
        softness,
        lower,
        upper,
    )
    step, multipliers = SUBSOLVERS[method](local, lower.new_zeros(batch, rows + size))
    # The cone layer's slacks have a little curvature, which only the outer iteration removes.
    tolerance = 2e-3 if method == "cone" and rows else 1e-6
    stationarity = local.lagrangian_gradient(step, multipliers[:, :rows]) + multipliers[:, rows:]
    assert stationarity.abs().max() < tolerance
    for row in range(batch):
        d = cp.Variable(size, bounds=[lower[row].numpy(), upper[row].numpy()])
        objective = (
            cp.quad_form(d, local.hessian()[row].numpy()) / 2 + local.gradient[row].numpy() @ d
        )
        if rows:
            values = matrix[row].numpy() @ d + local.offsets[row].numpy()
            priced = np.flatnonzero(caps[row].nan_to_num(posinf=0))
            objective += caps[row, priced].numpy() @ cp.pos(values[priced]) if len(priced) else 0
            over = cp.pos(values[2::3])
            objective += cp.sum_squares(over) / (2 * 0.7)
        optimum = cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL, **TIGHT)
        np.testing.assert_allclose(step[row], d.value, atol=tolerance)
        assert local.value(step)[row].item() == pytest.approx(optimum, abs=100 * tolerance)


def test_a_fallback_that_does_not_settle_never_replaces_a_better_step(monkeypatch):
    ones, none = torch.ones(1, 2).double(), torch.ones(1, 0).double()
    local = LocalProblem(
        None, ones, -ones, none.view(1, 0, 2), none, none, none, -9 * ones, 9 * ones
    )
    for steps in ([ones, 5 * ones], [5 * ones, ones]):
        found = iter((step.clone(), 0 * ones, torch.tensor([False])) for step in steps)
        monkeypatch.setattr(qp, "solve_compiled", lambda *_, f=found, **__: next(f))
        assert solve_local(local, 0 * ones, False)[0].equal(ones)


@pytest.mark.parametrize("hinges", [0, 3])
def test_the_cone_problem_is_dpp(hinges):
    assert cone_problem(5, 8, hinges)[0].is_dpp()


@exact_solvers
def test_tracking_a_reference_below_reach_matches_the_full_epigraph(solver):
    # There the cost rises with every reading, so the problem is convex and its epigraph is exact.
    kinks = 0
    for seed in range(8):
        model = curved_model(seed)
        layout, past, reference = curved_case(model, seed, offset=-12.0)
        mpc = cg.MPCLayer(model, cg.Tracking() + cg.Effort(0.01), horizon=4, solver=solver)
        plan = mpc(layout, past, reference)
        assert (plan.states > reference).all()
        u = cp.Variable((4, 3), bounds=[-1, 1])
        x, constraints = epigraph(model.condition(layout, past), u)
        objective = cp.sum_squares(cp.pos(x - reference.numpy())) + 0.01 * cp.sum_squares(u)
        optimum = cp.Problem(cp.Minimize(objective), constraints).solve(cp.CLARABEL)
        assert plan.cost.item() == pytest.approx(optimum, rel=1e-7)
        np.testing.assert_allclose(plan.controls.detach(), u.value, atol=2e-3)
        kinks += units_on_kinks(model, layout, past, plan.controls)
    assert kinks >= 8


@exact_solvers
@pytest.mark.parametrize("name", COSTS)
@pytest.mark.parametrize("seed", range(9))
def test_a_solved_plan_is_a_local_minimum_of_the_true_cost(solver, name, seed):
    model = curved_model(seed).requires_grad_(False)
    layout, past, reference = curved_case(model, seed, offset=[0, -1, 0.5][seed % 3])
    plan = cg.MPCLayer(model, COSTS[name](), horizon=4, solver=solver)(layout, past, reference)

    def cost(u):
        error = reference - model(layout, past, u)
        on_states, on_controls = {
            "tracking": (error.square(), 1e-3 * u.square()),
            "shortfall": (error.relu(), 0.05 * u.square()),
            "mixed": (error.square() + 0.3 * error.relu(), 1e-2 * (u - 0.3).square()),
        }[name]
        return on_states.sum((-2, -1)) + on_controls.sum((-2, -1))

    assert plan.status is cg.Status.LOCAL_OPTIMUM
    assert plan.residual <= 1e-10
    torch.testing.assert_close(plan.states, model(layout, past, plan.controls))
    torch.testing.assert_close(plan.cost, cost(plan.controls))
    moves = normal(2000, 4, 3) * (normal(2000, 4, 3, seed=1) > 0.8)
    assert cost((plan.controls + 1e-6 * moves).clamp(-1, 1)).min() > plan.cost - 1e-11


@pytest.mark.parametrize(
    "cost",
    [cg.Tracking(), cg.Shortfall(), cg.Shortfall(1e6) + cg.Effort(), cg.Effort(1, 7.0)],
    ids=["no effort", "linear program", "stiff", "no readings"],
)
@pytest.mark.parametrize("size", [(1, 1, 2), (6, 3, 4), (3, 8, 5)])
def test_degenerate_costs_are_solved(cost, size):
    for seed in range(5):
        model = curved_model(seed).requires_grad_(False)
        case = curved_case(model, seed, *size, offset=seed / 4 - 0.5)
        plan = cg.MPCLayer(model, cost, horizon=size[2])(*case)
        crawled = cg.MPCLayer(model, cost, horizon=size[2], solver=cg.Adam(20, 1e-6))
        assert crawled(*case, warm_start=plan).cost >= plan.cost * (1 - 1e-8) - 1e-9


@pytest.mark.parametrize("curved", [False, True])
@pytest.mark.parametrize("name", ["tracking", "shortfall"])
def test_newton_and_cone_agree_where_float32_jacobians_are_used(curved, name):
    model = curved_model(2).requires_grad_(False) if curved else heat_model()
    case = curved_case(model, 2, 25, 20, 10) if curved else heat_case(2, 25, 20, 10)
    cost = COSTS[name]() if curved else getattr(cg, name.title())() + cg.Effort(1e-6)
    newton = cg.MPCLayer(model, cost)(*case)
    cone = cg.MPCLayer(model, cost, solver="cone")(*case, warm_start=newton if curved else None)
    torch.testing.assert_close(newton.controls, cone.controls, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["tracking", "shortfall"])
def test_adam_follows_torchs_adam_and_claims_nothing(name):
    model = curved_model(0).requires_grad_(False)
    layout, past, reference = curved_case(model, 0, offset=0.5)
    plan = cg.MPCLayer(model, COSTS[name](), horizon=4, solver=cg.Adam(150, 0.05))(
        layout, past, reference
    )
    scaled = torch.full((4, 3), 0.5, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([scaled], 0.05)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 5, min_lr=1e-4)
    costs = []
    for _ in range(151):
        u = 2 * scaled - 1
        error = reference - model(layout, past, u)
        penalty, effort = (error.square(), 1e-3) if name == "tracking" else (error.relu(), 0.05)
        costs.append(penalty.sum() + effort * u.square().sum())
        optimizer.zero_grad()
        costs[-1].backward()
        optimizer.step()
        schedule.step(costs[-1].item())
        scaled.data.clamp_(0, 1)
    torch.testing.assert_close(plan.cost, min(costs))
    assert plan.status is cg.Status.APPROXIMATE
    assert not plan.ok
    assert plan.residual > 1e-8


@pytest.mark.parametrize("kind", [cg.Newton, cg.Cone])
def test_an_unconverged_solve_is_never_called_solved(kind):
    model = curved_model(1)
    case = curved_case(model, 1, 12, 8, 6, offset=-1)
    settings = {"horizon": 6, "solver": kind(max_iterations=2)}
    with pytest.raises(cg.SolveError, match="ITERATION_LIMIT after 2 iterations"):
        cg.MPCLayer(model, COSTS["tracking"](), **settings)(*case)
    plan = cg.MPCLayer(model, COSTS["tracking"](), on_failure="mask", **settings)(*case)
    assert plan.status is cg.Status.ITERATION_LIMIT
    assert not plan.ok
    assert plan.residual > 1e-6
    assert plan.controls.abs().max() <= 1


def test_a_back_end_that_returns_zeros_is_noticed(monkeypatch):
    def zeros(local, guess, first):
        return torch.zeros_like(local.gradient), torch.zeros_like(guess)

    monkeypatch.setattr("convexgraph.solvers.cone.solve_by_cone", zeros)
    mpc = cg.MPCLayer(heat_model(), cg.Tracking(), horizon=4, solver=cg.Cone(max_iterations=5))
    with pytest.raises(cg.SolveError, match="ITERATION_LIMIT"):
        mpc(*heat_case(0))


@pytest.mark.parametrize("solver", ["newton", "cone", cg.Adam(5)])
def test_overflow_is_a_failure_with_finite_controls(solver):
    layout, past, _ = heat_case(0)
    mpc = cg.MPCLayer(heat_model(), cg.Tracking(), horizon=4, solver=solver, on_failure="mask")
    plan = mpc(layout, past, 1e200)
    assert plan.status is cg.Status.NUMERICAL_ERROR
    assert ((plan.controls >= 0) & (plan.controls <= 50)).all()


@pytest.mark.parametrize("weight", [1e6, 1e8, 1e10])
@pytest.mark.parametrize("seed", range(4))
def test_a_heavy_hinge_that_cannot_be_met_does_not_hide_the_effort(weight, seed):
    # Past some weight the penalty is exact, and the plan stops changing.
    layout = heat_case(seed, 6, 6, 10)[0]
    results = []
    for cost in (cg.Shortfall(weight), cg.Shortfall(1e4)):
        reference = torch.tensor(0.02, dtype=torch.float64, requires_grad=True)
        mpc = cg.MPCLayer(heat_model(), cost + cg.Effort(1e-7))
        plan = mpc(layout, cg.History.rest(layout), reference)
        results.append((plan.controls, *torch.autograd.grad(plan.controls.sum(), reference)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)


@exact_solvers
@pytest.mark.parametrize("weight", [1e4, 1e9])
def test_pricing_a_heater_out_is_the_same_as_fixing_it(solver, weight):
    layout, past, reference = heat_case(0)
    mpc = cg.MPCLayer(heat_model(), horizon=4, solver=solver)
    results = []
    for first, limit in ((weight, 50), (1e-8, 0)):
        cost = cg.Tracking() + cg.Effort([first, 1e-8, 1e-8])
        bounds = ([-limit, -50, -50], [limit, 50, 50])
        plan = mpc(layout, past, reference.requires_grad_(), cost=cost, bounds=bounds)
        results.append((plan.controls, *torch.autograd.grad(plan.controls.sum(), reference)))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


def test_a_stray_multiplier_does_not_send_a_control_to_an_infinite_bound():
    model = curved_model(4)
    cost = cg.Shortfall() + cg.Effort(2.0230155882544487e-05)
    plan = cg.MPCLayer(model, cost, horizon=4, bounds=(0, None))(*curved_case(model, 394, 2, 3, 4))
    assert plan.controls.abs().max() < 1e-9


@pytest.mark.parametrize("steady", [False, True])
@pytest.mark.parametrize("weight_shape", [(2, 1, 5), (7, 5)])
def test_the_hessian_is_the_plain_product(steady, weight_shape):
    model = curved_model(0).requires_grad_(False)
    layout, past, reference = curved_case(model, 0, 5, 40, 7)
    cost = cg.Tracking(normal(*weight_shape).abs())
    problem, *_ = assemble(model, layout, past, 7, cost, reference, {}, None)
    point = Point.at(problem, problem.centre)
    point = replace(point, above=point.piece(problem).steady()) if steady else point
    found = Linearisation.of(problem, point, point.piece(problem))
    weighted = problem.smooth.tracking.curvature.unsqueeze(2) * found.jacobian
    torch.testing.assert_close(found.coupling, found.jacobian.mT @ weighted)


@pytest.mark.parametrize("sensors", [1, 99])
@pytest.mark.parametrize("cost", [cg.Shortfall(power=2), cg.Tracking()])
def test_a_cost_that_pushes_against_a_ceiling_is_solved_though_their_forces_cancel(sensors, cost):
    model = cg.LinearModel(torch.eye(sensors), torch.full((sensors, 1), 0.125))
    past = cg.History(torch.zeros(1, sensors).double(), torch.zeros(1, 1).double())
    plan = cg.MPCLayer(model, cost + cg.Effort(1e-6), horizon=12, ceiling=0.4)(None, past, 1.0)
    torch.testing.assert_close(plan.states, torch.full_like(plan.states, 0.4))
