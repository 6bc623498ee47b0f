"""Sparse layouts, and dynamics models that users build from the blocks."""

from dataclasses import replace

import cvxpy as cp
import pytest
import torch

import convexgraph as cg
from convexgraph import nn
from convexgraph.nn.layout_graph import layout_graph
from tests.helpers import DOUBLE, curved_case

CELLS = {
    "GCN": lambda: nn.ICGCN(4, 2, monotone=True),
    "GIN max": lambda: nn.ICGIN(4, [2], 2, aggregate="max"),
    "smooth GN": lambda: nn.PICGN(4, [2], 2, 3, 2, aggregate="mean", monotone=True, smooth=True),
    "GAT": lambda: nn.PICGAT(4, 1, 3, heads=2, monotone=True),
}


def own_model(cell):
    decoder = nn.FICNN(2, [2], 1, monotone=True)
    network = nn.Recurrent(nn.ConvexLinear(1, 2), CELLS[cell](), decoder, inputs=1, width=2)
    return nn.GraphModel(network).double()


def sparse_model():
    return cg.ICGRNN(width=3, rank=4, waves=2, slope=0.3, sparse=True).double()


@pytest.mark.parametrize("rule", [{"neighbours": 2}, {"radius": 0.3}])
def test_the_edges_are_those_of_the_distance_matrix(rule):
    layout = replace(cg.Layout.random(7, 4, batch=(2,), dtype=DOUBLE), **rule)
    points = torch.cat([layout.sensors, layout.actuators], dim=1)
    distances = torch.cdist(points, points)
    ranks = torch.cat([part.argsort().argsort() for part in distances.split(7, dim=2)], dim=2)
    expected = ranks < 2 if "neighbours" in rule else distances <= 0.3
    found = layout_graph(layout, "all", "all", DOUBLE).send(nn.Signal.of(torch.eye(11).double()))
    assert torch.equal(found.value, expected.double())


@pytest.mark.parametrize(
    "rule", [{"neighbours": 9}, {"radius": 2.0}, {"edges": torch.ones(9, 9).nonzero().T}]
)
def test_a_sparse_layout_with_every_edge_equals_the_complete_one(rule):
    sparse, dense = sparse_model(), cg.ICGRNN(width=3, rank=4, waves=2).double()
    dense.load_state_dict(sparse.state_dict())
    (layout, past, _), controls = curved_case(dense, 0, batch=(2,)), torch.rand(4, 3)
    expected = dense(layout, past, controls)
    torch.testing.assert_close(sparse(replace(layout, **rule), past, controls), expected)
    with pytest.raises(ValueError, match="built for all pairs"):
        dense(replace(layout, **rule), past, controls)
    with pytest.raises(ValueError, match="the model is sparse"):
        sparse(layout, past, controls)


def test_no_tensor_of_a_large_sparse_layout_outgrows_its_edges():
    layout, sizes = replace(cg.Layout.random(10_000, 2_500), neighbours=4), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()), lambda _: None
    ):
        readings = sparse_model()(layout, cg.History.rest(layout), torch.rand(2, 2_500))
    assert readings.shape == (2, 10_000)
    assert max(sizes) <= 10 * 4 * 10_000


@pytest.mark.parametrize("make", [sparse_model, lambda: own_model("GAT")])
def test_padding_does_not_reach_the_neighbours(make):
    model = make()
    layouts = [
        replace(cg.Layout.random(n, m, dtype=DOUBLE), neighbours=2) for n, m in ((3, 1), (6, 4))
    ]
    mpc = cg.MPCLayer(model, cg.Tracking() + cg.Effort(1e-3), horizon=3)
    together = mpc(batch := cg.Layout.batch(layouts), cg.History.rest(batch), 0.3)
    for layout, cost in zip(layouts, together.cost, strict=True):
        torch.testing.assert_close(mpc(layout, cg.History.rest(layout), 0.3).cost, cost)


@pytest.mark.parametrize("cell", [*CELLS, "sparse ICGRNN"])
def test_a_users_model_gets_certified_plans_gradients_and_an_export(cell):
    model = own_model(cell) if cell in CELLS else sparse_model()
    layout = replace(cg.Layout.random(4, 3, dtype=DOUBLE), neighbours=2)
    past = cg.History(torch.rand(4, 4).double(), torch.rand(4, 3).double())
    reference = model(layout, past, torch.rand(3, 3)).detach() - 0.1
    mpc = cg.MPCLayer(model, cg.Excess() + cg.Total(0.1) + cg.Effort(0.05, 0.6), horizon=3)
    plan = mpc(layout, past, reference)
    assert plan.status is cg.Status.OPTIMAL
    optimum = mpc.problem(layout, past, reference, lift="all").problem.solve(cp.CLARABEL)
    assert plan.cost.item() == pytest.approx(optimum, rel=1e-6)
    for cost in (mpc.cost, cg.Tracking() + cg.Effort(0.05, 0.6)):

        def loss(layer, cost=cost):
            return layer(layout, past, reference, cost=cost).controls.square().sum()

        inputs = {"positions": layout.tensors().values(), "model": model.parameters()}
        results = cg.check_gradients(mpc, loss, inputs, show=False)
        assert {result.verdict for result in results.values()} == {"agree"}


@pytest.mark.parametrize("make", [sparse_model, lambda: own_model("smooth GN")])
def test_fit_trains_on_sparse_layouts(make):
    layout = replace(cg.Layout.random(6, 3, batch=(4,)), neighbours=3)
    controls = cg.plants.excite(4, 40, 3, (0, 50))
    data = cg.Recording(layout, cg.plants.Heat(layout).rollout(controls), controls)
    result = cg.fit(make(), data, steps=50, horizon=3, lr=0.03, progress=False)
    assert result.error < 0.6 * result.curve[0][1]
