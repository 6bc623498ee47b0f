"""Closed-loop control: plan, apply the first control, measure, and plan again."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from convexgraph.checks import Quantity, check_count, check_finite, quantity
from convexgraph.data import History
from convexgraph.layers import MPCLayer, Plan
from convexgraph.plants import Plate
from convexgraph.progress import progress_bar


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
    plant: Plate,
    reference: Quantity | None = None,
    *,
    steps: int,
    correction: float = 0.5,
    warm_start: bool = True,
    progress: bool = False,
) -> Episode:
    """Reset `plant`, and control it for `steps` steps. Gradients flow through the whole run.

    Args:
        reference: a number, one value for each sensor, or a trajectory `(..., time, n)` whose
            entry t is the aim for `states[..., t, :]`. Its last entry holds beyond its end.
        correction: the share of each step's prediction error that is added to the model's
            readings from then on. It removes the offset that a biased model leaves; 0 turns it off.
        warm_start: start each solve from the previous plan.
    """
    check_count("steps", steps)
    if not 0 <= correction <= 1:
        raise ValueError(f"correction is {correction}: pass a share between 0 and 1")
    if reference is not None:
        reference = quantity("reference", reference)
        check_finite("reference", torch.as_tensor(reference, dtype=torch.float64))
    readings, layout = plant.reset(), plant.layout
    rest = History.rest(layout, getattr(mpc.model, "window", 4))
    past = History(rest.states + readings.unsqueeze(-2), rest.controls)
    states: list[Tensor] = []
    plans: list[Plan] = []
    seconds, offset = [], torch.zeros_like(readings) if correction else None
    with progress_bar("controlling", steps, shown=progress) as advance:
        for step in range(steps):
            start = plans[-1].shifted() if warm_start and plans else None
            began = time.perf_counter()
            plan = mpc(
                layout,
                past,
                _preview(reference, step, mpc.horizon),
                offset=offset,
                warm_start=start,
            )
            seconds.append(time.perf_counter() - began)
            plans.append(plan)
            states.append(plant.step(plan.controls[..., 0, :]))
            past = past.advance(states[-1], plan.controls[..., 0, :])
            if offset is not None:
                offset = offset + correction * (states[-1] - plan.states[..., 0, :])
            advance("")
    controls = torch.stack([plan.controls[..., 0, :] for plan in plans], dim=-2)
    return Episode(torch.stack(states, dim=-2), controls, tuple(plans), torch.tensor(seconds))


def _preview(reference: Quantity | None, step: int, horizon: int) -> Quantity | None:
    if not isinstance(reference, Tensor) or reference.ndim < 2 or reference.shape[-2] == 0:
        return reference
    times = torch.arange(step, step + horizon, device=reference.device)
    return reference[..., times.clamp_max(reference.shape[-2] - 1), :]
