"""Seeded models and problems. The heat model is almost affine, so most tests use a curved one."""

from functools import cache

import torch

import convexgraph as cg

DOUBLE = torch.float64
COSTS = {
    "tracking": lambda: cg.Tracking() + cg.Effort(1e-3),
    "shortfall": lambda: cg.Shortfall() + cg.Effort(0.05),
    "mixed": lambda: cg.Tracking() + cg.Shortfall(0.3) + cg.Effort(1e-2, target=0.3),
}


def generator(seed):
    return torch.Generator().manual_seed(seed)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=generator(seed), dtype=DOUBLE)


def relative(found, expected):
    return float((found - expected).detach().norm() / expected.detach().norm())


@cache
def heat_model():
    return cg.pretrained("heat").requires_grad_(False)


@torch.no_grad()
def curved_model(seed, **kind):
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
    layout = cg.Layout.random(8, 4, dtype=DOUBLE)
    past = cg.History(torch.rand(4, 8) - 0.5, torch.rand(4, 4))
    controls = 2 * torch.rand(16, 5, 4, dtype=DOUBLE) - 1
    for stage, network in ((1, model.update), (2, model.decoder)):
        for depth in range(len(network.activations)):
            rollout = model.condition(layout, past)
            _, cell, decoder = rollout.run(controls)
            source = rollout.circuits[stage].activations[depth][2]
            inputs = torch.stack([values[source] for values in (cell if stage == 1 else [decoder])])
            network.layers[depth].bias -= inputs.flatten(0, -2).median(0).values
    return model


@torch.no_grad()
def curved_case(model, seed, sensors=6, actuators=3, horizon=4, batch=(), offset=0.0):
    """A layout, a history, and a reference `offset` standard deviations above a reachable one."""
    draw = {"generator": generator(seed), "dtype": DOUBLE}
    layout = cg.Layout.random(sensors, actuators, batch=batch, **draw)
    states = torch.rand(*batch, 4, sensors, **draw) - 0.5
    past = cg.History(states, torch.rand(*batch, 4, actuators, **draw))
    reached = model(layout, past, 1.6 * torch.rand(*batch, horizon, actuators, **draw) - 0.8)
    noise = 0.5 * torch.rand(reached.shape, **draw) - 0.25
    return layout, past, reached + reached.std() * (noise + offset)


def heat_case(seed, sensors=6, actuators=3, horizon=4, batch=()):
    """History and reference from the plant, with each sensor's reference scaled at random."""
    draw = {"generator": generator(seed), "dtype": DOUBLE}
    layout = cg.Layout.random(sensors, actuators, batch=batch, **draw)
    controls = 30 * torch.rand(*batch, 8 + horizon, actuators, **draw)
    states = cg.plants.Heat(layout).rollout(controls)
    reference = states[..., 8:, :] * (1 + 0.15 * torch.randn(*batch, 1, sensors, **draw))
    return layout, cg.History(states[..., 4:8, :], controls[..., 4:8, :]), reference


@torch.no_grad()
def units_on_kinks(model, layout, past, controls):
    """How many units have an input of zero, counted on the plain rollout."""
    rollout = model.condition(layout, past)
    _, cell, decoder = rollout.run(controls)
    inputs = [values[source] for values in cell for *_, source in rollout.cell.activations]
    inputs += [decoder[source] for *_, source in rollout.decoder.activations]
    return sum(int((z.abs() < 1e-9).sum()) for z in inputs)


def directional_derivatives(function, tensors, step=1e-6, seed=0):
    """Autograd's and central differences' derivative of each output along one random direction."""
    directions = [normal(*t.shape, seed=seed + index) for index, t in enumerate(tensors)]
    for tensor in tensors:
        tensor.requires_grad_()
    analytic = []
    for output in function():
        gradients = torch.autograd.grad(output, tensors, retain_graph=True)
        analytic.append(sum((g * d).sum() for g, d in zip(gradients, directions, strict=True)))
    origins, ends = [tensor.detach().clone() for tensor in tensors], []
    with torch.no_grad():
        for move in (step, -step, 0.0):
            for tensor, origin, direction in zip(tensors, origins, directions, strict=True):
                tensor.copy_(origin + move * direction)
            if move:
                ends.append(torch.stack(list(function())))
    return torch.stack(analytic), (ends[0] - ends[1]) / (2 * step)
