"""MPCLayer as a PyTorch module: batches, dtypes, state, and its use in a loop."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import convexgraph as cg
from benchmarks.curved import curved_model
from tests.helpers import (
    COSTS,
    DOUBLE,
    curved_case,
    directional_derivatives,
    heat_case,
    heat_model,
    relative,
)


def heat_layer(**settings):
    return cg.MPCLayer(heat_model(), cg.Tracking() + cg.Effort(1e-7), horizon=4, **settings)


@pytest.mark.parametrize("solver", ["newton", "cone", cg.Adam(30)])
@pytest.mark.parametrize("name", COSTS)
def test_each_row_of_a_batch_is_solved_as_if_alone(solver, name):
    model = curved_model(4).requires_grad_(False)
    layout, past, reference = curved_case(model, 4, batch=(5,))
    mpc = cg.MPCLayer(model, COSTS[name](), horizon=4, solver=solver)
    whole = mpc(layout, past, reference)
    for row in range(5):
        alone = mpc(
            cg.Layout(layout.sensors[row], layout.actuators[row]),
            cg.History(past.states[row], past.controls[row]),
            reference[row],
        )
        torch.testing.assert_close(alone.controls, whole.controls[row], atol=1e-6, rtol=0)


@pytest.mark.parametrize("factor", [1e-12, 1e12])
@pytest.mark.parametrize("goal", [cg.Tracking, cg.Shortfall])
def test_the_scale_of_a_rows_cost_does_not_matter(factor, goal):
    weight = torch.tensor([1.0, factor], dtype=DOUBLE).view(2, 1, 1)
    plan = heat_layer()(*heat_case(1), cost=goal(weight) + cg.Effort(1e-6 * weight))
    torch.testing.assert_close(plan.controls[0], plan.controls[1], atol=1e-6, rtol=0)


@pytest.mark.parametrize("batch", [(), (0,), (1,), (4,), (2, 3)])
@pytest.mark.parametrize("batched", ["everything", "the reference"])
def test_batch_shapes(batch, batched):
    layout, past, reference = heat_case(0, batch=batch if batched == "everything" else ())
    reference = reference.expand(*batch, 4, 6).clone().requires_grad_()
    plan = heat_layer()(layout, past, reference)
    assert plan.controls.shape == plan.duals.upper.shape == (*batch, 4, 3)
    assert plan.states.shape == (*batch, 4, 6)
    assert plan.cost.shape == plan.ok.shape == plan.residual.shape == batch
    assert getattr(plan.status, "shape", ()) == batch
    plan.controls.sum().backward()
    assert reference.grad.shape == reference.shape


def test_a_batch_too_large_for_one_group_gives_the_same_answers(monkeypatch):
    layout, past, reference = heat_case(0, batch=(5,))
    results = []
    for entries in (2**21, 2000):
        monkeypatch.setattr("convexgraph.layers.method._GROUP_ENTRIES", entries)
        plan = heat_layer()(layout, past, reference.requires_grad_())
        results.append((plan.controls, *torch.autograd.grad(plan.controls.sum(), reference)))
    torch.testing.assert_close(*results)


def test_float32_in_other_units_gives_the_same_plan():
    layout, past, reference = heat_case(2)
    model = copy.deepcopy(heat_model())
    model.scales.control_range *= 200
    model.scales.reading_moments *= 100
    model.scales.reading_moments[0] += 300
    plan = cg.MPCLayer(model, cg.Tracking() + cg.Effort(1e-7 / 4), horizon=4)(
        cg.Layout(layout.sensors.float(), layout.actuators.float()),
        cg.History(300 + 100 * past.states.float(), 200 * past.controls.float()),
        300 + 100 * reference.float(),
    )
    assert plan.controls.dtype == plan.states.dtype == plan.cost.dtype == torch.float32
    assert relative(plan.controls / 200, heat_layer()(layout, past, reference).controls) < 1e-3


def test_bounds_default_to_the_training_range_and_may_be_absent():
    layout, past, _ = heat_case(0)
    assert heat_layer()(layout, past, 5.0).controls.max() == 50
    assert heat_layer(bounds=(0, 7))(layout, past, 5.0).controls.max() == 7
    assert heat_layer(bounds=(0, 7))(layout, past, 5.0, bounds=(0, None)).controls.max() > 100
    assert heat_layer(bounds=(None, None))(layout, past, -0.1).controls.min() < 0
    each = heat_layer(bounds=(0, [1, 2, 3]))(layout, past, 5.0)
    assert heat_layer()(layout, past, np.arange(6.0)[::-1]).ok
    assert each.controls[0].tolist() == [1, 2, 3]


def test_a_warm_start_saves_iterations():
    model = curved_model(1)
    case = curved_case(model, 1, 12, 8, 6, offset=-1)
    mpc = cg.MPCLayer(model, COSTS["tracking"](), horizon=6)
    cold = mpc(*case)
    warm = mpc(*case, warm_start=cold)
    assert warm.iterations <= 2 < cold.iterations
    torch.testing.assert_close(warm.controls, cold.controls)


@pytest.mark.parametrize("solver", ["newton", "cone"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd_there_is_the_same_plan_and_no_graph(solver, mode):
    mpc = cg.MPCLayer(cg.pretrained("heat"), cg.Tracking(), horizon=4, solver=solver)
    with mode():
        quiet = mpc(*heat_case(0))
    plan = mpc(*heat_case(0))
    assert plan.controls.requires_grad
    assert not quiet.controls.requires_grad
    torch.testing.assert_close(quiet.controls, plan.controls, atol=1e-9, rtol=0)


def test_copies_and_threads_give_equal_answers():
    mpc = heat_layer(solver="cone", bounds=(torch.zeros(3), 40))

    def run(layer):
        layout, past, reference = heat_case(0)
        plan = layer(layout, past, reference.requires_grad_())
        return plan.controls, *torch.autograd.grad(plan.controls.sum(), reference)

    expected = run(mpc)
    layers = [copy.deepcopy(mpc), pickle.loads(pickle.dumps(mpc)), mpc, mpc, mpc, mpc]
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(run, layers):
            torch.testing.assert_close(found, expected)


def test_a_cost_weight_is_learned_by_imitation():
    case = heat_case(0, batch=(4,))
    shown = heat_layer()(*case, cost=cg.Tracking() + cg.Effort(1e-6, target=20)).controls
    target = torch.nn.Parameter(torch.tensor(5.0, dtype=DOUBLE))
    mpc = cg.MPCLayer(heat_model(), cg.Tracking() + cg.Effort(1e-6, target), horizon=4)
    optimizer = torch.optim.SGD([p for p in mpc.parameters() if p.requires_grad], lr=0.8)
    for _ in range(25):
        optimizer.zero_grad()
        (mpc(*case).controls - shown).square().mean().backward()
        optimizer.step()
    assert target.item() == pytest.approx(20, abs=0.01)


def test_new_model_weights_take_effect_in_the_next_call():
    first, second = curved_model(0), curved_model(1)
    case = curved_case(first, 0)
    mpc, other = (cg.MPCLayer(model, COSTS["tracking"](), horizon=4) for model in (first, second))
    before = mpc(*case).controls
    mpc.load_state_dict(other.state_dict())
    assert torch.equal(mpc(*case).controls, other(*case).controls)
    assert not torch.equal(mpc(*case).controls, before)


def test_the_closed_loop_tracks_a_reachable_trajectory_warm_or_cold():
    plant = cg.plants.Heat(cg.Layout.random(20, 12, dtype=DOUBLE))
    reference = plant.rollout(cg.plants.excite(1, 20, 12, (5, 45), signal="ramped")[0])
    mpc = cg.MPCLayer(heat_model(), cg.Tracking() + cg.Effort(1e-9), horizon=5)
    warm, cold = (cg.closed_loop(mpc, plant, reference, steps=20, warm_start=w) for w in (1, 0))
    torch.testing.assert_close(warm.states, plant.rollout(warm.controls))
    assert relative(warm.states, reference) < 0.02
    assert relative(warm.controls, cold.controls) < 1e-5


def test_gradients_flow_through_a_batched_closed_loop():
    layout = cg.Layout.random(6, 3, batch=(2,), dtype=DOUBLE)

    def run():
        episode = cg.closed_loop(heat_layer(), cg.plants.Heat(layout), 0.03, steps=3)
        return episode.states.square().sum((1, 2))

    analytic, numeric = directional_derivatives(run, [layout.sensors, layout.actuators])
    torch.testing.assert_close(analytic, numeric, rtol=1e-4, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("gradient", ["cone", "kkt"])
def test_cuda_gives_the_same_plan_and_gradient(gradient):
    results = []
    for device in ("cpu", "cuda"):
        layout, past, reference = heat_case(0)
        layout = cg.Layout(layout.sensors.to(device), layout.actuators.to(device))
        past = cg.History(past.states.to(device), past.controls.to(device))
        reference = reference.to(device).requires_grad_()
        plan = copy.deepcopy(heat_layer(gradient=gradient)).to(device)(layout, past, reference)
        results.append((plan.controls, *torch.autograd.grad(plan.controls.sum(), reference)))
    torch.testing.assert_close(*results, check_device=False)
