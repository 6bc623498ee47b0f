"""Gradient-based MPC: torch autograd on `model.condition(...)`, with controls scaled to [0, 1]."""

import contextlib
from collections.abc import Callable

import numpy as np
import scipy.optimize
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

import convexgraph as cg
from benchmarks.common import BOUNDS, EFFORT, Case

Objective = Callable[[Tensor], Tensor]

_POOLS = ThreadpoolController()


def objective(model: cg.ICGRNN, case: Case) -> tuple[Objective, Tensor]:
    """The cost as a function of scaled controls, and the middle of the box to start from."""
    rollout = model.condition(case.layout, case.past)

    def cost(scaled: Tensor) -> Tensor:
        controls = BOUNDS[1] * scaled
        error = case.reference - rollout(controls)
        penalty = error.square() if case.goal == "Tracking" else error.relu()
        return penalty.sum() + EFFORT[case.goal] * controls.square().sum()

    shape = (len(case.reference), case.layout.n_actuators)
    return cost, torch.full(shape, 0.5, dtype=torch.float64)


def paper_adam(cost: Objective, start: Tensor, steps: int, lr: float) -> float:
    """The least cost that projected Adam meets."""
    scaled = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([scaled], lr)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=5, min_lr=1e-4
    )
    best = np.inf
    for _ in range(steps):
        optimizer.zero_grad()
        value = cost(scaled)
        value.backward()
        optimizer.step()
        schedule.step(value.item())
        best = min(best, value.item())
        with torch.no_grad():
            scaled.clamp_(0, 1)
    return best


def lbfgsb(cost: Objective, start: Tensor, target: float = -np.inf) -> float:
    """The least cost that SciPy's L-BFGS-B meets. It is stopped as soon as it reaches `target`."""
    best = np.inf

    def value_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        scaled = torch.tensor(flat, requires_grad=True)
        value = cost(scaled.view(start.shape))
        best = min(best, value.item())
        if best <= target:
            raise StopIteration
        return value.item(), torch.autograd.grad(value, scaled)[0].numpy()

    # Left alone, OpenBLAS's idle threads fight torch's, and L-BFGS-B runs several times slower.
    with _POOLS.limit(limits=1, user_api="blas"), contextlib.suppress(StopIteration):
        scipy.optimize.minimize(
            value_and_gradient,
            start.flatten().numpy(),
            jac=True,
            method="L-BFGS-B",
            bounds=scipy.optimize.Bounds(0, 1),
            options={"ftol": 0, "gtol": 0, "maxiter": 1500, "maxfun": 1500},
        )
    return best
