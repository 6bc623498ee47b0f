from functools import partial
from itertools import product

import cvxpy as cp
import pytest
import torch

import convexgraph as cg
from benchmarks.common import frozen_model
from benchmarks.curved import KINDS, curved_model
from convexgraph.nn.expressions import epigraph
from convexgraph.nn.pieces import Piece
from convexgraph.nn.units import Units
from convexgraph.training.recipes import RECIPES
from tests.helpers import DOUBLE, curved_case, generator, heat_case, heat_model, normal

every_kind = pytest.mark.parametrize("kind", [*KINDS, {"smooth": True, "source_width": 3}], ids=str)
every_model = pytest.mark.parametrize("name", ["heat", "joule", "radiating"])


def sign(model):
    return -1 if model.curvature is cg.nn.Curvature.CONCAVE else 1


@every_kind
@pytest.mark.parametrize("seed", range(3))
def test_readings_bend_the_way_that_the_model_says(seed, kind):
    model = curved_model(seed, **kind)
    assert sign(model) == (-1 if "concave" in kind else 1)
    rollout = model.condition(*curved_case(model, seed)[:2])
    a, b = normal(2, 300, 6, 3, seed=seed)
    gap = sign(model) * ((rollout(a) + rollout(b)) / 2 - rollout((a + b) / 2))
    assert gap.min() > -1e-10
    assert gap.max() > 1e-2


@every_model
def test_the_shipped_models_do_so_far_outside_their_range_too(name):
    model = frozen_model(name)
    rollout = model.condition(*heat_case(0, 20, 20)[:2])
    a, b = 500 * normal(2, 100, 10, 20)
    assert (sign(model) * ((rollout(a) + rollout(b)) / 2 - rollout((a + b) / 2))).min() > -1e-9


def test_the_order_of_sensors_and_actuators_does_not_matter():
    model = curved_model(0)
    layout, past, _ = curved_case(model, 0)
    controls, s, a = normal(4, 3), torch.randperm(6), torch.tensor([2, 0, 1])
    shuffled = model(
        cg.Layout(layout.sensors[s], layout.actuators[a]),
        cg.History(past.states[:, s], past.controls[:, a]),
        controls[:, a],
    )
    torch.testing.assert_close(shuffled, model(layout, past, controls)[:, s])


@pytest.mark.parametrize("steady", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_jacobian_adjoint_and_unit_rows_match_autograd(seed, steady):
    model = curved_model(seed).requires_grad_(False)
    units = Units(model.condition(*curved_case(model, seed, batch=(2,))[:2]), steps=4)
    controls = normal(2, 12, seed=seed)
    inputs = units.evaluate(controls)[1]
    piece = Piece(units, inputs > 0, inputs)
    assert not piece.is_steady
    piece = Piece(units, piece.steady(), inputs) if steady else piece
    function = partial(units.evaluate, sides=piece.sides if steady else None)
    jacobians = torch.autograd.functional.jacobian(
        lambda u: tuple(part.sum(0) for part in function(u)), controls, vectorize=True
    )
    of_readings, of_inputs = (jacobian.transpose(0, 1) for jacobian in jacobians)
    torch.testing.assert_close(piece.jacobian(), of_readings)
    cotangent = normal(2, 24)
    torch.testing.assert_close(piece.pull(cotangent), (cotangent[:, None] @ of_readings)[:, 0])
    chosen = torch.randint(units.count, (2, 70))
    torch.testing.assert_close(piece.unit_rows(chosen), of_inputs[[[0], [1]], chosen])


@every_kind
def test_the_hessian_matches_autograd(kind):
    model = curved_model(0, **kind).requires_grad_(False)
    units = Units(model.condition(*curved_case(model, 0)[:2]), steps=4)
    controls, on_readings = normal(1, 12), normal(1, 24, seed=1)
    inputs, on_inputs = units.evaluate(controls)[1], normal(1, units.count, seed=2)

    def weighted(u):
        readings, inputs = units.evaluate(u)
        return (on_readings * readings).sum() + (on_inputs * inputs).sum()

    expected = torch.autograd.functional.hessian(weighted, controls, vectorize=True).view(1, 12, 12)
    found = Piece(units, inputs > 0, inputs).derivatives(on_readings, on_inputs)[1]
    assert (found is None) == ("smooth" not in kind)
    torch.testing.assert_close(0 * expected if found is None else found, expected)


@every_kind
def test_the_tight_epigraph_is_the_torch_rollout(kind):
    model = curved_model(1, **kind)
    rollout = model.condition(*curved_case(model, 1)[:2])
    controls = normal(4, 3)
    readings, constraints = epigraph(rollout, cp.Constant(controls.numpy()))
    cp.Problem(cp.Minimize(sign(model) * cp.sum(readings)), constraints).solve(cp.CLARABEL)
    found = torch.from_numpy(readings.value)
    torch.testing.assert_close(found, rollout(controls).detach(), atol=1e-5, rtol=0)


def test_batches_broadcast_and_dtypes_follow_the_inputs():
    layout, past, _ = heat_case(0, batch=(3,))
    model, controls = heat_model(), 50 * torch.rand(2, 1, 5, 3, dtype=DOUBLE)
    whole = model(layout, past, controls)
    row = cg.Layout(layout.sensors[1].float(), layout.actuators[1].float())
    before = cg.History(past.states[1].float(), past.controls[1].float())
    alone = model(row, before, controls[0, 0].float())
    assert (whole.shape, whole.dtype, alone.dtype) == ((2, 3, 5, 6), DOUBLE, torch.float32)
    torch.testing.assert_close(alone, whole[0, 1].float(), atol=1e-4, rtol=0)
    assert model(row, before, controls).dtype == DOUBLE


@every_model
def test_the_shipped_models_predict_unseen_layouts(name):
    found = []
    for signal, size in product(cg.plants.SIGNALS, [(20, 80), (80, 20), (50, 50)]):
        draw = generator(123)
        layout = cg.Layout.random(*size, batch=(3,), generator=draw)
        controls = cg.plants.excite(3, 124, size[1], (0, 50), signal=signal, generator=draw)
        states = RECIPES[name].plant(layout).rollout(controls)
        past = cg.History(states[:, :24], controls[:, :24])
        errors = frozen_model(name)(layout, past, controls[:, 24:]) - states[:, 24:]
        found.append(
            [part.square().mean().sqrt() / states.std() for part in (errors[:, :10], errors)]
        )
    near, far = torch.tensor(found).T
    assert near.square().mean().sqrt() < 0.03
    assert near.max() < (0.02 if name == "heat" else 0.04)
    assert far.max() < (0.04 if name == "heat" else 0.06)
