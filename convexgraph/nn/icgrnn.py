"""The partially input-convex graph recurrent network: a learned model of a networked plant."""

from typing import Any

import torch
from torch import Tensor, nn

from convexgraph.checks import check_count, check_devices
from convexgraph.data import History, Layout, check_history, common_dtype
from convexgraph.nn.blocks import Constraint, ConvexLinear, Linear, constrain
from convexgraph.nn.circuit import Circuit
from convexgraph.nn.curvature import Curvature
from convexgraph.nn.geometry import Kernel, PositionCode, gaussian, squared_distances
from convexgraph.nn.graph import PICGAT, PICGCN
from convexgraph.nn.icnn import FICNN, PICNN
from convexgraph.nn.model import Model
from convexgraph.nn.rollout import Rollout
from convexgraph.nn.scales import Scales
from convexgraph.nn.signals import Signal

MAX_NODES = 4000


class ICGRNN(Model):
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
    ) -> None:
        super().__init__()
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
        }
        self.window = window
        self.scales = Scales()
        self.code = PositionCode(rank, waves)
        self.context = Linear(rank, width)
        self.kernel = Kernel(rank, width)
        self.log_radius = nn.Parameter(torch.tensor(-1.0))
        self.encoder = _Encoder(width, window)
        self.gcn = PICGCN(
            1, width, heads=width, normalize=False, monotone=source_width > 0, slope=None
        )
        self.gat = PICGAT(width, width, width, monotone=True, slope=None)
        hidden = [width] * (update_layers - 1)
        shared: dict[str, Any] = {"monotone": True, "slope": slope, "smooth": smooth}
        self.update = PICNN(3 * width, hidden, width, width, **shared)
        self.decoder = FICNN(width, [width] * (decoder_layers - 1), 1, **shared)
        self.source = FICNN(1, [source_width], 1, smooth=smooth) if source_width else None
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

    @property
    def control_range(self) -> Tensor:
        return self.scales.control_range

    @property
    def position_range(self) -> tuple[Tensor, Tensor]:
        """Two corners of the square that the model was trained on, less a thousandth."""
        centre, half_width = self.scales.region[:2], 0.999 * self.scales.region[2]
        return centre - half_width, centre + half_width

    def condition(
        self, layout: Layout | None, past: History, *, dtype: torch.dtype | None = None
    ) -> Rollout:
        if layout is None:
            raise TypeError("layout must be a Layout, not None: this model reads positions")
        check_history(layout, past)
        check_devices({"the layout": layout.sensors, "the model": self.log_radius})
        if (nodes := max(layout.n_sensors, layout.n_actuators)) > MAX_NODES:
            raise ValueError(
                f"layout has {nodes} nodes of one kind, and the model's complete graph takes "
                f"at most {MAX_NODES}: split the plant"
            )
        if past.steps < self.window:
            raise ValueError(
                f"history has {past.steps} steps but the model reads {self.window}: pass more"
            )
        dtype = dtype or common_dtype(*(layout.tensors() | past.tensors()).values())
        sensors, actuators = (
            self.scales.positions(name, positions.to(dtype))
            for name, positions in layout.tensors().items()
        )
        code = self.code(sensors)
        context = self.context(code)
        kernel = self.kernel(code, self.code(actuators), squared_distances(sensors, actuators))
        edges = gaussian(squared_distances(sensors, sensors), self.log_radius)
        if self.source is not None:
            kernel = 4 * kernel.square()
        if layout.actuator_mask is not None:
            kernel = kernel * layout.actuator_mask[..., None, None, :]
        if layout.sensor_mask is not None:
            edges = edges * layout.sensor_mask.unsqueeze(-2)
        concave = self._config["concave"]
        sign = -1 if concave else 1
        control_origin, control_unit = self.scales.controls(dtype)
        reading_origin, reading_unit = self.scales.readings(dtype)

        control, unit = Signal(layout.n_actuators, 1), sign * control_unit
        sent = control.dense(1 / unit.view(1, 1), -(control_origin / unit)[None])
        states = sign * (past.states[..., -self.window :, :].to(dtype) - reading_origin)
        controls = (past.controls[..., -self.window :, :].to(dtype) - control_origin) / unit
        if self.source is not None:
            idle = self.source(unit.new_zeros(1, 1))[0]
            sent = self.source.describe(sent, dtype).dense(unit.new_ones(1, 1), -idle)
            controls = self.source(controls.unsqueeze(-1)).squeeze(-1) - idle
        message = self.gcn.describe(sent, dtype, kernel)
        state, drive = (Signal(message.nodes, message.channels, convex=True) for _ in range(2))
        heard = self.gat.describe(state, dtype, edges, context)
        updated = self.update.describe(state.join(heard, drive), dtype, context)
        reading = self.decoder.describe(state, dtype)
        reading = reading.dense(reading_unit.view(1, 1), sign * reading_origin[None])
        if layout.sensor_mask is not None:
            reading = reading.mix(layout.sensor_mask.to(dtype).diag_embed().unsqueeze(-2))
        return Rollout(
            Circuit.trace([control], message),
            Circuit.trace([state, drive], updated),
            Circuit.trace([state], reading.mirror(unit) if concave else reading),
            self.encoder(states / reading_unit, controls, kernel, edges, context),
            self.curvature,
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
        self, states: Tensor, controls: Tensor, kernel: Tensor, edges: Tensor, context: Tensor
    ) -> Tensor:
        around = edges @ states.mT / edges.sum(-1, keepdim=True)
        driven = torch.einsum("...ths,...ks->...thk", kernel, controls).flatten(-2)
        parts = (states.mT, around, driven, context)
        batch = torch.broadcast_tensors(*(part[..., 0] for part in parts))[0].shape
        features = torch.cat([part.expand(*batch, -1) for part in parts], dim=-1)
        return self.linear(features) + 0.1 * self.mlp(features)
