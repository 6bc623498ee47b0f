"""Starting weights under which a deep convex stack keeps its scale.

After Hoedt and Klambauer (2023). Non-negative weights add their N inputs up, and make the outputs
correlated. Let the inputs be φ(z), for standard normal z with pairwise correlation ρ, and write
m = E φ(z), q = E φ(z)² and c = E φ(z)φ(z'). Weights of mean μ and variance σ², with a bias b, give

    mean        = N μ m + b
    covariance  = μ² N (q - m² + (N - 1)(c - m²))
    variance    = covariance + N σ² q

Setting those to 0, ρ and 1 fixes b, μ and σ. For ReLU and ρ = 1/2, σ² = 1/N.

That fixed point repels: a row sums to Nμ ≈ 2, so the inputs that switch all units on double with
each layer. So most of each row is given to a few inputs, with a sum of 1, and passes them on.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from convexgraph.nn.operators import Rectify

CORRELATION = 0.5
_LOG_NORMAL_SHARE = 0.05


def non_negative(outputs: int, inputs: int, slope: float, smooth: bool) -> tuple[Tensor, Tensor]:
    """The weights and the bias of a layer whose inputs come from this activation."""
    weight, bias = log_normal(outputs, inputs, slope, smooth)
    groups = min(outputs, inputs)
    passed = (torch.arange(outputs)[:, None] % groups == torch.arange(inputs) % groups).to(weight)
    share = _LOG_NORMAL_SHARE
    lift = (1 - slope) * (2**0.5 - 1) / 2 if smooth else 0.0  # φ(1) - 1
    return (passed / passed.sum(1, keepdim=True)).lerp(weight, share), share * bias - lift


def log_normal(outputs: int, inputs: int, slope: float, smooth: bool) -> tuple[Tensor, Tensor]:
    """The weights and the negative bias of the fixed point."""
    m, q, c = _moments(slope, smooth)
    mean = math.sqrt(CORRELATION / (inputs * (q - m * m + (inputs - 1) * (c - m * m))))
    spread = math.log1p((1 - CORRELATION) / (inputs * q) / mean**2)
    weight = (spread**0.5 * torch.randn(outputs, inputs) + math.log(mean) - spread / 2).exp()
    # Log-normal rows differ a lot, so each is held to its variance and mean.
    variances = (q - c) * weight.square().sum(1) + (c - m * m) * weight.sum(1).square()
    weight = weight * variances.rsqrt().unsqueeze(1)
    return weight, -m * weight.sum(1)


def signed(outputs: int, inputs: int) -> Tensor:
    """Normal weights that give standard inputs the variance 1 and the same correlation."""
    own, shared = torch.randn(outputs, inputs), torch.randn(inputs)
    return ((1 - CORRELATION) ** 0.5 * own + CORRELATION**0.5 * shared) / inputs**0.5


@cache
def _moments(slope: float, smooth: bool) -> tuple[float, float, float]:
    """m, q and c, by quadrature over the part that z and z' share, and over their own parts."""
    with torch.device("cpu"):
        points, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(120))
        z = CORRELATION**0.5 * points[:, None] + (1 - CORRELATION) ** 0.5 * points
        values, weights = (
            Rectify(torch.full_like(points, slope), smooth).value(z),
            weights / weights.sum(),
        )
        given = values @ weights
        return (
            float(given @ weights),
            float(values**2 @ weights @ weights),
            float(given**2 @ weights),
        )
