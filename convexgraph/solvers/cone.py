"""Local problems solved by a CvxpyLayer."""

import torch
from torch import Tensor

from convexgraph.problems.cone import cone_layer
from convexgraph.problems.local import LocalProblem
from convexgraph.problems.whitened import Whitening

# The back end loses its digits on a Hessian that is flatter than this.
FLATNESS = 1e-5
# It needs curvature in every variable, so each slack gets a little, centred on its
# present value. That shortens a step by about this share, and vanishes at the optimum.
_SLACK_CURVATURE = 1e-5
_FAR = 1e15


def solve_by_cone(local: LocalProblem, guess: Tensor, first: bool) -> tuple[Tensor, Tensor]:
    """Return the step and its multipliers. The layer takes no warm start."""
    batch, hinges, size = local.rows.shape
    with cone_layer(batch, size, hinges + 2 * size, hinges) as layer:
        # Rounding can make two equal bounds cross, so a fixed variable is cut loose instead.
        free, identity = local.lower < local.upper, torch.eye(size).to(local.rows)
        whitening = Whitening(local.hessian() * (free[:, None] & free[:, :, None] | (identity > 0)))
        matrix = [local.rows * (local.caps > 0).unsqueeze(2), identity, -identity]
        matrix = [part * free.unsqueeze(1) for part in matrix]
        rows, lengths = whitening.rows(torch.cat(matrix, dim=1))
        linear = whitening.gradient(local.gradient * free)
        soft, spans = local.softness > 0, lengths[:, :hinges]
        # A hinge's slack is counted from its present value, and a squared hinge's from zero.
        slacks = local.offsets.relu() / spans
        caps, present = (local.caps * spans).masked_fill(soft, 0), slacks.masked_fill(soft, 0)
        room = (-local.offsets).relu().where(~soft, -local.offsets)
        limits = torch.cat([room, local.upper, -local.lower], dim=1) / lengths
        # The back end's tolerances are absolute, so the problem is scaled to size 1.
        pushes = slacks.where(soft, caps.minimum(slacks))
        unit = torch.cat([linear.abs(), pushes], dim=1).amax(1, keepdim=True)
        unit = unit.where(unit > 0, 1.0)
        parameters = [linear / unit, rows, (limits / unit).clamp_max(_FAR)]
        if hinges:
            stretch = (_SLACK_CURVATURE * (caps / unit).clamp_min(1)).rsqrt()
            stretch = (local.softness.sqrt() / spans).where(soft, stretch)
            floors = (-present / unit / stretch).masked_fill(soft, -1.0)
            parameters += [caps / unit * stretch, stretch, floors]
        solution, multipliers, *on_floors = layer(*parameters)
    on_hinges, upper, lower = (multipliers * unit / lengths).split([hinges, size, size], dim=1)
    if hinges:
        on_hinges = on_hinges.minimum(local.caps).where(soft | (on_floors[0] > 0), local.caps)
    step = whitening.step(solution * unit)
    bounds = (upper - lower).where(free, -local.lagrangian_gradient(step, on_hinges))
    return step, torch.cat([on_hinges, bounds], dim=1)
