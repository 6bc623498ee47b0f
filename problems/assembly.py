"""From what a user passes to a checked, flat `ControlProblem`."""

from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from convexgraph.checks import broadcast_batches, check_devices, check_finite, first_index
from convexgraph.nn.rollout import Rollout
from convexgraph.problems.control import ControlProblem, Penalty
from convexgraph.problems.costs import Cost, Kind, Quantity, check_weight, quantity


def split_bounds(bounds: Any) -> tuple[Quantity, Quantity]:
    """Read `(lower, upper)`, where None stands for no bound."""
    if not isinstance(bounds, Sequence) or len(bounds) != 2:
        raise TypeError(f"bounds must be a pair (lower, upper), not {bounds!r:.60}")
    lower = -torch.inf if bounds[0] is None else quantity("the lower bound", bounds[0])
    upper = torch.inf if bounds[1] is None else quantity("the upper bound", bounds[1])
    if isinstance(lower, float) and isinstance(upper, float):
        _check_bounds(*torch.tensor([lower, upper], dtype=torch.float64))
    return lower, upper


def assemble(
    rollout: Rollout,
    steps: int,
    cost: Cost,
    reference: Any,
    bounds: tuple[Quantity, Quantity],
    *,
    trained_range: Tensor,
    start: Any,
) -> tuple[ControlProblem, Tensor | None, torch.Size]:
    """Return the problem, the warm start within the bounds, and the batch shape that was flattened.

    Args:
        rollout: in float64.
        trained_range: the least and the greatest control that the model has seen. The problem's
            centre is the middle of the part of this range that the bounds allow.
        start: the controls of a warm start, or None.
    """
    reader = _Reader(rollout, steps)
    terms: dict[Kind, list[tuple[Tensor, Tensor]]] = {kind: [] for kind in get_args(Kind)}
    for kind, name, weight, target_name, target in cost.terms():
        node = "actuator" if kind == "effort" else "sensor"
        if target is None:
            if reference is None:
                raise ValueError(f"{target_name} is missing: pass a reference in the call")
            target_name, target = "reference", reference
        weight, target = reader.read(name, weight, node), reader.read(target_name, target, node)
        check_weight(name, weight)
        terms[kind].append((weight, target))
    lower = reader.read("the lower bound", bounds[0], "actuator", allow_infinite=True)
    upper = reader.read("the upper bound", bounds[1], "actuator", allow_infinite=True)
    given = None if start is None else reader.read("warm_start", start, "actuator")
    batch = broadcast_batches(reader.batches)
    _check_bounds(lower, upper)

    def flat(tensor: Tensor, nodes: int) -> Tensor:
        return tensor.expand(*batch, steps, nodes).reshape(batch.numel(), steps * nodes)

    def penalty(kind: Kind, nodes: int) -> Penalty:
        if not terms[kind]:
            return Penalty(*[rollout.initial.new_empty(batch.numel(), 0, steps * nodes)] * 2)
        columns = zip(*terms[kind], strict=True)
        return Penalty(*(torch.stack([flat(t, nodes) for t in column], 1) for column in columns))

    def flat_weight(tensor: Tensor, rank: int) -> Tensor:
        if tensor.ndim == rank:
            return tensor
        core = tensor.shape[-rank:]
        if tensor.shape[:-rank].numel() == 1:
            return tensor.reshape(core)
        return tensor.expand(*batch, *core).reshape(batch.numel(), *core)

    n, m = rollout.n_sensors, rollout.n_actuators
    # Cloned, so that a later change in place cannot reach a backward pass that is still to come.
    lower, upper = flat(lower, m).clone(), flat(upper, m).clone()
    low, high = trained_range.double()
    problem = ControlProblem(
        rollout.map(flat_weight),
        steps,
        penalty("tracking", n),
        penalty("shortfall", n),
        penalty("effort", m),
        lower,
        upper,
        scale=(high - low).expand_as(lower),
        centre=(low.clamp(lower, upper) + high.clamp(lower, upper)).detach() / 2,
    )
    return problem, None if given is None else flat(given, m).clamp(lower, upper).detach(), batch


class _Reader:
    """Checks values that must broadcast to `(..., steps, nodes)`, and notes their batch shapes."""

    def __init__(self, rollout: Rollout, steps: int) -> None:
        self.like, self.steps = rollout.initial, steps
        self.counts = {"sensor": rollout.n_sensors, "actuator": rollout.n_actuators}
        self.batches = {"layout with history": rollout.batch_shape}

    def read(self, name: str, value: Any, node: str, *, allow_infinite: bool = False) -> Tensor:
        if isinstance(value, Tensor) and value.ndim:
            check_devices({"the layout": self.like, name: value})
        tensor = torch.as_tensor(quantity(name, value), dtype=torch.float64).to(self.like.device)
        steps, nodes = (1, 1, *tensor.shape)[-2:]
        if nodes not in (1, self.counts[node]):
            raise ValueError(
                f"{name} has {nodes} {node}s but layout has {self.counts[node]}: "
                f"pass one value for each {node}, or a single number"
            )
        if steps not in (1, self.steps):
            raise ValueError(
                f"{name} has {steps} steps but the horizon is {self.steps}: pass "
                f"(..., {self.steps}, {node}s), or (..., 1, {node}s) for a batch of constant values"
            )
        check_finite(name, tensor, allow_infinite=allow_infinite)
        while name in self.batches:
            name = f"another {name}"
        self.batches[name] = tensor.shape[:-2]
        return tensor


def _check_bounds(lower: Tensor, upper: Tensor) -> None:
    check_finite("the lower bound", lower, allow_infinite=True)
    check_finite("the upper bound", upper, allow_infinite=True)
    lower, upper = torch.broadcast_tensors(lower, upper)
    crossed = (lower > upper) | lower.isposinf() | upper.isneginf()
    if crossed.any():
        index = first_index(crossed)
        raise ValueError(
            f"the bounds cross{f' at index {index}' if index else ''}: no control lies between "
            f"lower = {lower[index].item():.6g} and upper = {upper[index].item():.6g}"
        )
