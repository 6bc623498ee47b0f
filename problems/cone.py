"""The whitened local problem as a DPP CVXPY problem, and as a compiled CvxpyLayer.

    minimise ½|v|² + q'v + ½|s|² + p's   subject to   Gv - κs ≤ b,  s ≥ floor

Only the first rows, the hinges, have a slack s. Compiled layers are shared between calls, and
kept out of any module's state, since they can be neither copied nor pickled.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

import cvxpy as cp
import moreau
import torch
from cvxpylayers.torch import CvxpyLayer
from torch import Tensor
from torch.nn import functional

from convexgraph.problems.batched import right_product

MAX_ENTRIES = 10_000_000
# A larger layer takes longer to solve than to compile, and too much memory to keep.
_KEPT_ENTRIES = 1_000_000

# A CvxpyLayer keeps its back end's state between the forward and the backward pass.
_LOCK = threading.RLock()


def cone_problem(
    size: int, rows: int, hinges: int
) -> tuple[cp.Problem, list[cp.Parameter], list[cp.Variable]]:
    """The problem for q = p = 0, its parameters (G, b, and with hinges κ, floor), and its outputs.

    The outputs are v, the rows' multipliers and, with hinges, the multipliers of the floors.
    Shifting v and s removes q and p. With them, CVXPY would build a dense array of variables
    times parameters, which at 2,500 controls has 70 GB.
    """
    step = cp.Variable(size, name="v")
    matrix, limits = cp.Parameter((rows, size), name="G"), cp.Parameter(rows, name="b")
    parameters = [matrix, limits]
    objective, values, floors = cp.sum_squares(step) / 2, matrix @ step, []
    if hinges:
        slack = cp.Variable(hinges, name="s")
        stretch, floor = cp.Parameter(hinges, name="κ"), cp.Parameter(hinges, name="floor")
        parameters += [stretch, floor]
        objective += cp.sum_squares(slack) / 2
        values = cp.hstack([values[:hinges] - cp.multiply(stretch, slack), values[hinges:]])
        floors = [slack >= floor]
    constraints = [values <= limits, *floors]
    outputs = [step, *(constraint.dual_variables[0] for constraint in constraints)]
    return cp.Problem(cp.Minimize(objective), constraints), parameters, outputs


@contextmanager
def cone_layer(
    batch: int, size: int, rows: int, hinges: int = 0
) -> Iterator[Callable[..., list[Tensor]]]:
    """Lend the layer for this shape: a function of batched q, G, b (with hinges, p, κ, floor).

    Run its backward pass inside the `with` block too. The rows and the batch are padded to one of
    a few counts, so that compiled layers are reused as the active set changes.
    """
    check_entries(rows, size)
    soft = padded_count(hinges, 8) if hinges else 0
    before, after = soft - hinges, padded_count(rows - hinges, 8) - (rows - hinges)
    spare = padded_count(batch, 1) - batch

    def solve(linear: Tensor, matrix: Tensor, limits: Tensor, *slacks: Tensor) -> list[Tensor]:
        limits = limits + right_product(matrix, linear)
        if slacks:
            price, stretch, floor = slacks
            limits = limits - functional.pad(stretch * price, (0, rows - hinges))
            slacks = (stretch, floor + price)
        padded = [
            functional.pad(matrix, (0, 0, before, after, 0, spare)),
            functional.pad(limits, (before, after, 0, spare), value=1.0),
            *(functional.pad(part, (before, 0, 0, spare)) for part in slacks),
        ]
        outputs = layer(*(parameter.cpu() for parameter in padded))
        step, on_rows, *on_floors = (output[:batch].to(linear.device) for output in outputs)
        on_floors = [part[:, before:] for part in on_floors]
        return [step - linear, on_rows[:, before : before + rows], *on_floors]

    with _LOCK:
        shape = (size, before + rows + after, soft)
        layer = _cached(batch + spare, *shape) if size * rows <= _KEPT_ENTRIES else _compile(*shape)
        yield solve


def check_entries(rows: int, size: int) -> None:
    """Refuse a dense cone problem that is too large to compile."""
    if size * rows > MAX_ENTRIES:
        raise ValueError(
            f"a cone problem of {rows} rows and {size} variables has {size * rows:,} entries, and "
            f'the limit is {MAX_ENTRIES:,}: use solver="newton"'
        )


def padded_count(count: int, least: int) -> int:
    """`count`, rounded up to one of a few sizes that are multiples of `least`."""
    grain = max(least, 2 ** count.bit_length() // 8)
    return max(1, -(-count // grain)) * grain


@lru_cache(maxsize=16)
def _cached(batch: int, size: int, rows: int, hinges: int) -> CvxpyLayer:
    """One layer for each batch size too, since the back end is rebuilt when that changes."""
    return _compile(size, rows, hinges)


def _compile(size: int, rows: int, hinges: int) -> CvxpyLayer:
    # The interior-point default leaves gradients wrong in the first digit. The active-set method
    # is exact, but stops at 200 iterations without a word unless the constructor raises that cap.
    settings = {
        "solver": "active_set",
        "max_iter": 20 * (size + rows),
        "active_set_settings": moreau.ActiveSetSettings(
            primal_tol=1e-13, iter_limit=20 * (size + rows)
        ),
    }
    with torch.inference_mode(False):
        return CvxpyLayer(*cone_problem(size, rows, hinges), solver=cp.MOREAU, solver_args=settings)
