"""Curvature, limits, other kinds of model, users' own terms, and padded batches."""

import cvxpy as cp
import numpy as np
import pytest
import torch

import convexgraph as cg
from benchmarks.common import frozen_model
from tests.helpers import DOUBLE, heat_case, heat_model, normal

exact_solvers = pytest.mark.parametrize("solver", ["newton", "cone"])
MODELS = ["heat", "joule", "radiating"]
LINEAR = cg.LinearModel(0.3 * normal(6, 6), 0.01 * normal(6, 3, seed=1))


def verdicts(mpc, case, **inputs):
    def loss(mpc):
        controls = mpc(*case).controls
        return (controls * normal(*controls.shape)).sum()

    return {result.verdict for result in cg.check_gradients(mpc, loss, inputs, show=False).values()}


@pytest.mark.parametrize(
    ("model", "cost", "limits", "breaking"),
    [
        ("heat", cg.Excess() + cg.Slew() + cg.Peak(), {"ceiling": 1, "rate": 50}, ()),
        ("joule", cg.Excess(power=1) + cg.Shortfall(), {"budget": 99}, ("Shortfall",)),
        ("heat", cg.Tracking(), {"floor": -1}, ("Tracking", "floor")),
        ("radiating", cg.Shortfall(power=2) + cg.Price(-1), {"floor": -1}, ()),
        ("radiating", cg.Excess(), {"ceiling": 1}, ("Excess", "ceiling")),
        (LINEAR, cg.Tracking() + cg.Excess() + cg.Shortfall(), {"floor": -9, "ceiling": 9}, ()),
        (LINEAR, cg.Effort() + cg.Custom(lambda x, u: u.sin()), {}, ("Custom(<lambda>)",)),
    ],
)
def test_the_explanation_names_what_breaks_convexity(model, cost, limits, breaking):
    model = frozen_model(model) if isinstance(model, str) else model
    mpc = cg.MPCLayer(model, cost, horizon=4)
    analysis, plan = mpc.explain(**limits), mpc(*heat_case(0), **limits)
    assert analysis.breaking == breaking
    assert str(analysis).startswith(f"The problem is {'not ' * bool(breaking)}convex")
    assert plan.status is (cg.Status.LOCAL_OPTIMUM if breaking else cg.Status.OPTIMAL)
    assert plan.gap.isnan() if breaking else plan.gap <= 1e-9


@exact_solvers
@pytest.mark.parametrize(
    ("model", "limits", "status"),
    [
        ("joule", {"ceiling": -1}, "INFEASIBLE"),
        ("heat", {"floor": 5}, "NO_FEASIBLE_POINT"),
        ("radiating", {"floor": 5}, "INFEASIBLE"),
        ("radiating", {"ceiling": -1}, "NO_FEASIBLE_POINT"),
        ("radiating", {"budget": 1, "floor": 0.05}, "INFEASIBLE"),
        ("heat", {"rate": 1, "bounds": (49, 50)}, "INFEASIBLE"),
    ],
)
def test_only_a_certificate_makes_limits_infeasible(solver, model, limits, status):
    cost = cg.Tracking() + cg.Effort(1e-6)
    mpc = cg.MPCLayer(frozen_model(model), cost, horizon=4, solver=solver, **limits)
    with pytest.raises(cg.SolveError, match=f"ended as {status}"):
        mpc(*heat_case(0))


def squares(layout, past, controls):
    return controls.square().cumsum(-2)


@exact_solvers
@pytest.mark.parametrize("bounds", [(-2, 2), (0, 2)])
@pytest.mark.parametrize("limit", [{}, {"floor": 1.0}])
def test_a_stationary_maximum_and_a_flat_floor_are_left_behind(solver, bounds, limit):
    past = cg.History(torch.zeros(1, 1, dtype=DOUBLE), torch.zeros(1, 1))
    mpc = cg.MPCLayer(
        squares, cg.Tracking() + cg.Effort(0.2), horizon=1, bounds=bounds, solver=solver
    )
    plan = mpc(None, past, 1.0, warm_start=0.0, **limit)
    assert plan.states.item() == pytest.approx(1.0 if limit else 0.9)


def test_joule_heats_up_from_a_start_at_zero():
    layout = heat_case(0)[0]
    mpc = cg.MPCLayer(frozen_model("joule"), cg.Tracking() + cg.Effort(1e-7), horizon=4)
    cold, middle = (mpc(layout, cg.History.rest(layout), 0.1, warm_start=u) for u in (0.0, None))
    assert cold.cost < 1.01 * middle.cost


def test_adam_takes_every_cost_and_refuses_hard_limits():
    cost = cg.Excess() + cg.Shortfall(power=2) + cg.Slew(1e-6) + cg.Price(1e-6) + cg.Peak(1e-5)
    rough = cg.MPCLayer(heat_model(), cost, horizon=4, solver=cg.Adam(300, 0.03))
    best = cg.MPCLayer(heat_model(), cost, horizon=4)(*heat_case(0)).cost
    assert best <= rough(*heat_case(0)).cost < 1.02 * best
    with pytest.raises(ValueError, match="cannot keep ceiling or rate"):
        rough(*heat_case(0), ceiling=1, rate=5)


@exact_solvers
def test_a_linear_model_gives_the_textbook_problem(solver):
    A, B, start, before = 0.3 * normal(5, 5), normal(5, 3, seed=1), normal(1, 5), normal(1, 3)
    cost = cg.Tracking() + cg.Shortfall(0.5) + cg.Effort(0.1) + cg.Peak(0.1) + cg.Slew(0.2)
    mpc = cg.MPCLayer(cg.LinearModel(A, B), cost, horizon=4, rate=0.7, budget=0.3, solver=solver)
    case = (None, cg.History(start, 0.1 * before), 0.5)
    u, x = cp.Variable((4, 3)), cp.Variable((4, 5))
    changes = cp.diff(cp.vstack([0.1 * before.numpy(), u]))
    total = cp.sum_squares(x - 0.5) + 0.5 * cp.sum(cp.pos(0.5 - x)) + 0.1 * cp.sum_squares(u)
    total += 0.1 * cp.max(cp.sum(u, axis=1)) + 0.2 * cp.sum_squares(changes)
    dynamics = x == cp.vstack([start.numpy(), x[:-1]]) @ A.numpy().T + u @ B.numpy().T
    limits = [dynamics, cp.abs(changes) <= 0.7, cp.sum(u, axis=1) <= 0.3]
    optimum = cp.Problem(cp.Minimize(total), limits).solve(cp.CLARABEL)
    assert mpc(*case).cost.item() == pytest.approx(optimum, rel=1e-7)
    np.testing.assert_allclose(mpc(*case).controls, u.value, atol=1e-4)
    assert verdicts(mpc, case, A=A, B=B, start=start) == {"agree"}


@exact_solvers
def test_a_plain_function_is_a_model(solver):
    layout, past, reference = heat_case(0, batch=(2,))
    cost, model = cg.Tracking() + cg.Effort(1e-6), frozen_model("joule")
    settings = {"horizon": 4, "bounds": (0, 50), "budget": 40, "solver": solver}
    results = []
    for predictor in (model, lambda *arguments: model(*arguments)):
        mpc = cg.MPCLayer(predictor, cost, **settings)
        layout.actuators.requires_grad_()
        controls = mpc(layout, past, reference).controls
        results.append((controls, *torch.autograd.grad(controls[:, 0, 0].sum(), layout.actuators)))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-6)


def test_a_float32_module_of_unknown_curvature_gets_gradients():
    class Plant(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.heat = torch.nn.Linear(3, 6)

        def forward(self, layout, past, controls):
            return past.states[..., -1:, :] + self.heat(controls).tanh().cumsum(-2)

    plant, past = Plant(), cg.History(normal(1, 6) / 9, normal(1, 3))
    mpc = cg.MPCLayer(plant, cg.Tracking() + cg.Effort(0.1), horizon=4, bounds=(-1, 1))
    mpc(None, past, 0.3).controls.sum().backward()
    single = plant.heat.weight.grad.clone()
    plant.double().zero_grad()
    mpc(None, past, 0.3).controls.sum().backward()
    torch.testing.assert_close(single, plant.heat.weight.grad.float())
    assert verdicts(mpc, (None, past, 0.3), weights=plant.parameters()) == {"agree"}


@exact_solvers
def test_a_users_term_equals_the_built_in_one(solver):
    (layout, past, reference), weight = heat_case(1, batch=(3,)), torch.tensor(2.0, dtype=DOUBLE)
    own = cg.Custom(lambda states, controls: weight * (states - reference).square())
    mine, theirs = (
        cg.MPCLayer(frozen_model("joule"), term + cg.Effort(1e-6), horizon=4, solver=solver)
        for term in (own, cg.Tracking(weight))
    )
    case = (layout, past, reference)
    torch.testing.assert_close(mine(*case).controls, theirs(*case).controls, atol=1e-6, rtol=0)
    assert verdicts(mine, case, weight=weight, reference=reference) == {"agree"}


@pytest.mark.parametrize(
    ("function", "readings", "message"),
    [
        (lambda x, u: torch.logsumexp(30 * x, -1), "rising", None),
        (lambda x, u: -(u - 25).square(), "ignored", "curves downwards"),
        (lambda x, u: (-x).exp(), "rising", 'declared with readings="rising"'),
        (lambda x, u: x.float(), "rising", "returned torch.float32"),
    ],
)
def test_a_declared_term_is_certified_unless_the_declaration_is_false(function, readings, message):
    cost = cg.Custom(function, convex=True, readings=readings) + cg.Effort(1e-3, 25)
    mpc = cg.MPCLayer(heat_model(), cost, horizon=4)
    if message is None:
        assert mpc(*heat_case(0)).gap <= 1e-9
    else:
        with pytest.raises((TypeError, ValueError), match=message):
            mpc(*heat_case(0))


@pytest.mark.parametrize("model", MODELS)
def test_padding_affects_nothing(model):
    cases = [heat_case(seed, *size)[:2] for seed, size in enumerate([(6, 3), (3, 5), (4, 1)])]
    positions = [layout.actuators.requires_grad_() for layout, _ in cases]
    layout, past = cg.Layout.batch([c[0] for c in cases]), cg.History.batch([c[1] for c in cases])
    past.states[1, :, 3:], past.controls[2, :, 1:] = 7, 9
    cost = cg.Tracking() + cg.Effort(1e-6, 10) + cg.Peak(1e-5) + cg.Slew(1e-6)
    limits = {"bounds": (1, 50), "budget": 40, "ceiling": 0.3, "floor": 1e-5, "rate": 30}
    mpc = cg.MPCLayer(frozen_model(model), cost, horizon=4, **limits)
    whole = mpc(layout, past, 0.05)
    gradients = torch.autograd.grad(whole.controls[:, 0].square().sum(), positions)
    for row, case in enumerate(cases):
        alone, m = mpc(*case, 0.05), case[0].n_actuators
        (expected,) = torch.autograd.grad(alone.controls[0].square().sum(), positions[row])
        found = (whole.controls[row, :, :m], whole.cost[row], gradients[row])
        torch.testing.assert_close(found, (alone.controls, alone.cost, expected))
        assert not whole.controls[row, :, m:].any()


def _doubling(cost=None, horizon=3, **settings):
    eye = torch.eye(2, dtype=torch.float64)
    cost = cg.Tracking() + cg.Effort(0.1) if cost is None else cost
    mpc = cg.MPCLayer(cg.LinearModel(0.9 * eye, eye), cost, horizon=horizon, **settings)
    return mpc, cg.History(0 * eye[:1], 0 * eye[:1])


@pytest.mark.parametrize("gradient", ["cone", "kkt"])
def test_a_redundant_limit_gives_a_one_sided_gradient(gradient):
    mpc, rest = _doubling(gradient=gradient)
    rate, upper = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (1.0, 2.0))
    mpc(None, rest, 50.0, rate=rate, bounds=(0, upper)).controls[:, 0].sum().backward()
    # The controls are min(rate · step, upper), and the second one meets both.
    assert (round(rate.grad.item(), 6), round(upper.grad.item(), 6)) in ((3, 1), (1, 2))


@pytest.mark.parametrize("gradient", ["cone", "kkt"])
@pytest.mark.parametrize("horizon", [3, 5])
def test_a_rate_of_zero_has_the_gradient_of_a_small_one(gradient, horizon):
    mpc, rest = _doubling(horizon=horizon, gradient=gradient)
    rate = torch.tensor(0.0, dtype=torch.float64, requires_grad=True)
    mpc(None, rest, 1.0, rate=rate).controls.sum().backward()
    assert rate.grad.item() == pytest.approx(horizon * (horizon + 1))


def test_a_custom_term_does_not_see_padding():
    layouts = [cg.Layout.random(n, m, dtype=torch.float64) for n, m in ((3, 2), (6, 4), (3, 2))]
    cost = cg.Custom(lambda x, u: (x.mean(-1) - 0.05) ** 2 + 1e-6 * u.mean(-1)) + cg.Effort(1e-6)
    mpc, batch = cg.MPCLayer(cg.pretrained("heat"), cost, horizon=3), cg.Layout.batch(layouts)
    together = mpc(batch, cg.History.rest(batch)).controls
    for layout, controls in zip(layouts, together, strict=True):
        alone = mpc(layout, cg.History.rest(layout)).controls
        torch.testing.assert_close(controls[:, : layout.n_actuators], alone)


def test_a_maximum_without_curvature_is_left():
    mpc = cg.MPCLayer(lambda _, __, u: u**4, cg.Tracking(), horizon=1, bounds=(-2, 2))
    assert mpc(None, _doubling()[1], 1.0).cost < 1e-12


def test_an_infinite_limit_in_the_call_switches_the_layers_own_off():
    mpc = cg.MPCLayer(cg.pretrained("heat"), cg.Excess(), floor=0.1)
    assert mpc.explain(floor=-torch.inf).convex
    assert not mpc.explain().convex
    with pytest.raises(AttributeError):
        mpc.bounds = (0, 1)


def test_the_export_refuses_the_gradient_of_a_zero_weight():
    mpc, rest = _doubling(cg.Tracking() + cg.Slew(torch.zeros((), requires_grad=True)))
    with pytest.raises(ValueError, match="Slew's weight holds 0"):
        mpc.problem(None, rest, 1.0)
