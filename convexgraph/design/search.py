"""The search for the best design, from one start or several."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convexgraph.checks import check_count, check_positive
from convexgraph.data import Layout
from convexgraph.design.descent import Settings
from convexgraph.design.objective import Loss, Objective, Past
from convexgraph.design.starts import visits
from convexgraph.design.variables import Move, Variables
from convexgraph.files import PathLike, check_writable
from convexgraph.layers import MPCLayer, Plan
from convexgraph.layout_files import save_layout
from convexgraph.progress import progress_bar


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
            Inside `joblib.parallel_config`, they run on its workers.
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
    variables = Variables(move, within, layout, mpc.model)
    objective = Objective(mpc.using(on_failure="raise"), variables, past, reference, loss, changes)
    settings = Settings(steps, lr, check_every if mpc.gradient != "backprop" else None, seed)
    given, generator = variables.read(), torch.Generator().manual_seed(seed)
    drawn = torch.rand(starts - 1, len(given), generator=generator, device="cpu").to(given)
    ways: list[list[tuple[dict[str, Tensor], float, float]]] = [[] for _ in range(starts)]
    best, interrupted = None, False
    bar = progress_bar("designing", starts * (steps + 1), shown=progress)
    try:
        with variables.borrowed(), bar as advance:
            for start, visit in visits(objective, [given, *drawn], settings):
                ways[start].append((visit.values, visit.loss, visit.disagreement))
                # Ties go to the earliest start and step, in whatever order they arrive.
                rank = (visit.loss, start, len(ways[start]))
                if best is None or rank < best[0]:
                    best = rank, visit
                    if output is not None:
                        save_layout(visit.layout, output)
                advance(f"best loss {best[1].loss:.6g}")
    except KeyboardInterrupt:
        if best is None:
            raise
        interrupted = True
        warnings.warn("the design was interrupted: this is its best so far", stacklevel=2)
    assert best is not None
    (_, start, length), last = best
    path, losses, _ = zip(*ways[start][:length], strict=True)
    return Design(
        last.layout,
        last.values,
        last.loss,
        last.plan,
        ways[0][0][1],
        {name: torch.stack([values[name] for values in path]) for name in last.values},
        given.new_tensor(losses),
        tuple(check for way in ways for *_, check in way if not math.isnan(check)),
        interrupted,
    )
