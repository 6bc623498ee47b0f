"""What a log cannot teach a model."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from convexgraph.logs import Log

# Inputs move together if a mix of them keeps less than this share of their variance.
_LEAST_VARIANCE = 0.005
# A control is smooth if what its last values do not foretell adds up to less than one jump by this
# share of its range. Four values foretell a ramp, or two sines.
_LEAST_JUMP, _LAGS = 0.3, 4


def smooth_controls(log: Log, ranges: Tensor, span: int) -> tuple[str, ...]:
    """The controls that moved, but too regularly to show a response. Runs have `span` steps."""
    lags, n, names = min(_LAGS, span - 1), len(log.schema.sensors), []
    for column, name in enumerate(log.schema.controls, n):
        low, high = ranges[:, column]
        if low == high:
            continue
        scaled = ((log.values[:, column] - low) / (high - low)).numpy()
        rows = np.concatenate([sliding_window_view(scaled[a:b], lags + 1) for a, b in log.runs])
        rows -= rows.mean(0)
        missed = rows[:, -1] - rows[:, :-1] @ np.linalg.lstsq(rows[:, :-1], rows[:, -1], None)[0]
        if np.linalg.norm(missed) < _LEAST_JUMP:
            names.append(name)
    return tuple(names)


def findings(log: Log, ranges: Tensor) -> list[str]:
    """Name the columns that never changed, and the inputs that changed only together."""
    from scipy.sparse.csgraph import connected_components

    names, (n, m, _) = log.schema.names, log.schema.sizes
    notes, moving = [], []
    for column, (name, (low, high)) in enumerate(zip(names, ranges.T.tolist(), strict=True)):
        if low < high:
            moving += [column] if column >= n else []
            continue
        outcome = "the model predicts that value" if column < n else "its effect is unknown"
        if column >= n:
            outcome += f", and plans {'keep it there' if column < n + m else 'ignore it'}"
        notes.append(f"{name!r} is always {low:g} in the training data, so {outcome}.")
    if not any(column < n + m for column in moving) or (ranges[0, :n] == ranges[1, :n]).all():
        facts = ", ".join(note.partition(" in the training data")[0] for note in notes)
        raise ValueError(
            f"there is nothing to learn: {facts}. Record the plant under varying controls"
        )
    spreads, axes = np.linalg.eigh(np.atleast_2d(np.corrcoef(log.values[:, moving].numpy().T)))
    unseen = axes[:, spreads < _LEAST_VARIANCE]
    count, groups = connected_components(
        np.abs(unseen @ unseen.T) > 0.02 * (unseen**2).max(initial=0)
    )
    for group in range(count):
        if len(tied := [repr(names[moving[i]]) for i in np.flatnonzero(groups == group)]) > 1:
            notes.append(
                f"{', '.join(tied[:-1])} and {tied[-1]} always moved together, so the model "
                "cannot tell their effects apart: record them moving separately."
            )
    return notes
