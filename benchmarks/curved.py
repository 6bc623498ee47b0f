"""Random networks that bend far more than the trained ones."""

from typing import Any

import torch
from torch import Tensor

import convexgraph as cg

KINDS = ({}, {"concave": True}, {"smooth": True}, {"smooth": True, "concave": True})


@torch.no_grad()
def curved_model(seed: int, **kind: Any) -> cg.ICGRNN:
    """Random weights for controls in [-1, 1], with each unit's kink in the middle of its inputs."""
    torch.manual_seed(seed)
    model = cg.ICGRNN(width=4, rank=8, waves=4, slope=0.25, **kind).double()
    model.scales.control_range.copy_(torch.tensor([-1.0, 1.0]))
    model.kernel.spectrum.normal_(0, 20)
    model.kernel.radial.weight.normal_(0, 10)
    last = model.update.layers[-1].weight
    last[:, :4].uniform_(0, 0.5)
    last[:, 4:] *= 0.2
    model.decoder.layers[-1].weight[:, 4:] *= 0.05
    layout = cg.Layout.random(8, 4, dtype=torch.float64)
    past = cg.History(torch.rand(4, 8) - 0.5, torch.rand(4, 4))
    controls = 2 * torch.rand(16, 5, 4, dtype=torch.float64) - 1
    for stage, network in ((1, model.update), (2, model.decoder)):
        for depth in range(len(network.activations)):
            rollout = model.condition(layout, past)
            _, cell, decoder = rollout.run(controls)
            source = rollout.circuits[stage].activations[depth][2]
            inputs = torch.stack([values[source] for values in (cell if stage == 1 else [decoder])])
            network.layers[depth].bias -= inputs.flatten(0, -2).median(0).values
    return model


@torch.no_grad()
def units_on_kinks(model: cg.ICGRNN, layout: cg.Layout, past: cg.History, controls: Tensor) -> int:
    """How many PReLU units have an input of zero, counted on the plain rollout."""
    rollout = model.condition(layout, past)
    _, cell, decoder = rollout.run(controls)
    inputs = [values[source] for values in cell for *_, source in rollout.cell.activations]
    inputs += [decoder[source] for *_, source in rollout.decoder.activations]
    return 0 if model.config["smooth"] else sum(int((z.abs() < 1e-9).sum()) for z in inputs)
