"""The choice of method for each row of a batch of local problems."""

from typing import Any

import numpy as np

from convexgraph.compiled import kernel
from convexgraph.compiled.active_set import pivot
from convexgraph.compiled.augmented import augmented_lagrangian
from convexgraph.compiled.equalities import quadratic
from convexgraph.compiled.splitting import guess_bounds

# What is known at the start: nothing; the last local problem's multipliers; or, for the augmented
# Lagrangian alone, any multipliers, or nearly the solution.
FIRST, LATER, SAFELY, NEAR = range(4)
# With more corners for each control than this, active-set steps from a cold guess rarely settle.
_FEW_ROWS = 0.25
# Up to this size, a few more active-set steps cost less than a good guess.
_SMALL = 200


@kernel
def solve_rows(parts: Any, stage: int, multipliers: Any, steps: Any, solved: Any) -> None:
    """Turn the guesses `multipliers` and `steps` into solutions, and say which rows settled."""
    for b in range(len(steps)):
        q, step, corners = quadratic(parts, b), steps[b], 0
        for softness in q.softness:
            corners += softness == 0
        solved[b] = False
        for attempt in range(2 if stage == FIRST and q.coupling.size else 1):
            skipped = stage == FIRST and q.coupling.size and len(step) > _SMALL and attempt == 0
            crowded = stage == FIRST and corners > _FEW_ROWS * len(step)
            if stage > LATER or crowded or skipped or solved[b]:
                continue
            trial, found = multipliers[b].copy(), np.empty(len(step))
            if attempt:
                guess_bounds(q, trial[len(q.caps) :])
            if pivot(q, trial, found):
                solved[b] = True
                for i in range(len(trial)):
                    multipliers[b, i] = trial[i]
                for j in range(len(step)):
                    step[j] = found[j]
        if not solved[b]:
            solved[b] = augmented_lagrangian(q, multipliers[b], step, stage == NEAR)
