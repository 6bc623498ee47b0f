"""Offsets, the true-plant model, and the unconstrained twin."""

import pytest
import torch

import convexgraph as cg
from convexgraph.nn.blocks import CONSTRAINTS
from tests.helpers import DOUBLE, directional_derivatives, heat_case, heat_model, normal

PLANTS = [cg.plants.Heat, cg.plants.Joule, cg.plants.Radiating]


@pytest.mark.parametrize("name", ["heat", "radiating", "function"])
def test_an_offset_is_a_shift_of_the_reference(name):
    model = cg.pretrained(name) if name != "function" else lambda *given: heat_model()(*given)
    mpc = cg.MPCLayer(model, cg.Tracking() + cg.Effort(1e-5), horizon=4, bounds=(0, 50))
    (layout, past, reference), offset = heat_case(0), (0.01 * normal(2, 6)).requires_grad_()
    plans = (
        mpc(layout, past, reference, offset=offset),
        mpc(layout, past, reference - offset[:, None]),
    )
    torch.testing.assert_close(plans[0].states, plans[1].states + offset[:, None])
    torch.testing.assert_close(*(torch.autograd.grad(p.controls.sum(), offset) for p in plans))


@torch.no_grad()
def test_the_correction_removes_the_offset_of_a_biased_model():
    class Weak(cg.plants.Heat):
        def _power(self, controls):
            return 0.7 * controls

    sensors = torch.tensor([[0.1, 0.1], [-0.2, 0.0]], dtype=DOUBLE)
    plant = Weak(cg.Layout(sensors, sensors + 0.02))
    mpc = cg.MPCLayer(heat_model(), cg.Tracking() + cg.Effort(1e-12), horizon=4)
    errors = [
        (cg.closed_loop(mpc, plant, 0.05, steps=50, **settings).states[-1] / 0.05 - 1).abs().max()
        for settings in ({"correction": 0}, {})
    ]
    assert errors[0] > 0.05
    assert errors[1] < 1e-4


@pytest.mark.parametrize("plant", PLANTS)
def test_the_true_model_predicts_the_plant_exactly(plant):
    layout = cg.Layout.batch([cg.Layout.random(n, 3, dtype=DOUBLE) for n in (4, 2)])
    mpc = cg.MPCLayer(cg.plants.true_model(plant), cg.Tracking(), horizon=2, bounds=(20, 50))
    with torch.no_grad():
        episode = cg.closed_loop(mpc, plant(layout), 0.03, steps=3, correction=0)
    predicted = torch.stack([plan.states[:, 0] for plan in episode.plans], dim=1)
    torch.testing.assert_close(predicted, episode.states, rtol=0, atol=1e-14)
    assert episode.states.max() > 0.005
    with pytest.raises(ValueError, match="starts at rest"):
        mpc(*heat_case(0, horizon=2))


def test_the_true_model_has_the_plants_gradient():
    (layout, _, reference), model = heat_case(0), cg.plants.true_model(cg.plants.Heat)
    mpc = cg.MPCLayer(model, cg.Tracking() + cg.Effort(1e-6), horizon=4, bounds=(0, 50))

    def outputs():
        plan = mpc(layout, cg.History.rest(layout), reference)
        assert plan.status is cg.Status.OPTIMAL
        return plan.cost, plan.controls.sum()

    found, expected = directional_derivatives(outputs, [layout.actuators, layout.sensors], 1e-7)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_every_constraint_starts_alike_trains_and_is_saved(constraint, tmp_path):
    layout, past, _ = heat_case(0)
    controls = cg.plants.excite(2, 30, 3, (0, 50))
    data = cg.Recording(layout, cg.plants.Heat(layout).rollout(controls), controls)
    model = cg.ICGRNN(rank=4, waves=2).double()
    before = model(layout, past, controls[0, :3] / 50)
    cg.nn.constrain(model, constraint)
    torch.testing.assert_close(model(layout, past, controls[0, :3] / 50), before)
    result = cg.fit(model, data, steps=25, horizon=2, lr=0.03, progress=False)
    assert result.error < result.curve[0][1]
    cg.save(model, tmp_path / "model")
    again = cg.load(tmp_path / "model")
    assert torch.equal(again(layout, past, controls), model(layout, past, controls))
    assert cg.MPCLayer(again, cg.Excess()).explain().convex == (constraint != "none")
    if constraint in ("projection", "none"):
        assert (again.update.layers[-1].weight.min() < 0) == (constraint == "none")


def test_the_unconstrained_twin_is_solved_locally_with_right_gradients():
    layout, past, reference = heat_case(0)
    mpc = cg.MPCLayer(cg.pretrained("heat-grnn"), cg.Excess() + cg.Effort(1e-5, 50), horizon=4)
    assert mpc(layout, past, reference).status is cg.Status.LOCAL_OPTIMUM
    results = cg.check_gradients(
        mpc, lambda layer: layer(layout, past, reference).controls.sum(), {"p": layout.actuators}
    )
    assert results["p"].verdict == "agree"
