"""Models of logs: their structure, their fit, and the commands that make and use them."""

import csv
import json

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from torch.testing import assert_close

import convexgraph as cg
from convexgraph.logs import Schema
from convexgraph.training.logs import descent, fitting, network
from convexgraph.training.logs.arx import arx_errors, arx_models
from convexgraph.training.logs.findings import findings, smooth_controls
from convexgraph.training.logs.windows import past_and_future, predictions, windows

SMALL = {"window": 3, "horizon": 5, "progress": False}


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def random_model(concave):
    model = cg.LogModel(Schema(("a", "b"), ("u", "v"), ("w",)), 3, concave)
    for weight in model.parameters():
        weight.data.normal_()
    model.ranges.copy_(normal(2, 5).sort(0).values + torch.tensor([[-1.0], [1.0]]))
    return model, cg.History(normal(3, 2), normal(3, 2), normal(3, 1))


def room(steps=160, seed=0):
    """Kelvin, under a heater whose power is its current squared, and the weather."""
    rng = np.random.default_rng(seed)
    current = rng.uniform(0, 0.02, steps // 4).repeat(4)
    outside, states = 280 + 5 * np.sin(np.arange(steps) / 6), [290.0]
    for amps, weather in zip(current, outside, strict=True):
        states.append(0.8 * states[-1] + 0.2 * (weather + 5e4 * amps**2))
    return np.array(states[1:]) + rng.normal(0, 0.02, steps), current, outside


@pytest.fixture(scope="module")
def fitted():
    return cg.fit(*room(), **SMALL)


@pytest.mark.parametrize("concave", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_any_weights_give_the_declared_curvature_and_a_stable_model(concave, seed):
    torch.manual_seed(seed)
    model, past = random_model(concave)
    rollout, (u, v) = model.condition(None, past, disturbances=normal(1)), 3 * normal(2, 50, 8, 2)
    slack = ((rollout(u) + rollout(v)) / 2 - rollout((u + v) / 2)) * (-1 if concave else 1)
    assert slack.min() > -1e-12
    assert slack.max() > 1e-3
    controls = 3 * normal(2, 1, 2).repeat(1, 1000, 1)
    controls[1, 10:] = controls[0, 10:]
    assert_close(*rollout(controls)[:, -1], rtol=0, atol=1e-4)


@pytest.mark.parametrize("concave", [False, True])
def test_plans_are_certified_and_differentiable(concave):
    model, past = random_model(concave)
    forecast, weights = normal(3, 1).requires_grad_(), normal(3, 2)
    cost = (cg.Shortfall(power=2) if concave else cg.Excess()) + cg.Effort(1.0)
    mpc, aim = cg.MPCLayer(model, cost, horizon=3, bounds=(-50, 50)), 9.0 if concave else -9.0
    plan = mpc(None, past, aim, disturbances=forecast)
    assert plan.status is cg.Status.OPTIMAL
    program = mpc.problem(None, past, aim, disturbances=forecast, lift="all")
    program.problem.solve("CLARABEL")
    assert_close(torch.tensor(program.controls.value), plan.controls, rtol=0, atol=1e-3)
    checks = cg.check_gradients(
        mpc,
        lambda layer: (layer(None, past, aim, disturbances=forecast).controls * weights).sum(),
        {"all": [forecast, past.states.requires_grad_(), *model.parameters()]},
        show=False,
    )
    assert checks["all"].verdict is cg.Verdict.AGREE


def test_arx_is_least_squares_in_any_units():
    log = cg.Log.of(1e4 + normal(60, 2), 1e-3 * normal(60, 1), normal(60, 1))
    model = next(arx_models(log, 2, torch.stack(log.values.aminmax(dim=0))))
    x, inputs = log.states - 1e4, log.values[:, 2:]
    rows = torch.cat([x[1:-1], x[:-2], inputs[2:], inputs[1:-1], torch.ones(58, 1)], dim=1)
    expected = rows @ torch.linalg.lstsq(rows, x[2:], driver="gelsd").solution + 1e4
    past, future = past_and_future(windows(log, 3), log.schema, 1)
    assert_close(predictions(model, past, future)[:, 0], expected, rtol=0, atol=1e-8)
    past, future = past_and_future(windows(log, 8), log.schema, 5)
    assert_close(arx_errors(model, past, future), predictions(model, past, future) - future.states)


def test_fit_finds_the_curvature_and_beats_arx_on_new_data(fitted):
    errors = {name: float(error) for name, error in fitted.errors.items()}
    assert fitted.chosen == "convex"
    assert 5 * errors["convex"] < errors["ARX"] < errors["persistence"]
    assert isinstance(fitted.arx, cg.LinearModel)
    new = cg.Log.of(*room(seed=1))
    predicted = fitted.model(None, new.history(10), new.controls[10:], new.disturbances[10:])
    assert (predicted - new.states[10:]).square().mean().sqrt() < 0.1 * new.states.std()


def test_the_held_out_part_chooses_nothing(monkeypatch):
    monkeypatch.setattr(descent, "_ROUNDS", 2)
    states, *inputs = room(80)
    first = cg.fit(states, *inputs, **SMALL)
    states[56:], inputs[0][56:] = -states[56:], 7
    second = cg.fit(states, *inputs, **SMALL)
    assert first.chosen == second.chosen
    for name, model in first.models.items():
        assert_close(model.state_dict(), second.models[name].state_dict(), rtol=0, atol=0)
    assert "no better than predicting no change" in second.notes[-1]


def test_many_weights_are_fitted_without_a_jacobian_and_a_swinging_plant_gets_arx(monkeypatch):
    monkeypatch.setattr(descent, "_MOST_FOR_MARQUARDT", 0)
    monkeypatch.setattr(descent, "_ROUNDS", 3)
    controls, states = normal(120), [0.0, 0.0]
    for control in controls.tolist():
        states.append(1.5 * states[-1] - 0.8 * states[-2] + control)
    with torch.no_grad():
        result = cg.fit(states[2:], controls, positions=cg.Layout.random(1, 1), **SMALL)
    assert result.chosen == "ARX"
    assert result.errors["ARX"] < 1e-6
    assert result.errors["convex"] < 0.7 * result.errors["persistence"]


def lagged(series, *poles):
    for pole in poles:
        series = lfilter([1 - pole], [1, -pole], series)
    return series


def step_response(model, log, steps=30):
    low, high = (end.expand(steps, -1) for end in model.control_range)
    return model(None, log.history(), high) - model(None, log.history(), low)


def under_a_sine(sign, seed=0):
    """A plant with more lags than the network has, and a coarse sensor."""
    controls = np.sin(np.arange(300) / 10)
    states = lagged(sign * controls, 0.95, 0.8, 0.7)
    states += np.random.default_rng(seed).normal(0, 0.005, 300)
    return cg.Log.of(states[100:].round(2), controls[100:])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_single_sine_gives_a_response_of_the_right_sign_and_a_note(sign, run, tmp_path):
    result = cg.fit(log := under_a_sine(sign), window=4, horizon=10, progress=False)
    for model in (result.model, result.models["convex"], result.models["concave"]):
        assert (sign * step_response(model, log)).min() > 0
    assert "'control 0' moved only smoothly" in result.notes[0]
    cg.save(result.model, tmp_path / "model")
    np.savetxt(
        tmp_path / "log.csv", log.values, "%f", ",", header="sensor 0,control 0", comments=""
    )
    found = json.loads(run("plan", "model", "log.csv", "--reference", "-1", "--format", "json")[1])
    assert result.notes[0] in found["notes"]
    assert found["time_unit"] == "steps"
    assert sign * found["controls"]["control 0"][0] < log.controls[-1] * sign


def test_arx_is_not_chosen_for_a_response_that_a_sine_leaves_open(monkeypatch):
    monkeypatch.setattr(fitting, "_CLEARLY_LESS", torch.inf)
    result = cg.fit(log := under_a_sine(1), **SMALL)
    assert fitting.is_stable(result.arx)
    assert step_response(result.arx, log).min() < 0
    assert result.chosen != "ARX"


@pytest.mark.parametrize(
    ("across", "at_first", "expected"),
    [(0.0, 0.0, [1, 1]), (-0.3, 0.0, [1, -1]), (0.3, -0.3, [0, 0])],
)
def test_signs_differ_only_where_the_data_demand_it(across, at_first, expected):
    rng = np.random.default_rng(0)
    controls, other = rng.uniform(0, 1, (2, 30)).repeat(8, 1)
    first = lagged(controls, 0.9, 0.6) + at_first * lagged(controls, 0.4)
    states = np.stack([first, lagged(across * controls + other, 0.9, 0.6)], 1)
    log = cg.Log.of(states + rng.normal(0, 0.005, states.shape), controls, other)
    signs = network.control_signs(log, torch.stack(log.values.aminmax(dim=0)), 3, 8, None, False)
    assert signs[:, 0].tolist() == expected


def test_sines_and_ramps_are_smooth_but_a_single_step_is_not():
    t = torch.arange(600.0)
    controls = [
        (50 * (t / 40).sin()).round(),
        t,
        (t / 3).sin() + t.cos(),
        t > 9,
        normal(600),
        0 * t,
    ]
    log = cg.Log.of(normal(600), torch.stack([control.double() for control in controls], 1))
    smooth = smooth_controls(log, torch.stack(log.values.aminmax(dim=0)), 30)
    assert smooth == ("control 0", "control 1", "control 2")


@pytest.mark.parametrize("name", ["convex", "ARX"])
def test_a_saved_model_remembers_its_log(name, fitted, tmp_path):
    cg.save(model := fitted.models[name], tmp_path / "model")
    loaded, log = cg.load(tmp_path / "model"), fitted.held_out
    assert (loaded.schema, loaded.window) == (log.schema, model.window)
    assert loaded.control_range[:, 0].tolist() == [f(room()[1][:112]) for f in (min, max)]
    arguments = (None, log.history(), log.controls, log.disturbances)
    assert torch.equal(loaded(*arguments), model(*arguments))


def test_constant_and_tied_inputs_are_named():
    a, b, c, d = normal(4, 200)
    log = cg.Log.of(normal(200), torch.stack([a, 0 * a, 3 - 2 * a, b, c, b + c, d], dim=1))
    notes = findings(log, torch.stack(log.values.aminmax(dim=0)))
    assert [note.split(" always")[0] for note in notes] == [
        "'control 1' is",
        "'control 0' and 'control 2'",
        "'control 3', 'control 4' and 'control 5'",
    ]


@pytest.mark.parametrize(
    ("arrays", "settings", "message"),
    [
        ((normal(200), torch.ones(200)), {}, "nothing to learn: 'control 0' is always 1"),
        ((normal(40), normal(40)), {}, "training data have 28 steps"),
        ((normal(200), normal(199)), {}, "200 steps of states but 199"),
        ((normal(200).log(), normal(200)), {}, "holds NaN at index"),
        ((normal(200), normal(200)), {"held_out": 30}, "held_out is 30"),
        ((normal(200), normal(200)), {"positions": cg.Layout.random(2, 1)}, "of 1 sensors"),
        ((normal(200, 201), normal(200)), {}, "limits are 200"),
    ],
)
def test_fit_refuses_what_it_cannot_learn_from(arrays, settings, message):
    with pytest.raises(ValueError, match=message):
        cg.fit(*arrays, **settings)


def test_from_a_file_to_a_plan(run, tmp_path):
    states, current, outside = room()
    rows = zip(states[:-1], current[1:], outside[1:], strict=True)
    text = "".join(f"{60 * t};{x};{u};0;{w}\n" for t, (x, u, w) in enumerate(rows))
    (tmp_path / "log.csv").write_text("Time;$T^$;=I;Fan;Out\n" + text.replace(".", ","))
    columns = ("--sensors", "$T^$", "--controls", "=I,Fan", "--disturbances", "Out")
    fit = ("fit", "log.csv", *columns, "--window", "2", "--horizon", "4")
    code, output = run(*fit)
    assert code == 0
    assert "convex (chosen)" in output
    assert "'Fan' is always 0" in output
    assert (tmp_path / "model.png").read_bytes().startswith(b"\x89PNG")
    assert "model.safetensors exists" in run(*fit)[0]
    assert "log.csv would be overwritten" in run(*fit, "-o", "log.csv", "--force")[0]

    plan = ("plan", "model.safetensors", "log.csv", "--reference", "290", "--upper", "Fan=5")
    assert "pass their values or a CSV file as --forecast" in run(*plan)[0]
    assert "--forecast is 'In=3'" in run(*plan, "--forecast", "In=3")[0]
    found = json.loads(run(*plan, "--forecast", "280", "--format", "json")[1])
    assert found["controls"]["Fan"] == [0] * 20
    assert found["controls"]["=I"][-1] == pytest.approx((10 / 5e4) ** 0.5, rel=0.03)
    (tmp_path / "ahead.csv").write_text("out\n" + "280\n" * 20)
    header, *table = csv.reader(
        run(*plan, "--forecast", "ahead.csv", "--format", "csv")[1].splitlines()
    )
    assert header == ["after (units of Time)", "'=I", "Fan", "predicted $T^$"]
    assert [float(row[1]) for row in table] == pytest.approx(found["controls"]["=I"])
    assert "1140" in run(*plan, "--forecast", "Out=280")[1]
