"""A dynamics model made of any `Recurrent` network."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from convexgraph.checks import check_count
from convexgraph.data import History, Layout
from convexgraph.nn.blocks import Linear
from convexgraph.nn.circuit import Circuit
from convexgraph.nn.containers import apply
from convexgraph.nn.curvature import Curvature
from convexgraph.nn.geometry import gaussian
from convexgraph.nn.layout_graph import layout_graph
from convexgraph.nn.learned import Learned
from convexgraph.nn.operators import joined
from convexgraph.nn.recurrent import Recurrent
from convexgraph.nn.rollout import Rollout
from convexgraph.nn.signals import Signal, curvature_of
from convexgraph.nn.topology import Topology


class GraphModel(Learned):
    """Runs `network` on one graph of all sensors and actuators, in physical units.

    Its one input is an actuator's control, and 0 at a sensor; its one output is read at the
    sensors. The first state comes from each node's own last `window` values. The conditions are:

    - `graph`: the layout's, or all pairs. An edge's weight is a learned Gaussian of its length.
    - `context`, 3 channels: the position, and 1 for an actuator or 0 for a sensor.
    - `edge_context`, 2 channels: the source's position less the target's.
    """

    def __init__(self, network: Recurrent, *, window: int = 4) -> None:
        if not isinstance(network, Recurrent) or network.inputs != 1:
            raise TypeError("network must be a Recurrent network with inputs=1")
        check_count("window", window)
        super().__init__(window)
        self.network, self.log_radius = network, nn.Parameter(torch.tensor(-0.5))
        self.encoder = Linear(window + 3, network.width)

    @property
    def config(self) -> dict[str, Any]:
        return {"network": repr(self.network), "window": self.window}

    @property
    def curvature(self) -> Curvature:
        return self.network.curvature

    def condition(
        self,
        layout: Layout | None,
        past: History,
        *,
        disturbances: Any = None,
        dtype: torch.dtype | None = None,
    ) -> Rollout:
        layout, dtype = self._checked(layout, past, disturbances, dtype)
        sensors, actuators = self._positions(layout, dtype)
        n, m, network = layout.n_sensors, layout.n_actuators, self.network
        marked = (functional.pad(sensors, (0, 1)), functional.pad(actuators, (0, 1), value=1))
        context = joined([part.mT for part in marked]).mT
        graph = layout_graph(layout, "all", "all", dtype)
        spans = torch.sub(*graph.at_ends(context[..., :2], context[..., :2]))
        graph = graph.scaled(gaussian(spans.square().sum(-1, keepdim=True), self.log_radius))
        given = {"graph": graph, "context": context, "edge_context": spans}

        control_origin, control_unit = self.scales.controls(dtype)
        reading_origin, reading_unit = self.scales.readings(dtype)
        states, controls = (
            t[..., -self.window :, :].to(dtype) for t in (past.states, past.controls)
        )
        seen = joined(
            [(states - reading_origin) / reading_unit, (controls - control_origin) / control_unit]
        )
        nodes, control = torch.arange(n + m, device=context.device), Signal(m, 1)
        sent = control.scale(1 / control_unit[None], -(control_origin / control_unit)[None])
        sent = sent.spread(Topology.picking(nodes[n:], n + m).reversed())
        message = apply(network.drive, "the drive", sent, dtype, given)
        flags: Any = {"convex": not network.cell.affine or message.convex, "free": message.free}
        state = Signal(n + m, network.width, **flags)
        drive = Signal(n + m, message.channels, message.convex, free=message.free)
        updated = network.step(state, drive, dtype, given)
        if updated.convex and not state.convex:
            raise ValueError("the cell declares that it is affine, but it is not")
        reading = apply(network.decoder, "the decoder", state, dtype, given)
        if reading.channels != 1:
            raise ValueError(f"the decoder returns {reading.channels} channels: a reading is one")
        reading = reading.spread(Topology.picking(nodes[:n], n + m))
        reading = reading.scale(reading_unit[None], reading_origin[None])
        return Rollout(
            Circuit.trace([control], message),
            Circuit.trace([state, drive], updated),
            Circuit.trace([state], self._masked(reading, layout, dtype)),
            self.encoder(joined([seen.mT, context])),
            curvature_of(message, updated, reading),
        )
