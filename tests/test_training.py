import pytest
import torch

import convexgraph as cg
from convexgraph.training import loop
from tests.helpers import generator

QUICK = {"steps": 20, "horizon": 4, "progress": False}


def small_model():
    torch.manual_seed(0)
    return cg.ICGRNN(width=4, rank=8, waves=4)


def record(seed, sensors=5, heaters=3, runs=4, steps=60):
    draw = generator(seed)
    layout = cg.Layout.random(sensors, heaters, generator=draw)
    controls = cg.plants.excite(runs, steps, heaters, (0, 50), generator=draw)
    return cg.Recording(layout, cg.plants.Heat(layout).rollout(controls), controls)


def test_fit_learns_a_plant_in_its_own_units():
    run = record(0, runs=24)
    layout = cg.Layout(100 * run.layout.sensors + 7, 100 * run.layout.actuators + 7)
    states, controls = 300 + 100 * run.states, 200 * run.controls
    model = small_model()
    data = cg.Recording(layout, states[:20], controls[:20])
    result = cg.fit(model, data, steps=400, horizon=8, lr=2e-2, progress=False)
    assert result.model is model
    assert result.error == min(error for _, error in result.curve) < result.curve[0][1] / 5
    assert cg.prediction_error(model, cg.Recording(layout, states[20:], controls[20:]), 8) < 0.15
    assert model.scales.control_range.tolist() == [0, 10_000]


def test_prediction_error_is_the_rms_error_over_the_standard_deviation():
    run, model = record(0, steps=24), cg.pretrained("heat")
    errors = [
        model(
            run.layout,
            cg.History(run.states[:, :t], run.controls[:, :t]),
            run.controls[:, t : t + 10],
        )
        - run.states[:, t : t + 10]
        for t in (4, 14)
    ]
    expected = torch.stack(errors).square().mean().sqrt() / run.states.std()
    assert cg.prediction_error(model, run, 10) == pytest.approx(expected.item(), rel=1e-4)


def test_an_interrupted_fit_resumes_to_the_same_weights(tmp_path, monkeypatch):
    data = [record(0), record(1, 3, 2, steps=50), record(2)]
    unbroken = cg.fit(small_model(), data, **QUICK)
    descend, steps_taken = loop._descend, []

    def interrupted(state, errors, step):
        steps_taken.append(step)
        if len(steps_taken) == 12:
            raise KeyboardInterrupt
        descend(state, errors, step)

    monkeypatch.setattr(loop, "_descend", interrupted)
    with pytest.raises(KeyboardInterrupt):
        cg.fit(small_model(), data, checkpoint=tmp_path / "run", **QUICK)
    fresh = cg.ICGRNN(width=4, rank=8, waves=4)
    resumed = cg.fit(fresh, data, checkpoint=tmp_path / "run", **QUICK)
    assert steps_taken[12:] == list(range(12, 21))
    assert resumed.curve == unbroken.curve
    torch.testing.assert_close(fresh.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0)
    with pytest.raises(ValueError, match="other data or settings"):
        cg.fit(small_model(), data[:2], checkpoint=tmp_path / "run", **QUICK)


def test_fine_tuning_keeps_the_units_and_never_ends_worse():
    model, run = cg.pretrained("heat"), record(0)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    result = cg.fit(model, record(1), validation=run, lr=0.1, **QUICK)
    assert result.curve[-1][1] > result.error == cg.prediction_error(model, run, 4)
    torch.testing.assert_close(model.state_dict(), before)


def test_divergence_is_named_and_the_best_weights_stay():
    model = small_model()
    with pytest.raises(FloatingPointError, match="diverged"):
        cg.fit(model, record(0), lr=1e6, **QUICK)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_data_that_cannot_be_learned_from_is_named(tmp_path):
    run = record(0)
    idle = cg.Recording(run.layout, run.states, 0 * run.controls)
    for data, message in [
        ([], "holds no run"),
        ([run, record(1, steps=6)], r"data\[1\] has 6 steps"),
        (record(1, steps=12), "too short to split"),
        (idle, "the controls never change"),
    ]:
        with pytest.raises(ValueError, match=message):
            cg.fit(small_model(), data, **QUICK)
    with pytest.raises(ValueError, match="frozen"):
        cg.fit(small_model().requires_grad_(False), run, **QUICK)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        cg.fit(small_model(), run, checkpoint=tmp_path / "absent" / "run", **QUICK)
    with pytest.raises(ValueError, match="states holds NaN"):
        cg.Recording(run.layout, run.states * float("nan"), run.controls)
