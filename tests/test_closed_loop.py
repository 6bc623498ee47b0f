"""Plants of the user's own, things that change with time, and Gymnasium."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from torch.testing import assert_close

import convexgraph as cg
from convexgraph.plants.environment import PlateEnv
from tests.helpers import DOUBLE, directional_derivatives, heat_model, normal

ONE = torch.ones(1, 1, dtype=DOUBLE)
ENVIRONMENT = "convexgraph.plants.environment:Plate-v0"


class Tank:
    """x' = x/2 + u + d from x = 8. Like many simulators, it changes its arrays in place."""

    def __init__(self, array=np.array, inflow=(0.0,) * 9):
        self.array, self.inflow = array, inflow

    def reset(self):
        self.level, self.time = self.array([8.0]), 0
        return self.level

    def step(self, controls):
        assert type(controls) is type(self.level)
        controls += self.inflow[self.time]
        self.level *= 0.5
        self.level += controls
        self.time += 1
        return self.level


def tensor(values):
    return torch.tensor(values, dtype=DOUBLE)


def column(*values):
    return tensor(values).unsqueeze(1)


def layer(inflow=None, horizon=2, **settings):
    model = cg.LinearModel(ONE / 2, ONE, inflow)
    return cg.MPCLayer(model, **{"cost": cg.Tracking(), "horizon": horizon} | settings)


@pytest.mark.parametrize("array", [np.array, tensor])
def test_any_plant_follows_a_trajectory_from_where_it_starts(array):
    reference = column(1, 3, 2).requires_grad_()
    episode = cg.closed_loop(layer(gradient="kkt"), Tank(array), reference, steps=4)
    assert_close(episode.states, column(1, 3, 2, 2))
    assert_close(episode.controls, column(-3, 2.5, 0.5, 1))
    # Through NumPy a gradient would miss the plant's part, so there is none.
    assert episode.controls.requires_grad == (array is tensor)


@pytest.mark.parametrize("wrap", [float, lambda x: (x,), lambda x: np.array([x], dtype=int)])
def test_readings_may_be_numbers_tuples_or_integers(wrap):
    class Stuck:
        def reset(self):
            return wrap(4)

        def step(self, controls):
            return wrap(4)

    episode = cg.closed_loop(layer(), Stuck(), 3.0, steps=2, correction=0)
    assert_close(episode.controls, column(1, 1))


@pytest.mark.parametrize(
    ("given", "states"),
    [
        ({"ceiling": [[1.0], [np.inf], [2.0]]}, (1, 5, 2, 2)),
        ({"floor": column(6, 0, 7)}, (6, 5, 7, 7)),
        ({"bounds": (None, column(0, 9, 1))}, (4, 5, 3.5, 2.75)),
        ({"bounds": lambda step: (step + 2, None)}, (6, 6, 7, 8.5)),
        ({"budget": column(0, 9, 1)}, (4, 5, 3.5, 2.75)),
        ({"rate": column(0, 1, 9)}, (4, 3, 5, 5)),
        ({"cost": cg.Tracking(reference=column(1, 2, 3))}, (1, 2, 3, 3)),
        ({"cost": cg.Tracking() + cg.Price(column(2, 0, -2))}, (4, 5, 6, 6)),
        ({"cost": lambda step: cg.Tracking(reference=step)}, (0, 1, 2, 3)),
    ],
)
def test_each_cost_and_limit_moves_with_time(given, states):
    episode = cg.closed_loop(layer(horizon=1), Tank(), 5.0, steps=4, **given)
    assert_close(episode.states, column(*states))


def test_plans_look_ahead_and_the_layers_own_cost_stays():
    own = layer(cost=cg.Tracking(reference=column(1, 2)))
    assert_close(cg.closed_loop(own, Tank(), steps=3).states, column(1, 1, 1))
    sliding = cg.closed_loop(own, Tank(), steps=3, cost=cg.Tracking(reference=column(1, 2, 3)))
    assert_close(sliding.plans[1].states, column(2, 3))


def test_a_sliding_parameter_gets_the_gradient_of_the_whole_run():
    sensors = 0.1 * normal(3, 2)
    layout, weight = cg.Layout(sensors, sensors[:2] + 0.02), torch.nn.Parameter(column(1, 2, 3, 4))
    mpc = cg.MPCLayer(heat_model(), horizon=2, gradient="kkt")
    cost, budget = cg.Tracking(weight) + cg.Effort(1e-5), column(99, 99, 0.5, 99)

    def outputs():
        run = cg.closed_loop(mpc, cg.plants.Heat(layout), 0.02, steps=3, cost=cost, budget=budget)
        return [(run.controls * normal(3, 2)).sum()]

    for leaf in (weight, budget):
        found, expected = directional_derivatives(outputs, [leaf], 1e-7)
        assert expected.abs() > 1e-3
        assert_close(found, expected, rtol=1e-5, atol=0)
    assert next(cost.terms()).weight is weight


def test_plans_hear_the_forecast_and_the_history_records_the_truth():
    inflow, heard = column(1, -2, 4), []

    def model(layout, past, controls, disturbances):
        heard.append(past.disturbances[-1].item())
        return past.states[..., -1:, :] / 2 + controls + disturbances

    plant, settings = Tank(inflow=inflow[:, 0].tolist()), {"steps": 3, "disturbances": inflow}
    assert_close(cg.closed_loop(layer(ONE), plant, 5.0, **settings).states, column(5, 5, 5))
    settings |= {"past": cg.History(ONE, ONE, 7 * ONE), "correction": 0}
    mpc = cg.MPCLayer(model, cg.Tracking(), horizon=1)
    misled = cg.closed_loop(mpc, plant, 5.0, forecast=lambda step: 0.0, **settings)
    assert_close(misled.states, 5 + inflow)
    assert list(dict.fromkeys(heard)) == [7, 1, -2]


def test_the_past_gives_the_last_control_and_the_reset_gives_the_reading():
    episode = cg.closed_loop(layer(rate=1.0), Tank(), 50.0, steps=2, past=cg.History(ONE, 3 * ONE))
    assert_close(episode.controls, column(4, 5))
    assert_close(episode.plans[0].states[0], episode.states[0])


def test_a_model_of_a_log_gets_no_layout_from_the_plate():
    model = cg.LogModel({"sensors": ("a", "b"), "controls": ("u",)}, window=2)
    mpc = cg.MPCLayer(model, cg.Effort(1, target=0.5), horizon=1)
    with torch.no_grad():
        episode = cg.closed_loop(mpc, cg.plants.Heat(cg.Layout.random(2, 1)), steps=2)
    assert_close(episode.controls, torch.full((2, 1), 0.5))


@pytest.mark.parametrize(
    ("plant", "given", "message"),
    [
        (cg.plants.Heat, {}, "object with reset"),
        (gymnasium.make("CartPole-v1"), {}, "needs a Box"),
        (Tank(lambda _: None), {}, "plant's reset must be a tensor or numbers"),
        (Tank(inflow=[np.nan]), {}, "plant's step holds NaN"),
        (Tank(), {"floor": column(0, 0, 0, 0, np.nan)}, r"floor holds NaN at index \(4"),
        (Tank(), {"forecast": 1.0}, "no disturbances"),
        (Tank(), {"past": cg.History(torch.ones(1, 2), ONE)}, "past has 2 sensors"),
    ],
)
def test_bad_input_is_named(plant, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cg.closed_loop(layer(), plant, 1.0, steps=1, **given)


@pytest.mark.parametrize("plant", [cg.plants.Heat, cg.plants.Joule, cg.plants.Radiating])
def test_a_plate_passes_gymnasiums_checker(plant):
    layout = cg.Layout.random(4, 3)
    environment = gymnasium.make(ENVIRONMENT, plant=plant(layout), reference=0.1).unwrapped
    # Its one remark is advice: the actions are in physical units, as the models' are.
    with pytest.warns(UserWarning, match="symmetric and normalized"):
        check_env(environment)
    environment.reset()
    for _ in range(60):
        readings, reward, *_ = environment.step(np.full(3, 99.0))
    assert readings in environment.observation_space
    expected = plant(layout).rollout(torch.full((60, 3), 50.0, dtype=DOUBLE))[-1]
    assert_close(tensor(readings), expected)
    assert reward == pytest.approx(-(expected - 0.1).square().sum().item())


def test_an_environment_gives_the_plates_own_episode_until_it_ends():
    plate = cg.plants.Heat(cg.Layout.random(4, 3, dtype=DOUBLE))
    mpc = cg.MPCLayer(heat_model(), cg.Tracking() + cg.Effort(1e-6), horizon=2)
    environment = gymnasium.make(ENVIRONMENT, 3, plant=plate, reference=0.05)
    found = cg.closed_loop(mpc, environment, 0.05, steps=9)
    assert_close(found.states, cg.closed_loop(mpc, plate, 0.05, steps=3).states)
    with pytest.raises(ValueError, match="outside the action space"):
        cg.closed_loop(mpc, PlateEnv(plate, 0.05, bounds=(0, 1)), 0.05, steps=1)


def test_a_model_of_your_own_holds_gymnasiums_pendulum_upright():
    def model(layout, past, torques):
        cos, sin, speed = past.states[..., -1, :].unbind(-1)
        angle, path = torch.atan2(sin, cos), []
        for torque in torques[..., 0].unbind(-1):
            speed = speed + 0.05 * (15 * angle.sin() + 3 * torque)
            angle = angle + 0.05 * speed
            path.append(torch.stack([angle.cos(), angle.sin(), speed], dim=-1))
        return torch.stack(path, dim=-2)

    class NearlyUpright(gymnasium.Wrapper):
        def reset(self):
            return self.env.reset(seed=0, options={"x_init": 0.5, "y_init": 0.1})

    mpc = cg.MPCLayer(model, cg.Tracking(tensor([1, 1, 0.01])), horizon=3, bounds=(-2, 2))
    run = cg.closed_loop(mpc, NearlyUpright(gymnasium.make("Pendulum-v1")), [1, 0, 0], steps=15)
    assert run.states[-1, 1].abs() < 0.1 * run.states[0, 1].abs()
