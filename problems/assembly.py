"""From what a user passes to a checked, flat `ControlProblem`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from convexgraph.checks import check_devices, check_finite, first_index, quantity
from convexgraph.data import History, Layout, check_history
from convexgraph.nn import Curvature, Model
from convexgraph.nn.reuse import flattened, reusing, tensors_of
from convexgraph.problems.analysis import analyse
from convexgraph.problems.control import MAX_DENSE, ControlProblem, check_dense
from convexgraph.problems.costs import Cost, Custom
from convexgraph.problems.dynamics import Dynamics, Network, Opaque
from convexgraph.problems.limits import Limits, check_limits, title
from convexgraph.problems.opaque import RowFunction, in_double
from convexgraph.problems.reader import Reader
from convexgraph.problems.terms import hinge_part, read_terms, smooth_part

MAX_SIZE = 400_000
# Dense matrices serve up to this many entries each. On a sparse layout, products win much sooner.
DENSE_ENTRIES, SPARSE_ENTRIES = MAX_DENSE**2, 16_000_000
# A `Model`, or any function from layout, history and future controls to readings. It gets the
# keyword `disturbances` if the call has a forecast.
Predictor = Callable[..., Tensor]
_NODES = {"floor": "sensor", "ceiling": "sensor", "budget": "total"}


def curvature_of(model: Predictor) -> Curvature:
    return model.curvature if isinstance(model, Model) else Curvature.UNKNOWN


def assemble(
    model: Predictor,
    layout: Layout | None,
    past: History,
    steps: int,
    cost: Cost,
    reference: Any,
    limits: Limits,
    start: Any,
    offset: Any = None,
    disturbances: Any = None,
) -> tuple[ControlProblem, Tensor | None, torch.Size]:
    """Return the problem, the warm start within the bounds, and the batch shape that was flattened.

    Args:
        start: the controls of a warm start, or None.
        offset: what to add to the model's readings, `(..., n)`, or None.
        disturbances: their forecast, or None.
    """
    if isinstance(layout, History):
        raise TypeError(
            "the first argument is the layout, and the history comes second: "
            "with no positions, call mpc(None, past, reference)"
        )
    opaque = not isinstance(model, Model) or any(isinstance(t, Custom) for t in cost.terms())
    _check_size(steps, layout, past, opaque=opaque)
    rollout, known = None, None
    if isinstance(model, Model):
        with reusing():
            rollout = model.condition(layout, past, disturbances=disturbances, dtype=torch.float64)
        known = model.control_range
    batch = check_history(layout, past) if rollout is None else rollout.batch_shape
    if isinstance(model, nn.Module):
        _check_weights(model, past.states)

    reader = Reader(layout, past, steps, batch)
    if disturbances is not None:
        count = 0 if past.disturbances is None else past.disturbances.shape[-1]
        disturbances = reader.read_forecast(disturbances, count)
    last = functional.pad(past.controls[..., -1:, :].double(), (0, 0, 0, steps - 1))
    given = read_terms(reader, cost, reference, last)
    box = (-torch.inf, torch.inf) if known is None else known
    read = {
        name: reader.read(title(name), value, _NODES.get(name, "actuator"), allow_infinite=True)
        for name, value in ({"lower": box[0], "upper": box[1]} | limits).items()
    }
    start = None if start is None else reader.read("warm_start", start, "actuator")
    if offset is not None:
        offset = quantity("offset", offset)
        offset = offset[..., None, :] if isinstance(offset, Tensor) and offset.ndim else offset
        offset = reader.read("offset", offset, "sensor") + reader.like.new_zeros(
            1, reader.counts["sensor"]
        )
        offset = reader.padded(offset, "sensor")
    batch = reader.batch
    bounds = {side: reader.padded(read[side], "actuator") for side in ("lower", "upper")}
    check_limits(read | bounds)
    if known is not None and known.ndim == 2:
        bounds = _hold_unknown(bounds["lower"], bounds["upper"], known.double())
        known = known.repeat(1, steps)

    dynamics: Dynamics
    if rollout is None:
        dynamics = Opaque(_bind(model, layout, past, offset, disturbances, reader))
    else:
        rollout = rollout if offset is None else rollout.plus(offset.squeeze(-2))
        dynamics = Network(rollout.map(reader.flat_batch), steps)
    hinges, peaks = hinge_part(reader, given, read, last, dynamics.curvature)
    # Cloned, so that a later change in place cannot reach a backward pass that is still to come.
    lower, upper = (reader.flat(bound, "actuator").clone() for bound in bounds.values())
    with torch.no_grad():
        low, high = _usual_range(lower, upper, past, reader) if known is None else known.double()
        centre = (low.clamp(lower, upper) + high.clamp(lower, upper)) / 2
        scale = (high - low).where(high > low, 1.0).expand_as(lower)
    start = None if start is None else reader.flat(start, "actuator").clamp(lower, upper).detach()
    if count := peaks.shape[1]:
        lower = functional.pad(lower, (0, count), value=-torch.inf)
        upper = functional.pad(upper, (0, count), value=torch.inf)
        scale = torch.cat([scale, scale.amax(1, keepdim=True).expand(-1, count)], dim=1)
    smooth, convex = (
        smooth_part(reader, cost, given),
        analyse(dynamics.curvature, cost, read).convex,
    )
    parts = (smooth, hinges, peaks, lower, upper, scale, centre)
    side = steps * max(reader.counts.values())
    sparse = layout is not None and layout.sparse
    most = min(SPARSE_ENTRIES, DENSE_ENTRIES) if sparse else DENSE_ENTRIES
    dense = opaque or side * steps * reader.counts["actuator"] <= most
    return ControlProblem(dynamics, steps, *parts, convex, dense), start, batch


def _hold_unknown(lower: Tensor, upper: Tensor, known: Tensor) -> dict[str, Tensor]:
    """The bounds, closed on each control that had one value in all the model's training data."""
    value, constant = known[0], known[0] == known[1]
    nearest = value.clamp(lower, upper)
    if (excluded := constant & ((nearest - value).abs() > 1e-6 * value.abs())).any():
        index = first_index(excluded)[-1]
        raise ValueError(
            f"control {index} was always {value[index].item():.6g} in the model's training data, "
            "so its effect is unknown, but the bounds exclude that value: widen them, or fit the "
            "model on a log in which it moves"
        )
    held = nearest.detach()
    return {"lower": held.where(constant, lower), "upper": held.where(constant, upper)}


def _check_weights(model: nn.Module, states: Tensor) -> None:
    tensors, device = tensors_of(model), states.device
    if tensors and all(t.device == device for t in tensors) and flattened(tensors).sum().isfinite():
        return
    for name, parameter in model.named_parameters():
        check_devices({"the history": states, f"the model's {name}": parameter})
        check_finite(f"the model's {name}", parameter)


def _usual_range(
    lower: Tensor, upper: Tensor, past: History, reader: Reader
) -> tuple[Tensor, Tensor]:
    """The bounds. Where one is missing, a range as wide as the past controls were large."""
    seen = reader.padded(past.controls.double(), "actuator").abs().amax((-2, -1), keepdim=True)
    width = reader.flat(seen.where(seen > 0, 1.0), "actuator", 1.0)
    width = (upper - lower).where((upper - lower).isfinite() & (upper > lower), width)
    low = (-width / 2).minimum(upper - width).maximum(lower)
    return low, low + width.maximum(1e-9 * low.abs())


def _bind(
    model: Predictor,
    layout: Layout | None,
    past: History,
    offset: Tensor | None,
    disturbances: Tensor | None,
    reader: Reader,
) -> RowFunction:
    """`model` as a function of the controls, with its arguments in float64 and one batch shape."""

    def whole(tensor: Any, rank: int) -> Any:
        if tensor is None:
            return None
        tensor = tensor.to(torch.float64 if rank == 2 else torch.bool, copy=True)
        return tensor.expand(*reader.batch, *tensor.shape[-rank:])

    wanted = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(wanted):
        states = reader.padded(past.states, "sensor")
        controls = reader.padded(past.controls, "actuator")
        past = History(whole(states, 2), whole(controls, 2), whole(past.disturbances, 2))
        forecast = {} if disturbances is None else {"disturbances": whole(disturbances, 2)}
        offset = whole(offset, 2)
        if layout is not None:
            ranks = {"sensors": 2, "actuators": 2, "sensor_mask": 1, "actuator_mask": 1}
            layout = replace(layout, **{k: whole(getattr(layout, k), r) for k, r in ranks.items()})
    function = in_double(model)
    shape = (*reader.batch, reader.steps, reader.counts["sensor"])

    def predict(controls: Tensor) -> Tensor:
        readings = function(layout, past, controls, **forecast)
        if not isinstance(readings, Tensor) or readings.dtype != torch.float64:
            found = readings.dtype if isinstance(readings, Tensor) else type(readings).__name__
            raise TypeError(f"the model returned {found}: compute in its arguments' torch.float64")
        if readings.shape != shape:
            raise ValueError(
                f"the model returned shape {tuple(readings.shape)} for controls of shape "
                f"{tuple(controls.shape)}: return {shape}"
            )
        return reader.padded(readings if offset is None else readings + offset, "sensor")

    rows = torch.arange(reader.batch.numel(), device=reader.like.device)
    return RowFunction(predict, reader.batch, reader.steps, rows)


def _check_size(horizon: int, layout: Any, past: Any, *, opaque: bool) -> None:
    counts = [0]
    if isinstance(layout, Layout):
        counts += [layout.n_sensors, layout.n_actuators]
    if isinstance(past, History):
        counts += [past.states.shape[-1], past.controls.shape[-1]]
    if opaque:
        check_dense("a function of your own", horizon * max(counts))
    if horizon * (nodes := max(counts)) > MAX_SIZE:
        raise ValueError(
            f"horizon {horizon} with {nodes} nodes makes {horizon * nodes} values, and the limit "
            f"is {MAX_SIZE}: shorten the horizon"
        )
