"""The training loop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from convexgraph.checks import check_count, check_positive
from convexgraph.data import Recording
from convexgraph.files import PathLike, check_writable
from convexgraph.nn import project
from convexgraph.nn.learned import Learned
from convexgraph.progress import progress_bar
from convexgraph.training.checkpoint import TrainingState, fingerprint
from convexgraph.training.processes import Processes
from convexgraph.training.windows import (
    group_runs,
    hold_out,
    prediction_error,
    random_windows,
    window_errors,
)

_VALIDATIONS = 25


@dataclass(frozen=True)
class FitResult:
    """What `fit` made.

    Attributes:
        model: the model that was passed in, now with the weights that validated best.
        error: its `prediction_error` on the validation data.
        curve: `(step, validation error)` along the way, from step 0.
    """

    model: Any
    error: float
    curve: tuple[tuple[int, float], ...]


def fit_network(
    model: Learned,
    data: Recording | Sequence[Recording],
    *,
    validation: Recording | Sequence[Recording] | None = None,
    steps: int = 2000,
    horizon: int = 16,
    batch_size: int = 8,
    lr: float = 5e-3,
    seed: int = 0,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> FitResult:
    """Train `model` in place with Adam, on the RMS error of multi-step predictions.

    A new model takes its units from `data`. One that was fitted before keeps its own, and is
    fine-tuned. Under `torchrun`, the processes share each batch, and all end with the weights
    that one alone would reach from the first process's model.

    Args:
        data: runs of the plant. Their layouts, sizes and lengths may differ.
        validation: runs that choose the weights to keep; by default, the last fifth of each run.
        horizon: the steps that each prediction covers.
        batch_size: the predictions in each training step.
        lr: the peak learning rate. It falls linearly to zero over the last 70 % of the steps.
        seed: decides which windows are drawn.
        checkpoint: a file that is rewritten at each validation. If it exists, training resumes
            from it, and ends with the weights that an unbroken run would have given.
    """
    if not isinstance(model, Learned):
        raise TypeError(f"fit takes an ICGRNN or a GraphModel first, not a {type(model).__name__}")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("all the model's weights are frozen: call model.requires_grad_() first")
    counts = {"steps": steps, "horizon": horizon, "batch_size": batch_size}
    for name, value in counts.items():
        check_count(name, value)
    check_count("seed", seed, least=0)
    check_positive("lr", lr)
    if checkpoint is not None:
        check_writable(checkpoint)
    span = model.window + horizon
    training = group_runs("data", data, span)
    if validation is None:
        training, held_out = hold_out(training, span)
    else:
        held_out = group_runs("validation", validation, span)

    settings = {**counts, **model.config, "lr": lr, "seed": seed}
    optimizer = torch.optim.Adam(model.parameters(), lr, betas=(0.9, 0.99), fused=True)
    state = TrainingState(model, optimizer, fingerprint(settings, training + held_out))
    processes = Processes.join()
    shared = processes.share(model, batch_size)
    if checkpoint is not None and Path(checkpoint).exists():
        state.read(checkpoint)
    else:
        if not model.scales.fitted:
            model.scales.fit(training + held_out)
        state.record(0, prediction_error(model, held_out, horizon))

    done = state.curve[-1][0]
    processes.check_equal((state.fingerprint, done))
    progress = progress and processes.rank == 0
    try:
        with progress_bar("training", steps, shown=progress, done=done) as advance:
            for step in range(done + 1, steps + 1):
                share = min(step / min(100, steps / 10), 1, (steps + 1 - step) / (0.7 * steps))
                optimizer.param_groups[0]["lr"] = lr * share
                rng = np.random.default_rng([seed, step])
                with torch.enable_grad():
                    run, rows, starts = random_windows(training, span, batch_size, rng)
                    own = processes.own(rows), processes.own(starts)
                    errors = window_errors(shared, run, *own, model.window, horizon)
                    _, unit = model.scales.readings(errors.dtype)
                    _descend(state, processes.rms(errors / unit), step)
                if step % math.ceil(steps / _VALIDATIONS) == 0 or step == steps:
                    state.record(step, prediction_error(model, held_out, horizon))
                    if checkpoint is not None and processes.rank == 0:
                        state.write(checkpoint)
                advance(f"validation error {state.curve[-1][1]:.2%}")
    finally:
        model.load_state_dict(state.best)
        optimizer.zero_grad()
    return FitResult(model, min(error for _, error in state.curve), tuple(state.curve))


def _descend(state: TrainingState, loss: torch.Tensor, step: int) -> None:
    state.optimizer.zero_grad()
    loss.backward()
    if not torch.nn.utils.clip_grad_norm_(state.model.parameters(), 1.0).isfinite():
        raise FloatingPointError(
            f"training diverged at step {step}, and the model keeps its best weights so far: "
            "lower lr, or shorten the horizon"
        )
    state.optimizer.step()
    project(state.model)
