"""From positions to node features and edge weights. All of it is smooth in the positions."""

import torch
from torch import Tensor, nn

from convexgraph.nn.blocks import Linear


class PositionCode(nn.Module):
    """Features φᵣ(x, y) = fᵣ(x) gᵣ(y), where f and g are learned Fourier series.

    Maps positions within [-1, 1]², `(..., nodes, 2)`, to `(..., nodes, rank)`. Wave k is scaled
    by 1/(1 + k/4), so that training fits the smooth part first.
    """

    def __init__(self, rank: int, waves: int) -> None:
        super().__init__()
        self.series = nn.Parameter(0.3 * torch.randn(2, 2 * waves, rank))

    def forward(self, positions: Tensor) -> Tensor:
        waves = torch.arange(self.series.shape[1] // 2, device=positions.device).to(positions.dtype)
        phase = positions.unsqueeze(-1) * (torch.pi / 2 * waves)
        basis = torch.cat([phase.cos(), phase.sin()], dim=-1) / (1 + waves / 4).repeat(2)
        along_x, along_y = self.series.to(positions.dtype)
        return (basis[..., 0, :] @ along_x) * (basis[..., 1, :] @ along_y)


class Kernel(nn.Module):
    """Signed edge weights A[t, h, s] = Σᵣ φᵣ(t) M[h, r] φᵣ(s) + Σⱼ N[h, j] exp(-|t - s|²/ℓⱼ²).

    The first sum learns what depends on place, such as a cold edge; the second what depends on
    distance alone.
    """

    def __init__(self, rank: int, heads: int, radii: int = 4) -> None:
        super().__init__()
        self.spectrum = nn.Parameter(0.1 * torch.randn(heads, rank))
        self.log_radius = nn.Parameter(torch.linspace(-2.0, 0.0, radii))
        self.radial = Linear(radii, heads, bias=False)

    def forward(self, target_code: Tensor, source_code: Tensor, distances: Tensor) -> Tensor:
        """Map codes and squared distances to `(..., targets, heads, sources)`."""
        scaled = target_code.unsqueeze(-2) * self.spectrum.to(target_code.dtype)
        placed = (scaled.flatten(-3, -2) @ source_code.mT).unflatten(-2, scaled.shape[-3:-1])
        bumps = gaussian(distances.unsqueeze(-2), self.log_radius[:, None])
        return (placed + self.radial.weight.to(bumps.dtype) @ bumps) / 16

    def along(self, source_code: Tensor, target_code: Tensor, distances: Tensor) -> Tensor:
        """The same for a list of edges, `(..., edges, heads)`."""
        placed = (target_code * source_code) @ self.spectrum.to(target_code.dtype).T
        return (placed + self.radial(gaussian(distances, self.log_radius))) / 16


def squared_distances(targets: Tensor, sources: Tensor) -> Tensor:
    """|t - s|², `(..., targets, sources)`."""
    across = targets[..., :, None, 0] - sources[..., None, :, 0]
    along = targets[..., :, None, 1] - sources[..., None, :, 1]
    return across.square() + along.square()


def gaussian(distances: Tensor, log_radius: Tensor) -> Tensor:
    """exp(-d²/ℓ²), held at e⁻⁴⁰ far away, where denormal numbers would slow every product."""
    rate = -torch.exp(-2 * log_radius.to(distances.dtype))
    return (distances * rate).clamp_min(-40).exp()
