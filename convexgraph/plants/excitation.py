"""Control signals that cover what a controller does: noise, holds, ramps, saturation, rest."""

from collections.abc import Callable

import torch
from torch import Tensor

_Draw = Callable[..., Tensor]


def _noise(draw: _Draw, runs: int, steps: int, actuators: int) -> Tensor:
    return draw(runs, steps, actuators)


def _between_knots(draw: _Draw, runs: int, steps: int, actuators: int) -> tuple[Tensor, ...]:
    """Random levels 2 to 25 steps apart: the one before, the one after, and the way between."""
    time = torch.arange(steps)[:, None] / (2 + 23 * draw(runs, 1, 1)) + draw(runs, 1, 1)
    knot = time.long().expand(-1, -1, actuators)
    levels = draw(runs, steps + 2, actuators) ** (4 ** (2 * draw(runs, steps + 2, 1) - 1))
    return levels.gather(1, knot), levels.gather(1, knot + 1), time.frac()


def _held(draw: _Draw, runs: int, steps: int, actuators: int) -> Tensor:
    return _between_knots(draw, runs, steps, actuators)[0]


def _ramped(draw: _Draw, runs: int, steps: int, actuators: int) -> Tensor:
    return torch.lerp(*_between_knots(draw, runs, steps, actuators))


def _saturated(draw: _Draw, runs: int, steps: int, actuators: int) -> Tensor:
    threshold = 1.2 * _held(draw, runs, steps, 1) - 0.1
    return (_held(draw, runs, steps, actuators) > threshold).to(threshold.dtype)


def _resting(draw: _Draw, runs: int, steps: int, actuators: int) -> Tensor:
    level = (2 * _held(draw, runs, steps, 1) - 1).clamp_min(0)
    return level * _noise(draw, runs, steps, actuators)


_SHAPES = {
    "noise": _noise,
    "held": _held,
    "ramped": _ramped,
    "saturated": _saturated,
    "resting": _resting,
}
SIGNALS = tuple(_SHAPES)


def excite(
    runs: int,
    steps: int,
    actuators: int,
    bounds: tuple[float, float],
    *,
    signal: str | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draw controls within `bounds`, `(runs, steps, actuators)`.

    Args:
        signal: `"noise"` (uniform, new each step), `"held"`, `"ramped"`, `"saturated"` (each
            actuator on a bound) or `"resting"` (all on the lower bound, between bursts of noise).
            By default each run draws one of the five.
    """
    if signal is not None and signal not in _SHAPES:
        raise ValueError(f"signal is {signal!r}: choose from {', '.join(SIGNALS)}")

    def draw(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    names = SIGNALS if signal is None else (signal,)
    drawn = torch.stack([_SHAPES[name](draw, runs, steps, actuators) for name in names])
    chosen = torch.randint(len(names), (runs,), generator=generator)
    return bounds[0] + (bounds[1] - bounds[0]) * drawn[chosen, torch.arange(runs)]
