"""Graph input, against the layers of DGL and PyTorch Geometric."""

import os
import warnings

import pytest
import torch

from convexgraph import nn
from convexgraph.nn.topology import Topology, product
from tests.helpers import DOUBLE, normal

os.environ["DGLBACKEND"] = "pytorch"
with warnings.catch_warnings(action="ignore"):
    import torch_geometric as pyg

    try:
        import dgl
        import dgl.nn
    except ImportError:  # it has no build beyond Python 3.11
        dgl = None

needs_dgl = pytest.mark.skipif(dgl is None, reason="DGL is not installed")
NODES = 9


def edge_index(seed=0):
    """Directed, with loops, repeats and two isolated nodes."""
    drawn = torch.randint(NODES - 2, (2, 20), generator=torch.Generator().manual_seed(seed))
    return torch.cat([drawn, torch.tensor([[3, 1, 1], [3, 2, 2]])], dim=1)


def assert_same(ours, theirs, x):
    weights = normal(*ours.shape, seed=7)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, weights) for y in (ours, theirs)))


@pytest.fixture
def x():
    return normal(NODES, 4).requires_grad_()


@needs_dgl
@pytest.mark.parametrize("outputs", [2, 6])
def test_gcn_equals_dgls(outputs, x):
    graph = dgl.graph(tuple(edge_index()), num_nodes=NODES)
    theirs = dgl.nn.GraphConv(4, outputs, allow_zero_in_degree=True).double()
    ours = nn.ICGCN(4, outputs, slope=None)
    ours.linear.weight.data, ours.linear.bias.data = theirs.weight.T, theirs.bias.data.normal_()
    assert_same(ours(x, graph), theirs(graph, x), x)


@needs_dgl
@pytest.mark.parametrize("aggregate", ["sum", "mean", "max"])
def test_gin_equals_dgls(aggregate, x):
    graph = dgl.graph(tuple(edge_index()), num_nodes=NODES)
    ours = nn.ICGIN(4, [5], 3, aggregate=aggregate, epsilon=0.25)
    theirs = dgl.nn.GINConv(ours.update, aggregate, init_eps=0.25)
    assert_same(ours(x, graph), theirs(graph, x), x)


@needs_dgl
@pytest.mark.parametrize(("heads", "outputs"), [(1, 2), (1, 5), (3, 2)])
def test_gat_equals_dgls(heads, outputs, x):
    graph = dgl.graph(tuple(edge_index()), num_nodes=NODES)
    theirs = dgl.nn.GATConv(4, outputs, heads, allow_zero_in_degree=True).double()
    ours, weight = nn.PICGAT(4, outputs, 4, heads=heads, slope=None), theirs.fc.weight.data
    ours.linear.weight.data, ours.linear.bias.data = weight, theirs.bias.data.normal_()
    by_head = weight.view(heads, outputs, 4)
    scores = [(a.data[0, :, :, None] * by_head).sum(1) for a in (theirs.attn_r, theirs.attn_l)]
    ours.scores.weight.data = torch.cat(scores)
    assert_same(ours(x, graph, x), theirs(graph, x).flatten(1), x)


def test_a_weighted_gcn_with_loops_equals_pygs(x):
    edges = pyg.utils.to_undirected(edge_index())
    weights = (edges.sum(0) + 1.0).double()
    theirs, ours = pyg.nn.GCNConv(4, 3).double(), nn.ICGCN(4, 3, slope=None, self_loops=True)
    ours.linear.weight.data = theirs.lin.weight.data
    data = pyg.data.Data(x=x, edge_index=edges, edge_weight=weights)
    assert_same(ours(x, data), theirs(x, edges, weights), x)


@pytest.mark.parametrize("library", ["pyg", pytest.param("dgl", marks=needs_dgl), "plain"])
@pytest.mark.parametrize("pool", ["sum", "mean", "max"])
def test_a_batch_of_graphs_equals_each_alone(library, pool):
    edges, x = [edge_index(0), edge_index()[:, :0], edge_index(1)], normal(3, NODES, 4)
    batch = pyg.data.Batch.from_data_list(
        [pyg.data.Data(edge_index=e, num_nodes=NODES) for e in edges]
    )
    if library == "dgl":
        batch = dgl.batch([dgl.graph(tuple(e), num_nodes=NODES).int() for e in edges])
    elif library == "plain":
        batch = nn.Graph.of(batch.edge_index, 3 * NODES, batch=batch.batch)
    network = nn.Sequential(nn.ICGN(4, [3], 2, aggregate=pool), nn.Pool(pool))
    alone = torch.cat([network(part, graph) for part, graph in zip(x, edges, strict=True)])
    torch.testing.assert_close(network(x.flatten(0, 1), batch), alone)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.PICGCN(4, 2, 4, self_loops=True),
        lambda: nn.PICGAT(4, 2, 4, heads=2),
        lambda: nn.PICGAT(4, 4, 4, self_loops=True),
        lambda: nn.PICGIN(4, [3], 2, 4, aggregate="max"),
        lambda: nn.PICGN(4, [3], 2, 4, aggregate="mean"),
    ],
)
def test_dense_weights_equal_the_list_of_edges(make, x):
    dense, layer = normal(NODES, NODES, seed=2).relu(), make()
    dense[0] = 0
    listed = nn.Graph.of(dense.nonzero().T.flip(0), NODES, weights=dense[dense > 0])
    assert_same(layer(x, dense, x), layer(x, listed, x), x)


def test_the_sparse_product_has_right_second_derivatives_in_a_batch():
    topology = Topology(*torch.stack([edge_index(0), edge_index(1)], dim=1), NODES, NODES)
    inputs = [normal(2, 23).requires_grad_(), normal(2, 1, NODES, 1).requires_grad_()]
    assert torch.autograd.gradcheck(
        lambda w, x: product(topology, w, x), inputs, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(lambda w, x: product(topology, w, x), inputs)


def test_a_graph_that_is_changed_in_place_is_read_again(x):
    edges, layer = edge_index(), nn.ICGCN(4, 2)
    with torch.inference_mode():
        layer(x, edges)
    layer(x, edges).sum().backward()
    edges.numpy()[0, 0] = NODES - 1
    torch.testing.assert_close(layer(x, edges), layer(x, edges.clone()))


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (torch.tensor([[0], [NODES]]), "names node 9"),
        (torch.tensor([[-1], [0]]), "names node -1"),
        (edge_index().T, r"shape \(23, 2\)"),
        (torch.ones(3, 3, dtype=DOUBLE), "9 nodes but the graph has 3"),
        (pyg.data.Data(num_nodes=NODES), "no edge_index"),
    ],
)
def test_a_bad_graph_is_named(graph, message, x):
    with pytest.raises(ValueError, match=message):
        nn.ICGCN(4, 2)(x, graph)
