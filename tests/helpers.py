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
