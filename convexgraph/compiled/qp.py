"""The choice of method for each row of a batch of local problems."""

from typing import Any

import numpy as np

from convexgraph.compiled import inner, kernel
from convexgraph.compiled.active_set import pivot
from convexgraph.compiled.augmented import augmented_lagrangian
from convexgraph.compiled.equalities import Quadratic, quadratic
from convexgraph.compiled.splitting import begin_splitting, split

# What is known at the start: nothing; the last local problem's multipliers; or, for the augmented
# Lagrangian alone, any multipliers, or nearly the solution.
FIRST, LATER, SAFELY, NEAR = range(4)
# With more corners for each control than this, active-set steps from a cold guess rarely settle.
_FEW_ROWS = 0.25
# Up to this size, a few more active-set steps cost less than a good guess.
_SMALL = 200
# The steps of splitting before each try of the active-set method. The first is for few rows alone.
_SPLITS = (20, 70, 120, 200)
# The augmented Lagrangian's first penalty: from a guess, from the splitting, and from near by.
_COLD_LEVEL, _SPLIT_LEVEL, _NEAR_LEVEL = 10.0, 300.0, 1e5


@kernel
def solve_rows(parts: Any, stage: int, multipliers: Any, steps: Any, solved: Any) -> None:
    """Turn the guesses `multipliers` and `steps` into solutions, and say which rows settled."""
    for b in range(len(steps)):
        solved[b] = _solve(quadratic(parts, b), stage, multipliers[b], steps[b])


@inner
def _solve(q: Quadratic, stage: int, multipliers: Any, step: Any) -> bool:
    corners, informed = 0, len(step) <= _SMALL or not q.coupling.size
    for i in range(len(multipliers)):
        if i < len(q.caps):
            corners += q.softness[i] == 0
        else:
            informed |= multipliers[i] != 0
    crowded = corners > _FEW_ROWS * len(step)
    direct = stage == LATER or (stage == FIRST and informed and not crowded)
    if direct and pivot(q, multipliers, step):
        return True
    level = _NEAR_LEVEL if stage == NEAR else _COLD_LEVEL
    if stage <= LATER and q.coupling.size:
        state, level = begin_splitting(q, multipliers, crowded), _SPLIT_LEVEL
        for index in range(np.int64(crowded), len(_SPLITS)):
            split(q, state, _SPLITS[index], multipliers, step)
            if pivot(q, multipliers, step):
                return True
    return augmented_lagrangian(q, multipliers, step, level)
