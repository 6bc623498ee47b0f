"""The choice of method for each row of a batch of local problems."""

from typing import Any

import numpy as np

from convexgraph.compiled import inner, kernel
from convexgraph.compiled.active_set import pivot
from convexgraph.compiled.augmented import augmented_lagrangian
from convexgraph.compiled.equalities import quadratic
from convexgraph.compiled.splitting import begin_splitting, split

# With more corners for each control than this, active-set steps from a cold guess rarely settle.
_FEW_ROWS = 0.25
# Up to this size, a few more active-set steps cost less than a good guess.
_SMALL = 200
# The steps of splitting before each try of the active-set method. The first is for few rows alone.
_SPLITS = (20, 70, 120, 200)
# The augmented Lagrangian's first penalty: from a guess, and from the splitting.
_COLD_LEVEL, _SPLIT_LEVEL = 10.0, 300.0


@kernel
def solve_rows(
    parts: Any, first: bool, penalty: float, guesses: Any, steps: Any, solved: Any
) -> None:
    """Turn `guesses` of the multipliers and `steps` into solutions, and say which rows settled.

    Args:
        first: the guesses do not come from an earlier local problem.
        penalty: if not 0, use the augmented Lagrangian alone, from this penalty on.
    """
    for b in range(len(steps)):
        q, multipliers, step = quadratic(parts, b), guesses[b], steps[b]
        crowded, informed = _survey(q.softness, multipliers)
        informed |= len(step) <= _SMALL or not q.coupling.size
        direct = penalty == 0 and (not first or (informed and not crowded))
        level = penalty if penalty else _COLD_LEVEL
        solved[b] = direct and pivot(q, multipliers, step)
        if penalty == 0 and q.coupling.size and not solved[b]:
            state, level = begin_splitting(q, multipliers, crowded), _SPLIT_LEVEL
            for index in range(np.int64(crowded), len(_SPLITS)):
                if not solved[b]:
                    split(q, state, _SPLITS[index], multipliers, step)
                    solved[b] = pivot(q, multipliers, step)
        solved[b] = solved[b] or augmented_lagrangian(q, multipliers, step, level)


@inner
def _survey(softness: Any, multipliers: Any) -> tuple[bool, bool]:
    """Whether there are many corners, and whether the guess knows any active bound."""
    corners, informed = 0, False
    for i in range(len(multipliers)):
        if i < len(softness):
            corners += softness[i] == 0
        else:
            informed |= multipliers[i] != 0
    return corners > _FEW_ROWS * (len(multipliers) - len(softness)), informed
