"""One conformance suite over every network, at random weights of either sign and after training."""

import cvxpy as cp
import pytest
import torch

import convexgraph as cg
from convexgraph import nn
from convexgraph.nn.lowering import lowered
from convexgraph.nn.tangents import Tangents
from tests.helpers import DOUBLE, normal

NODES, CHANNELS, STEPS = 6, 3, 2
# Node 0 is isolated, 1 has a loop, 2 hears four others, and one edge is listed twice.
EDGES = torch.tensor([[1, 2, 1, 3, 4, 5, 2, 4, 4, 3], [1, 1, 2, 2, 2, 2, 3, 3, 3, 5]])


def stack(monotone=False):
    return nn.Sequential(
        nn.Skip(nn.ICGCN(CHANNELS, 4, monotone=monotone), nn.BatchNorm(4), torch.nn.Dropout()),
        nn.PICGAT(4 + CHANNELS, 2, 2, heads=2, monotone=True, slope=None),
        torch.nn.LeakyReLU(0.1),
        nn.ConvexLinear(4, 2, monotone=True),
    )


def recurrent(cell):
    def make(monotone=False):
        drive, decoder = (
            nn.ConvexLinear(CHANNELS, 1, monotone=monotone),
            nn.FICNN(2, [2], 1, monotone=True),
        )
        return nn.Recurrent(drive, cell(), decoder, inputs=CHANNELS, width=2)

    return make


NETWORKS = {
    "FICNN": lambda **k: nn.FICNN(CHANNELS, [4, 6], 2, **k),
    "PICNN": lambda **k: nn.PICNN(CHANNELS, [4, 6], 2, 2, **k),
    "ICRNN": lambda **k: nn.ICRNN(CHANNELS, 3, 2, **k),
    "ICGCN": lambda **k: nn.ICGCN(CHANNELS, 2, self_loops=True, **k),
    "PICGCN": lambda **k: nn.PICGCN(CHANNELS, 4, 2, **k),
    "PICGAT": lambda **k: nn.PICGAT(CHANNELS, 2, 2, heads=2, **k),
    "ICGIN": lambda **k: nn.ICGIN(CHANNELS, [4], 2, learn_epsilon=True, **k),
    "ICGIN max": lambda **k: nn.ICGIN(CHANNELS, [4], 2, aggregate="max", **k),
    "PICGIN mean": lambda **k: nn.PICGIN(CHANNELS, [4], 2, 2, aggregate="mean", **k),
    "ICGN": lambda **k: nn.ICGN(CHANNELS, [3], 2, **k),
    "ICGN mean": lambda **k: nn.ICGN(CHANNELS, [3], 2, aggregate="mean", **k),
    "PICGN max": lambda **k: nn.PICGN(CHANNELS, [3], 2, 2, 1, aggregate="max", **k),
    "Sequential": stack,
    "ICGRNN of GCN": recurrent(lambda: nn.ICGCN(3, 2, monotone=True)),
    "ICGRNN of GIN": recurrent(lambda: nn.ICGIN(3, [2], 2, aggregate="max", monotone=True)),
    "PICGRNN of GN": recurrent(lambda: nn.PICGN(3, [2], 2, 2, 1, monotone=True)),
    "PICGRNN of GAT": recurrent(lambda: nn.PICGAT(3, 2, 2, monotone=True)),
}
every_network = pytest.mark.parametrize("name", NETWORKS)
every_seed = pytest.mark.parametrize("seed", range(3))


def conditions_of(network, order=None, weights=None):
    order = torch.arange(NODES) if order is None else order
    weights = normal(EDGES.shape[1]).abs() + 0.1 if weights is None else weights
    given = {
        "graph": nn.Graph.of(order.argsort()[EDGES], NODES, weights=weights),
        "context": normal(NODES, 2, seed=1)[order],
        "edge_context": normal(EDGES.shape[1], 1, seed=2),
    }
    return [given[name] for name in network.reads]


def build(name, seed=0, **options):
    torch.manual_seed(seed)
    network = NETWORKS[name](**options).double().requires_grad_(False).eval()
    for parameter in network.parameters():
        parameter.normal_(0, 0.7)
    shape = (NODES, STEPS, CHANNELS) if network.rank == 3 else (NODES, CHANNELS)
    return network, conditions_of(network), shape


def jensen_gap(network, conditions, shape):
    a, b = 3 * normal(2, 300, *shape)
    share = torch.rand(300, *[1] * len(shape), dtype=DOUBLE)
    chord = network(a, *conditions).lerp(network(b, *conditions), share)
    return chord - network(a.lerp(b, share), *conditions)


@every_network
@every_seed
@pytest.mark.parametrize("monotone", [False, True])
def test_jensens_inequality(name, seed, monotone):
    gap = jensen_gap(*build(name, seed, monotone=monotone))
    assert gap.min() > -1e-10
    assert gap.max() > 1e-2


@every_network
@pytest.mark.parametrize("constraint", ["abs", "projection"])
def test_training_towards_a_concave_function_keeps_convexity(name, constraint):
    network, conditions, shape = build(name)
    nn.constrain(network.requires_grad_().train(), constraint)
    optimizer, x, losses = torch.optim.Adam(network.parameters(), 0.1), normal(20, *shape), []
    for _ in range(15):
        optimizer.zero_grad()
        loss = (network(x, *conditions) + x.square().sum(-1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    assert jensen_gap(network.eval(), conditions, shape).min() > -1e-10


@every_network
@every_seed
def test_monotone_networks_never_fall(name, seed):
    network, conditions, shape = build(name, seed, monotone=True)
    x, rise = normal(2, 200, *shape)
    assert network.monotone
    assert (network(x + rise.relu(), *conditions) - network(x, *conditions)).min() > -1e-12


@every_network
def test_permuting_the_nodes_permutes_the_output(name):
    (network, conditions, shape), order = build(name), torch.tensor([3, 0, 4, 5, 1, 2])
    x = normal(*shape)
    permuted = network(x[order], *conditions_of(network, order))
    torch.testing.assert_close(permuted, network(x, *conditions)[order])


@every_network
@every_seed
def test_the_cvxpy_form_is_convex_and_has_the_same_value(name, seed):
    network, conditions, shape = build(name, seed)
    x = normal(*shape)
    variable = cp.Variable(x.flatten(1).shape, value=x.flatten(1).numpy())
    form = network.expression(variable, *conditions)
    assert form.is_convex()
    torch.testing.assert_close(torch.from_numpy(form.value), network(x, *conditions).flatten(1))


@every_network
@every_seed
def test_tangents_and_adjoints_match_autograd(name, seed):
    network, conditions, shape = build(name, seed)
    x = normal(*shape).flatten(1)
    expected = torch.autograd.functional.jacobian(
        lambda x: network(x.view(shape), *conditions).flatten(1), x
    )
    circuit = lowered(network.circuit(*x.shape, DOUBLE, *conditions), x)
    values = circuit.run([x])
    torch.testing.assert_close(values[-1], network(x.view(shape), *conditions).flatten(1))
    gains = {slot: torch.where(values[z] > 0, 1.0, op.slope) for slot, op, z in circuit.activations}
    tangents, cotangent = normal(1, *x.shape, 7), normal(*values[-1].shape)
    pushed = Tangents(circuit, gains, x).push({0: tangents}, step=0)
    torch.testing.assert_close(pushed[0], torch.einsum("abcd,cdk->abk", expected, tangents[0]))
    pulled = circuit.pull({len(values) - 1: cotangent}, gains)[0]
    torch.testing.assert_close(pulled, torch.einsum("ab,abcd->cd", cotangent, expected))


@every_network
def test_batched_conditions_broadcast(name):
    network, conditions, shape = build(name)
    weights = normal(EDGES.shape[1]).abs() + 0.1
    stacked = conditions_of(network, weights=torch.stack([weights.square(), weights]))
    stacked = [torch.stack([2 * c, c]) if isinstance(c, torch.Tensor) else c for c in stacked]
    x = normal(3, 1, *shape)
    torch.testing.assert_close(network(x, *stacked)[2, -1], network(x[2, 0], *conditions))


@every_network
@pytest.mark.parametrize("pull", [0.0, 0.3])
def test_the_argmin_is_cvxpys(name, pull):
    network, conditions, shape = build(name)
    price, x = 0.5 * normal(*shape), cp.Variable((NODES, normal(*shape)[0].numel()), bounds=[-2, 2])
    found = cg.ArgminLayer(network, shape, bounds=(-2, 2))(*conditions, price=price, pull=pull)
    cost = cp.sum(network.expression(x, *conditions)) + pull * cp.sum_squares(x)
    cost += cp.sum(cp.multiply(price.flatten(1).numpy(), x))
    optimum = cp.Problem(cp.Minimize(cost)).solve(cp.CLARABEL, canon_backend="SCIPY")
    assert found.status is cg.Status.OPTIMAL
    assert found.gap < 1e-7
    assert found.value.item() == pytest.approx(optimum, rel=1e-6)
    torch.testing.assert_close(found.outputs, network(found.x, *conditions))


@every_network
def test_the_argmins_gradient_matches_differences(name):
    network, conditions, shape = build(name)
    target, moves = normal(2, *shape), [normal(*p.shape, seed=5) for p in network.parameters()]

    def loss(gradient="kkt", step=0.0):
        moved = {
            f"network.{key}": (p + step * move).requires_grad_()
            for (key, p), move in zip(network.named_parameters(), moves, strict=True)
        }
        layer = cg.ArgminLayer(network, shape, bounds=(-1, 1), gradient=gradient)
        options = {"pull": 1.0, "target": target * (1 + step)}
        found = torch.func.functional_call(layer, moved, tuple(conditions), options)
        return (found.x * normal(*shape, seed=3)).sum()

    expected = (loss(step=1e-7) - loss(step=-1e-7)).item() / 2e-7
    for gradient in ("cone", "kkt"):
        step = torch.zeros((), dtype=DOUBLE, requires_grad=True)
        (found,) = torch.autograd.grad(loss(gradient, step), step)
        assert found.item() == pytest.approx(expected, rel=1e-4, abs=1e-6)
