"""Traces, polishing, gradients through Adam's steps, and the table that shows them."""

import math

import pytest
import torch

import convexgraph as cg
from benchmarks.curved import curved_model
from convexgraph.plots import comparison_figure
from tests.helpers import COSTS, curved_case, directional_derivatives, heat_case, heat_model, normal


def layer(**settings):
    return cg.MPCLayer(heat_model(), cg.Tracking() + cg.Effort(1e-5), horizon=4, **settings)


@pytest.mark.parametrize("solver", ["newton", "cone", cg.Adam(7)])
def test_a_trace_holds_true_costs_from_the_start_to_the_plan(solver):
    layout, past, reference = heat_case(0, batch=(2, 1))
    plan = layer(solver=solver, trace=True)(layout, past, reference)
    trace = plan.trace
    assert (trace.controls[..., 0, :, :] == 25).all()
    assert torch.equal(trace.controls[..., -1, :, :], plan.controls)
    assert (trace.seconds.diff() >= 0).all()
    for controls, cost in zip(trace.controls.unbind(-3), trace.cost.unbind(-1), strict=True):
        error = heat_model()(layout, past, controls) - reference
        expected = error.square().sum((-2, -1)) + 1e-5 * controls.square().sum((-2, -1))
        torch.testing.assert_close(cost, expected)
    assert layer(solver=solver)(layout, past, reference).trace is None


def test_a_trace_measures_broken_limits():
    trace = layer(trace=True, budget=60)(*heat_case(0)).trace
    assert trace.violation[[0, -1]].tolist() == pytest.approx([3 * 25 - 60, 0], abs=1e-8)


def test_polish_gives_adam_the_optimum_and_its_gradient():
    layout, past, reference = heat_case(0)
    reference.requires_grad_()
    plans = [m(layout, past, reference) for m in (layer(), layer(solver=cg.Adam(9), polish=True))]
    assert plans[1].ok
    assert plans[1].iterations > 9
    torch.testing.assert_close(*(torch.autograd.grad(p.controls.sum(), reference) for p in plans))


@pytest.mark.parametrize("kind", ["prelu", "smooth", "function"])
def test_backprop_is_the_derivative_of_the_iterations(kind):
    model = curved_model(0, smooth=kind != "prelu").double()
    layout, past, reference = curved_case(model, 0, batch=(2,), horizon=3)
    weight = torch.tensor(0.2, dtype=torch.float64)
    cost = COSTS["mixed"]() + cg.Excess(weight) + cg.Peak(0.01) + cg.Slew(0.01)
    dynamics = (lambda *given: model(*given)) if kind == "function" else model
    mpc = cg.MPCLayer(dynamics, cost, horizon=3, bounds=(-1, 1), solver=cg.Adam(6, 0.15))
    start = 0.3 * normal(3, 3)

    def outputs():
        plan = mpc.using(gradient="backprop")(layout, past, reference, warm_start=start)
        return (plan.controls * normal(2, 3, 3)).sum(), plan.states.sum(), plan.cost.sum()

    tensors = [layout.actuators, past.states, reference, weight, model.kernel.spectrum]
    torch.testing.assert_close(
        *directional_derivatives(outputs, tensors, 1e-7), rtol=1e-5, atol=1e-6
    )
    plain = mpc(layout, past, reference, warm_start=start)
    assert outputs()[2].item() == pytest.approx(plain.cost.sum().item())


@pytest.mark.parametrize("settings", [{}, {"solver": "adam", "polish": True}])
def test_backprop_needs_an_approximate_solver(settings):
    with pytest.raises(ValueError, match="approximate solver"):
        layer(gradient="backprop", **settings)


def test_compare_ranks_the_solvers_and_draws_them(capsys):
    polished = {"solver": cg.Adam(5), "polish": True}
    solvers = {"newton": "newton", "cone": "cone", "[b]$few$": cg.Adam(5), "polished": polished}
    result = cg.compare(layer(), *heat_case(0), solvers=solvers)
    assert "[b]$few$" in capsys.readouterr().out
    few = result.outcomes.pop("[b]$few$")
    assert few.above == pytest.approx(few.plan.cost.item() / layer()(*heat_case(0)).cost.item() - 1)
    assert (few.gradient, few.gradient_error > 0.1) == ("backprop", True)
    for outcome in result.outcomes.values():
        assert abs(outcome.above) < 1e-10
        assert 0 < outcome.gradient_error < 1e-8
    assert len(comparison_figure(result).axes[0].get_legend().texts) == 3


def test_compare_notes_a_refusal_and_takes_one_problem():
    result = cg.compare(layer(), *heat_case(0), solvers=["newton", "adam"], budget=30, show=False)
    assert "cannot keep budget" in result.outcomes["adam"].note
    assert math.isnan(result.outcomes["adam"].above)
    assert result.outcomes["newton"].plan.controls.sum(1).max() < 30 + 1e-8
    with pytest.raises(ValueError, match="pass one problem"):
        cg.compare(layer(), *heat_case(0, batch=(2,)))
