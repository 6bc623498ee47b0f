"""Closed-loop control: plan, apply the first control, measure, and plan again."""

import time
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from convexgraph.checks import as_floating, check_count
from convexgraph.data import History, Layout, check_history
from convexgraph.layers import MPCLayer, Plan
from convexgraph.nn import LinearModel
from convexgraph.nn.logged import Logged
from convexgraph.plants.connection import Connection
from convexgraph.progress import progress_bar
from convexgraph.schedules import schedule


@dataclass(frozen=True, eq=False)
class Episode:
    """A closed-loop run. `controls[..., t, :]` produced `states[..., t, :]` on the plant.

    Attributes:
        states: the plant's readings, `(..., steps, n)`.
        controls: `(..., steps, m)`.
        plans: the plan made at each step.
        seconds: the time that each plan took, `(steps,)`.
    """

    states: Tensor
    controls: Tensor
    plans: tuple[Plan, ...]
    seconds: Tensor


def closed_loop(
    mpc: MPCLayer,
    plant: Any,
    reference: Any = None,
    *,
    steps: int,
    layout: Layout | None = None,
    past: History | None = None,
    cost: Any = None,
    bounds: Any = None,
    floor: Any = None,
    ceiling: Any = None,
    budget: Any = None,
    rate: Any = None,
    disturbances: Any = None,
    forecast: Any = None,
    correction: float = 0.5,
    warm_start: bool = True,
    progress: bool = False,
) -> Episode:
    """Reset `plant`, and control it for `steps` steps, or until a Gymnasium environment ends.

    The reference, the cost's tensors, the limits and the disturbances are as in a call of `mpc`,
    with time in place of the horizon: entry t of `(..., time, nodes)` belongs to step t, and the
    last one holds beyond the end. Each may instead be a function from the step to the argument for
    that step's plan. The layer's own cost and limits do not move with time.

    Args:
        plant: an object whose `reset()` and `step(controls)` return the readings, or a Gymnasium
            environment. If the readings are tensors, so are the controls, and gradients flow
            through the whole run. Otherwise it gets NumPy arrays, and nothing has a gradient.
        layout: by default the plant's own, if it has one. A model of a log gets none.
        past: what led up to the reset, whose readings replace the last ones here. By default
            those readings and the first disturbances have held steady, under controls of 0.
        disturbances: those that act on the plant, which the history records.
        forecast: what the plans are told of them; by default, the truth.
        correction: the share of each step's prediction error that is added to the model's
            readings from then on. It removes the offset that a biased model leaves; 0 turns it off.
        warm_start: start each solve from the previous plan.
    """
    check_count("steps", steps)
    if not 0 <= correction <= 1:
        raise ValueError(f"correction is {correction}: pass a share between 0 and 1")
    if forecast is not None and disturbances is None:
        raise ValueError("there is a forecast but no disturbances: pass what really acts as well")
    known = [past.states] if isinstance(past, History) else [*mpc.parameters(), *mpc.buffers()]
    link = Connection(plant, next((tensor.device for tensor in known if tensor.ndim), None))
    if layout is None and not isinstance(mpc.model, Logged):
        layout = link.layout
    limits = {"bounds": bounds, "floor": floor, "ceiling": ceiling, "budget": budget, "rate": rate}
    given = {"reference": reference, "cost": cost, "disturbances": disturbances} | limits
    given["forecast"] = forecast
    schedules = {name: schedule(name, value, mpc.horizon) for name, value in given.items()}
    states: list[Tensor] = []
    plans: list[Plan] = []
    seconds, offset = [], torch.zeros_like(link.readings) if correction else None
    with (
        progress_bar("controlling", steps, shown=progress) as advance,
        torch.set_grad_enabled(torch.is_grad_enabled() and link.differentiable),
    ):
        for step in range(steps):
            now = {name: at(step) for name, at in schedules.items()}
            acting = _first_row(now["disturbances"], link.readings)
            if (told := now.pop("forecast")) is not None:
                now["disturbances"] = told
            if past is None or not step:
                past = _start(mpc.model, link, layout, past, acting)
            start = plans[-1].shifted() if warm_start and plans else None
            began = time.perf_counter()
            plans.append(mpc(layout, past, **now, offset=offset, warm_start=start))
            seconds.append(time.perf_counter() - began)
            controls = plans[-1].controls[..., 0, :]
            states.append(link.step(controls))
            past = past.advance(states[-1], controls, None if past.disturbances is None else acting)
            if offset is not None:
                offset = offset + correction * (states[-1] - plans[-1].states[..., 0, :])
            advance("")
            if link.ended:
                break
    controls = torch.stack([plan.controls[..., 0, :] for plan in plans], dim=-2)
    times = torch.tensor(seconds, device="cpu")
    return Episode(torch.stack(states, dim=-2), controls, tuple(plans), times)


def _first_row(series: Any, like: Tensor) -> Tensor | None:
    if series is None:
        return None
    series = as_floating("disturbances", series, like.dtype).to(like.device)
    return torch.atleast_2d(series)[..., 0, :]


def _start(
    model: Any, link: Connection, layout: Layout | None, past: History | None, acting: Tensor | None
) -> History:
    """The history of the first plan."""
    readings = link.readings
    if past is not None:
        check_history(layout, past)
        if past.states.shape[-1] != readings.shape[-1]:
            raise ValueError(
                f"past has {past.states.shape[-1]} sensors, but the plant gives "
                f"{readings.shape[-1]} readings: pass one column for each"
            )
        newest = torch.arange(past.steps, device=readings.device).unsqueeze(1) == past.steps - 1
        return replace(past, states=readings.unsqueeze(-2).where(newest, past.states))
    controls = readings.new_zeros(_count_controls(model, link, layout))
    if acting is not None and acting.shape[-1] == 1:
        acting = acting.expand(*acting.shape[:-1], getattr(model, "n_disturbances", 0) or 1)
    rows = (row.unsqueeze(-2) for row in (readings, controls, acting) if row is not None)
    return History(*(row.repeat_interleave(getattr(model, "window", 4), dim=-2) for row in rows))


def _count_controls(model: Any, link: Connection, layout: Layout | None) -> int:
    if layout is not None:
        return layout.n_actuators
    if isinstance(model, LinearModel):
        return model.B.shape[-1] // model.window
    if (known := getattr(model, "control_range", None)) is not None and known.ndim == 2:
        return known.shape[1]
    if link.space is not None:
        return link.space.shape[-1]
    raise ValueError(
        "neither the plant nor the model says how many controls there are: pass layout= or past="
    )
