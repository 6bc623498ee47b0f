"""The control problem, as flat float64 tensors with one batch axis."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from convexgraph.nn.operators import TensorMap
from convexgraph.problems.dynamics import Dynamics, Opaque
from convexgraph.problems.hinges import Hinges
from convexgraph.problems.journal import Journal
from convexgraph.problems.smooth import Smooth

MAX_DENSE = 8000


def check_dense(user: str, size: int) -> None:
    """Refuse matrices whose side, `size`, is too large."""
    if size > MAX_DENSE:
        raise ValueError(
            f"{user} needs dense matrices of side {size}, and the limit is {MAX_DENSE}: "
            'use solver="newton" with built-in terms and models, or fewer steps or nodes'
        )


@dataclass(frozen=True, eq=False)
class ControlProblem:
    """Minimise smooth terms and hinges of x = dynamics(u) and u, within bounds and hard limits.

    The variables are the controls `(batch, steps · m)`, and then one level t for each `Peak`, which
    costs price · (t + 2 Σₖ max(totalₖ - t, 0)). The least of that over t is price · maxₖ totalₖ.
    Those hinges come last.

    Attributes:
        peaks: the prices of the levels, `(batch, peaks)`.
        scale: the size of a large change in each variable.
        centre: the controls at which a solve without a warm start begins.
        convex: whether cost and limits are convex in the controls.
        dense: whether its derivatives are dense matrices. If not, they are products with vectors,
            and it is solved one row at a time.
        journal: where solvers `note` their points, if those are wanted.
    """

    dynamics: Dynamics
    steps: int
    smooth: Smooth
    hinges: Hinges
    peaks: Tensor
    lower: Tensor
    upper: Tensor
    scale: Tensor
    centre: Tensor
    convex: bool
    dense: bool = True
    journal: Journal | None = None

    def __len__(self) -> int:
        return len(self.lower)

    @property
    def curved(self) -> bool:
        """Whether the Hessian changes from point to point, and may be indefinite."""
        return self.dynamics.curved or bool(self.smooth.customs)

    @property
    def opaque(self) -> bool:
        """Whether it calls a user's function."""
        return isinstance(self.dynamics, Opaque) or bool(self.smooth.customs)

    def controls(self, variables: Tensor) -> Tensor:
        """The controls' part of the last axis."""
        return variables[..., : self.centre.shape[1]] if self.peaks.shape[1] else variables

    def pad(self, tensor: Tensor, axes: int = 1) -> Tensor:
        """Extend the last `axes` from the controls to all variables, with zeros."""
        extra = self.peaks.shape[1]
        return functional.pad(tensor, (0, extra) * axes) if extra else tensor

    def totals(self, controls: Tensor) -> Tensor:
        """Each `Peak`'s total in each step, `(batch, peaks, steps)`."""
        return self.hinges.totals(controls)[:, -self.peaks.shape[1] :]

    def complete(self, controls: Tensor) -> Tensor:
        """The variables, with the best levels for these controls."""
        if not self.peaks.shape[1]:
            return controls
        return torch.cat([controls, self.totals(controls).amax(2)], dim=1)

    def smooth_cost(self, states: Tensor, variables: Tensor) -> Tensor:
        """The cost without its hinges, `(batch,)`."""
        cost = self.smooth.value(states, self.controls(variables))
        if self.peaks.shape[1]:
            cost = cost + (self.peaks * variables[:, self.centre.shape[1] :]).sum(1)
        return cost

    def slopes(
        self, states: Tensor, variables: Tensor, multipliers: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The Lagrangian's gradients in readings and variables, and the latter's terms' size."""
        on_states, direct, sizes = self.smooth.slopes(states, self.controls(variables))
        if self.peaks.shape[1]:
            direct, sizes = (torch.cat([part, self.peaks], dim=1) for part in (direct, sizes))
        if not len(self.hinges):
            return on_states, direct, sizes
        more = self.hinges.pull(multipliers)
        if len(self.hinges) > self.hinges.on_readings:
            direct, sizes = direct + more[1], sizes + self.hinges.pull(multipliers, power=1)[1]
        return on_states + more[0], direct, sizes

    def densely(self, user: str) -> "ControlProblem":
        """The same problem with dense derivatives, which `user` needs."""
        check_dense(user, max(self.centre.shape[1], self.smooth.tracking.weight.shape[2]))
        return self if self.dense else replace(self, dense=True)

    def note(self, variables: Tensor, cost: Tensor, values: Tensor | None = None) -> None:
        """Add a point to the journal, with its hinges' `values` if it may break a limit."""
        if self.journal is not None:
            violation = torch.zeros_like(cost)
            if values is not None and self.hinges.limited:
                violation = (values * (self.hinges.weight - self.hinges.prices)).amax(1).relu()
            self.journal.note(self.controls(variables), cost, violation)

    def tensors(self) -> list[Tensor]:
        """Each tensor, in the order in which `map` visits them."""
        found: list[Tensor] = []

        def collect(tensor: Tensor, rank: int) -> Tensor:
            found.append(tensor)
            return tensor

        self.map(collect)
        return found

    def copy(self) -> "ControlProblem":
        """The same problem without its cached values, which belong to one mode of autograd."""
        return self.map(lambda tensor, _: tensor)

    def select(self, rows: Tensor | slice) -> "ControlProblem":
        """The problem of some rows."""
        return self.map(lambda tensor, rank: tensor[rows] if tensor.ndim > rank else tensor)

    def map(self, function: TensorMap) -> "ControlProblem":
        """The same problem with `function` applied to each of its tensors."""
        parts = {n: getattr(self, n).map(function) for n in ("dynamics", "smooth", "hinges")}
        vectors = ("peaks", "lower", "upper", "scale", "centre")
        parts.update({name: function(getattr(self, name), 1) for name in vectors})
        return replace(self, **parts, journal=self.journal and self.journal.map(function))
