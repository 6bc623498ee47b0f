"""Kinds of fault that users of differentiable solvers report, on every solver and gradient."""

import copy
import gc
import io
import multiprocessing
import os
import pickle
from pathlib import Path

import pytest
import torch

import convexgraph as cg
from benchmarks.common import frozen_model
from convexgraph.problems import cone
from tests.helpers import DOUBLE, heat_case, heat_model, normal, relative

every_pair = pytest.mark.parametrize(
    "pair",
    [{"solver": s, "gradient": g} for s in ("newton", "cone") for g in ("cone", "kkt")],
    ids=lambda pair: "-".join(pair.values()),
)


def layer(pair, model="joule", cost=None, **limits):
    cost = cg.Tracking() + cg.Effort(1e-6) if cost is None else cost
    return cg.MPCLayer(frozen_model(model), cost, horizon=4, **pair, **limits)


def gradient(loss, tensor):
    return torch.autograd.grad(loss, tensor, retain_graph=True)[0]


def verdict(mpc, case, tensor):
    def loss(mpc):
        return (mpc(*case).controls * normal(4, case[0].n_actuators)).sum()

    return cg.check_gradients(mpc, loss, {"input": tensor}, show=False)["input"]


@pytest.mark.parametrize("solver", ["newton", "cone"])
@pytest.mark.parametrize("model", ["heat", "joule", "radiating"])
def test_a_heater_moves_while_others_are_saturated(solver, model):
    case, mpc = heat_case(0), layer({"solver": solver}, model, bounds=(0, 15))
    saturated = mpc(*case).controls == 15
    assert 0 < saturated.sum() < saturated.numel()
    assert verdict(mpc, case, case[0].actuators).error < 1e-6


@every_pair
def test_gradients_add_and_scale_through_chained_steps(pair):
    layout = heat_case(0)[0]
    positions = layout.actuators.requires_grad_()
    run = cg.closed_loop(layer(pair, rate=9.0), cg.plants.Joule(layout), 0.02, steps=3)
    first, second = run.controls[-1].sum(), run.states.square().sum()
    apart = gradient(first, positions), gradient(second, positions)
    assert relative(gradient(first + second, positions), sum(apart)) < 1e-9
    assert relative(1e10 * gradient(1e-10 * first, positions), apart[0]) < 1e-9


@every_pair
def test_a_jacobian_row_by_row_in_any_order_is_that_of_fresh_solves(pair):
    (layout, past, reference), mpc = heat_case(1), layer(pair, budget=40.0)
    controls = mpc(layout, past, reference.requires_grad_()).controls[0]
    fresh = [gradient(mpc(layout, past, reference).controls[0, i], reference) for i in range(3)]
    assert all(row.any() for row in fresh)
    for row in (0, 1, 2, 2, 1, 0):
        torch.testing.assert_close(gradient(controls[row], reference), fresh[row])


@every_pair
def test_a_price_that_saturates_every_heater_has_a_zero_gradient(pair):
    price = torch.tensor([-1.0, 2.0, -3.0], dtype=DOUBLE, requires_grad=True)
    plan = layer(pair, cost=cg.Price(price))(*heat_case(0))
    assert (plan.controls == torch.tensor([50, 0, 50])).all()
    assert gradient(plan.controls.sum(), price).abs().max() < 1e-12


@every_pair
def test_one_unreachable_ceiling_is_named_or_masked(pair):
    layout, past, _ = heat_case(0)
    ceiling = torch.tensor([0.05, 0.06, -1.0, 0.07], dtype=DOUBLE).view(4, 1, 1)
    positions = layout.actuators.requires_grad_()
    with pytest.raises(cg.SolveError, match="batch row 2 ended as INFEASIBLE"):
        layer(pair)(layout, past, 0.2, ceiling=ceiling)
    mpc = layer(pair, on_failure="mask")
    plan = mpc(layout, past, 0.2, ceiling=ceiling.requires_grad_())
    others = mpc(layout, past, 0.2, ceiling=ceiling[[0, 1, 3]])
    assert plan.ok.tolist() == [True, True, False, True]
    assert ((plan.controls >= 0) & (plan.controls <= 50)).all()
    losses = [p.controls.sum() + p.states.sum() + p.cost.sum() for p in (plan, others)]
    for tensor in (positions, ceiling):
        torch.testing.assert_close(*(gradient(loss, tensor) for loss in losses))
    assert (gradient(losses[0], ceiling).flatten() != 0).tolist() == plan.ok.tolist()


@pytest.mark.parametrize("solver", ["newton", "cone"])
@pytest.mark.parametrize("model", ["heat", "joule", "radiating"])
@pytest.mark.parametrize("power", [1, 2])
def test_a_start_far_above_a_heavy_soft_limit_is_solved(solver, model, power):
    layout, past, _ = heat_case(2)
    hot = cg.History(5 * past.states, past.controls)
    cost = cg.Excess(1e6, reference=hot.states[-1] / 2, power=power) + cg.Effort(1e-3, 30)
    mpc = layer({"solver": solver}, model, cost)
    plan, other = mpc(layout, hot, warm_start=50.0), mpc(layout, hot, warm_start=0.0)
    assert plan.cost > 100
    assert plan.cost.item() == pytest.approx(other.cost.item(), rel=1e-9)


@every_pair
def test_useless_isolated_and_fixed_nodes_give_finite_answers(pair):
    # The last heater reaches nothing, nothing reaches the last sensor, and two heaters are twins.
    B = torch.tensor([[1.0, 1, 0.2, 0], [0.3, 0.3, 1, 0], [0, 0, 0, 0]], dtype=DOUBLE)
    model = cg.LinearModel(0.5 * torch.eye(3, dtype=DOUBLE), B.requires_grad_())
    past = cg.History(torch.ones(1, 3, dtype=DOUBLE), torch.zeros(1, 4))
    bounds = (torch.tensor([0, 0, 0.25, 0]), torch.tensor([9, 9, 0.25, 9]))
    cost = cg.Tracking() + cg.Effort(0.1, 0.5)
    mpc = cg.MPCLayer(model, cost, horizon=4, bounds=bounds, ceiling=0.9, **pair)
    controls = mpc(None, past, 1.0).controls
    torch.testing.assert_close(controls[:, 0], controls[:, 1])
    torch.testing.assert_close(controls[:, 2:], controls.new_tensor([0.25, 0.5]).expand(4, 2))
    assert gradient(controls.sum(), B).isfinite().all()


@every_pair
def test_rows_of_very_different_scales_do_not_disturb_each_other(pair):
    scales = torch.tensor([1e-4, 1.0, 1e4], dtype=DOUBLE).view(3, 1, 1)
    model = cg.LinearModel(0.3 * normal(6, 6), normal(6, 3, seed=1))
    mpc = cg.MPCLayer(model, cg.Tracking() + cg.Slew(0.1), horizon=4, **pair)

    def run(scale):
        reference = (scale * normal(4, 6, seed=2)).requires_grad_()
        past = cg.History(0.1 * scale * normal(1, 6), 0 * scale * normal(1, 3))
        plan = mpc(None, past, reference, rate=0.3 * scale, bounds=(-0.4 * scale, scale))
        assert plan.duals.rate.any()
        return plan.controls / scale, gradient(plan.controls.sum(), reference)

    for together, alone in zip(run(scales), run(scales[1]), strict=True):
        torch.testing.assert_close(together, alone.expand_as(together), atol=1e-8, rtol=0)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's counters")
@pytest.mark.parametrize("backward", [False, True])
def test_memory_and_threads_stay_flat_over_500_steps(backward):
    B = normal(6, 3, seed=1).requires_grad_()
    model, past = cg.LinearModel(0.3 * normal(6, 6), B), cg.History(normal(1, 6), normal(1, 3))
    layers = [
        cg.MPCLayer(model, cg.Tracking(), horizon=4, bounds=(-0.1, 0.1), solver=s, gradient=g)
        for s, g in (("newton", "cone"), ("cone", "kkt"))
    ]

    def run(steps):
        for step in range(steps):
            plan = layers[step % 5 == 0](None, past, 0.1 * (step % 10))
            if backward:
                plan.controls.sum().backward()
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        tensors = sum(type(thing) is torch.Tensor for thing in gc.get_objects())
        return pages * os.sysconf("SC_PAGE_SIZE"), tensors, len(os.listdir("/proc/self/task"))

    before, after = run(50), run(500)
    assert after[0] - before[0] < 10e6
    assert after[1] <= before[1]
    assert after[2] <= before[2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mpc, case: mpc.problem(*case, lift="all", at=0.0), r"[\d,]+ units.*lift a number"),
        (lambda mpc, case: mpc(*case), r'[\d,]+ entries.*use solver="newton"'),
    ],
)
def test_a_cone_problem_too_large_to_compile_is_refused_with_its_size(call, message):
    mpc = cg.MPCLayer(heat_model(), cg.Tracking(), horizon=46, solver="cone")
    with pytest.raises(ValueError, match=message):
        call(mpc, heat_case(0, 50, 50, 46))


@every_pair
def test_batches_of_several_sizes_share_one_backward_pass(pair):
    (layout, past, reference), mpc = heat_case(0), layer(pair, budget=30.0)
    parts = (reference * (1 + 0.2 * normal(8, 4, 6))).split([1, 5, 2])
    positions = layout.actuators.requires_grad_()
    apart = [gradient(mpc(layout, past, part).controls[:, 0, 0].sum(), positions) for part in parts]
    together = sum(mpc(layout, past, part).controls[:, 0, 0].sum() for part in parts)
    assert relative(gradient(together, positions), sum(apart)) < 1e-10


def solve_and_differentiate(mpc):
    layout, past, reference = heat_case(0)
    controls = mpc(layout, past, reference.requires_grad_()).controls
    return controls.tolist(), gradient(controls[0, 0], reference).tolist()


def test_saved_layers_and_spawned_workers_give_equal_answers():
    def build(budget):
        cost = cg.Tracking() + cg.Effort(torch.nn.Parameter(torch.tensor(1e-6)))
        return layer({"solver": "cone"}, cost=cost, budget=torch.tensor(budget))

    mpc, blank, stored = build(30.0), build(1.0), io.BytesIO()
    copies = [copy.deepcopy(mpc), pickle.loads(pickle.dumps(mpc))]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        remote = [pool.apply_async(solve_and_differentiate, (copies[1],))]
        expected = solve_and_differentiate(mpc)
        remote.append(pool.apply_async(solve_and_differentiate, (copy.deepcopy(mpc),)))
        torch.save(mpc.state_dict(), stored)
        blank.load_state_dict(torch.load(io.BytesIO(stored.getvalue())))
        found = [*map(solve_and_differentiate, [*copies, blank]), *(r.get(120) for r in remote)]
    for result in found:
        torch.testing.assert_close(result, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd_no_derivative_is_prepared(mode, monkeypatch):
    monkeypatch.delattr("convexgraph.layers.implicit.conditions")
    layout, past, reference = heat_case(0)
    mpc = layer({}, ceiling=0.05)
    with mode():
        assert mpc(layout, past, reference.requires_grad_()).ok
    with pytest.raises(NameError):
        mpc(layout, past, reference)


@every_pair
def test_an_optimiser_step_takes_effect_in_the_next_call(pair):
    model, cost, case = cg.pretrained("joule"), cg.Tracking() + cg.Effort(1e-6), heat_case(0)
    mpc = cg.MPCLayer(model, cost, horizon=4, **pair)
    before = mpc(*case).controls
    before.sum().backward()
    torch.optim.Adam(model.parameters(), 1e-3).step()
    rebuilt = cg.MPCLayer(copy.deepcopy(model), cost, horizon=4, **pair)
    assert torch.equal(mpc(*case).controls, rebuilt(*case).controls)
    assert relative(mpc(*case).controls, before) > 1e-4


def test_the_stock_iteration_cap_is_noticed_at_full_size(monkeypatch):
    def stock(batch, size, rows, hinges):
        problem = cone.cone_problem(size, rows, hinges)
        return cone.CvxpyLayer(*problem, solver="MOREAU", solver_args={"solver": "active_set"})

    monkeypatch.setattr(cone, "_cached", stock)
    layout, past, reference = heat_case(3, 50, 50, 10)
    mpc = cg.MPCLayer(heat_model(), cg.Tracking() + cg.Effort(2.5e-8))
    plan = mpc(layout, past, reference.requires_grad_())
    assert (plan.duals.lower + plan.duals.upper > 0).sum() > 200
    with pytest.raises(cg.SolveError, match="misses its own equations"):
        plan.controls.sum().backward()


@pytest.mark.parametrize(
    ("cost", "limits"),
    [
        (cg.Tracking(), {"budget": 9.0}),
        (cg.Shortfall() + cg.Effort(1e-2), {}),
        (cg.Effort(), {"floor": 4.0}),
    ],
)
def test_a_history_of_rounding_gives_the_plan_and_gradient_of_one_at_rest(cost, limits):
    series = torch.tensor([0, 1e-6, 1e-9, 1e-26], dtype=DOUBLE).view(4, 1, 1).requires_grad_()
    model, solver = cg.LinearModel([[0.5]], [[1.0]]), cg.Newton(max_iterations=20)
    mpc = cg.MPCLayer(model, cost, horizon=3, solver=solver, gradient="kkt", **limits)
    plan = mpc(None, cg.History(series, series), 5.0)
    plan.controls[:, 0].sum().backward()
    torch.testing.assert_close(plan.controls, plan.controls[:1].expand(4, 3, 1), rtol=0, atol=1e-5)
    assert series.grad.flatten().tolist() == pytest.approx([-0.5] * 4)
