"""Which way a control may act, where a log leaves that open.

A single sine is fitted as well by a heater that first cools, or that cools its neighbour, and a
plan would use that. So the paths from a control share a sign unless the data clearly differ.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from convexgraph.data import History
from convexgraph.nn.logged import ARX
from convexgraph.nn.nodes import NodeNetwork

# The evidence for more freedom, in nats, that luck can give; and the shares of its error that a
# sensor must then get down to, after lively controls and after smooth ones.
_LUCK, _CLEARLY_LESS, _FAR_LESS = 10.0, 0.9, 0.5
_WRONG_WAY = 0.02


def simplest_signs(
    free: NodeNetwork, loss: Callable[[Tensor], Tensor], rows: float, smooth: bool
) -> Tensor:
    """`(n, m)`: one sign for each control, or else one for each pair, or else 0 for no rule.

    Args:
        free: a linear fit under no rule.
        loss: for a fit under these signs, the log of each sensor's RMS error over that of `free`.
        rows: the independent errors of a sensor.
        smooth: whether some control moved too smoothly to show its response.
    """
    n, m = free.n, len(free.centres[1])
    inputs = free.rates[:, None] * free.weights["inputs"][:, :m]
    leak = free.identity[: 2 * n, : 2 * n] - free.matrix
    settled = free.gains[:, None] * torch.linalg.solve(leak, inputs)[:n]
    by_pair = torch.ones_like(settled).copysign(settled)
    by_control = by_pair.gather(0, settled.abs().argmax(0, keepdim=True)).expand(n, m)

    def demanded(gains: Tensor, share: float) -> bool:
        return bool(gains.max() > _LUCK / rows - math.log(share))

    signs, lost = by_control, loss(by_control)
    differ = demanded(lost, _CLEARLY_LESS) and not torch.equal(by_pair, by_control)
    if differ and demanded(lost - (less := loss(by_pair)), _CLEARLY_LESS):
        signs, lost = by_pair, less
    return 0 * signs if demanded(lost, _FAR_LESS if smooth else _CLEARLY_LESS) else signs


@torch.no_grad()
def goes_against(model: ARX, signs: Tensor, steps: int) -> Tensor:
    """`(m,)`: whether a step of each control moves some reading against `signs`."""
    n, m, d = model.schema.sizes
    width = model.ranges[1] - model.ranges[0]
    past = History(*(width.new_zeros(model.window, size) for size in (n, m, d) if size))
    rollout = model.condition(None, past, disturbances=width.new_zeros(d) if d else None)
    controls = width[n : n + m].diag()[:, None].expand(m, steps, m)
    moves = (rollout(controls) - rollout(0 * controls[0])) / width[:n].where(width[:n] > 0, 1.0)
    return (-moves * signs.T[:, None]).amax((1, 2)) > _WRONG_WAY * moves.abs().amax((1, 2))
