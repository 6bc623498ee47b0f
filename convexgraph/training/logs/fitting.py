"""From a log to a model, with its error on data that it has not seen."""

from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from convexgraph.checks import check_count
from convexgraph.data import Layout
from convexgraph.logs import Log
from convexgraph.nn.logged import Logged
from convexgraph.progress import progress_bar
from convexgraph.tables import print_table
from convexgraph.training.logs import network
from convexgraph.training.logs.arx import best_arx, is_stable
from convexgraph.training.logs.findings import findings, smooth_controls
from convexgraph.training.logs.signs import goes_against
from convexgraph.training.logs.windows import (
    past_and_future,
    predictions,
    relative,
    split,
    window_starts,
    windows,
)

WINDOW, HORIZON, HELD_OUT = 10, 20, 0.3
MAX_SENSORS, MAX_INPUTS, MAX_SPAN = 200, 400, 2000
_SCORED_VALUES = 5_000_000
# The best of many ARX models can win narrowly by luck. A clear win means that the plant swings or
# has a dead time, which the network cannot follow.
_CLEARLY_LESS = 0.8


@dataclass(frozen=True, eq=False)
class LogFit:
    """What `fit` made of a log. The held-out data chose nothing: they only give the errors.

    Attributes:
        models: `"convex"`, `"concave"` and `"ARX"`, which is a `LinearModel`.
        chosen: the name of the one to use.
        step_errors: for those and `"persistence"`, which predicts no change, the held-out RMS
            error in the sensors' units, `(horizon, n)`.
        notes: what its user should know, such as a control that never moved.
    """

    models: dict[str, Logged]
    chosen: str
    step_errors: dict[str, Tensor]
    notes: tuple[str, ...]
    held_out: Log
    window: int
    horizon: int

    @property
    def model(self) -> Any:
        """The chosen model, for `MPCLayer` and `save`."""
        return self.models[self.chosen]

    @property
    def arx(self) -> Any:
        return self.models["ARX"]

    @property
    def errors(self) -> dict[str, Tensor]:
        """`step_errors` over all steps, `(n,)`."""
        return {name: e.square().mean(0).sqrt() for name, e in self.step_errors.items()}

    def show(self) -> None:
        """Print the errors as a table, and the notes."""
        errors = self.errors
        header = [
            "Sensor",
            *(f"{name} (chosen)" if name == self.chosen else name for name in errors),
        ]
        rows = (
            [sensor, *(f"{error[index]:.3g}" for error in errors.values())]
            for index, sensor in enumerate(self.model.schema.sensors)
        )
        print_table(header, rows, f"Held-out RMS error of {self.horizon}-step predictions")
        for note in self.notes:
            print(f"note: {note}")


def fit_log(
    log: Any,
    controls: Any = None,
    disturbances: Any = None,
    *,
    held_out: float | Log = HELD_OUT,
    window: int = WINDOW,
    horizon: int = HORIZON,
    positions: Layout | None = None,
    progress: bool = True,
) -> LogFit:
    """Fit a convex, a concave and an ARX model, and choose one by the training data alone.

    Args:
        log: a `Log`, or the readings `(steps, n)`. In such arrays, as in a `History`,
            `controls[t]` produced `states[t]`.
        held_out: the share at the log's end, or another log, on which to measure the errors.
        window: the steps of history that the models read.
        horizon: the steps that each prediction covers.
        positions: of the sensors and the controls. Near ones are then expected to act more on
            each other, which helps where there are many columns and few rows.
    """
    if isinstance(log, Log) != (controls is None) or (
        controls is None and disturbances is not None
    ):
        raise TypeError("fit takes a Log, or arrays of states and controls, or a model and data")
    log = log if isinstance(log, Log) else Log.of(log, controls, disturbances)
    check_count("window", window)
    check_count("horizon", horizon)
    _check_sizes(log, window + horizon, positions)
    training, test = _parts(log, held_out, window, horizon)
    ranges = torch.stack(training.values.aminmax(dim=0))
    notes = [*log.notes, *(held_out.notes if isinstance(held_out, Log) else ())]
    notes += findings(training, ranges)
    smooth = smooth_controls(training, ranges, window + horizon)

    with (
        torch.inference_mode(False),
        progress_bar("fitting", network.STAGES, shown=progress) as advance,
    ):
        task = (training, ranges, window, horizon, positions)
        signs = network.control_signs(*task, bool(smooth))
        advance("")
        ranked = network.train_networks(*task, signs, advance)
    models: dict[str, Logged] = {
        "concave" if model.concave else "convex": model for model in ranked
    }
    chosen = next(iter(models))
    arx, arx_error, (past, future) = best_arx(training, ranges, window, horizon)
    own_error = relative(predictions(ranked[0], past, future) - future.states, ranges)
    if arx_error < _CLEARLY_LESS * own_error and is_stable(arx):
        # Its low error says nothing of its response to a control that was never put to the test.
        against = compress(log.schema.controls, goes_against(arx, signs, horizon))
        chosen = "ARX" if set(smooth).isdisjoint(against) else chosen
    models = {name: models[name] for name in ("convex", "concave")} | {"ARX": arx}
    for model in models.values():
        model.smooth_controls = smooth
    notes += arx.notes

    most = max(100, _SCORED_VALUES // ((window + horizon) * len(log.schema.names)))
    past, future = past_and_future(
        windows(test, window + horizon, min(most, 5000)), log.schema, horizon
    )
    predicted = {name: predictions(model, past, future) for name, model in models.items()}
    errors = {
        name: (readings - future.states).square().mean(0).sqrt()
        for name, readings in (predicted | {"persistence": past.states[:, -1:]}).items()
    }
    if relative(errors[chosen], ranges) >= relative(errors["persistence"], ranges):
        notes.append(
            "On the held-out data the model is no better than predicting no change. Check the "
            "columns, try a longer step, or record for longer under varying controls."
        )
    return LogFit(models, chosen, errors, tuple(notes), test, window, horizon)


def _parts(log: Log, held_out: float | Log, window: int, horizon: int) -> tuple[Log, Log]:
    """The training data, without runs that are too short to use, and the held-out data."""
    if isinstance(held_out, Log):
        if (held_out.schema.sizes, held_out.schema.step) != (log.schema.sizes, log.schema.step):
            raise ValueError("held_out has other columns or another step: read it with like=log")
        training, test = log, held_out
    elif isinstance(held_out, float) and 0 < held_out < 1:
        training, test = split(log, held_out, window)
    else:
        raise ValueError(f"held_out is {held_out!r:.60}: pass a share between 0 and 1, or a Log")
    span = window + horizon
    for name, part, least in (("training", training, horizon), ("held-out", test, 1)):
        if (count := len(window_starts(part, span))) < least:
            raise ValueError(
                f"the {name} data have {len(part)} steps in {len(part.starts)} unbroken runs. A "
                f"prediction needs {span} in a row, so they hold {count}, and need {least}: "
                "shorten the window or the horizon, or record for longer"
            )
    return training.part([(a, b) for a, b in training.runs if b - a >= span]), test


def _check_sizes(log: Log, span: int, positions: Layout | None) -> None:
    n, m, d = log.schema.sizes
    if n > MAX_SENSORS or m + d > MAX_INPUTS or span > MAX_SPAN:
        raise ValueError(
            f"there are {n} sensors, {m + d} inputs and {span} steps of window and horizon, and "
            f"the limits are {MAX_SENSORS}, {MAX_INPUTS} and {MAX_SPAN}: take a longer step, "
            "or for more nodes fit a sparse ICGRNN on log.recordings(layout)"
        )
    if positions is not None and not (
        isinstance(positions, Layout)
        and (positions.sensors.shape, positions.actuators.shape) == ((n, 2), (m, 2))
    ):
        raise ValueError(f"positions must be one Layout of {n} sensors and {m} actuators")
