"""Known disturbances, ARX models, and controls that a model has never seen move."""

from dataclasses import replace

import cvxpy as cp
import pytest
import torch
from torch.testing import assert_close

import convexgraph as cg
from convexgraph.nn.expressions import epigraph

N, M, D, STEPS = 3, 2, 2, 4
COST = cg.Tracking() + cg.Effort(0.1)


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def arx(window, **options):
    matrices = (0.3 * normal(N, window * size) for size in (N, M, D))
    model = cg.LinearModel(*matrices, intercept=normal(N), window=window, **options)
    return model, cg.History(normal(5, N), normal(5, M), normal(5, D))


def by_recursion(model):
    def predict(layout, past, controls, disturbances):
        readings = []
        for u, d in zip(controls.unbind(-2), disturbances.unbind(-2), strict=True):
            later = past.advance(past.states[..., -1, :], u, d)
            series = (past.states, later.controls, later.disturbances)
            x, v, w = (part.flip(-2)[..., : model.window, :].flatten(-2) for part in series)
            readings.append(x @ model.A.T + v @ model.B.T + w @ model.E.T + model.intercept)
            past = past.advance(readings[-1], u, d)
        return torch.stack(readings, dim=-2)

    return predict


@pytest.mark.parametrize("window", [1, 2, 5])
@pytest.mark.parametrize("shape", [(), (D,), (STEPS, 1), (STEPS, D), (4, 1, D), (2, 1, STEPS, D)])
def test_an_arx_model_follows_its_recursion(window, shape):
    (model, past), controls, forecast = arx(window), normal(STEPS, M), normal(shape)
    whole = forecast.expand(*shape[:-2], STEPS, D)
    expected = by_recursion(model)(None, past, controls.expand(*shape[:-2], -1, -1), whole)
    assert_close(model(None, past, controls, disturbances=forecast), expected)


@pytest.mark.parametrize("gradient", ["cone", "kkt"])
def test_plans_and_gradients_in_the_forecast_match_a_plain_function_and_differences(gradient):
    (model, past), forecast = arx(2), normal(2, STEPS, D).requires_grad_()
    before, weights, nudge = past.disturbances.requires_grad_(), normal(2, STEPS, M), normal(D)

    def loss(predictor, forecast):
        mpc = cg.MPCLayer(predictor, COST, horizon=STEPS, bounds=(-2, 2), gradient=gradient)
        plan = mpc(None, past, 0.5, disturbances=forecast)
        return (plan.controls * weights).sum() + plan.cost.sum() + plan.states.sum()

    own, plain = (loss(predictor, forecast) for predictor in (model, by_recursion(model)))
    assert_close(own, plain)
    slopes = torch.autograd.grad(own, [forecast, before])
    assert_close(slopes, torch.autograd.grad(plain, [forecast, before]), rtol=1e-6, atol=1e-7)
    ahead, behind = (loss(model, forecast + step * nudge) for step in (1e-6, -1e-6))
    assert_close((slopes[0] * nudge).sum(), (ahead - behind) / 2e-6, rtol=1e-5, atol=1e-6)


class Pushed(cg.ICGRNN):
    n_disturbances = 1

    def _forecast(self, past, disturbances):
        return None

    def condition(self, layout, past, *, disturbances, dtype=None):
        rollout = super().condition(layout, past, dtype=dtype)
        shape = (*disturbances.shape[:-1], *rollout.drive.shapes[-1])
        return replace(rollout, forcing=disturbances.unsqueeze(-1).expand(shape))


def test_the_exported_problems_hold_the_forecast():
    (model, past), forecast, controls = arx(2), normal(STEPS, D), normal(STEPS, M)
    rollout = model.condition(None, past, disturbances=forecast)
    states, constraints = epigraph(rollout, cp.Constant(controls.numpy()))
    cp.Problem(cp.Minimize(0), constraints).solve(cp.CLARABEL)
    assert_close(torch.tensor(states.value), rollout(controls))

    model, layout = Pushed(width=2, update_layers=2, decoder_layers=2), cg.Layout.random(2, 2)
    past, forecast = cg.History(normal(4, 2), normal(4, 2)), normal(2, 3, 1).requires_grad_()
    mpc = cg.MPCLayer(model, cg.Excess() + cg.Effort(1.0, 0.5), horizon=3, bounds=(-3, 3))
    plan = mpc(layout, past, -3.0, disturbances=forecast)
    assert not torch.allclose(*plan.controls, atol=1e-3)
    for lift in ("active", "all"):
        program = mpc.problem(layout, past, -3.0, disturbances=forecast, lift=lift)
        assert_close(program.layer()(*program.values)[0], plan.controls, rtol=0, atol=1e-5)


@pytest.mark.parametrize("solver", ["newton", "cone", "adam"])
@pytest.mark.parametrize("bounds", [None, (-5, 5), (None, None)])
def test_a_control_that_never_moved_in_training_is_held(solver, bounds):
    model, past = arx(2, control_range=torch.tensor([[-1.0, 0.25], [3.0, 0.25]]))
    settings = {"horizon": STEPS, "solver": cg.Adam(20) if solver == "adam" else solver}
    mpc = cg.MPCLayer(model, COST, bounds=bounds, polish=solver == "adam", **settings)
    plan = mpc(None, past, 50.0, disturbances=0.0)
    assert plan.ok
    assert (plan.controls[:, 1] == 0.25).all()
    assert bool(((plan.controls[:, 0] - 1).abs() <= 2).all()) == (bounds is None)
    with pytest.raises(ValueError, match=r"control 1 was always 0\.25"):
        mpc(None, past, 0.0, disturbances=0.0, bounds=(1, 2))


def test_a_missing_or_misshapen_forecast_is_refused():
    model, past = arx(2)
    mpc, bare = cg.MPCLayer(model, COST, horizon=STEPS), cg.History(past.states, past.controls)
    plain = cg.MPCLayer(cg.LinearModel(normal(N, N), normal(N, M)), COST)
    for call, message in [
        (lambda: mpc(None, past, 0.0), "reads 2 disturbances: pass their forecast"),
        (lambda: mpc(None, bare, 0.0, disturbances=0.0), "history has 0 disturbances"),
        (lambda: mpc(None, past, 0.0, disturbances=normal(3)), "has 3 columns"),
        (lambda: mpc(None, past, 0.0, disturbances=normal(3, D)), "3 steps but the horizon is 4"),
        (lambda: mpc(None, past, 0.0, disturbances=torch.nan), "disturbances holds NaN"),
        (lambda: model(None, past, normal(2, M), normal(3, D)), "3 steps but controls has 2"),
        (lambda: plain(None, bare, 0.0, disturbances=1.0), "built without disturbances"),
        (lambda: past.advance(normal(N), normal(M)), "pass disturbances to advance"),
        (lambda: replace(past, disturbances=normal(4, D)), "5 steps of states but 4 of dist"),
        (lambda: cg.History.batch([past, bare]), "differ in their number of disturbances"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert_close(cg.History.batch([past, past]).disturbances[1], past.disturbances)
