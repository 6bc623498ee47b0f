"""What a plant is expected to be like before its log is seen: a normal prior on each weight.

Each sensor lags behind a source state, which the inputs drive, which leaks, and which feels its
neighbours a little. The nodes are much alike, and the bends are slight.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from convexgraph.data import Layout
from convexgraph.logs import Log
from convexgraph.nn.nodes import weight_shapes
from convexgraph.training.logs.windows import windows

_PACE_STEPS = 8
_SIGN_SHARPNESS = 20.0
# The depth, the place and the log of the sharpness.
_BENDS = [[0.5], [0.5], [0.5]]
# A node's departure from the others' mean, as a share of the weight's standard deviation.
_OWN_SHARE = 0.25
_NODE_FEATURES = ("rates", "start", "spread", "drift", "state_bends")


@dataclass(frozen=True, eq=False)
class Prior:
    """Maps a standard normal θ to the weights.

    Attributes:
        means: by the names of `weight_shapes`, in their shapes and their order.
        widths: the standard deviations, which broadcast to those.
        signs: `(n, m)`. Both paths from a control to a sensor have this sign, or any if it is 0.
    """

    means: dict[str, Tensor]
    widths: dict[str, Tensor]
    signs: Tensor

    @property
    def sizes(self) -> list[int]:
        return [mean.numel() for mean in self.means.values()]

    def parts(self, theta: Tensor) -> dict[str, Tensor]:
        """Views of θ, in the weights' shapes."""
        pairs = zip(self.means.items(), theta.split_with_sizes(self.sizes), strict=True)
        return {name: part.view(mean.shape) for (name, mean), part in pairs}

    def weights(self, theta: Tensor) -> dict[str, Tensor]:
        """Where θ ends early, the other weights are at their means."""
        parts = self.parts(functional.pad(theta, (0, sum(self.sizes) - len(theta))))
        n = len(parts["gains"])

        def pooled(by_node: Tensor) -> Tensor:
            return _OWN_SHARE * by_node + (n**0.5 - _OWN_SHARE) * by_node.mean(-1, keepdim=True)

        for name in _NODE_FEATURES:
            parts[name] = pooled(parts[name].view(-1, n)).view_as(parts[name])
        within = parts["edges"].view(2, n, 2, n).diagonal(dim1=1, dim2=3)
        change = (pooled(within) - within).diag_embed(dim1=1, dim2=3)
        parts["edges"] = parts["edges"] + change.reshape(2 * n, 2 * n)
        signs = functional.pad(self.signs, (0, parts["inputs"].shape[1] - self.signs.shape[1]))
        signs, inputs = signs.repeat(2, 1), parts["inputs"]
        signed = signs * functional.softplus(signs * inputs, _SIGN_SHARPNESS)
        parts["inputs"] = signed.where(signs != 0, inputs)
        return {name: self.means[name] + self.widths[name] * part for name, part in parts.items()}


def prior(log: Log, span: int, positions: Layout | None, wary: bool, signs: Tensor) -> Prior:
    """The prior for this log's pace and noise. Its runs have at least `span` steps.

    Args:
        wary: expect unmeasured loads that are large beside the sensors' noise.
    """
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
    noise = _noise(log, min(span - 1, 3)).repeat(3)
    means = {
        "rates": (by_channel(4, 1) * _pace(log, min(span - 1, _PACE_STEPS)).repeat(2)).logit(),
        "edges": blocks([[0, 3], [-2, 0]]).where(same_node, across),
        # The filter takes the logs of variances, in units of the sensors' noise.
        "spread": 2 * (0.1 / noise).log() if wary else by_channel(3, 4, 1),
        "drift": 2 * (by_channel(2e-4, 1e-3, 5e-3) / noise).log() if wary else number(-4.0),
    }
    widths = {
        "rates": number(1.5),
        "edges": number(1.5),
        "inputs": by_channel(0.3, 2)[:, None] * reach.repeat(2, 1),
        "bias": by_channel(0.3, 2),
        "gains": number(1.0),
        "start": number(0.5),
        "spread": number(1.0 if wary else 2.0),
        "drift": number(1.0 if wary else 2.0),
        "state_bends": number(_BENDS),
        "control_bends": number(_BENDS),
    }
    shapes = weight_shapes(n, m, d).items()
    means = {name: means.get(name, number(0.0)).expand(shape) for name, shape in shapes}
    return Prior(means, widths, signs)


def _pace(log: Log, lag: int) -> Tensor:
    """The share of its standard deviation by which each reading moves in a step."""
    readings = windows(log, lag + 1, 2000)[..., : len(log.schema.sensors)]
    moves = (readings[:, -1] - readings[:, 0]).square().mean(0) / log.states.var(0)
    return (moves.nan_to_num(0.0, 0.0).sqrt() / lag).clamp(1e-4, 0.2)


def _noise(log: Log, order: int) -> Tensor:
    """Each sensor's noise as a share of half its range, from differences of this order."""
    readings = windows(log, order + 1, 2000)[..., : len(log.schema.sensors)]
    variance = readings.diff(order, 1).square().mean((0, 1)) / math.comb(2 * order, order)
    half = (log.states.amax(0) - log.states.amin(0)) / 2
    return (variance.sqrt() / half).nan_to_num(0.0).clamp_min(1e-4)


def _nearness(targets: Tensor, sources: Tensor, skipped: int) -> Tensor:
    """1 / (1 + (r / r₀)²)², where r₀ is twice the usual distance to the nearest source."""
    distances = (targets[:, None] - sources).norm(dim=-1)
    nearest = distances.sort(1).values[:, min(skipped, len(sources) - 1)].median()
    usual = 2 * nearest.maximum(0.1 * distances.mean()).clamp_min(1e-300)
    return (1 + (distances / usual).square()) ** -2
