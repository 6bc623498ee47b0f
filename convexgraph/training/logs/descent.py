"""Minimises (rows / 2) Σ log(mean squared error of a sensor) + ½ |θ|².

That is the negative log posterior under a standard normal prior on θ, if each sensor has its own
unknown noise level. So the sensors' units do not matter.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# From weights θ to errors `(..., sensors)`, in units of the sensors' ranges.
Errors = Callable[[Tensor], Tensor]
_LEAST_ERROR = 1e-5
_MOST_FOR_MARQUARDT = 150
_ROUNDS = 25
_NUDGE, _NUDGES_AT_ONCE = 1e-6, 32


def descend(errors: Errors, theta: Tensor, rows: float) -> tuple[Tensor, float]:
    """The best weights that were found from `theta`, and their objective."""
    method = _marquardt if len(theta) <= _MOST_FOR_MARQUARDT else _quasi_newton
    theta = method(errors, theta, rows)
    return theta, float(_objective(errors(theta), theta, rows))


@torch.no_grad()
def _marquardt(errors: Errors, theta: Tensor, rows: float) -> Tensor:
    """Levenberg-Marquardt, with the Jacobian from one batch of forward differences."""
    identity, damping, now = theta.new_ones(len(theta)).diag(), 1.0, errors(theta)
    value, many = _objective(now, theta, rows), torch.vmap(errors, chunk_size=_NUDGES_AT_ONCE)
    for _ in range(_ROUNDS):
        weight = (rows * now.shape[-1] / now.numel() / _variances(now)).sqrt()
        slopes = many(theta + _NUDGE * identity).sub_(now).mul_(weight / _NUDGE).flatten(1)
        spreads, axes = torch.linalg.eigh(slopes @ slopes.T + identity)
        gradient = axes.T @ (slopes @ (now * weight).flatten() + theta)
        # Several dampings are tried at once, around the last round's best.
        dampings = damping * 3 ** torch.arange(-3.0, 9.0, dtype=theta.dtype)
        trials = theta - (gradient / (spreads + dampings[:, None])) @ axes.T
        found = many(trials)
        values = torch.vmap(_objective, (0, 0, None))(found, trials, rows).nan_to_num(torch.inf)
        gain, best = value - values.min(), int(values.argmin())
        if not gain > 0:
            if (damping := 1e4 * damping) > 1e12:
                break
            continue
        theta, now, value, damping = trials[best], found[best], values[best], float(dampings[best])
        if gain < 1e-4 * rows * now.shape[-1]:
            break
    return theta


def _quasi_newton(errors: Errors, theta: Tensor, rows: float) -> Tensor:
    """L-BFGS, which needs no Jacobian, and so suits many weights."""
    theta, sensors = theta.clone().requires_grad_(), errors(theta).shape[-1]
    optimizer = torch.optim.LBFGS(
        [theta], max_iter=10, max_eval=20, history_size=50, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        value = _objective(errors(theta), theta, rows) / rows
        value.backward()
        return value.detach()

    before = torch.inf
    for _ in range(_ROUNDS):
        value = float(optimizer.step(closure))
        if before - value < 2e-3 * sensors:
            break
        before = value
    return theta.detach()


def _objective(errors: Tensor, theta: Tensor, rows: float) -> Tensor:
    return (rows * _variances(errors).log().sum() + theta.square().sum()) / 2


def _variances(errors: Tensor) -> Tensor:
    return errors.square().flatten(end_dim=-2).mean(0) + _LEAST_ERROR**2
