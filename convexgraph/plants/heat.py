"""Three laws of heat on a `Plate`: linear, convex and concave in the controls."""

import torch
from torch import Tensor

from convexgraph.plants.plate import CELLS, SPACING, STEP, Plate

_RESISTANCE = 0.03
_EMISSIVITY = 14.0
# Above this, a warmer point can end a sub-step colder.
_HOTTEST = 4
_LINEAR_SUBSTEPS = 400
_RADIATING_SUBSTEPS = 40


class Heat(Plate):
    """T' = ΔT + u at the heaters. Linear in u.

    One step equals 400 explicit Euler sub-steps, taken at once in the stencil's eigenbasis.
    """

    def modes(self) -> tuple[Tensor, Tensor, Tensor]:
        """The diagonal of A, B and C in hₖ₊₁ = A hₖ + B · power and x = Ch, in float64."""
        return self._decay, self._heat.mT, self._read

    def _coordinates(self, device: torch.device) -> tuple[Tensor, Tensor]:
        shapes, rates = _modes(device)
        self._decay = (1 - STEP / _LINEAR_SUBSTEPS * rates) ** _LINEAR_SUBSTEPS
        return shapes, (1 - self._decay) / rates

    def _advance(self, state: Tensor, source: Tensor) -> Tensor:
        return self._decay * state + source


class Joule(Heat):
    """T' = ΔT + 0.03 u² at the heaters, as if u were a current. Convex in u."""

    def _power(self, controls: Tensor) -> Tensor:
        return _RESISTANCE * controls.square()


class Radiating(Plate):
    """T' = ΔT + u at the heaters - 14 T⁴, in 40 explicit Euler sub-steps. Concave in u."""

    _substep = STEP / _RADIATING_SUBSTEPS

    def _coordinates(self, device: torch.device) -> tuple[Tensor, Tensor]:
        shapes, rates = _modes(device)
        self._spread = (shapes * (1 - self._substep * rates)) @ shapes.T
        return torch.ones_like(rates).diag(), torch.full_like(rates, self._substep)

    def _advance(self, state: Tensor, source: Tensor) -> Tensor:
        for _ in range(_RADIATING_SUBSTEPS):
            square, kept = state * state, state @ self._spread + source
            state = kept.addcmul(square, square, value=-self._substep * _EMISSIVITY)
        if not (state.abs() < _HOTTEST).all():
            raise ValueError(
                f"the plate passed |T| = {_HOTTEST}, where Radiating's sub-steps are too long for "
                "its losses: pass smaller controls"
            )
        return state


def _modes(device: torch.device) -> tuple[Tensor, Tensor]:
    """The eigenvectors of the five-point stencil, and their rates of decay."""
    waves = torch.arange(1, CELLS, dtype=torch.float64, device=device)
    sines = (2 / CELLS) ** 0.5 * torch.sin(torch.pi * waves[:, None] * waves / CELLS)
    rates = (2 / SPACING * torch.sin(torch.pi * waves / (2 * CELLS))) ** 2
    return torch.kron(sines, sines), (rates[:, None] + rates).flatten()
