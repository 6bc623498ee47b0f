"""The partially input-convex graph recurrent network: a learned model of a networked plant."""

from typing import Any

import torch
from torch import Tensor, nn

from convexgraph.checks import check_count
from convexgraph.data import History, Layout
from convexgraph.nn.attention import PICGAT
from convexgraph.nn.blocks import Constraint, ConvexLinear, Linear, constrain
from convexgraph.nn.circuit import Circuit
from convexgraph.nn.convolutions import PICGCN
from convexgraph.nn.curvature import Curvature
from convexgraph.nn.geometry import Kernel, PositionCode, gaussian, squared_distances
from convexgraph.nn.graphs import AnyGraph, DenseGraph, aggregate
from convexgraph.nn.icnn import FICNN, PICNN
from convexgraph.nn.layout_graph import layout_graph
from convexgraph.nn.learned import Learned
from convexgraph.nn.operators import joined
from convexgraph.nn.reuse import reused
from convexgraph.nn.rollout import Rollout
from convexgraph.nn.signals import Signal

MAX_NODES = 4000


class ICGRNN(Learned):
    """Predicts readings from future controls. Convex in those; free in positions and history.

    Each sensor holds a state h. With p for positions:

        h₀   = encoder(past readings, past controls, p)
        hₖ₊₁ = PICNN(hₖ, PICGAT(hₖ | p), PICGCN(uₖ | p) | p)
        xₖ₊₁ = FICNN(hₖ₊₁)

    Messages from actuators are summed, so that sources superpose; messages from sensors are
    averaged, since adding a sensor does not change the plant. One model thus serves any number of
    both. Inputs and outputs are in physical units.

    Args:
        width: the channels of h and of each hidden layer on the convex path.
        window: the steps of history that the encoder reads.
        update_layers: the layers of the PICNN.
        decoder_layers: the layers of the FICNN.
        rank: the features of a position.
        waves: the Fourier waves along each axis from which those are made.
        slope: the PReLU slope to start from. Near 1, training starts from an almost linear plant.
        concave: make the mirror image -F(-u), for a plant whose losses grow with its readings.
        smooth: use PReLU's smooth form, so that the model has second derivatives.
        source_width: if not 0, each control first passes a FICNN with this many hidden units, for
            actuators whose effect is not linear. The PICGCN's edge weights are then non-negative.
        constraint: how weights are kept non-negative; see `constrain`. `"none"` gives a GRNN: the
            same network from the same start, whose curvature is unknown.
        sparse: pass messages along the edges of a sparse `Layout`, and not between all pairs. A
            model takes only the kind of layout that it was built for.
    """

    def __init__(
        self,
        *,
        width: int = 8,
        window: int = 4,
        update_layers: int = 3,
        decoder_layers: int = 4,
        rank: int = 128,
        waves: int = 32,
        slope: float = 0.9,
        concave: bool = False,
        smooth: bool = False,
        source_width: int = 0,
        constraint: Constraint = "abs",
        sparse: bool = False,
    ) -> None:
        super().__init__(window)
        self._config: dict[str, Any] = {
            "width": width,
            "window": window,
            "update_layers": update_layers,
            "decoder_layers": decoder_layers,
            "rank": rank,
            "waves": waves,
        }
        for name, value in self._config.items():
            check_count(name, value)
            self._config[name] = int(value)
        check_count("source_width", source_width, least=0)
        self._config |= {
            "concave": bool(concave),
            "smooth": bool(smooth),
            "source_width": int(source_width),
            "sparse": bool(sparse),
        }
        self.code = PositionCode(rank, waves)
        self.context = Linear(rank, width)
        self.kernel = Kernel(rank, width)
        self.log_radius = nn.Parameter(torch.tensor(-1.0))
        self.encoder = _Encoder(width, window)
        plain: dict[str, Any] = {"slope": None, "unit_scale": False}
        self.gcn = PICGCN(
            1, width, heads=width, normalize=False, monotone=source_width > 0, **plain
        )
        self.gat = PICGAT(width, width, width, monotone=True, **plain)
        hidden = [width] * (update_layers - 1)
        shared: dict[str, Any] = plain | {"monotone": True, "slope": slope, "smooth": smooth}
        self.update = PICNN(3 * width, hidden, width, width, **shared)
        self.decoder = FICNN(width, [width] * (decoder_layers - 1), 1, **shared)
        self.source = None
        if source_width:
            self.source = FICNN(1, [source_width], 1, smooth=smooth, unit_scale=False)
        self._start_as_filter_bank(width)
        self._layers = [layer for layer in self.modules() if isinstance(layer, ConvexLinear)]
        constrain(self, constraint)

    @property
    def config(self) -> dict[str, Any]:
        """The arguments that rebuild this model's structure."""
        constraint, *others = {layer.constraint for layer in self._layers}
        if others:
            raise ValueError("the model's layers differ in their constraint: constrain all of it")
        return self._config | {"constraint": constraint}

    @property
    def curvature(self) -> Curvature:
        if any(layer.constraint == "none" for layer in self._layers):
            return Curvature.UNKNOWN
        return Curvature.CONCAVE if self._config["concave"] else Curvature.CONVEX

    def condition(
        self,
        layout: Layout | None,
        past: History,
        *,
        disturbances: Any = None,
        dtype: torch.dtype | None = None,
    ) -> Rollout:
        layout, dtype = self._checked(layout, past, disturbances, dtype)
        self._check_graph(layout)
        circuits, encode = reused(self, layout, dtype, lambda: self._on(layout, dtype))
        recent = (part[..., -self.window :, :].to(dtype) for part in (past.states, past.controls))
        return Rollout(*circuits, encode(self, *recent), self.curvature)

    def _on(
        self, layout: Layout, dtype: torch.dtype
    ) -> tuple[tuple[Circuit, Circuit, Circuit], Any]:
        """What the layout decides: the circuits, and the map from a model and a history to h₀."""
        sensors, actuators = self._positions(layout, dtype)
        code = self.code(sensors)
        context, codes = self.context(code), (code, self.code(actuators))
        graphs = self._sparse_graphs if layout.sparse else self._dense_graphs
        kernel, edges = graphs(layout, sensors, actuators, *codes)
        concave = self._config["concave"]
        sign = -1 if concave else 1
        control_origin, control_unit = self.scales.controls(dtype)
        reading_origin, reading_unit = self.scales.readings(dtype)

        control, unit = Signal(layout.n_actuators, 1), sign * control_unit
        sent = control.dense(1 / unit.view(1, 1), -(control_origin / unit)[None])
        if self.source is not None:
            idle = self.source(unit.new_zeros(1, 1))[0]
            sent = self.source.describe(sent, dtype).dense(unit.new_ones(1, 1), -idle)
        message = self.gcn.describe(sent, dtype, kernel)
        state, drive = (Signal(message.nodes, message.channels, convex=True) for _ in range(2))
        heard = self.gat.describe(state, dtype, edges, context)
        updated = self.update.describe(state.join(heard, drive), dtype, context)
        reading = self.decoder.describe(state, dtype)
        reading = reading.dense(reading_unit.view(1, 1), sign * reading_origin[None])
        reading = self._masked(reading, layout, dtype)
        sending, signed_unit = Circuit.trace([control], sent), sign * reading_unit

        def encode(model: ICGRNN, states: Tensor, controls: Tensor) -> Tensor:
            controls = sending.run([controls.unsqueeze(-1)])[-1].squeeze(-1)
            states = (states - reading_origin) / signed_unit
            return model.encoder(states, controls, kernel, edges, context)

        return (
            Circuit.trace([control], message),
            Circuit.trace([state, drive], updated),
            Circuit.trace([state], reading.mirror(unit) if concave else reading),
        ), encode

    def _dense_graphs(
        self, layout: Layout, sensors: Tensor, actuators: Tensor, *codes: Tensor
    ) -> tuple[AnyGraph, AnyGraph]:
        """The graphs from the actuators to the sensors, and among the sensors."""
        kernel = self._signed(self.kernel(*codes, squared_distances(sensors, actuators)))
        edges = gaussian(squared_distances(sensors, sensors), self.log_radius)
        if layout.actuator_mask is not None:
            kernel = kernel * layout.actuator_mask[..., None, None, :]
        if layout.sensor_mask is not None:
            edges = edges * layout.sensor_mask.unsqueeze(-2)
        return DenseGraph(kernel), DenseGraph(edges.unsqueeze(-2))

    def _sparse_graphs(
        self, layout: Layout, sensors: Tensor, actuators: Tensor, *codes: Tensor
    ) -> tuple[AnyGraph, AnyGraph]:
        inward = layout_graph(layout, "actuators", "sensors", sensors.dtype)
        among = layout_graph(layout, "sensors", "sensors", sensors.dtype)
        far, near = (
            torch.sub(*graph.at_ends(senders, sensors)).square().sum(-1, keepdim=True)
            for graph, senders in ((inward, actuators), (among, sensors))
        )
        source, target = inward.at_ends(codes[1], codes[0])
        kernel = self._signed(self.kernel.along(source, target, far))
        return inward.scaled(kernel), among.scaled(gaussian(near, self.log_radius))

    def _signed(self, kernel: Tensor) -> Tensor:
        return kernel if self.source is None else 4 * kernel.square()

    def _check_graph(self, layout: Layout) -> None:
        if layout.sparse and not self._config["sparse"]:
            raise ValueError(
                "the layout is sparse, but the model was built for all pairs, and would miss the "
                "effects of far nodes: fit an ICGRNN(sparse=True), or pass a plain Layout"
            )
        if self._config["sparse"] and not layout.sparse:
            raise ValueError("the model is sparse: give the Layout neighbours, a radius or edges")
        if not layout.sparse and (nodes := max(layout.n_sensors, layout.n_actuators)) > MAX_NODES:
            raise ValueError(
                f"layout has {nodes} nodes of one kind, and the model's complete graph takes "
                f"at most {MAX_NODES}: use a sparse layout and model"
            )

    @torch.no_grad()
    def _start_as_filter_bank(self, width: int) -> None:
        """Start each channel as a stable first-order filter of its drive, at its own rate."""
        last = self.update.get_submodule(f"layers.{len(self.update.layers) - 1}")
        for parameter in last.parameters():
            parameter.mul_(0.05)
        own, _, drive = last.get_parameter("weight")[:, -3 * width :].chunk(3, dim=1)
        own.diagonal().copy_(torch.linspace(0.05, 0.85, width))
        drive.diagonal().fill_(1.0)


class _Encoder(nn.Module):
    """h₀ from a sensor's own past, its neighbours' and the actuators': linear, plus a small MLP."""

    def __init__(self, width: int, window: int) -> None:
        super().__init__()
        features = window * (2 + width) + width
        self.linear = Linear(features, width)
        self.mlp = nn.Sequential(Linear(features, 2 * width), nn.SiLU(), Linear(2 * width, width))

    def forward(
        self, states: Tensor, controls: Tensor, kernel: AnyGraph, edges: AnyGraph, context: Tensor
    ) -> Tensor:
        around = aggregate(edges, Signal.of(states.mT), states.dtype, "mean").value
        driven = kernel.send(Signal.of(controls.mT)).value
        features = joined([states.mT, around, driven, context])
        return self.linear(features) + 0.1 * self.mlp(features)
