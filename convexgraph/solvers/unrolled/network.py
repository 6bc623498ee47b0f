"""An unrolled primal-dual iteration whose steps a small recurrent network chooses.

With μ for the augmented Lagrangian's multipliers, each layer takes the KKT residuals
g = Px + q + A'μ at the variables and d = μ - λ at the rows, and moves

    v ← β v - α g - γ (g - g_last),  x ← x + v        w ← β' w + η d,  λ ← clip(λ + w)

The coefficients read only ratios of those vectors, so the iteration has no units and no size, and
since every move vanishes with the residuals, an optimum is a fixed point.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from convexgraph.nn.blocks import Linear
from convexgraph.solvers.unrolled.program import Iterate, Program

DEPTH = 6 * 6
_FEATURES, _COEFFICIENTS = 12, 6


class Step(NamedTuple):
    """α, β, γ, η, β' and the next layer's penalty ρ: numbers, or one for each batch row."""

    rate: Tensor | float
    momentum: Tensor | float
    lookahead: Tensor | float
    dual_rate: Tensor | float
    dual_momentum: Tensor | float
    penalty: Tensor | float


# Takes the layer, the triples (g, g_last, v) and (d, d_last, w), and μ.
Chooser = Callable[[int, tuple[Tensor, ...], tuple[Tensor, ...], Tensor], Step]


def iterate(
    program: Program, start: Iterate, choose: Chooser, penalty: Tensor | float
) -> Iterator[Iterate]:
    """Each layer's point. A layer costs one product with each of P, A and A'."""
    (x, duals), (v, w), (g_last, d_last) = start, program.zeros(), program.zeros()
    for layer in range(DEPTH):
        pushed = program.ascended(x, duals, penalty)
        g, d = program.gradient(x, pushed), pushed - duals
        step = choose(layer, (g, g_last, v), (d, d_last, w), pushed)
        v = step.momentum * v - (step.rate + step.lookahead) * g + step.lookahead * g_last
        moved = program.clip(duals + step.dual_rate * d + step.dual_momentum * w)
        x, duals, w = x + v, moved, moved - duals
        g_last, d_last, penalty = g, d, step.penalty
        yield Iterate(x, duals)


class StepNetwork(nn.Module):
    """Chooses each layer's `Step`, from a state that it carries through the layers."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Parameter(0.1 * torch.randn(DEPTH, 2 * width))
        self.update, self.output = (
            Linear(_FEATURES + width, 2 * width),
            Linear(width, _COEFFICIENTS),
        )
        self.defaults = nn.Parameter(torch.zeros(DEPTH, _COEFFICIENTS))
        self.log_penalty = nn.Parameter(torch.zeros(()))
        self.output.weight.data.mul_(0.01)
        self.output.bias.data.zero_()

    def forward(
        self, program: Program, start: Iterate, trust: Tensor | float = 1.0
    ) -> Iterator[Iterate]:
        """Each layer's point on an equilibrated program. `trust` below 1 shortens the steps."""
        layers, defaults = (
            part.to(start.x.dtype).unbind() for part in (self.layers, self.defaults)
        )
        state = start.x.new_zeros(len(start.x), self.output.in_features)

        def choose(
            layer: int, primal: tuple[Tensor, ...], dual: tuple[Tensor, ...], pushed: Tensor
        ) -> Step:
            nonlocal state
            features = torch.cat([_features(primal, dual, pushed), state], dim=1)
            new, gate = (self.update(features) + layers[layer]).chunk(2, dim=1)
            state = state.lerp(new.tanh(), gate.sigmoid())
            chosen = 2 * ((self.output(state) + defaults[layer]) / 2).tanh().unsqueeze(2)
            rate, dual_rate, penalty = chosen[:, :3].exp().unbind(1)
            momentum, lookahead, dual_momentum = (trust / 2 * chosen[:, 3:].squeeze(2)).split(
                1, dim=1
            )
            rate, dual_rate = 1.2 * trust * rate, 0.5 * trust * dual_rate
            return Step(
                rate, 0.5 * trust + momentum, lookahead, dual_rate, dual_momentum, 1.5 * penalty
            )

        return iterate(program, start, choose, self.log_penalty.to(start.x.dtype).exp())


def _features(primal: tuple[Tensor, ...], dual: tuple[Tensor, ...], pushed: Tensor) -> Tensor:
    """The angles within each triple, the ratios of all lengths, and the share of active rows."""
    grams = torch.stack([(s := torch.stack(triple, dim=1)) @ s.mT for triple in (primal, dual)], 1)
    squares = grams.diagonal(dim1=2, dim2=3)
    whole = squares.sum((1, 2), keepdim=True) + torch.finfo(grams.dtype).tiny ** 0.5
    squares = squares / whole + 1e-8
    inverse = squares.rsqrt()
    cosines = (grams / whole.unsqueeze(3) * inverse.unsqueeze(2) * inverse.unsqueeze(3)).flatten(2)
    active = (pushed > 0).sum(1, keepdim=True).to(pushed.dtype) / primal[0].shape[1]
    sizes = functional.softsign(squares.log().flatten(1).diff() / 4)
    return torch.cat([cosines[..., [1, 2, 5]].flatten(1), sizes, active.clamp_max(1)], dim=1)
