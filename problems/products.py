"""A large control problem's derivatives as products, for one batch row.

`Products` stands in for a `Linearisation`, and `ProductProblem` for a `LocalProblem`. Each product
is one sweep through the rollout, so time and memory follow edges times horizon.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from convexgraph.nn.pieces import Piece
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.dynamics import Derivatives, Dynamics
from convexgraph.problems.point import Point

if TYPE_CHECKING:
    from convexgraph.problems.banded import Banded

# Random vectors in each estimate of a diagonal. Estimates only scale things, so a few will do.
_PROBES = 4
# One preconditioner serves all points of a problem.
_BANDED = WeakKeyDictionary[Dynamics, "Banded"]()


@dataclass(frozen=True, eq=False)
class Products:
    """See `Linearisation`. Its sizes of terms are lower bounds, so no residual is understated."""

    problem: ControlProblem
    above: Tensor
    piece: Piece

    def push(self, step: Tensor) -> Tensor:
        return self.piece.push(self.problem.controls(step), inputs=False)[0]

    def pull(self, forces: Tensor) -> Tensor:
        return self.problem.pad(self.piece.pull(forces))

    def reach(self, sizes: Tensor) -> Tensor:
        return self.push(sizes)[:, -1:].abs()

    def spread(self, forces: Tensor) -> Tensor:
        return self.pull(forces).abs().maximum(self.pull(forces * signs(forces, 1)[0]).abs())

    def stiffness(self, sizes: Tensor) -> Tensor | float:
        return 0.0


@dataclass(frozen=True, eq=False)
class Sweeps:
    """Products with the rows A and with the Hessian's part other than `Effort`, at one point.

    Attributes:
        lifted: the units whose kinks are rows, after the hinges.
        across: the sign of each such row.
        bendings: the Lagrangian's second derivative in each unit's input, if any unit is smooth.
    """

    problem: ControlProblem
    piece: Piece
    lifted: Tensor
    across: Tensor
    bendings: Tensor | None

    @classmethod
    def at(
        cls, problem: ControlProblem, point: Point, near: Derivatives, lifted: Tensor
    ) -> "Sweeps":
        piece, bendings = cast(Piece, near), None
        if problem.dynamics.curved:
            force = problem.slopes(point.states, point.variables, point.hinges)[0]
            bendings = piece.bendings(force, point.held)
        return cls(problem, piece, lifted, point.across(lifted), bendings)

    def apply(self, step: Tensor, forces: Callable[[Tensor], Tensor]) -> Tensor:
        """Hd + A'λ, for the multipliers λ that `forces` gives for Ad."""
        smooth, controls = self.problem.smooth, self.problem.controls(step)
        states, inputs, moves = self._push(step, bent=self.bendings is not None)
        bent = None if self.bendings is None else inputs.mul_(self.bendings)
        product = self._pull(forces(moves), smooth.tracking.curvature * states, bent)
        return product + self.problem.pad(smooth.slew_product(controls)) if smooth.slew else product

    def moves(self, step: Tensor) -> Tensor:
        """Ad."""
        return self._push(step, bent=False)[2] if self._count else step[:, :0]

    def pull(self, forces: Tensor) -> Tensor:
        """A'λ."""
        return self._pull(forces, 0 * self.problem.smooth.tracking.curvature, None)

    def diagonal(self, weights: Tensor) -> Tensor:
        """An estimate of that of H + A' diag(weights) A, with each unit's curvature as positive."""
        problem, (hinges, kinks) = self.problem, weights.split(self._counts, dim=1)
        on_states, direct = problem.hinges.pull(hinges, power=2)
        on_states, on_inputs = on_states + problem.smooth.tracking.curvature, None
        if self.bendings is not None or kinks.shape[1]:
            on_inputs = self._on_units(
                kinks, None if self.bendings is None else self.bendings.abs()
            )
        total = direct + problem.pad(problem.smooth.slew_diagonal)
        if on_inputs is None and not on_states.any():
            return total
        for index, probe in enumerate(signs(on_states, _PROBES) * on_states.sqrt()):
            seeds = None if on_inputs is None else self._unit_signs[index] * on_inputs.sqrt()
            total = total + problem.pad(self.piece.pull(probe, seeds)).square() / _PROBES
        return total

    def inverse(self, weights: Tensor, coupled: Tensor, springs: Tensor) -> Callable[..., Tensor]:
        """About (H + A' diag(weights) A + springs)⁻¹. `coupled` is `diagonal(weights)`."""
        problem, count = self.problem, self.problem.centre.shape[1]
        on_states = problem.hinges.pull(weights[:, : self._counts[0]], power=2)[0]
        on_states = on_states + problem.smooth.tracking.curvature
        solve = self._banded.inverse(on_states, *map(problem.controls, (coupled, springs)))
        levels = (coupled + springs)[:, count:]
        return lambda part: torch.cat([solve(part[:, :count]), part[:, count:] / levels], dim=1)

    def compliance(self, stiffness: Tensor) -> Tensor:
        """An estimate of a' diag(stiffness)⁻¹ a for each row."""
        count = self.problem.hinges.on_readings
        probes = signs(stiffness, _PROBES) * stiffness.rsqrt()
        found = sum((self.moves(probe).square() for probe in probes), self.across.new_zeros(()))
        found = found / _PROBES
        found[:, count : self._counts[0]] = self.problem.hinges.on_variables(1 / stiffness, power=2)
        return found.where(found > 1e-200, 1.0)

    @cached_property
    def own_diagonal(self) -> Tensor:
        """`diagonal` with no rows."""
        return self.diagonal(self.across.new_zeros(1, self._count))

    @property
    def _counts(self) -> list[int]:
        return [len(self.problem.hinges), self.lifted.shape[1]]

    @property
    def _count(self) -> int:
        return sum(self._counts)

    @property
    def _banded(self) -> "Banded":
        from convexgraph.problems.banded import Banded

        if (dynamics := self.problem.dynamics) not in _BANDED:
            impulse = signs(self.problem.centre, 1)[0] * self.problem.controls(self.problem.scale)
            impulse[:, self.problem.smooth.actuators :] = 0
            _BANDED[dynamics] = Banded(self.piece, impulse)
        return _BANDED[dynamics]

    @cached_property
    def _unit_signs(self) -> Tensor:
        return signs(self.piece.sides, _PROBES, torch.int8)

    def _push(self, step: Tensor, *, bent: bool) -> tuple[Tensor, Tensor, Tensor]:
        wanted = bent or self.lifted.shape[1] > 0
        states, inputs = self.piece.push(self.problem.controls(step), inputs=wanted)
        kinks = self.across * inputs.gather(1, self.lifted)
        return states, inputs, torch.cat([self.problem.hinges.moves(states, step), kinks], dim=1)

    def _pull(self, forces: Tensor, on_states: Tensor, on_inputs: Tensor | None) -> Tensor:
        hinges, kinks = forces.split(self._counts, dim=1)
        more, direct = self.problem.hinges.pull(hinges)
        if kinks.shape[1]:
            on_inputs = self._on_units(self.across * kinks, on_inputs)
        return self.problem.pad(self.piece.pull(on_states + more, on_inputs)) + direct

    def _on_units(self, kinks: Tensor, others: Tensor | None) -> Tensor:
        others = kinks.new_zeros(self.piece.sides.shape) if others is None else others
        return others.scatter_add_(1, self.lifted, kinks)


@dataclass(frozen=True, eq=False)
class ProductProblem:
    """A `LocalProblem` whose `coupling` and `rows` are known by their products alone.

    Attributes:
        reduction: the factor by which its solver should cut its KKT error.
    """

    sweeps: Sweeps
    curvature: Tensor
    gradient: Tensor
    offsets: Tensor
    caps: Tensor
    softness: Tensor
    lower: Tensor
    upper: Tensor
    reduction: float = 1e-3

    @property
    def hessian_diagonal(self) -> Tensor:
        return self.curvature + self.sweeps.own_diagonal

    def bend(self, step: Tensor) -> Tensor:
        return self.curvature * step + self.sweeps.apply(step, torch.zeros_like)

    def moves(self, step: Tensor) -> Tensor:
        return self.sweeps.moves(step)

    def reach(self, scale: Tensor) -> Tensor:
        return self.moves(scale).abs().maximum(self.sweeps.compliance(scale**-2).sqrt())


def signs(like: Tensor, count: int, dtype: torch.dtype | None = None) -> Tensor:
    """`count` tensors of ±1 in the shape of `like`. They are the same in every call."""
    draw = {"generator": torch.Generator().manual_seed(like.numel()), "device": "cpu"}
    bits = torch.randint(2, (count, *like.shape), dtype=torch.int8, **draw)  # type: ignore[call-overload]
    return (2 * bits - 1).to(like.device, dtype or like.dtype)
