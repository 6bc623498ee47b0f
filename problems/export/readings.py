"""The model's readings as affine functions of the controls and of the lifted units.

A unit that is not lifted follows its tangent at the point. A lifted one may rise above that by a
variable s, and must rise as far as the activation does: s + side · z + intercept ≥ φ(z).
"""

from typing import Literal

import cvxpy as cp
import torch
from torch import Tensor

from convexgraph.checks import check_count
from convexgraph.nn import Curvature
from convexgraph.nn.expressions import bend, epigraph, named
from convexgraph.nn.pieces import Piece
from convexgraph.problems.batched import right_product
from convexgraph.problems.cone import check_entries, padded_count
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.dynamics import Network
from convexgraph.problems.export.sheet import Sheet
from convexgraph.problems.opaque import dense_jacobian
from convexgraph.problems.point import NEAR_KINK

Lift = Literal["none", "active", "all"] | int
MAX_UNITS = 25_000
_SEEDS_AT_ONCE = 64


def readings(
    sheet: Sheet, problem: ControlProblem, point: Tensor, controls: cp.Variable, lift: Lift
) -> tuple[cp.Expression, cp.Expression]:
    """The flat readings with units lifted, and linearised at the controls `point`."""
    if not (isinstance(lift, str) and lift in ("none", "active", "all")):
        check_count('lift, unless it is "none", "active" or "all",', lift, least=0)
    dynamics, flat = problem.dynamics, cp.vec(controls, order="C")
    if dynamics.curvature is Curvature.UNKNOWN:
        if lift not in ("none", "active", 0):
            raise ValueError('a model of unknown curvature has no units to lift: pass lift="none"')
        lift = "none"
    if not isinstance(dynamics, Network):
        with torch.enable_grad():
            moving = point.clone().requires_grad_()
            states = dynamics.evaluate(moving)[0]
            jacobian = dense_jacobian(states, moving, keep=True)
        return (_affine(sheet, "readings", jacobian, states, point, flat),) * 2

    units = dynamics.units
    if lift == "all" and units.count > MAX_UNITS:
        raise ValueError(
            f"the full epigraph has {units.count:,} units, and the limit is {MAX_UNITS:,}: "
            'lift a number of them, or pass lift="active"'
        )
    states, inputs = dynamics.evaluate(point)
    chosen = _nearest(inputs.detach(), units.smooth, 0 if lift == "all" else lift)
    check_entries(states.shape[1] + chosen.shape[1], point.shape[1] + chosen.shape[1])
    piece = dynamics.near(point, inputs, inputs > 0)
    linear = _affine(sheet, "readings", piece.jacobian(), states, point, flat)
    if lift == "all" and units.count:
        lifted, constraints = epigraph(dynamics.rollout, controls, sheet.weight)
        sheet.constraints += constraints
        sheet.form += [circuit.form for circuit in dynamics.rollout.circuits]
        sheet.form.append(dynamics.rollout.forcing is None)
        return cp.vec(lifted, order="C"), linear
    if not chosen.shape[1]:
        return linear, linear

    rises = cp.Variable(chosen.shape[1], name="rises")
    inputs, sides = inputs.gather(1, chosen), piece.sides.gather(1, chosen).double()
    slope = sheet.parameter("unit inputs in rises", _reach(piece, chosen, of_readings=False))
    base = _affine(sheet, "unit inputs", piece.unit_rows(chosen), inputs, point, flat)
    z = named(base + slope @ rises, sheet.constraints)
    bent = rises + cp.multiply(sheet.parameter("sides", sides), z)
    if units.any_smooth:
        radius = units.smooth[chosen].double()
        intercept = radius / (2 * (inputs.square() + 1).sqrt())
        bent = bent + sheet.parameter("intercepts", intercept)
        sheet.constraints.append(bent >= bend(z, sheet.parameter("radii", radius)))
    else:
        sheet.constraints += [bent >= z, bent >= 0]
    effect = sheet.parameter("readings in rises", _reach(piece, chosen, of_readings=True))
    return named(linear + effect @ rises, sheet.constraints), linear


def _nearest(inputs: Tensor, smooth: Tensor, lift: Lift) -> Tensor:
    """The units whose inputs are nearest to zero, `(batch, count)`."""
    count = 0 if isinstance(lift, str) else int(lift)
    if lift == "active" and (on_kinks := int(((inputs.abs() < NEAR_KINK) & ~smooth).sum(1).max())):
        count = padded_count(on_kinks, 8)
    return inputs.abs().topk(min(count, inputs.shape[1]), dim=1, largest=False).indices


def _affine(
    sheet: Sheet, name: str, jacobian: Tensor, value: Tensor, point: Tensor, controls: cp.Expression
) -> cp.Expression:
    offset = sheet.parameter(f"{name} at zero", value - right_product(jacobian, point))
    slope = sheet.parameter(f"{name} in controls", jacobian)
    return named(slope @ controls + offset, sheet.constraints)


def _reach(piece: Piece, chosen: Tensor, *, of_readings: bool) -> Tensor:
    """How the readings, or else the inputs of the units `chosen`, follow those units' rises."""
    units, like = piece.units, piece.units.rollout.initial
    sizes = [units.steps * units.rollout.n_sensors, units.count]
    every = torch.arange(sizes[0], device=chosen.device).expand(len(chosen), -1)
    blocks = []
    for part in (every if of_readings else chosen + sizes[0]).T.split(_SEEDS_AT_ONCE):
        seeds = like.new_zeros(*part.shape, sum(sizes)).scatter_(-1, part.unsqueeze(-1), 1.0)
        caps = piece.pull_with_caps(*seeds.split_with_sizes(sizes, dim=-1))[1]
        blocks.append(caps.gather(2, chosen.expand(len(part), -1, -1)))
    return torch.cat(blocks).transpose(0, 1)
