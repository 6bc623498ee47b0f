"""Each case gives the CPU's answers on CUDA, and keeps CUDA's rules where there is no GPU."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch

import convexgraph as cg
from convexgraph import nn
from convexgraph.plants.environment import PlateEnv
from tests.helpers import DOUBLE, generator, heat_case, normal
from tests.pretend_cuda import pretend_cuda

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
# A case takes a device and makes its inputs there. It returns the function that is compared.
CASES = {}


def case(**variants):
    def register(function):
        for name, value in variants.items():
            CASES[f"{function.__name__}-{name}"] = partial(function, value)

    return register


def moved(device, layout, past, reference, **graph):
    positions = (t.to(device).requires_grad_() for t in layout.tensors().values())
    masks = (m if m is None else m.to(device) for m in (layout.sensor_mask, layout.actuator_mask))
    graph = {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in graph.items()}
    past = cg.History(*(series.to(device) for series in past.tensors().values()))
    return cg.Layout(*positions, *masks, **graph), past, reference.to(device)


def with_gradient(output, leaf):
    return [output, *torch.autograd.grad(output.sin().sum(), leaf)]


def planned(mpc, layout, past, reference, **changes):
    plan = mpc(layout, past, reference, **changes)
    again = mpc(layout, past, reference, warm_start=plan, **changes)
    leaf = past.states if layout is None else layout.actuators
    return [plan.states, plan.cost, plan.ok, again.cost, *with_gradient(plan.controls, leaf)]


def layer(model, device, cost=None, **settings):
    cost = cost or cg.Tracking() + cg.Effort(1e-5)
    return cg.MPCLayer(model, cost, horizon=2, gradient="kkt", **settings).to(device)


def graph_model(aggregate):
    cell = nn.PICGN(8, [4], 4, context=3, edge_context=2, aggregate=aggregate, monotone=True)
    decoder = nn.FICNN(4, [4], 1, monotone=True)
    return nn.GraphModel(nn.Recurrent(nn.ConvexLinear(1, 4), cell, decoder, inputs=1, width=4))


@case(heat=cg.plants.Heat, joule=cg.plants.Joule, radiating=cg.plants.Radiating)
def plant(kind, device):
    layout, past, _ = moved(device, *heat_case(0, batch=(2,)))

    def run():
        plate = kind(layout)
        stepped = plate.step(past.controls[:, 0]), plate.step([1.0, 2.0, 3.0]), plate.field
        return [*stepped, *with_gradient(plate.rollout(past.controls), layout.actuators)]

    return run


@case(**{name: name for name in ("heat", "joule", "radiating", "heat-grnn")})
def shipped(name, device):
    mpc = layer(cg.pretrained(name), device)
    layout, past, reference = moved(device, *heat_case(0, horizon=2, batch=(2,)))
    return lambda: [mpc.model(layout, past, past.controls), *planned(mpc, layout, past, reference)]


@case(
    shortfall=lambda: {"cost": cg.Shortfall() + cg.Shortfall(power=2) + cg.Effort(1e-4)},
    convex=lambda: {"cost": cg.Excess() + cg.Excess(power=1) + cg.Total(0.1) + cg.Effort(1e-4, 30)},
    tariff=lambda: {"cost": cg.Tracking() + cg.Slew(1e-5) + cg.Price(1e-5) + cg.Peak(1e-5)},
    custom=lambda: {"cost": cg.Tracking() + cg.Custom(lambda x, u: 1e-5 * u.square())},
    on_controls=lambda: {"bounds": (1, 20), "budget": 25.0, "rate": 18.0},
    on_readings=lambda: {"floor": 0.0, "ceiling": 0.05},
    infeasible=lambda: {"ceiling": -1.0, "on_failure": "mask"},
    lists=lambda: {"cost": cg.Tracking([1.0] * 6) + cg.Effort(1e-5), "bounds": (0, [9, 20, 30])},
    traced=lambda: {"trace": True},
)
def problem(settings, device):
    mpc = layer(cg.pretrained("heat").requires_grad_(False), device, **settings())
    return partial(planned, mpc, *moved(device, *heat_case(0, horizon=2)))


@case(
    bounds=lambda: {"bounds": (0, [9, 20, 30])},
    weights=lambda: {"cost": cg.Tracking([1.0] * 6) + cg.Effort(1e-5, [1, 2, 3])},
    offset=lambda: {"offset": [0.01] * 6},
    limits=lambda: {"budget": [[25.0], [20.0]], "ceiling": np.full(6, 0.2)},
)
def lists_in_the_call(changes, device):
    mpc, given = layer(cg.pretrained("heat"), device), moved(device, *heat_case(0, horizon=2))
    return lambda: planned(mpc, *given, **changes())


@case(controls=[[1.0, 2.0, 3.0]])
def list_of(controls, device):
    model, (layout, past, _) = cg.pretrained("heat").to(device), moved(device, *heat_case(0))
    return lambda: [model(layout, past, controls)]


@case(
    neighbours=(partial(cg.ICGRNN, sparse=True), {"neighbours": 2}),
    radius=(partial(cg.ICGRNN, sparse=True), {"radius": 0.4}),
    edges=(partial(cg.ICGRNN, sparse=True), {"edges": torch.tensor([[3, 4, 0], [0, 1, 2]])}),
    sums=(partial(graph_model, "sum"), {"neighbours": 2}),
    maxima=(partial(graph_model, "max"), {}),
)
def graph(given, device):
    model, (layout, past, reference) = given[0]().double(), heat_case(0, 3, 2, horizon=2)
    past = cg.History(past.states, past.controls / 30)
    mpc = layer(model, device, cg.Excess() + cg.Effort(3.0, 0.5), bounds=(-1, 1))
    return partial(planned, mpc, *moved(device, layout, past, reference - 1, **given[1]))


@case(padded=None)
def batch(_, device):
    layouts, pasts, _ = zip(*(heat_case(n, n, n - 1) for n in (3, 4)), strict=True)
    given = cg.Layout.batch(layouts), cg.History.batch(pasts), torch.tensor(0.05, dtype=DOUBLE)
    return partial(planned, layer(cg.pretrained("heat"), device), *moved(device, *given))


@case(linear=lambda model: model, function=lambda model: lambda *a, **k: model(*a, **k))
def forecast(wrap, device):
    model = cg.LinearModel(0.2 * normal(3, 6), normal(3, 4), normal(3, 2), window=2).to(device)
    past = cg.History(*(normal(2, k, seed=k).to(device).requires_grad_() for k in (3, 2, 1)))
    mpc = layer(wrap(model), device, bounds=(-1, 1))
    return partial(planned, mpc, None, past, 0.1, disturbances=[[0.5], [1.0]])


@case(convex=False, concave=True)
def logged(concave, device):
    schema = {"sensors": ("a", "b"), "controls": ("u",), "disturbances": ("d",)}
    model = cg.LogModel(schema, 2, concave)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    past = cg.History(*(normal(2, k).to(device).requires_grad_() for k in (2, 1, 1)))
    mpc = layer(model, device, cg.Tracking() + cg.Effort(1.0))
    return partial(planned, mpc, None, past, 0.1, disturbances=0.5)


@case(dense={}, sparse={"neighbours": 2})
def fit(rule, device):
    layout, _, reference = heat_case(0)
    controls = cg.plants.excite(2, 30, 3, (0, 50), generator=generator(0)).double()
    series = cg.History(cg.plants.Heat(layout).rollout(controls), controls)
    layout, series, _ = moved(device, layout, series, reference, **rule)
    data = cg.Recording(layout.detached(), series.states, series.controls)
    model = cg.ICGRNN(rank=4, waves=2, sparse=bool(rule)).to(device, DOUBLE)

    def run():
        cg.fit(model, data, steps=2, horizon=2, progress=False)
        return [model(data.layout, series, series.controls[:, :2])]

    return run


@case(learned=partial(cg.pretrained, "heat"), true=partial(cg.plants.true_model, cg.plants.Heat))
def closed_loop(model, device):
    mpc, (layout, _, reference) = (
        layer(model(), device, bounds=(0, 50)),
        moved(device, *heat_case(0)),
    )

    def run():
        budget = [[50.0], [5.0]]
        episode = cg.closed_loop(mpc, cg.plants.Heat(layout), reference, steps=2, budget=budget)
        return [episode.states, *with_gradient(episode.controls, layout.actuators)]

    return run


@case(numpy=PlateEnv)
def environment(kind, device):
    mpc, layout = layer(cg.pretrained("heat"), device), moved(device, *heat_case(0))[0]
    return lambda: [cg.closed_loop(mpc, kind(cg.plants.Heat(layout), 0.1), 0.1, steps=2).states]


@case(weights=np.eye(4) + 0.5, edges=np.array([[0, 1], [1, 2]]))
def array(graph, device):
    convolution, x = nn.ICGCN(3, 2).to(device, DOUBLE), normal(4, 3).to(device).requires_grad_()
    return lambda: with_gradient(convolution(x, graph), x)


@case(starts=2)
def design(starts, device):
    mpc, given = layer(cg.pretrained("heat"), device), moved(device, *heat_case(0, horizon=2))

    def run():
        settings = {"steps": 1, "starts": starts, "check_every": None, "progress": False}
        best = cg.optimize_design(mpc, *given, within=(-0.5, 0.5), **settings)
        return [best.layout.actuators, best.losses]

    return run


@pytest.mark.parametrize("place", ["pretend", pytest.param("cuda", marks=NO_GPU)])
@pytest.mark.parametrize("name", CASES)
def test_a_case_gives_the_cpus_answers(name, place):
    expected = CASES[name]("cpu")()
    torch.manual_seed(0)
    run = CASES[name]("cuda" if place == "cuda" else "cpu")
    with nullcontext() if place == "cuda" else pretend_cuda():
        found = run()
        assert all(tensor.is_cuda for tensor in found)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-9, check_device=False)


@NO_GPU
def test_the_cone_gradient_comes_back_from_the_cpu():
    """The pretence cannot follow a backward pass that runs on the CPU on purpose."""
    mpc = layer(cg.pretrained("heat"), "cuda", budget=25.0)
    given = moved("cuda", *heat_case(0, horizon=2))
    found, expected = (planned(mpc.using(gradient=path), *given) for path in ("cone", "kkt"))
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-9)


class Careless(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: gradient * torch.ones(2))


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(2),
        lambda x: x.detach().numpy(),
        lambda x: x * torch.from_numpy(x.numpy(force=True)),
        lambda x: torch.arange(2)[x.argmax()],
        lambda x: x.index_select(0, torch.arange(2)),
        lambda x: torch.rand(2, generator=generator(0), device=x.device),
        lambda x: Careless.apply(x).sum().backward(),
    ],
)
def test_the_pretence_refuses_what_cuda_would(fault):
    x = torch.ones(2, requires_grad=True)
    with pretend_cuda():
        assert (x[torch.arange(2)] * torch.tensor(2.0) + torch.ones(2).to(x)).is_cuda
        with pytest.raises((RuntimeError, TypeError), match="CUDA"):
            fault(x)
