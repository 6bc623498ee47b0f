"""What a plant is expected to be like before its log is seen: a normal prior on each weight.

Each sensor lags behind a source state, which the inputs drive, which leaks, and which feels its
neighbours a little. The bends are expected to be slight.
"""

import math

import torch
from torch import Tensor

from convexgraph.data import Layout
from convexgraph.logs import Log
from convexgraph.nn.nodes import weight_shapes
from convexgraph.training.logs.windows import windows

_PACE_STEPS = 8
# The depth, the place and the log of the sharpness.
_BENDS = [[0.5], [0.5], [0.5]]


def prior(log: Log, span: int, positions: Layout | None) -> tuple[Tensor, Tensor]:
    """The means and the standard deviations of the weights of `weight_shapes`, laid end to end."""
    (n, m, d), number = log.schema.sizes, log.values.new_tensor
    near, reach = number(-math.log(max(n - 1, 1))).expand(n, n), log.values.new_ones(n, m + d)
    if positions is not None:
        sensors, actuators = (part.detach().to(reach) for part in positions.tensors().values())
        near = _nearness(sensors, sensors, skipped=1).clamp_min(1e-4).log()
        reach[:, :m] = _nearness(sensors, actuators, skipped=0).clamp_min(0.02)

    def by_channel(*values: float) -> Tensor:
        return number(values).repeat_interleave(n)

    def blocks(table: list[list[float]]) -> Tensor:
        return number(table).repeat_interleave(n, 0).repeat_interleave(n, 1)

    same_node = torch.eye(n, dtype=torch.bool).repeat(2, 2)
    across = blocks([[-3, -3], [-3, -1]]) + near.repeat(2, 2)
    means = {
        "rates": (by_channel(4, 1) * _pace(log, min(span - 1, _PACE_STEPS)).repeat(2)).logit(),
        "edges": blocks([[0, 3], [-2, 0]]).where(same_node, across),
        "spread": by_channel(3, 4, 1),
        "drift": number(-4.0),
    }
    widths = {
        "rates": number(1.5),
        "edges": number(1.5),
        "inputs": by_channel(0.3, 2)[:, None] * reach.repeat(2, 1),
        "bias": by_channel(0.3, 2),
        "gains": number(1.0),
        "start": number(0.5),
        "spread": number(2.0),
        "drift": number(2.0),
        "state_bends": number(_BENDS),
        "control_bends": number(_BENDS),
    }

    def flat(parts: dict[str, Tensor]) -> Tensor:
        shapes = weight_shapes(n, m, d).items()
        return torch.cat([parts.get(k, number(0.0)).expand(shape).flatten() for k, shape in shapes])

    return flat(means), flat(widths)


def _pace(log: Log, lag: int) -> Tensor:
    """The share of its standard deviation by which each reading moves in a step."""
    readings = windows(log, lag + 1, 2000)[..., : len(log.schema.sensors)]
    moves = (readings[:, -1] - readings[:, 0]).square().mean(0) / log.states.var(0)
    return (moves.nan_to_num(0.0, 0.0).sqrt() / lag).clamp(1e-4, 0.2)


def _nearness(targets: Tensor, sources: Tensor, skipped: int) -> Tensor:
    """1 / (1 + (r / r₀)²)², where r₀ is twice the usual distance to the nearest source."""
    distances = (targets[:, None] - sources).norm(dim=-1)
    nearest = distances.sort(1).values[:, min(skipped, len(sources) - 1)].median()
    usual = 2 * nearest.maximum(0.1 * distances.mean()).clamp_min(1e-300)
    return (1 + (distances / usual).square()) ** -2
