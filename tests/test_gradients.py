"""Both gradient paths against central differences of the whole solve, and against each other."""

import copy

import pytest
import torch

import convexgraph as cg
from benchmarks.curved import curved_model, units_on_kinks
from convexgraph.problems import cone
from tests.helpers import (
    COSTS,
    DOUBLE,
    curved_case,
    directional_derivatives,
    heat_case,
    heat_model,
    normal,
    relative,
)

both_paths = pytest.mark.parametrize("gradient", ["cone", "kkt"])


def losses(plan):
    on_controls, on_states = normal(*plan.controls.shape), normal(*plan.states.shape, seed=1)
    return plan.cost.sum(), (plan.controls * on_controls).sum(), (plan.states * on_states).sum()


def groups(model, layout, past, reference):
    positions, history = [layout.sensors, layout.actuators], [past.states, past.controls]
    return [positions, history, [reference], list(model.parameters())]


def assert_matches_differences(function, tensors, step=1e-7, rtol=1e-5):
    analytic, numeric = directional_derivatives(lambda: losses(function()), tensors, step)
    torch.testing.assert_close(analytic, numeric, rtol=rtol, atol=1e-7)


@both_paths
@pytest.mark.parametrize("name", COSTS)
def test_gradients_hold_at_kinks_hinges_and_bounds(gradient, name):
    kinks = hinges = bounds = 0
    for seed in range(12):
        model = curved_model(seed)
        case = curved_case(model, seed, offset=0.5 if name == "shortfall" else -(seed % 3) / 2)
        mpc = cg.MPCLayer(model, COSTS[name](), horizon=4, bounds=(-0.4, 1.0), gradient=gradient)
        for tensors in groups(model, *case):
            assert_matches_differences(lambda: mpc(*case), tensors)  # noqa: B023
        plan = mpc(*case)
        kinks += units_on_kinks(model, *case[:2], plan.controls)
        hinges += int(((plan.states - case[2]).abs() < 1e-10).sum())
        bounds += int((plan.controls == -0.4).sum())
    assert bounds >= 3
    # Raising a reading never raises a shortfall, so no kink can hold its optimum.
    assert kinks >= 3 or name == "shortfall"
    assert hinges >= 3 or name == "tracking"


@pytest.mark.parametrize("goal", ["Tracking", "Shortfall"])
def test_both_paths_and_differences_agree_at_full_size(goal):
    model = copy.deepcopy(heat_model()).double()
    layout, past, reference = heat_case(3, 50, 50, 10)
    tracking = goal == "Tracking"
    case = (layout, past, reference if tracking else torch.full_like(reference, 0.2))
    cost = cg.Tracking() + cg.Effort(2.5e-8) if tracking else cg.Shortfall() + cg.Effort(1e-3)
    by_cone, by_kkt = (cg.MPCLayer(model, cost, gradient=path) for path in ("cone", "kkt"))
    for tensors in groups(model, *case):
        assert_matches_differences(lambda: by_kkt(*case), tensors, step=1e-8, rtol=1e-4)
    plan = by_cone(*case)
    assert (plan.duals.lower + plan.duals.upper > 0).sum() > 200 or not tracking
    tensors = [tensor for group in groups(model, *case) for tensor in group]
    found, expected = (torch.autograd.grad(losses(p)[1], tensors) for p in (plan, by_kkt(*case)))
    assert max(relative(a, b) for a, b in zip(found, expected, strict=True) if b.any()) < 1e-6


@both_paths
@pytest.mark.parametrize("solver", ["newton", "cone"])
def test_weights_targets_and_bounds_in_the_call_have_gradients(gradient, solver):
    model = curved_model(3)
    layout, past, reference = curved_case(model, 3, batch=(2,), offset=0.3)
    tracking, shortfall, effort = (0.1 + torch.rand(s, dtype=DOUBLE) for s in [(6,), (4, 1), ()])
    floor, target = reference[0] + 0.01, 0.1 * normal(3)
    lower, upper = -0.3 * torch.rand(2, 4, 3, dtype=DOUBLE), torch.tensor(0.05, dtype=DOUBLE)
    mpc = cg.MPCLayer(model, horizon=4, solver=solver, gradient=gradient)

    def plan():
        cost = cg.Tracking(tracking) + cg.Shortfall(shortfall / 10, reference=floor)
        cost = cost + cg.Effort(effort / 20, target)
        return mpc(layout, past, reference, cost=cost, bounds=(lower, upper))

    assert plan().duals.lower.any()
    assert plan().duals.upper.any()
    for tensor in (tracking, shortfall, effort, floor, target, lower, upper):
        assert_matches_differences(plan, [tensor], step=1e-5, rtol=1e-4)


def test_duals_are_the_costs_derivatives_in_the_bounds():
    lower, upper = (torch.full((4, 3), v, dtype=DOUBLE, requires_grad=True) for v in (12.0, 18.0))
    plan = cg.MPCLayer(heat_model(), cg.Tracking(), horizon=4)(*heat_case(0), bounds=(lower, upper))
    plan.cost.backward()
    assert lower.grad.max() > 0 > upper.grad.min()
    torch.testing.assert_close(plan.duals.lower, lower.grad, atol=0, rtol=1e-9)
    torch.testing.assert_close(plan.duals.upper, -upper.grad, atol=0, rtol=1e-9)


@both_paths
def test_gradients_add_and_scale_on_one_retained_graph(gradient):
    model = curved_model(1)
    layout, past, reference = curved_case(model, 1)
    mpc = cg.MPCLayer(model, COSTS["mixed"](), horizon=4, gradient=gradient)
    parts = losses(mpc(layout, past, reference.requires_grad_()))

    def grad(loss):
        return torch.autograd.grad(loss, reference, retain_graph=True)[0]

    assert relative(grad(sum(parts)), sum(grad(part) for part in parts)) < 1e-9
    assert relative(1e10 * grad(1e-10 * parts[1]), grad(parts[1])) < 1e-9


@both_paths
def test_a_shared_argument_gets_the_sum_of_the_rows_gradients(gradient):
    model = curved_model(2)
    layout, past, reference = curved_case(model, 2)
    references = reference + 0.1 * normal(5, 4, 6)
    mpc = cg.MPCLayer(model, COSTS["mixed"](), horizon=4, gradient=gradient)
    positions = layout.actuators.requires_grad_()
    (together,) = torch.autograd.grad(mpc(layout, past, references).controls.sum(), positions)
    apart = sum(mpc(layout, past, part).controls.sum() for part in references.split([1, 3, 1]))
    assert relative(together, torch.autograd.grad(apart, positions)[0]) < 1e-8


@both_paths
def test_saturated_controls_have_a_zero_gradient(gradient):
    layout, past, _ = heat_case(0)
    reference = torch.tensor(100.0, dtype=DOUBLE, requires_grad=True)
    mpc = cg.MPCLayer(heat_model(), cg.Shortfall(), horizon=4, gradient=gradient)
    plan = mpc(layout, past, reference)
    plan.controls.sum().backward()
    assert (plan.controls == 50).all()
    assert reference.grad.abs() < 1e-9


@both_paths
def test_twin_nodes_and_fixed_controls_keep_their_gradients(gradient):
    sensors = torch.tensor([[0.11, 0.02], [0.11, 0.02], [-0.23, 0.14]], dtype=DOUBLE)
    twins = cg.Layout(sensors, sensors + 0.03)
    past, level = cg.History.rest(twins), torch.tensor(0.2, dtype=DOUBLE)
    fixed = torch.tensor(20.0, dtype=DOUBLE)
    mpc = cg.MPCLayer(heat_model(), cg.Shortfall() + cg.Effort(1e-6), horizon=4, gradient=gradient)

    def plan():
        lower, upper = (torch.stack([fixed * 0 + end] * 2 + [fixed]) for end in (0, 500))
        return mpc(twins, past, level, bounds=(lower, upper))

    assert ((plan().states[:, :2] - level).abs() < 1e-10).all(1).any()
    assert_matches_differences(plan, [level, fixed], step=1e-6, rtol=1e-4)


@both_paths
def test_controls_that_are_not_unique_have_no_gradient_but_their_cost_has(gradient):
    layout, past, _ = heat_case(0, sensors=2, actuators=8)
    reference = heat_model()(layout, past, torch.full((4, 8), 20.0)).requires_grad_()
    cost = cg.Tracking() + cg.Tracking(reference=reference.detach() + 1e-4)
    plan = cg.MPCLayer(heat_model(), cost, horizon=4, gradient=gradient)(layout, past, reference)
    with pytest.raises(cg.SolveError, match="not unique"):
        torch.autograd.grad(plan.controls.sum(), reference, retain_graph=True)
    # The readings end halfway between the two references.
    (of_cost,) = torch.autograd.grad(plan.cost, reference, retain_graph=True)
    (of_states,) = torch.autograd.grad(plan.states.sum(), reference)
    torch.testing.assert_close(of_cost, torch.full_like(reference, -1e-4))
    torch.testing.assert_close(of_states, torch.full_like(reference, 0.5))


def test_a_shortfall_that_is_met_for_free_has_a_zero_gradient():
    for seed in range(8):
        model = curved_model(seed)
        layout, past, reference = curved_case(model, seed, offset=-0.5)
        plan = cg.MPCLayer(model, cg.Shortfall(), horizon=4)(
            layout, past, reference.requires_grad_()
        )
        plan.cost.backward()
        assert plan.cost < 1e-10
        assert not reference.grad.any()


def test_a_failed_row_is_named_or_masked():
    layout, past, reference = heat_case(0)
    references = reference.repeat(4, 1, 1)
    references[2] = 1e200
    cost, positions = cg.Tracking() + cg.Effort(1e-7), layout.actuators.requires_grad_()
    with pytest.raises(cg.SolveError, match="batch row 2 ended as NUMERICAL_ERROR"):
        cg.MPCLayer(heat_model(), cost, horizon=4)(layout, past, references)
    mpc = cg.MPCLayer(heat_model(), cost, horizon=4, on_failure="mask")
    plan = mpc(layout, past, references)
    assert plan.ok.tolist() == [True, True, False, True]
    (found,) = torch.autograd.grad(plan.controls.sum(), positions)
    (one,) = torch.autograd.grad(mpc(layout, past, reference).controls.sum(), positions)
    assert relative(found, 3 * one) < 1e-8


def test_gradients_that_would_be_wrong_are_refused():
    layout, past, reference = heat_case(0)
    cost = cg.Tracking() + cg.Effort(1e-7)
    reference.requires_grad_()
    rough = cg.MPCLayer(heat_model(), cost, horizon=4, solver=cg.Adam(3))(layout, past, reference)
    with pytest.raises(cg.SolveError, match="needs a true optimum"):
        rough.cost.backward()
    plan = cg.MPCLayer(heat_model(), cost, horizon=4)(layout, past, reference)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(plan.cost, reference, create_graph=True)


def test_a_cone_layer_that_stops_early_is_noticed(monkeypatch):
    def capped(batch, size, rows, hinges):
        settings = {"solver": "active_set", "max_iter": 2}
        problem = cone.cone_problem(size, rows, hinges)
        return cone.CvxpyLayer(*problem, solver="MOREAU", solver_args=settings)

    monkeypatch.setattr(cone, "_cached", capped)
    layout, past, reference = heat_case(0, 10, 10, 4)
    mpc = cg.MPCLayer(heat_model(), cg.Tracking() + cg.Effort(1e-8), horizon=4)
    with pytest.raises(cg.SolveError, match="misses its own equations"):
        mpc(layout, past, reference.requires_grad_()).controls.sum().backward()
