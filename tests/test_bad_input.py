"""Bad input gets an error that names the cause, and leaves nothing behind."""

import pytest
import torch

import convexgraph as cg
from tests.helpers import heat_case, heat_model

NAN = float("nan")


def layer(**settings):
    return cg.MPCLayer(heat_model(), cg.Tracking() + cg.Effort(1e-7), **{"horizon": 4} | settings)


@pytest.mark.parametrize("value", [NAN, float("inf")])
@pytest.mark.parametrize(
    "name",
    ["layout.sensors", "layout.actuators", "history.states", "history.controls", "reference"],
)
def test_a_value_that_is_not_finite_is_named_and_the_next_call_is_unharmed(name, value):
    mpc, (layout, past, reference) = layer(), heat_case(0)
    before = mpc(layout, past, reference)
    tensor = (layout.tensors() | past.tensors() | {"reference": reference})[name]
    kept, tensor[1, 0] = tensor[1, 0].item(), value
    with pytest.raises(ValueError, match=rf"{name} holds (NaN|infinity) at index \(1, 0\)"):
        mpc(layout, past, reference)
    tensor[1, 0] = kept
    assert torch.equal(mpc(layout, past, reference).controls, before.controls)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reference": torch.zeros(12)}, "reference has 12 sensors but layout has 6"),
        ({"reference": torch.zeros(7, 6)}, "reference has 7 steps but the horizon is 4"),
        ({"reference": None}, "Tracking's reference is missing"),
        ({"reference": "warm"}, "reference must be a tensor or numbers"),
        ({"reference": torch.zeros(6, device="meta")}, "reference is on meta"),
        ({"bounds": (5, 1)}, "the bounds cross: .* lower = 5 and upper = 1"),
        ({"bounds": (torch.tensor([0, 9, 0]), 8)}, r"the bounds cross at index \(1,\)"),
        ({"bounds": (NAN, 1)}, "the lower bound holds NaN"),
        ({"bounds": (0, torch.ones(2))}, "the upper bound has 2 actuators but layout has 3"),
        ({"bounds": 50}, "bounds must be a pair"),
        ({"warm_start": torch.full((4, 3), NAN)}, "warm_start holds NaN"),
        ({"warm_start": torch.zeros(5, 3)}, "warm_start has 5 steps"),
        ({"cost": cg.Effort(torch.ones(6))}, "Effort's weight has 6 actuators"),
        ({"cost": cg.Tracking}, "cost must be a sum of terms"),
        ({"past": cg.History(torch.zeros(4, 5), torch.zeros(4, 3))}, "states has 5 sensors"),
        ({"past": cg.History(torch.zeros(2, 6), torch.zeros(2, 3))}, "has 2 steps but the model"),
        ({"past": (torch.zeros(4, 6), torch.zeros(4, 3))}, "history must be a History"),
        ({"past": cg.Log.of(torch.rand(9, 6), torch.rand(9, 3))}, r"pass its history\(\)"),
        ({"layout": heat_case(0)[1]}, r"call mpc\(None, past, reference\)"),
        ({"layout": cg.Layout(torch.full((6, 2), 30.0), torch.zeros(3, 2))}, "was trained on"),
        (
            {"reference": torch.zeros(2, 4, 6), "bounds": (0, torch.ones(3, 1, 1))},
            r"do not broadcast: reference has \(2,\), the upper bound has \(3,\)",
        ),
    ],
)
def test_a_bad_call_names_its_cause(arguments, message):
    good = dict(zip(("layout", "past", "reference"), heat_case(0), strict=True))
    with pytest.raises((ValueError, TypeError), match=message):
        layer()(**good | arguments)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: layer(bounds=(50, 0)), "the bounds cross"),
        (lambda: layer(horizon=0), "horizon must be a whole number of at least 1"),
        (lambda: layer(solver="ipopt"), "solver is 'ipopt': choose from 'newton', 'cone', 'adam'"),
        (lambda: layer(gradient="exact"), "gradient is 'exact'"),
        (lambda: layer(on_failure="ignore"), "on_failure is 'ignore'"),
        (lambda: layer(horizon=70_000)(*heat_case(0)[:2], 0.1), "the limit is 400000"),
        (lambda: layer(horizon=2000, solver="cone")(*heat_case(0)[:2], 0.1), "the limit is 8000"),
        (lambda: cg.MPCLayer(heat_model())(*heat_case(0)), "there is no cost"),
        (lambda: cg.Tracking(-1), "Tracking's weight is -1"),
        (lambda: cg.Effort(NAN), "Effort's weight holds NaN"),
        (lambda: cg.Adam(lr=0), "lr is 0"),
        (lambda: cg.Newton(tolerance=NAN), "tolerance is nan"),
        (lambda: cg.Layout(torch.zeros(4, 3), torch.zeros(2, 2)), r"sensors has shape \(4, 3\)"),
        (lambda: cg.Layout([[0, 0]], [[0, 1]], edges=[[0], [2]]), "edges names node 2"),
        (lambda: cg.Layout([[0, 0]], [[0, 1]], edges=[0, 1]), r"whole numbers \(2, edges\)"),
        (lambda: cg.History(torch.zeros(4, 6), torch.zeros(3, 3)), "4 steps of states but 3"),
        (lambda: heat_model()(*heat_case(0)[:2], torch.zeros(4, 2)), "controls has 2 actuators"),
    ],
)
def test_a_bad_setting_names_its_cause(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_with_no_layout_a_wrong_count_is_held_against_the_history():
    mpc = cg.MPCLayer(cg.LinearModel(torch.eye(2), torch.eye(2)), cg.Tracking())
    with pytest.raises(ValueError, match="reference has 3 sensors but history has 2"):
        mpc(None, cg.History(torch.zeros(1, 2), torch.zeros(1, 2)), [1, 2, 3])


def test_a_learned_weight_that_turns_negative_is_refused():
    weight = torch.nn.Parameter(torch.tensor(1.0))
    mpc = cg.MPCLayer(heat_model(), cg.Tracking(weight), horizon=4)
    weight.data.fill_(-0.5)
    with pytest.raises(ValueError, match=r"Tracking's weight is -0\.5"):
        mpc(*heat_case(0))


def test_a_model_with_a_nan_weight_is_named():
    model = cg.pretrained("heat")
    model.kernel.spectrum.data[0, 0] = NAN
    with pytest.raises(ValueError, match=r"the model's kernel\.spectrum holds NaN"):
        cg.MPCLayer(model, cg.Tracking(), horizon=4)(*heat_case(0))


def test_problems_past_a_size_limit_are_refused(monkeypatch):
    huge = cg.Layout.random(4001, 1)
    with pytest.raises(ValueError, match="at most 4000"):
        heat_model().condition(huge, cg.History.rest(huge))
    monkeypatch.setattr("convexgraph.problems.cone.MAX_ENTRIES", 100)
    with pytest.raises(
        ValueError, match=r'288 entries, and the limit is 100: use solver="newton"$'
    ):
        layer(solver="cone")(*heat_case(0))
