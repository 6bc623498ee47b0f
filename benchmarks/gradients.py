"""The two gradient paths against each other and against central differences, at default settings.

Cone against KKT compares whole gradients. Differences are taken along one random direction in each
group of inputs. It is relative to each entry, so that no weight crosses the kink of its |ω|. The
step is the longest of a few at which both ends agree on every bound, hinge and unit.
"""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

import convexgraph as cg
from benchmarks.common import EFFORT, MODELS, Case, draw_case, frozen_model, print_table
from convexgraph.nn.units import Units

LAYOUTS = 5
SIZES = [(6, 3, 4), (50, 50, 10)]
STEPS = (1e-6, 1e-7, 1e-8)


def report(seed: int) -> None:
    print(
        f"\nWorst relative error over {LAYOUTS} layouts and positions, history, reference, weights"
    )
    header = ["Model", "Size", "Cost", "Gradient of", "Cone against KKT"]
    print_table([*header, "Cone against differences", "KKT against differences"], _rows(seed))


def _rows(seed: int) -> Iterator[list[str]]:
    for name in MODELS:
        model = copy.deepcopy(frozen_model(name)).double()
        for size in SIZES:
            for goal in EFFORT:
                cases = [draw_case(goal, seed + index, *size) for index in range(LAYOUTS)]
                worst = torch.cat([_errors(model, case) for case in cases]).amax(0)
                for loss, errors in zip(("cost", "controls"), worst, strict=True):
                    yield [
                        name,
                        "x".join(map(str, size)),
                        goal,
                        loss,
                        *(f"{e:.0e}" for e in errors),
                    ]


def _errors(model: cg.ICGRNN, case: Case) -> Tensor:
    """`(groups, losses, comparisons)`."""
    generator = torch.Generator().manual_seed(0)
    projection = torch.randn(len(case.reference), case.layout.n_actuators, generator=generator)
    groups = [
        list(case.layout.tensors().values()),
        list(case.past.tensors().values()),
        [case.reference],
        list(model.parameters()),
    ]

    def losses(gradient: str = "kkt") -> tuple[Tensor, Tensor]:
        plan = case.layer(model, gradient=gradient)(*case.arguments)
        units = Units(model.condition(case.layout, case.past), len(case.reference))
        parts = [units.evaluate(plan.controls.flatten())[1], plan.controls, 50 - plan.controls]
        if case.goal == "Shortfall":
            parts.append(plan.states - case.reference)
        values = torch.cat([part.flatten() for part in parts])
        held = values.sign() * (values.abs() > 1e-11)
        return torch.stack([plan.cost, (plan.controls * projection).sum()]), held

    errors = []
    for group in groups:
        for tensor in group:
            tensor.requires_grad_()
        cone, kkt = (_jacobian(losses(path)[0], group) for path in ("cone", "kkt"))
        origin = torch.cat([tensor.detach().flatten() for tensor in group])
        direction = torch.randn(origin.shape, generator=generator).double() * origin
        with torch.no_grad():
            for step in STEPS:
                ends = []
                for move in (step, -step):
                    _assign(group, origin + move * direction)
                    ends.append(losses())
                if torch.equal(ends[0][1], ends[1][1]):
                    break
            _assign(group, origin)
        slope = (ends[0][0] - ends[1][0]) / (2 * step)
        between = _ratio((cone - kkt).norm(dim=1), kkt.norm(dim=1))
        against = [_ratio((path @ direction - slope).abs(), slope.abs()) for path in (cone, kkt)]
        errors.append(torch.stack([between, *against], dim=1))
    return torch.stack(errors)


def _ratio(error: Tensor, size: Tensor) -> Tensor:
    # Where every hinge is saturated, the reference does not move the controls, and both are 0.
    return (error / size).where(error != 0, 0.0)


def _jacobian(losses: Tensor, group: list[Tensor]) -> Tensor:
    rows = (torch.autograd.grad(loss, group, retain_graph=True) for loss in losses)
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


def _assign(group: list[Tensor], flat: Tensor) -> None:
    for tensor, part in zip(group, flat.split([t.numel() for t in group]), strict=True):
        tensor.copy_(part.view(tensor.shape))
