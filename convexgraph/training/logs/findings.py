"""What a log cannot teach a model."""

import numpy as np
from torch import Tensor

from convexgraph.logs import Log

# Inputs move together if a mix of them keeps less than this share of their variance.
_LEAST_VARIANCE = 0.005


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
