"""The compiled reading of a rollout against its plain reading in torch."""

from dataclasses import replace

import numba
import numpy as np
import pytest
import torch

import convexgraph as cg
from benchmarks.curved import curved_model
from convexgraph import nn
from convexgraph.compiled.simd import add_product, at
from convexgraph.nn.pieces import Piece
from convexgraph.nn.response import first_response
from convexgraph.nn.tape import Tape
from convexgraph.nn.traced import traced
from convexgraph.nn.units import Units
from tests.helpers import DOUBLE, curved_case, normal

STEPS, BATCH = 3, 2


def graph_model():
    cell = nn.PICGN(8, [3], 4, context=3, edge_context=2, aggregate="max", monotone=True)
    decoder = nn.FICNN(4, [9], 1, monotone=True)
    return nn.GraphModel(nn.Recurrent(nn.ConvexLinear(1, 4), cell, decoder, inputs=1, width=4))


MODELS = {
    "PReLU": lambda: curved_model(0),
    "smooth": lambda: curved_model(1, smooth=True, concave=True, source_width=3),
    "wide": lambda: cg.ICGRNN(width=11, rank=4, waves=2, slope=0.3),
    "sparse": lambda: cg.ICGRNN(rank=4, waves=2, slope=0.3, sparse=True),
    "maximum": graph_model,
    "linear": lambda: cg.LinearModel(normal(7, 7) / 3, torch.nn.Parameter(normal(BATCH, 7, 3))),
}
every_model = pytest.mark.parametrize("name", MODELS)


def units_of(name, batch=BATCH):
    model = MODELS[name]().double()
    layout, past, _ = curved_case(curved_model(0), 0, sensors=7, batch=(batch,))
    layout = replace(layout, neighbours=2) if name == "sparse" else layout
    rollout = model.condition(layout, past)
    forcing = normal(batch, STEPS, *rollout.drive.shapes[-1]).requires_grad_()
    return Units(replace(rollout, forcing=forcing), STEPS), [forcing, *model.parameters()]


@every_model
def test_values_adjoints_and_tangents_equal_the_plain_ones(name):
    units, controls = units_of(name)[0], normal(BATCH, STEPS * 3)
    chosen = torch.randint(max(units.count, 1), (BATCH, 4 * (units.count > 0)))

    def everything():
        states, inputs = units.evaluate(controls)
        piece = Piece(units, inputs > 0, inputs)
        return [
            states,
            inputs,
            *units.evaluate(controls, torch.full_like(inputs, 0.3)),
            *piece.pull_with_caps(states, inputs),
            *piece.push(controls.flip(1), inputs=True),
            piece.unit_rows(chosen),
            piece.jacobian(),
            Piece(units, piece.steady(), inputs).jacobian(),
        ]

    plain = everything()
    with torch.no_grad():
        assert units.tape(controls) is not None
        torch.testing.assert_close(everything(), plain, rtol=1e-11, atol=1e-11)


@every_model
def test_a_gradient_has_the_same_derivatives_in_all_weights(name):
    units, weights = units_of(name)
    controls = normal(BATCH, STEPS * 3).requires_grad_()
    sides = units.evaluate(controls)[1] > 0

    def derivatives(states, inputs):
        value = states.sin().sum() + (normal(*inputs.shape) * inputs).sum()
        (slope,) = torch.autograd.grad(value, controls, create_graph=True)
        total = value + (normal(*slope.shape, seed=1) * slope).sum()
        return torch.autograd.grad(total, weights, retain_graph=True, materialize_grads=True)

    found = traced(units, controls, sides)
    assert "_Run" in found[0].grad_fn.name()
    plain = derivatives(*units.evaluate(controls, sides))
    torch.testing.assert_close(derivatives(*found), plain, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "linear"])
def test_the_first_response_is_the_jacobians_first_block(name):
    units = units_of(name, batch=1)[0]
    with torch.no_grad():
        inputs = units.evaluate(normal(1, STEPS * 3))[1]
        piece = Piece(units, inputs > 0, inputs)
        found = torch.from_numpy(first_response(piece).toarray())
        torch.testing.assert_close(found, piece.jacobian()[0, :7, :3])


def test_shapes_that_do_not_fit_never_reach_a_kernel():
    tape = Tape(units_of("PReLU")[0].rollout)
    for shape in ((BATCH + 1, STEPS * 3), (BATCH, (STEPS + 1) * 3), (BATCH, STEPS * 3 - 1)):
        with pytest.raises(ValueError, match=r"do not fit|reshape"):
            tape.run(torch.zeros(shape, dtype=DOUBLE), None)


def test_the_product_kernel_equals_numpys_at_every_shape():
    @numba.njit
    def product(c, a, down, across, b):
        (rows, n), depth = c.shape, len(b)
        add_product(at(c, 0), n, at(a, 0), down, across, at(b, 0), n, rows, depth, n)

    rng = np.random.default_rng(0)
    for rows, inner, columns in rng.integers(1, 20, (200, 3)):
        a, b, c = (rng.normal(size=s) for s in ((rows, inner), (inner, columns), (rows, columns)))
        for stored, strides in ((a, (inner, 1)), (a.T.copy(), (1, rows))):
            product(found := c.copy(), stored, *strides, b)
            np.testing.assert_allclose(found, c + a @ b, atol=1e-12)
