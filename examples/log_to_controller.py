# %% [markdown]
# # From a log to a controller
#
# All that most plants offer is a CSV file. Here a simulated house writes one, a model is fitted to
# it, and MPC on that model heats the house on other days, under a tariff. The controller never
# sees the house's equations.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import convexgraph as cg

# %% tags=["parameters"]
logged_hours, test_hours = 24 * 21, 24 * 3
window, horizon = 4, 12

# %% [markdown]
# ## The plant and its log
#
# Two rooms share a wall. Their radiators warm up slowly, their losses grow faster than the
# difference to the outside, and their sensors are noisy. For the log, the heaters hold random
# levels: a model can only learn the effect of what has moved.

# %%
random = np.random.default_rng(0)


class House:
    def __init__(self, hours):
        drift = np.interp(np.arange(hours) / 24, np.arange(99), 3 * random.normal(size=99))
        self.outside = 5 + drift - 4 * np.cos((np.arange(hours) - 3) * np.pi / 12)
        self.noise = 0.03 * random.normal(size=(hours, 2))

    def reset(self):
        self.hour, self.rooms, self.radiators = 0, np.full(2, 20.5), np.zeros(2)
        return self.rooms

    def step(self, power):
        """One hour, with the heaters' power in kW."""
        self.radiators = 0.4 * self.radiators + 0.6 * power
        lead = self.rooms - self.outside[self.hour]
        losses = np.array([0.02, 0.03]) * lead * (1 + 0.02 * abs(lead))
        wall = 0.05 * (self.rooms[::-1] - self.rooms)
        self.rooms, self.hour = self.rooms + 0.4 * self.radiators + wall - losses, self.hour + 1
        return self.rooms + self.noise[self.hour - 1]


house, rows = House(logged_hours), []
readings, power = house.reset(), np.zeros(2)
for outside in house.outside:
    power = np.where(random.random(2) < 0.3, random.choice([0, 0, 1, 2, 4], 2), power)
    rows.append([*readings, *power, outside])
    readings = house.step(power)
columns = ["kitchen", "study", "kitchen heater", "study heater", "outside"]
times = pd.date_range("2026-01-05", periods=logged_hours, freq="h", name="time")
pd.DataFrame(rows, times, columns).round(2).to_csv("house.csv")

# %% [markdown]
# ## The model
#
# `fit` tries a convex network, a concave one and a linear ARX model, and measures each on the end
# of the log, which it has held out. That part has no say in the choice, so read the table: the
# chosen model need not be the best there. All three are in `fitted.models`.

# %%
log = cg.read_log("house.csv", sensors=columns[:2], controls=columns[2:4], disturbances="outside")
fitted = cg.fit(log, window=window, horizon=horizon, progress=False)
fitted.show()

# %% [markdown]
# ## The controller
#
# It pays for power, and for each degree outside 20 to 23 °C. Power costs three times as much in
# the afternoon, and the weather forecast is taken as exact. The baseline is a proportional
# thermostat, with the lowest setting that is as comfortable as MPC on these very days.

# %%
house = House(test_hours + horizon)
clock = np.arange(test_hours + horizon) % 24
tariff = np.where((clock >= 14) & (clock < 20), 0.3, 0.1)[:, None]
comfort = cg.Shortfall(2.0, reference=20) + cg.Excess(2.0, reference=23)
run = cg.closed_loop(
    cg.MPCLayer(fitted.model, horizon=horizon),
    house,
    steps=test_hours,
    cost=comfort + cg.Price(tariff) + cg.Effort(2e-3),
    disturbances=house.outside[:, None],
)


def thermostat(setting):
    path = [(house.reset(), None)]
    for _ in range(test_hours):
        power = np.clip(2 * (setting - path[-1][0]), 0, 4)
        path.append((house.step(power), power))
    return tuple(map(np.array, zip(*path[1:], strict=True)))


def score(rooms, power):
    """The bill, and the mean distance from the comfort band."""
    return (tariff[:test_hours] * power).sum(), abs(rooms - rooms.clip(20, 23)).mean()


runs = {"MPC": (run.states.numpy(), run.controls.numpy())}
tried = map(thermostat, np.arange(20, 23, 0.02))
runs["thermostat"] = next(each for each in tried if score(*each)[1] <= score(*runs["MPC"])[1])
scores = {name: score(*each) for name, each in runs.items()}
for name, (bill, discomfort) in scores.items():
    print(f"{name}: a bill of {bill:.2f}, and {discomfort:.3f} K outside the band on average")

# %%
figure, panels = plt.subplot_mosaic("ab;ac", width_ratios=[1, 2], figsize=(11, 4.8))
figure.set_layout_engine("constrained")
for name, errors in fitted.step_errors.items():
    panels["a"].semilogy(range(1, horizon + 1), errors.square().mean(1).sqrt(), label=name)
panels["a"].set(xlabel="hours ahead", ylabel="RMS error (K)", title="Held-out predictions")
panels["a"].legend()
for name, (rooms, power) in runs.items():
    panels["b"].plot(np.arange(test_hours) + 1, rooms[:, 1], label=name)
    panels["c"].stairs(power.sum(1), baseline=None, label=f"{name}: bill {scores[name][0]:.2f}")
panels["b"].axhline(20, color="black", linestyle="--", linewidth=1)
panels["b"].set(ylabel="study (°C)", title=f"New days, with the {fitted.chosen} model")
for hour in np.flatnonzero(tariff[:test_hours] > 0.1):
    panels["c"].axvspan(hour, hour + 1, color="0.9", linewidth=0, zorder=0)
panels["c"].set(xlabel="hour; grey ones are dear", ylabel="power (kW)", ylim=(0, 10.5))
panels["c"].legend(ncols=2, loc="upper center")
panels["b"].sharex(panels["c"])
figure.savefig("log_to_controller.png")
