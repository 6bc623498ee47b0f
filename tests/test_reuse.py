"""A layer reuses a model's work on a layout only while nothing that decides it has changed."""

from unittest.mock import patch

import pytest
import torch

import convexgraph as cg
from tests.helpers import heat_case


def as_attribute(model, layout):
    weight = model.context.weight.data
    del model.context.weight
    model.context.weight = 2 * weight


CHANGES = {
    "a weight": lambda model, layout: model.kernel.spectrum.data.mul_(1.1),
    "a buffer": lambda model, layout: model.scales.reading_moments.mul_(1.1),
    "a position": lambda model, layout: layout.actuators.data.mul_(0.9),
    "a hook": lambda model, layout: model.context.register_forward_hook(lambda _, x, y: y + 1),
    "a part": lambda model, layout: setattr(model.decoder.activations[-1], "smooth", True),
    "an attribute": as_attribute,
}


def setting():
    model = cg.pretrained("heat").double().requires_grad_(False)
    return model, cg.MPCLayer(model, cg.Tracking() + cg.Effort(1e-6), horizon=4), heat_case(0)


def test_a_new_history_on_the_same_layout_reuses_the_work():
    model, mpc, (layout, past, reference) = setting()
    mpc(layout, past, reference)
    later = past.advance(reference[0], past.controls[0])
    with patch.object(cg.ICGRNN, "_on", None):
        plan = mpc(layout.detached(), later, reference)
    torch.testing.assert_close(plan.states, model(layout, later, plan.controls))


@pytest.mark.parametrize("change", CHANGES)
def test_each_change_is_seen(change):
    model, mpc, (layout, past, reference) = setting()
    before = mpc(layout, past, reference)
    CHANGES[change](model, layout)
    plan = mpc(layout, past, reference)
    assert not torch.allclose(plan.controls, before.controls, rtol=1e-8)
    torch.testing.assert_close(plan.states, model(layout, past, plan.controls), rtol=1e-10, atol=0)


def test_what_comes_to_need_a_gradient_gets_one():
    model, mpc, case = setting()
    for leaf in (case[0].actuators, model.kernel.spectrum):
        mpc(*case)
        leaf.requires_grad_()
        assert torch.autograd.grad(mpc(*case).cost, leaf)[0].any()
        leaf.requires_grad_(False)
