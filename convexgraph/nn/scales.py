"""A model's units, and the range of data that it has seen."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from convexgraph.checks import first_index
from convexgraph.data import Recording

# How far positions may lie outside the training region, as a share of its half-width.
MARGIN = 0.1


class Scales(nn.Module):
    """Converts between physical units and the network's. One scale serves all nodes of a kind.

    Attributes:
        control_range: the least and the greatest control in the training data.
        reading_moments: the mean and the standard deviation of its readings.
        region: the centre (x, y) and the half-width of the square that holds its positions.
        fitted: whether these came from data.
    """

    control_range: Tensor
    reading_moments: Tensor
    region: Tensor
    fitted: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("control_range", torch.tensor([0.0, 1.0]))
        self.register_buffer("reading_moments", torch.tensor([0.0, 1.0]))
        self.register_buffer("region", torch.tensor([0.0, 0.0, 1.0]))
        self.register_buffer("fitted", torch.tensor(False))

    @torch.no_grad()
    def fit(self, recordings: Sequence[Recording]) -> None:
        """Take the scales from the data."""
        low = min(float(run.controls.min()) for run in recordings)
        high = max(float(run.controls.max()) for run in recordings)
        count = sum(run.states.numel() for run in recordings)
        mean = sum(float(run.states.double().sum()) for run in recordings) / count
        spread = sum(float((run.states.double() - mean).square().sum()) for run in recordings)
        if low == high or spread == 0:
            raise ValueError(
                f"the {'controls' if low == high else 'readings'} never change in the recordings, "
                "so there is nothing to learn: record the plant under varying controls"
            )
        points = [p.reshape(-1, 2) for run in recordings for p in run.layout.tensors().values()]
        corner, opposite = torch.cat(points).aminmax(dim=0)
        half_width = float((opposite - corner).max()) / 2 or 1.0
        self.control_range.copy_(torch.tensor([low, high], dtype=torch.float64))
        self.reading_moments.copy_(
            torch.tensor([mean, (spread / count) ** 0.5], dtype=torch.float64)
        )
        self.region[:2], self.region[2] = (corner + opposite) / 2, half_width
        self.fitted.fill_(True)

    def controls(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The origin and the unit of controls.

        The origin is the value in range nearest to zero, so an idle actuator sends no message.
        """
        low, high = self.control_range.to(dtype)
        return torch.zeros_like(low).clamp(low, high), (high - low) / 2

    def readings(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The origin and the unit of readings."""
        mean, deviation = self.reading_moments.to(dtype)
        return mean, deviation

    def positions(self, name: str, positions: Tensor) -> Tensor:
        """Map positions into [-1, 1]², and refuse those that the model knows nothing about."""
        region = self.region.to(positions.dtype)
        scaled = (positions - region[:2]) / region[2]
        outside = scaled.abs() > 1 + MARGIN
        if self.fitted and outside.any():
            index = first_index(outside)
            centre, half_width = float(region[index[-1]]), float(region[2])
            raise ValueError(
                f"{name} holds {positions[index].item():.6g} at index {index}, but the model was "
                f"trained on [{centre - half_width:.3g}, {centre + half_width:.3g}]: "
                "check the units, or fit a new model on that region"
            )
        return scaled
