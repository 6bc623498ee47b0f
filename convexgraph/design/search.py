"""Projected Adam on the design, from one start or several."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convexgraph.checks import check_count, check_positive
from convexgraph.data import Layout
from convexgraph.design.objective import Loss, Objective, Past
from convexgraph.design.variables import Move, Variables
from convexgraph.files import PathLike, check_writable
from convexgraph.layers import MPCLayer, Plan, SolveError
from convexgraph.layout_files import save_layout
from convexgraph.progress import progress_bar

_BETAS = (0.8, 0.99)


@dataclass(frozen=True, eq=False)
class Design:
    """The best design that was found. Nothing in it has a gradient.

    Attributes:
        values: each tensor that moved, by name.
        plan: the MPC plan of this design.
        initial_loss: that of the design that was passed in.
        path: for each name, its values from the winning start to this design, `(points, ...)`.
        losses: the loss at each of those points.
        disagreements: the relative distance between cone and KKT gradients, at each check.
        interrupted: whether Ctrl-C ended the run.
    """

    layout: Any
    values: dict[str, Tensor]
    loss: float
    plan: Plan
    initial_loss: float
    path: dict[str, Tensor]
    losses: Tensor
    disagreements: tuple[float, ...]
    interrupted: bool

    @property
    def disagreement(self) -> float:
        """The worst of `disagreements`, or NaN if no check could be made."""
        return max(self.disagreements, default=math.nan)


class _Visit(NamedTuple):
    loss: float
    values: dict[str, Tensor]
    layout: Any
    plan: Plan


def optimize_design(
    mpc: MPCLayer,
    layout: Layout | None,
    past: Past = None,
    reference: Any = None,
    *,
    move: Move = "actuators",
    within: Any = None,
    loss: Loss | None = None,
    steps: int = 100,
    lr: float = 0.02,
    starts: int = 1,
    check_every: int | None = 10,
    seed: int = 0,
    output: PathLike | None = None,
    progress: bool = True,
    **changes: Any,
) -> Design:
    """Minimise a loss of the MPC plan over the layout, or over other tensors.

    What is passed in is left as it was. Ctrl-C ends the run, and returns the best design so far.

    Args:
        past: a history, a function from the layout to one, or None for rest.
        reference: as in a call of `mpc`, or a function from the layout to that. Batch axes in it,
            or in any other argument, are scenarios, and their losses are summed.
        move: `"actuators"`, `"sensors"`, `"both"`, or leaf tensors by name that the layout, the
            layer, `changes` or `loss` reads.
        within: `(lower, upper)`, or such pairs by name. Positions default to the model's region.
        loss: a function of the plan and the layout; by default, `plan.cost`.
        lr: the first steps' length, as a share of the bounds' width. It falls to 0 on a cosine.
        starts: the given design, and then random ones within the bounds. Each takes `steps` steps.
        check_every: how often the cone and KKT gradients are compared, or None for never.
        output: a CSV file that is rewritten with each better layout.
        changes: a cost or limits, as in a call of `mpc`.
    """
    if not isinstance(mpc, MPCLayer):
        raise TypeError(f"mpc must be an MPCLayer, not a {type(mpc).__name__}")
    counts = {"steps": steps, "starts": starts, "check_every": check_every or 1}
    for name, count in counts.items():
        check_count(name, count)
    check_count("seed", seed, least=0)
    check_positive("lr", lr)
    if output is not None:
        check_writable(output)
    variables, generator = Variables(move, within, layout, mpc.model), torch.Generator()
    generator.manual_seed(seed)
    objective = Objective(mpc.using(on_failure="raise"), variables, past, reference, loss, changes)
    given = variables.read()
    drawn = torch.rand(starts - 1, len(given), generator=generator).to(given)
    checked = check_every if mpc.gradient != "backprop" else None
    best, first, checks, interrupted = list[_Visit](), math.nan, [], False
    bar = progress_bar("designing", starts * (steps + 1), shown=progress)
    try:
        with variables.borrowed(), bar as advance:
            for start in (given, *drawn):
                visits = []
                for visit in _descend(objective, start, steps, lr, required=not best):
                    visits.append(visit)
                    if not best or visit.loss < best[-1].loss:
                        best, first = visits.copy(), first if best else visit.loss
                        if output is not None:
                            save_layout(best[-1].layout, output)
                    if checked and (len(visits) - 1) % checked == 0:
                        checks.append(objective.disagreement(visit.plan, generator))
                    advance(f"best loss {best[-1].loss:.6g}")
    except KeyboardInterrupt:
        if not best:
            raise
        interrupted = True
        warnings.warn("the design was interrupted: this is its best so far", stacklevel=2)
    last = best[-1]
    return Design(
        last.layout,
        last.values,
        last.loss,
        last.plan,
        first,
        {name: torch.stack([visit.values[name] for visit in best]) for name in last.values},
        torch.tensor([visit.loss for visit in best], dtype=torch.float64),
        tuple(check for check in checks if not math.isnan(check)),
        interrupted,
    )


def _descend(
    objective: Objective, start: Tensor, steps: int, lr: float, *, required: bool
) -> Iterator[_Visit]:
    """Yield each point that has a plan. From one that has none, go half the way back."""
    variables, place = objective.variables, start.clone()
    mean, square = torch.zeros_like(place), torch.zeros_like(place)
    plan, safe, taken = None, place, 0
    for step in range(steps + 1):
        if step or not required:
            variables.write(place)
        try:
            value, found = objective.evaluate(plan)
        except SolveError:
            if plan is None and required:
                raise
            if plan is None:
                return
            place = (place + safe) / 2
            continue
        if plan is None and required:
            variables.check_read_anew(value, objective.evaluate(found)[0])
        gradient = variables.gradient(value)
        if not (value + gradient.sum()).isfinite():
            raise FloatingPointError(f"the loss or its gradient is not finite at step {step}")
        plan, safe, taken = found.detached(), place, taken + 1
        layout = variables.layout and variables.layout.detached()
        yield _Visit(value.item(), variables.values(), layout, plan)

        mean, square = mean.lerp(gradient, 1 - _BETAS[0]), square.lerp(gradient**2, 1 - _BETAS[1])
        spread = (square / (1 - _BETAS[1] ** taken)).sqrt()
        direction = mean / (1 - _BETAS[0] ** taken) / (spread + 1e-8 * spread.max() + 1e-300)
        place = (place - lr * (1 + math.cos(math.pi * step / steps)) / 2 * direction).clamp(0, 1)
