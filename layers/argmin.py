"""The minimiser of an input-convex network, as a differentiable layer."""

from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import torch
from torch import Tensor, nn

from convexgraph.checks import Quantity, broadcast_batches, check_count, check_finite, quantity
from convexgraph.data import History, Layout, common_dtype
from convexgraph.layers.method import Method
from convexgraph.layers.mpc import MPCLayer
from convexgraph.nn import Circuit, ConvexModule, Curvature, Model, Rollout, Signal
from convexgraph.nn.signals import curvature_of
from convexgraph.problems.assembly import MAX_SIZE
from convexgraph.problems.costs import Cost, Effort, Price, Total
from convexgraph.problems.limits import bound_pair
from convexgraph.solvers import Solver


@dataclass(frozen=True, eq=False)
class Minimum:
    """The result of an `ArgminLayer`. The last five fields are those of a `Plan`.

    Attributes:
        x: `(..., *shape)`. Differentiable, as are the next two.
        outputs: the network's, at x.
        value: the objective, `(...)`.
    """

    x: Tensor
    outputs: Tensor
    value: Tensor
    ok: Tensor
    status: Any
    residual: Tensor
    gap: Tensor
    iterations: Tensor


class ArgminLayer(nn.Module):
    """Minimises a network over its convex input, to a certified global optimum.

        minimise Σ weights · network(x, *conditions) + Σ price · x + Σ pull · (x - target)²

    It is one step of an `MPCLayer`, whose controls are x and whose readings are the outputs.

    Args:
        shape: that of one x: `(channels,)`, `(nodes, channels)`, or `(nodes, steps, channels)`
            for a recurrent network.
        bounds: `(lower, upper)` on x, with None for no bound.
        solver: as in `MPCLayer`, as are `gradient`, `polish` and `on_failure`.
    """

    def __init__(
        self,
        network: ConvexModule,
        shape: tuple[int, ...],
        *,
        bounds: tuple[Any, Any] = (None, None),
        solver: str | Solver = "newton",
        gradient: Literal["cone", "kkt", "backprop"] = "cone",
        polish: bool = False,
        on_failure: Literal["raise", "mask"] = "raise",
    ) -> None:
        super().__init__()
        if not isinstance(network, ConvexModule):
            raise TypeError(f"network must come from convexgraph.nn, not be {network!r:.60}")
        if not isinstance(shape, tuple) or len(shape) not in (network.rank - 1, network.rank):
            raise ValueError(f"shape is {shape!r}: pass the {network.rank} sizes of one input")
        for size in shape:
            check_count("each size in shape", size)
        self.network, self.shape = network, shape
        self.lower, self.upper = bound_pair(bounds)
        self._settings: dict[str, Any] = {"solver": solver, "gradient": gradient}
        self._settings |= {"polish": polish, "on_failure": on_failure}
        Method.of(**self._settings)  # refuses bad settings now, not at the first call

    def forward(
        self,
        *conditions: Any,
        weights: Quantity = 1.0,
        price: Quantity | None = None,
        pull: Quantity = 0.0,
        target: Quantity = 0.0,
        bounds: tuple[Any, Any] | None = None,
        warm_start: Minimum | Tensor | None = None,
        **named: Any,
    ) -> Minimum:
        """Pass the network's conditions. The batch axes of all arguments broadcast.

        Args:
            weights: not negative; they broadcast to the outputs. The others broadcast to x.
            pull: not negative. Without it or finite bounds, there may be no minimum.
        """
        start = warm_start.x if isinstance(warm_start, Minimum) else warm_start
        lower, upper = (self.lower, self.upper) if bounds is None else bound_pair(bounds)
        given = [*conditions, *named.values(), weights, price, pull, target]
        floats = [t for t in given if isinstance(t, Tensor) and t.is_floating_point()]
        like = next(self.network.parameters(), floats[0] if floats else torch.empty(0))
        model = _Static(self.network, self.shape, like, conditions, named)

        batches = {"the conditions' batch": model.rollout.batch_shape}

        def flat(name: str, value: Any, shape: tuple[int, ...] = self.shape) -> Any:
            """Checked here, since the errors of `MPCLayer` would use its own names."""
            if value is None:
                return None
            tensor = torch.as_tensor(quantity(name, value), dtype=torch.float64)
            check_finite(name, tensor, allow_infinite=name.endswith("bound"))
            batches[name] = batch = tensor.shape[: -len(shape)]
            broadcast_batches(batches)
            try:
                return tensor.expand(*batch, *shape).reshape(*batch, 1, prod(shape))
            except RuntimeError:
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to {shape}"
                ) from None

        for name, value in (("weights", weights), ("pull", pull)):
            if (torch.as_tensor(quantity(name, value)) < 0).any():
                raise ValueError(f"{name} holds a negative number, which would break convexity")
        cost: Cost = Total(flat("weights", weights, model.output_shape))
        cost += Effort(flat("pull", pull), flat("target", target))
        if price is not None:
            cost += Price(flat("price", price))
        zeros = like.new_zeros(1, 1, dtype=common_dtype(*floats or [like]))
        past = History(*(zeros.expand(1, prod(s)) for s in (model.output_shape, self.shape)))
        box = (flat("the lower bound", lower), flat("the upper bound", upper))
        mpc = MPCLayer(model, cost, horizon=1, bounds=box, **self._settings)
        plan = mpc(None, past, warm_start=flat("warm_start", start))
        return Minimum(
            plan.controls.view(*plan.cost.shape, *self.shape),
            plan.states.view(*plan.cost.shape, *model.output_shape),
            plan.cost,
            plan.ok,
            plan.status,
            plan.residual,
            plan.gap,
            plan.iterations,
        )


class _Static(Model):
    """The network as a plant of one step with no memory."""

    def __init__(
        self, network: ConvexModule, shape: tuple[int, ...], like: Tensor, *conditions: Any
    ) -> None:
        super().__init__()
        self.network, plain = network, len(shape) < network.rank
        x = Signal(prod(shape), 1)
        y = network.read(x.regroup(1 if plain else shape[0]), torch.float64, *conditions)
        if (size := max(x.nodes, y.nodes * y.channels)) > MAX_SIZE:
            raise ValueError(f"x or the output has {size} entries, and the limit is {MAX_SIZE}")
        steps = shape[-2:-1] if network.rank == 3 else ()
        self.output_shape = (*(() if plain else (y.nodes,)), *steps, y.channels // prod(steps))
        y, zero = y.regroup(y.nodes * y.channels), like.new_zeros(1, dtype=torch.float64)
        state, drive = Signal(y.nodes, 1), Signal(y.nodes, 1)
        self.rollout = Rollout(
            Circuit.trace([x], y),
            Circuit.trace([state, drive], drive.plus(state, zero)),
            Circuit.trace([state], state),
            zero.expand(y.nodes, 1),
            curvature_of(y),
        )

    @property
    def curvature(self) -> Curvature:
        return self.rollout.curvature

    def condition(
        self,
        layout: Layout | None,
        past: History,
        *,
        disturbances: Any = None,
        dtype: torch.dtype | None = None,
    ) -> Rollout:
        return self.rollout
