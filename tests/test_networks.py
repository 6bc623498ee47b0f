"""One conformance suite over every network, at random weights of either sign."""

import cvxpy as cp
import pytest
import torch

import convexgraph as cg
from convexgraph.nn import FICNN, PICGAT, PICGCN, PICNN, Circuit, Signal
from convexgraph.nn.expressions import expression
from convexgraph.nn.tangents import Tangents
from tests.helpers import DOUBLE, normal

NODES, CHANNELS = 5, 3
# Each network, and its conditions: e for edges, y for context.
NETWORKS = {
    "FICNN": (lambda **k: FICNN(CHANNELS, [4, 6], 2, **k), ""),
    "PICNN": (lambda **k: PICNN(CHANNELS, [4, 6], 2, 2, **k), "y"),
    "PICGCN": (lambda **k: PICGCN(CHANNELS, 4, 2, **k), "ey"),
    "PICGAT": (lambda **k: PICGAT(CHANNELS, 4, 2, heads=2, **k), "ey"),
}
every_network = pytest.mark.parametrize("name", NETWORKS)
every_seed = pytest.mark.parametrize("seed", range(3))


def build(name, seed, order=slice(None), **options):
    make, needs = NETWORKS[name]
    torch.manual_seed(seed)
    network = make(**options).double().requires_grad_(False)
    for parameter in network.parameters():
        parameter.normal_()
    edges = normal(NODES, NODES, seed=seed).relu()
    edges[0] = 0
    conditions = {"e": edges[order][:, order], "y": normal(NODES, 2, seed=seed + 1)[order]}
    return network, [conditions[key] for key in needs]


@every_network
@every_seed
@pytest.mark.parametrize("monotone", [False, True])
def test_jensens_inequality(name, seed, monotone):
    network, conditions = build(name, seed, monotone=monotone)
    a, b = 3 * normal(2, 500, NODES, CHANNELS, seed=seed)
    share = torch.rand(500, 1, 1, dtype=DOUBLE)
    chord = network(a, *conditions).lerp(network(b, *conditions), share)
    gap = chord - network(a.lerp(b, share), *conditions)
    assert gap.min() > -1e-10
    assert gap.max() > 1e-2


@every_network
@every_seed
def test_monotone_networks_never_fall(name, seed):
    network, conditions = build(name, seed, monotone=True)
    x, rise = normal(2, 200, NODES, CHANNELS, seed=seed)
    assert (network(x + rise.relu(), *conditions) - network(x, *conditions)).min() > -1e-12


@every_network
def test_permuting_the_nodes_permutes_the_output(name):
    order, x = torch.tensor([3, 0, 4, 1, 2]), normal(NODES, CHANNELS)
    network, conditions = build(name, 0)
    _, permuted = build(name, 0, order)
    torch.testing.assert_close(network(x[order], *permuted), network(x, *conditions)[order])


@every_network
@every_seed
def test_the_cvxpy_form_is_convex_and_has_the_same_value(name, seed):
    network, conditions = build(name, seed)
    x = normal(NODES, CHANNELS, seed=seed)
    variable = cp.Variable(x.shape, value=x.numpy())
    form = expression(network.circuit(NODES, CHANNELS, DOUBLE, *conditions), variable)
    assert form.is_convex()
    torch.testing.assert_close(torch.from_numpy(form.value), network(x, *conditions))


@every_network
@every_seed
def test_tangents_and_adjoints_match_autograd(name, seed):
    network, conditions = build(name, seed)
    circuit = network.circuit(NODES, CHANNELS, DOUBLE, *conditions)
    x = normal(NODES, CHANNELS, seed=seed)
    expected = torch.autograd.functional.jacobian(circuit, x)
    values = circuit.run([x])
    gains = {slot: torch.where(values[z] > 0, 1.0, op.slope) for slot, op, z in circuit.activations}
    tangents, cotangent = normal(1, NODES, CHANNELS, 7), normal(*values[-1].shape)
    pushed = Tangents(circuit, gains, x).push({0: tangents}, step=0)
    torch.testing.assert_close(pushed[0], torch.einsum("abcd,cdk->abk", expected, tangents[0]))
    pulled = circuit.pull({len(values) - 1: cotangent}, gains)[0]
    torch.testing.assert_close(pulled, torch.einsum("ab,abcd->cd", cotangent, expected))


@every_network
def test_batched_conditions_broadcast(name):
    network, conditions = build(name, 0)
    stacked = [torch.stack([2 * condition, condition]) for condition in conditions]
    x = normal(3, 1, NODES, CHANNELS)
    torch.testing.assert_close(network(x, *stacked)[2, -1], network(x[2, 0], *conditions))


def test_graph_layers_follow_their_formulas():
    x = normal(NODES, CHANNELS)
    gcn, (edges, context) = build("PICGCN", 0, slope=None)
    norm = (edges.sum(1, keepdim=True) * edges.sum(0)).sqrt()
    expected = (edges / norm).nan_to_num() @ x @ gcn.linear.weight.T + gcn.linear.bias
    torch.testing.assert_close(gcn(x, edges, context), expected + gcn.linear.context(context))

    gat, _ = build("PICGAT", 0, slope=None)
    target, source = (context @ gat.scores.weight.T).T.chunk(2)
    scores = torch.nn.functional.leaky_relu(target[:, :, None] + source[:, None, :], 0.2)
    weights = edges * scores.exp()
    heard = torch.cat([*(weights / weights.sum(2, keepdim=True)).nan_to_num() @ x], dim=1)
    expected = heard @ gat.linear.weight.T + gat.linear.bias
    torch.testing.assert_close(gat(x, edges, context), expected)


def test_what_would_not_be_convex_cannot_be_described():
    x = Signal(NODES, 2)
    hidden = FICNN(2, [4], CHANNELS).describe(x, DOUBLE)
    with pytest.raises(ValueError, match="monotone=True"):
        FICNN(CHANNELS, [4], 1).describe(hidden, DOUBLE)
    with pytest.raises(ValueError, match="break convexity"):
        hidden.mix(-torch.ones(NODES, 1, NODES))
    with pytest.raises(ValueError, match=r"within \[0, 1\]"):
        x.rectify(torch.tensor([0.5, 1.5]))
    allowed = FICNN(CHANNELS, [4], 1, monotone=True).describe(hidden, DOUBLE)
    assert expression(Circuit.trace([x], allowed), cp.Variable((NODES, 2))).is_convex()


def test_an_unconstrained_optimiser_cannot_break_convexity():
    network = FICNN(1, [8, 8], 1)
    x = torch.linspace(-2, 2, 50)[:, None]
    optimizer = torch.optim.Adam(network.parameters(), 0.1)
    for _ in range(100):
        optimizer.zero_grad()
        (network(x) - torch.sin(3 * x) - x.square()).square().mean().backward()
        optimizer.step()
    bends = network(x.double()).diff(n=2, dim=0)
    assert bends.min() > -1e-5
    assert bends.max() > 1e-2


def test_wrong_shapes_are_named():
    with pytest.raises(ValueError, match="has 4 channels but the layer takes 3"):
        cg.nn.FICNN(3, [4], 1)(torch.zeros(2, 4))
    with pytest.raises(ValueError, match=r"context has shape \(5, 3\)"):
        cg.nn.PICNN(3, [4], 1, 2)(torch.zeros(5, 3), torch.zeros(5, 3))
    with pytest.raises(ValueError, match="non-negative edge weights"):
        cg.nn.PICGCN(3, 1)(torch.zeros(2, 3), -torch.ones(2, 2))
