"""Classical iterations of the same depth, tuned on training programs."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convexgraph.problems.batched import left_product
from convexgraph.solvers.unrolled.network import Step, iterate
from convexgraph.solvers.unrolled.program import Program, relative_error

Method = Callable[[Program, Sequence[float]], Tensor]
LAYERS = 6


def augmented_lagrangian(
    program: Program, settings: Sequence[float], every: int = LAYERS
) -> Tensor:
    """Gradient steps with momentum and look-ahead, and a dual step after `every` of them."""
    rate, momentum, lookahead, dual_rate, penalty = settings
    scaled, units = program.equilibrated()

    def choose(layer: int, *_: Any) -> Step:
        return Step(rate, momentum, lookahead, dual_rate * ((layer + 1) % every == 0), 0.0, penalty)

    return deque(iterate(scaled, scaled.zeros(), choose, penalty), maxlen=1)[0].x * units.x


def dual_ascent(program: Program, settings: Sequence[float]) -> Tensor:
    """Six projected dual steps, each with the exact minimiser, for which it factorises P."""
    factor, duals = torch.linalg.cholesky(program.P), program.zeros().duals
    for _ in range(LAYERS + 1):
        force = (program.q + left_product(duals, program.A)).unsqueeze(2)
        x = -torch.cholesky_solve(force, factor).squeeze(2)
        duals = program.ascended(x, duals, settings[0])
    return x


@torch.no_grad()
def tuned(
    method: Method, start: Sequence[float], program: Program, optimum: Tensor, trials: int
) -> list[float]:
    """The settings with the least mean error that Nelder and Mead's method finds, in four runs."""
    from scipy.optimize import minimize

    def error(settings: np.ndarray) -> float:
        found = relative_error(method(program, settings.tolist()), optimum).mean().log()
        return float(found.nan_to_num(100.0, 100.0))

    best = np.array(start)
    for spread in (0.3, -0.3, 0.1, -0.1):
        simplex = best + np.vstack([0 * best, spread * np.diag(np.maximum(abs(best), 0.1))])
        options = {"maxfev": trials // 4, "initial_simplex": simplex, "adaptive": len(start) > 1}
        best = minimize(error, best, method="Nelder-Mead", options=options).x
    return best.tolist()
