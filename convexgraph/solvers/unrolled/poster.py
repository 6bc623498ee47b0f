"""Hadou and Ribeiro's primal and dual networks, and the plain graph network that they compare with.

All run on the graph S = [[P, A'], [A, 0]], whose nodes are the variables and then the rows.
"""

import torch
from torch import Tensor, nn

from convexgraph.solvers.unrolled.program import Iterate, Program

# About the norm of S at the training size. It is fixed, since the poster does not equilibrate.
_NORM = 4.0


def shift_operator(program: Program) -> Tensor:
    lower = nn.functional.pad(program.A, (0, program.A.shape[1]))
    return torch.cat([torch.cat([program.P, program.A.mT], dim=2), lower], dim=1) / _NORM


class Filters(nn.Module):
    """Layers X ← tanh(X Θ₀ + S X Θ₁ + c), with skip connections, and one output at each node."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        sizes = [inputs, *[width] * (depth - 1)]
        self.taps = nn.ModuleList(nn.Linear(2 * size, width) for size in sizes)
        self.output = nn.Linear(width, 1)
        self.output.weight.data.mul_(0.1)

    def forward(self, shift: Tensor, features: Tensor) -> Tensor:
        for depth, taps in enumerate(self.taps):
            filtered = taps(torch.cat([features, shift @ features], dim=2)).tanh()
            features = features + filtered if depth else filtered
        return self.output(features).squeeze(2)


def node_features(program: Program, point: Iterate) -> Tensor:
    """Each node's value, its entry of q or -b, and whether it is a row."""
    kinds = torch.cat([torch.zeros_like(point.x), torch.ones_like(point.duals)], dim=1)
    data = torch.cat([program.q, -program.b], dim=1)
    return torch.stack([torch.cat(point, dim=1) / 2, data / 2, kinds], dim=2)


class PrimalDual(nn.Module):
    """The primal network seeks the Lagrangian's minimiser, and each dual layer calls it."""

    def __init__(self, layers: int = 6, width: int = 16, depth: int = 2) -> None:
        super().__init__()
        self.primal, self.dual = (
            nn.ModuleList(Filters(3, width, depth) for _ in range(layers)) for _ in range(2)
        )

    def minimise(self, program: Program, shift: Tensor, duals: Tensor) -> list[Tensor]:
        """The primal network's x at the start and after each layer (P2)."""
        path = [torch.zeros_like(program.q)]
        for layer in self.primal:
            move = layer(shift, node_features(program, Iterate(path[-1], duals)))
            path.append(path[-1] + move[:, : program.q.shape[1]])
        return path

    def forward(self, program: Program) -> list[Iterate]:
        """Each dual layer's multipliers, from 0 on, with the primal network's answer (D2)."""
        shift, duals = shift_operator(program), torch.zeros_like(program.b)
        path = [Iterate(self.minimise(program, shift, duals)[-1], duals)]
        for layer in self.dual:
            move = layer(shift, node_features(program, path[-1]))
            duals = (duals + move[:, program.q.shape[1] :]).relu()
            path.append(Iterate(self.minimise(program, shift, duals)[-1], duals))
        return path


class PlainNetwork(nn.Module):
    """Predicts x from the data at once. It has as many filters as the two networks together."""

    def __init__(self, width: int = 16, depth: int = 24) -> None:
        super().__init__()
        self.filters = Filters(3, width, depth)

    def forward(self, program: Program) -> Tensor:
        features = node_features(program, program.zeros())
        return self.filters(shift_operator(program), features)[:, : program.q.shape[1]]
