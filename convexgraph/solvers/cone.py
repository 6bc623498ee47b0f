"""Local problems solved by a CvxpyLayer.

The back end's errors are a share of its largest datum, and near an optimum the multipliers dwarf
the step. So it is asked only for their change, within a window around the guess. The window
widens until no multiplier ends on its edge.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from convexgraph.problems.batched import left_product
from convexgraph.problems.cone import cone_layer
from convexgraph.problems.local import LocalProblem
from convexgraph.problems.whitened import Whitening

# The back end loses its digits on a Hessian that is flatter than this.
FLATNESS = 1e-5
# It needs curvature in every variable, so each slack gets a little, centred on its
# present value. That shortens a step by about this share, and vanishes at the optimum.
_SLACK_CURVATURE = 1e-5
_LEAST_SOFTNESS = 1e-8
_FAR = 1e15
_WIDENING, _WINDOWS = 100.0, 8


def solve_by_cone(local: LocalProblem, guess: Tensor, first: bool) -> tuple[Tensor, Tensor]:
    """Return the step and its multipliers."""
    batch, hinges, size = local.rows.shape
    with cone_layer(batch, size, hinges + 2 * size, hinges) as layer:
        # Rounding can make two equal bounds cross, so a fixed variable is cut loose instead.
        free, identity = local.lower < local.upper, torch.eye(size).to(local.rows)
        whitening = Whitening(local.hessian() * (free[:, None] & free[:, :, None] | (identity > 0)))
        parts = (local.rows * (local.caps > 0).unsqueeze(2), identity, -identity)
        rows, lengths = whitening.rows(torch.cat([part * free[:, None] for part in parts], dim=1))

        def extended(tensor: Tensor, value: float) -> Tensor:
            return torch.nn.functional.pad(tensor, (0, 2 * size), value=value)

        bounds = guess[:, hinges:] * free
        known = [guess[:, :hinges].minimum(local.caps), bounds.relu(), (-bounds).relu()]
        solution, multipliers = _in_windows(
            layer,
            whitening.gradient(local.gradient * free),
            rows,
            torch.cat([local.offsets, -local.upper, local.lower], dim=1) / lengths,
            extended(local.caps, torch.inf) * lengths,
            extended(local.softness, 0.0) / lengths.square(),
            torch.cat(known, dim=1) * lengths,
            hinges,
        )
    on_hinges, upper, lower = (multipliers / lengths).split([hinges, size, size], dim=1)
    capped = multipliers[:, :hinges] >= local.caps * lengths[:, :hinges]
    step, on_hinges = whitening.step(solution), local.caps.where(capped, on_hinges)
    bounds = (upper - lower).where(free, -local.lagrangian_gradient(step, on_hinges))
    return step, torch.cat([on_hinges, bounds], dim=1)


def _in_windows(
    layer: Callable[..., list[Tensor]],
    linear: Tensor,
    rows: Tensor,
    offsets: Tensor,
    caps: Tensor,
    softness: Tensor,
    known: Tensor,
    hinges: int,
) -> tuple[Tensor, Tensor]:
    """Solve the whitened problem, whose rows are the hinges and then the bounds."""
    # A stiff squared hinge is softened around its present multiplier.
    added = (_LEAST_SOFTNESS - softness).relu() * (softness > 0)
    offsets, softness = offsets + added * known, softness + added
    misfit = (offsets - softness * known) / (1 + softness)
    misfit = misfit.maximum(-known).minimum(caps - known)
    errors = torch.cat([linear + left_product(known, rows), misfit], dim=1)
    unit = errors.abs().amax(1, keepdim=True)
    unit = _WIDENING * unit.where(unit > 0, 1e-100)
    soft = softness[:, :hinges] > 0
    for _ in range(_WINDOWS):
        least, most = (known - unit).relu(), caps.minimum(known + unit)[:, :hinges]
        values = (offsets - softness * least) / unit
        # A hinge's slack is counted from its present value, and a squared hinge's from zero.
        present = values[:, :hinges].relu().masked_fill(soft, 0)
        limits = torch.nn.functional.pad(present, (0, rows.shape[1] - hinges)) - values
        parameters = [(linear + left_product(least, rows)) / unit, rows, limits.clamp_max(_FAR)]
        if hinges:
            stretch = softness[:, :hinges].where(soft, 1 / _SLACK_CURVATURE).sqrt()
            prices = ((most - least[:, :hinges]) / unit).masked_fill(soft, 0)
            floors = (-present / stretch).clamp_min(-_FAR).masked_fill(soft, -1.0)
            parameters += [prices * stretch, stretch, floors]
        solution, change, *on_floors = layer(*parameters)
        solution, multipliers = solution * unit, least + change * unit
        cramped = (least > 0) & (change <= 0)
        if hinges:
            spent = ~soft & (on_floors[0] <= 0)
            multipliers[:, :hinges] = most.where(spent, multipliers[:, :hinges])
            cramped[:, :hinges] = (most < caps[:, :hinges]).where(spent, cramped[:, :hinges])
        if not cramped.any():
            break
        unit = (_WIDENING * unit).where(cramped.any(1, keepdim=True), unit)
    return solution, multipliers
