"""Newton-CG on products against the dense method, on problems small enough for both."""

from dataclasses import replace

import pytest
import torch

import convexgraph as cg
from benchmarks.curved import curved_model, units_on_kinks
from benchmarks.random_problems import draw_problem
from convexgraph.layers import adjoints
from convexgraph.problems import assembly
from tests.helpers import COSTS, DOUBLE, curved_case, heat_case, heat_model, normal, relative


def solve(mpc, layout, past, reference):
    """The plan, and a random loss's gradient in positions and history."""
    leaves = [tensor.clone().requires_grad_() for tensor in (layout.actuators, past.states)]
    plan = mpc(replace(layout, actuators=leaves[0]), replace(past, states=leaves[1]), reference)
    loss = sum((normal(*part.shape) * part).sum() for part in (plan.controls, plan.states))
    return plan, torch.cat([part.flatten() for part in torch.autograd.grad(loss, leaves)])


def assert_both_agree(monkeypatch, mpc, *case):
    dense, expected = solve(mpc.using(gradient="kkt"), *case)
    monkeypatch.setattr(assembly, "DENSE_ENTRIES", 0)
    monkeypatch.setattr("convexgraph.problems.linearisation.Linearisation.of", None)
    plan, found = solve(mpc, *case)
    assert plan.ok.all()
    torch.testing.assert_close(plan.cost, dense.cost, rtol=1e-8, atol=0)
    torch.testing.assert_close(plan.controls, dense.controls, rtol=1e-6, atol=1e-6)
    assert relative(found, expected) < 1e-5
    return plan


@pytest.mark.parametrize("seed", [s for s in range(100, 114) if s % 3 != 1])
def test_random_costs_and_limits_give_the_dense_answers(seed, monkeypatch):
    problem = draw_problem(seed)
    problem = replace(problem, cost=problem.cost + cg.Effort(1e-9))
    assert_both_agree(monkeypatch, problem.layer(), *problem.arguments)


@pytest.mark.parametrize("kind", [{}, {"smooth": True}])
def test_kinks_and_curvature_give_the_dense_answers(kind, monkeypatch):
    model = curved_model(0, **kind).requires_grad_(False)
    layout, past, reference = curved_case(model, 0, batch=(2,), offset=-1.0)
    mpc = cg.MPCLayer(model, COSTS["tracking"](), horizon=4)
    plan = assert_both_agree(monkeypatch, mpc, layout, past, reference)
    assert kind or units_on_kinks(model, layout, past, plan.controls)


def test_a_linear_program_gives_the_dense_answer(monkeypatch):
    price = cg.Price(-0.05 * torch.arange(1, 6))
    mpc, case = cg.MPCLayer(heat_model(), price, horizon=4, budget=60), heat_case(0, 8, 5)[:2]
    dense = mpc(*case)
    monkeypatch.setattr(assembly, "DENSE_ENTRIES", 0)
    torch.testing.assert_close(mpc(*case).controls, dense.controls, rtol=0, atol=1e-6)


def test_a_maximum_is_not_taken_for_a_minimum(monkeypatch):
    monkeypatch.setattr(assembly, "DENSE_ENTRIES", 0)
    model, (layout, past, _) = cg.pretrained("joule"), heat_case(0, 3, 1, 1)
    with torch.no_grad():
        idle = cg.MPCLayer(model, cg.Total(), horizon=1, bounds=(-50, 50))(layout, past)
        mpc = cg.MPCLayer(model, cg.Tracking(), horizon=1, bounds=(-50, 50))
        reference = idle.states + 0.01
        plan = mpc(layout, past, reference, warm_start=idle)
    assert idle.controls.abs() < 10
    assert plan.controls.abs() == 50


def test_controls_that_are_not_unique_have_no_gradient(monkeypatch):
    monkeypatch.setattr(assembly, "DENSE_ENTRIES", 0)
    model = cg.LinearModel(0.5 * torch.eye(1), torch.ones(1, 2))
    past, reference = cg.History(torch.zeros(1, 1), torch.zeros(1, 2)), torch.ones((), dtype=DOUBLE)
    plan = cg.MPCLayer(model, cg.Tracking(), horizon=3)(None, past, reference.requires_grad_())
    with pytest.raises(cg.SolveError, match="not unique"):
        plan.controls[0, 0].backward()


def test_a_sparse_plant_past_the_dense_limit_has_a_gradient_at_default_settings():
    model = cg.ICGRNN(width=2, update_layers=1, decoder_layers=1, rank=4, waves=2, sparse=True)
    layout = replace(cg.Layout.random(2100, 500, dtype=DOUBLE), neighbours=4)
    mpc = cg.MPCLayer(model.requires_grad_(False), cg.Tracking() + cg.Effort(1e-3), horizon=4)
    past, weights = cg.History.rest(layout), normal(4, 500)
    reference, direction = model(layout, past, weights.sigmoid()), normal(4, 2100) / 100
    loss = (mpc(layout, past, reference.requires_grad_()).controls * weights).sum()
    slope = (torch.autograd.grad(loss, reference)[0] * direction).sum()
    with torch.no_grad():
        ends = [mpc(layout, past, reference + step * direction).controls for step in (1e-4, -1e-4)]
    assert relative(slope, ((ends[0] - ends[1]) * weights).sum() / 2e-4) < 1e-4


@pytest.mark.parametrize(("entries", "layers"), [(10**6, 1), (80, 1), (0, 0)])
def test_the_cone_gradient_works_past_the_size_of_its_layer(entries, layers, monkeypatch):
    layout, past, reference = heat_case(0, 6, 5)
    mpc = cg.MPCLayer(heat_model(), cg.Tracking() + cg.Effort(1e-8), horizon=4, budget=60)
    plan, expected = solve(mpc.using(gradient="kkt"), layout, past, reference)
    assert plan.duals.budget.any()
    assert plan.duals.lower.any()
    calls, backward = [], adjoints._layer_backward
    monkeypatch.setattr(adjoints, "_CONE_ENTRIES", entries)
    monkeypatch.setattr(adjoints, "_layer_backward", lambda *a: calls.append(a) or backward(*a))
    assert relative(solve(mpc, layout, past, reference)[1], expected) < 1e-7
    assert len(calls) == layers
