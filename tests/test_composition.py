"""Containers, regularisers, the initialisation, and the rest of `ArgminLayer`."""

import cvxpy as cp
import pytest
import torch

import convexgraph as cg
from convexgraph import nn
from convexgraph.nn.initialisation import log_normal
from tests.helpers import DOUBLE, normal

RING = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 0]])


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (
            lambda: torch.nn.Linear(4, 1),
            r"layer 2 \(Linear\) can have negative .* layer 1 \(ReLU\)",
        ),
        (lambda: nn.ICGCN(4, 1), r"layer 2 \(ICGCN\) .*monotone=True"),
        (lambda: nn.Skip(nn.FICNN(4, [2], 1)), r"layer 2 \(Skip\)"),
        (lambda: torch.nn.BatchNorm1d(4), r"layer 2 \(BatchNorm1d\) can learn a negative scale"),
        (lambda: torch.nn.utils.spectral_norm(torch.nn.Linear(4, 1)), "use a plain Linear"),
        (lambda: torch.nn.Tanh(), r"layer 2 \(Tanh\) is not known to be convex"),
        (lambda: torch.nn.LeakyReLU(-1.0), r"layer 2 \(LeakyReLU\)"),
    ],
)
def test_a_composition_that_is_not_convex_names_the_layer(last, message):
    with pytest.raises(ValueError, match=message):
        nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), last())


def test_a_container_knows_its_curvature():
    affine = nn.Sequential(torch.nn.Linear(3, 4), nn.BatchNorm(4), nn.ICGCN(4, 2, slope=None))
    convex = nn.Sequential(affine, nn.FICNN(2, [3], 1))
    assert (affine.curvature, convex.curvature) == (nn.Curvature.AFFINE, nn.Curvature.CONVEX)
    assert not convex.monotone
    nn.constrain(convex, "none")
    assert convex.curvature is nn.Curvature.UNKNOWN
    with pytest.raises(ValueError, match="no convex CVXPY form"):
        convex.eval().expression(cp.Variable((4, 3)), RING)
    with pytest.raises(ValueError, match=r"the cell can have negative weights.*its last step"):
        nn.Recurrent(nn.ConvexLinear(1, 1), nn.FICNN(3, [2], 2), nn.PReLU(2), inputs=1, width=2)


def test_signed_edges_may_carry_an_affine_signal_alone():
    signed = nn.Graph.of(RING, 4, weights=torch.tensor([1.0, -1.0, 2.0, 1.0]))
    first, second = (nn.ICGCN(2, 2, normalize=False, monotone=True) for _ in range(2))
    assert nn.Sequential(first)(normal(4, 2), signed).shape == (4, 2)
    with pytest.raises(ValueError, match=r"layer 1 \(ICGCN\): a negative weight on a convex"):
        nn.Sequential(first, second)(normal(4, 2), signed)


def test_batch_norm_is_torchs_with_a_non_negative_scale():
    ours, theirs = nn.BatchNorm(3), torch.nn.BatchNorm1d(3).double()
    ours.weight.data, theirs.weight.data = -2 * torch.ones(3), 2 * torch.ones(3).double()
    x = 3 + 2 * normal(5, 4, 3)
    for training in (True, True, False):
        expected = theirs.train(training)(x.flatten(0, 1)).view(x.shape)
        torch.testing.assert_close(ours.train(training)(x), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("layer", [nn.BatchNorm(2), nn.Dropout()])
def test_a_network_in_training_mode_is_not_minimised(layer):
    with pytest.raises(ValueError, match=r"call \.eval\(\)"):
        cg.ArgminLayer(nn.Sequential(layer.train()), (2,), bounds=(0, 1))()


@pytest.mark.parametrize(("slope", "smooth"), [(0.01, False), (0.25, False), (0.25, True)])
def test_the_initialisation_keeps_the_moments_of_a_layer_and_the_scale_of_a_stack(slope, smooth):
    activation, options = nn.PReLU(64, slope, smooth=smooth), {"after": (slope, smooth)}
    x = (torch.randn(20_000, 64) + torch.randn(20_000, 1)) / 2**0.5
    z = torch.nn.functional.linear(activation(x), *log_normal(64, 64, slope, smooth))
    assert z.mean(0).abs().max() < 0.05
    assert (z.std(0) - 1).abs().max() < 0.05
    x = x[:500]
    for _ in range(20):
        x = nn.ConvexLinear(64, 64, monotone=True, **options)(activation(x))
        assert 0.3 < x.square().mean().sqrt() < 3


def test_a_gn_block_is_convex_in_nodes_and_edges_together():
    block = nn.Sequential(
        nn.ICGN(2, [3], 2, edge_inputs=1, messages=3),
        nn.ICGN(2, [3], 2, edge_inputs=3, aggregate="max", monotone=True),
    )
    a, b = 3 * normal(2, 200, 4, 3)
    ends = [block((x[..., :2], x[..., 2:]), RING) for x in (a, b, (a + b) / 2)]
    for first, second, middle in zip(*ends, strict=True):
        gap = (first + second) / 2 - middle
        assert gap.min() > -1e-10
        assert gap.max() > 1e-2


def test_a_smooth_network_has_an_epigraph_with_the_same_minimum():
    network, x = nn.FICNN(3, [5, 5], 1, smooth=True), cp.Variable(3)
    output, constraints = network.epigraph(x)
    cost = output[0] + 0.1 * cp.sum_squares(x - 1)
    optimum = cp.Problem(cp.Minimize(cost), constraints).solve(cp.CLARABEL)
    found = cg.ArgminLayer(network, (3,))(pull=0.1, target=torch.ones(3, dtype=DOUBLE))
    assert found.value.item() == pytest.approx(optimum, rel=1e-6)
    torch.testing.assert_close(found.x, torch.from_numpy(x.value), rtol=0, atol=1e-3)


def test_a_minimum_on_a_tie_of_a_max_has_the_closed_form_gradient():
    # max(a, b) + (a - r)² + (b - s)² is least at a = b = (r + s)/2 - 1/4, if |r - s| < 1/2.
    layer = cg.ArgminLayer(nn.Pool("max"), (2, 1))
    target = torch.tensor([[0.1], [0.3]], dtype=DOUBLE, requires_grad=True)
    found = layer(torch.zeros(2, 0, dtype=torch.long), pull=1.0, target=target)
    found.x[0].backward()
    assert found.x.flatten().tolist() == pytest.approx([-0.05, -0.05])
    assert target.grad.flatten().tolist() == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pull": float("nan")}, "^pull holds NaN"),
        ({"weights": float("inf")}, "^weights holds infinity"),
        ({"target": torch.ones(4, 2)}, r"conditions' batch has \(5,\), target has \(4,\)"),
        ({"price": 100.0}, "in an ArgminLayer, pull"),
    ],
)
def test_an_argmins_errors_name_its_own_arguments(arguments, message):
    layer = cg.ArgminLayer(nn.PICNN(2, [4], 1, 3), (2,), solver=cg.Newton(max_iterations=3))
    with pytest.raises((ValueError, cg.SolveError), match=message):
        layer(torch.randn(5, 1, 3), **arguments)


def test_an_argmin_follows_its_conditions_batch_and_dtype():
    layer, context = (
        cg.ArgminLayer(nn.PICNN(2, [4], 1, 3), (2,), bounds=(-1, 1)),
        torch.randn(5, 1, 3),
    )
    found = layer(context, pull=0.1)
    assert (found.x.shape, found.x.dtype, found.outputs.shape) == ((5, 2), torch.float32, (5, 1))
    torch.testing.assert_close(layer(context=context[3], pull=0.1).x, found.x[3])


@pytest.mark.parametrize(
    ("saved", "built"), [("softplus", "abs"), ("abs", "none"), ("none", "abs")]
)
def test_a_state_dict_carries_the_constraint(saved, built):
    first, second, x = nn.FICNN(2, [3], 1), nn.FICNN(2, [3], 1), normal(9, 2)
    nn.constrain(first, saved)
    nn.constrain(second, built)
    first.layers[1].weight.data.normal_()
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(x), second(x))
    assert first.curvature is second.curvature


def test_a_layer_that_leaves_the_rules_gets_no_certificate():
    class Concave(nn.ConvexModule):
        def describe(self, x, dtype):
            return x.rectify(torch.full((1,), 0.2, dtype=dtype)).mirror(torch.ones(1, dtype=dtype))

    found = cg.ArgminLayer(Concave(), (1,), bounds=(-3, 2))(pull=0.1, price=0.3)
    assert found.status is cg.Status.LOCAL_OPTIMUM


@pytest.mark.parametrize("aggregate", ["sum", "max"])
def test_a_graph_with_no_edges_has_a_cvxpy_form(aggregate):
    block, x = nn.ICGN(2, [3], 1, aggregate=aggregate), normal(3, 2)
    variable = cp.Variable((3, 2))
    least = cp.Minimize(cp.sum(block.expression(variable, RING[:, :0])))
    optimum = cp.Problem(least, [variable == x.numpy()]).solve(cp.CLARABEL)
    assert optimum == pytest.approx(block(x, RING[:, :0]).sum().item(), abs=1e-6)


def test_wrong_shapes_and_signs_are_named():
    with pytest.raises(ValueError, match="has 4 channels but the layer takes 3"):
        nn.FICNN(3, [4], 1)(torch.zeros(2, 4))
    with pytest.raises(ValueError, match=r"context has shape \(5, 3\)"):
        nn.PICNN(3, [4], 1, 2)(torch.zeros(5, 3), torch.zeros(5, 3))
    with pytest.raises(ValueError, match="non-negative edge weights"):
        nn.PICGCN(3, 1)(torch.zeros(2, 3), -torch.ones(2, 2))
    with pytest.raises(TypeError, match="edge weights go in"):
        nn.ICGCN(3, 1)(torch.zeros(4, 3), RING, torch.ones(4))
    layer = cg.ArgminLayer(nn.FICNN(3, [4], 1), (3,))
    with pytest.raises(ValueError, match="weights holds a negative"):
        layer(weights=-1.0)
    with pytest.raises(ValueError, match=r"target has shape \(2,\)"):
        layer(pull=1.0, target=torch.zeros(2))


def test_graph_layers_follow_their_formulas():
    x, context, edges = normal(5, 3), normal(5, 2, seed=1), normal(5, 5, seed=2).relu()
    edges[0] = 0
    gcn, gat = nn.PICGCN(3, 4, 2, slope=None), nn.PICGAT(3, 4, 2, heads=2, slope=None)
    for parameter in [*gcn.double().parameters(), *gat.double().parameters()]:
        parameter.data.normal_()
    norm = (edges.sum(1, keepdim=True) * edges.sum(0)).sqrt()
    expected = (edges / norm).nan_to_num() @ x @ gcn.linear.weight.T + gcn.linear.bias
    torch.testing.assert_close(gcn(x, edges, context), expected + gcn.linear.context(context))

    target, source = (context @ gat.scores.weight.T).T.chunk(2)
    scores = torch.nn.functional.leaky_relu(target[:, :, None] + source[:, None, :], 0.2)
    weights = edges * scores.exp()
    heard = (weights / weights.sum(2, keepdim=True)).nan_to_num() @ x
    expected = torch.cat([*(heard @ gat.linear.weight.view(2, 4, 3).mT)], dim=1) + gat.linear.bias
    torch.testing.assert_close(gat(x, edges, context), expected)


def test_what_would_not_be_convex_cannot_be_described():
    x, first = nn.Signal(5, 2), nn.FICNN(2, [4], 3)
    hidden = first.describe(x, DOUBLE)
    with pytest.raises(ValueError, match="monotone=True"):
        nn.FICNN(3, [4], 1).describe(hidden, DOUBLE)
    with pytest.raises(ValueError, match="break convexity"):
        hidden.mix(-torch.ones(5, 1, 5))
    with pytest.raises(ValueError, match=r"within \[0, 1\]"):
        x.rectify(torch.tensor([0.5, 1.5]))
    allowed = nn.Sequential(first, nn.FICNN(3, [4], 1, monotone=True))
    assert allowed.expression(cp.Variable((5, 2))).is_convex()


def test_an_unconstrained_optimiser_cannot_break_convexity():
    network = nn.FICNN(1, [8, 8], 1)
    x = torch.linspace(-2, 2, 50)[:, None]
    optimizer = torch.optim.Adam(network.parameters(), 0.1)
    for _ in range(100):
        optimizer.zero_grad()
        (network(x) - torch.sin(3 * x) - x.square()).square().mean().backward()
        optimizer.step()
    bends = network(x.double()).diff(n=2, dim=0)
    assert bends.min() > -1e-5
    assert bends.max() > 1e-2
