"""The learned solver of quadratic programs, its exact finish, and the poster's networks."""

import cvxpy as cp
import pytest
import torch

import convexgraph as cg
from convexgraph.solvers.unrolled import baselines
from convexgraph.solvers.unrolled.program import Iterate, Program, relative_error
from convexgraph.training import qp
from tests.helpers import directional_derivatives, generator, heat_case, heat_model, normal


@pytest.fixture(scope="module")
def solver():
    return cg.pretrained("qp").requires_grad_(False)


def parts(program):
    return [program.P, program.q, program.A, program.b]


def clarabel(P, q, A, b):
    x = cp.Variable(len(q))
    limits = [A.numpy() @ x <= b.numpy()]
    cost = cp.quad_form(x, cp.psd_wrap(P.numpy())) / 2 + q.numpy() @ x
    tight = {"tol_gap_abs": 1e-11, "tol_gap_rel": 1e-11, "tol_feas": 1e-11}
    cp.Problem(cp.Minimize(cost), limits).solve(cp.CLARABEL, **tight)
    return torch.tensor(x.value), torch.tensor(limits[0].dual_value)


def test_the_shipped_solver_is_close_but_never_claims_an_optimum(solver):
    program, optimum = qp.solved(32, qp.TRAINING_SIZE, 777)
    found = solver(*parts(program.to(torch.float32)))
    assert found.x.dtype == torch.float32
    assert relative_error(found.x, optimum).mean() < 1e-4
    longer = solver(*parts(program), rounds=8)
    assert relative_error(longer.x, optimum).median() < 1e-12
    assert set(longer.status) == {cg.Status.APPROXIMATE}
    assert not longer.ok.any()
    torch.testing.assert_close(
        found.violation.double(), program.excess(found.x.double()).amax(1).relu(), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("seed", range(6))
def test_the_exact_finish_equals_clarabel_at_any_scale(solver, seed):
    program = Program.random(1, 6 + seed, 3 * seed + 1, seed % 3, generator(seed))
    P, q, A, b = (part[0] for part in parts(program))
    x, duals = clarabel(P, q, A, b)
    columns, rows = (10 ** normal(len(part), seed=seed) for part in (q, b))
    scaled = (1e4 * P * columns * columns[:, None], 1e4 * q * columns, A * columns * rows[:, None])
    found = solver(*scaled, b * rows, polish=True)
    assert found.status is cg.Status.OPTIMAL
    torch.testing.assert_close(found.x * columns, x, atol=1e-6, rtol=0)
    torch.testing.assert_close(found.duals * rows / 1e4, duals, atol=1e-6, rtol=0)
    torch.testing.assert_close(solver(*scaled, b * rows).x * columns, solver(P, q, A, b).x)


def test_an_optimum_is_a_fixed_point_of_any_weights():
    program, _ = Program.random(1, 8, 6, 2, generator(0)).equilibrated()
    optimum = Iterate(*(part[None] for part in clarabel(*(part[0] for part in parts(program)))))
    for point in list(cg.QPSolver().network(program, optimum))[:6]:
        torch.testing.assert_close(point.x, optimum.x, atol=1e-6, rtol=0)


@pytest.mark.parametrize("polish", [False, True])
def test_gradients_match_differences(solver, polish):
    tensors = parts(Program.random(2, 6, 5, 1, generator(1)))

    def outputs():
        found = solver(*tensors, polish=polish)
        return (found.x * normal(2, 6)).sum(), (found.duals * normal(2, 7)).sum()

    torch.testing.assert_close(*directional_derivatives(outputs, tensors, 1e-7), rtol=1e-4, atol=0)


def test_batches_broadcast_and_rows_may_be_absent(solver):
    P, q, A, b = (part[0] for part in parts(Program.random(1, 5, 3, 0, generator(0))))
    free = torch.linalg.solve(P, -q)
    found = solver(P, q, A, torch.stack([b, b + torch.inf]).unsqueeze(1), polish=True)
    assert found.x.shape == (2, 1, 5)
    torch.testing.assert_close(found.x[1, 0], free)
    torch.testing.assert_close(solver(P, q, A[:0], b[:0], polish=True).x, free)
    assert solver(P, q.expand(0, 5), A, b, polish=True).x.shape == (0, 5)


def test_programs_without_one_optimum_are_not_called_solved(solver):
    one, rows = torch.ones(1, 1).double(), torch.tensor([[1.0], [-1.0]]).double()
    limits = torch.tensor([[1.0, 1.0], [-1.0, -1.0]])
    with pytest.raises(cg.SolveError, match="row 1"):
        solver(one, one[0], rows, limits, polish=True)
    assert solver(one, one[0], rows, limits, polish=True, on_failure="mask").ok.tolist() == [
        True,
        False,
    ]
    with pytest.raises(cg.SolveError, match="bounded"):
        solver(0 * one, one[0], one, one[0], polish=True)
    with pytest.raises(cg.SolveError, match="bounded"):
        solver(torch.ones(2, 2).double(), rows[:, 0], torch.zeros(1, 2), one[0], polish=True)
    with pytest.raises(cg.SolveError, match="feasible"):
        solver(one, 1e16 * one[0], rows, limits[1], polish=True)
    with pytest.raises(ValueError, match="negative eigenvalue"):
        solver(-one, one[0], rows, limits[0], polish=True)
    q = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    with pytest.raises(cg.SolveError, match="not unique"):
        solver(0 * one, q, rows, limits[0], polish=True).x.backward()
    with pytest.raises(ValueError, match=r"A \(2, 1\), b \(1,\)"):
        solver(one, one[0], rows, one[0])


@pytest.mark.parametrize("name", ["heat", "joule"])
@pytest.mark.parametrize("term", [cg.Tracking(), cg.Shortfall(0.1), cg.Excess() + cg.Peak(1e-5)])
def test_mpc_on_the_learned_solver_comes_close_and_polishes(name, term):
    mpc = cg.MPCLayer(cg.pretrained(name), term + cg.Effort(1e-6, 20), horizon=4)
    exact, rough = (mpc.using(solver=s, trace=True)(*heat_case(0)) for s in ("newton", "learned"))
    assert rough.status is cg.Status.APPROXIMATE
    assert rough.cost - exact.cost < 0.02 * (rough.trace.cost[0] - exact.cost)
    torch.testing.assert_close(
        mpc.using(solver="learned", polish=True)(*heat_case(0)).cost, exact.cost
    )
    with pytest.raises(ValueError, match="cannot keep budget"):
        mpc.using(solver="learned")(*heat_case(0), budget=1)


def test_backprop_through_learned_mpc_matches_differences():
    (layout, past, reference), cost = heat_case(0), cg.Tracking() + cg.Excess() + cg.Effort(1e-6)
    mpc = cg.MPCLayer(heat_model(), cost, horizon=4, solver=cg.Learned(1), gradient="backprop")

    def outputs():
        return [(mpc(layout, past, reference).controls * normal(4, 3)).sum()]

    found = directional_derivatives(outputs, [layout.actuators, reference], 1e-8)
    torch.testing.assert_close(*found, rtol=1e-4, atol=0)


def test_the_baselines_converge_and_tuning_helps():
    program, optimum = qp.solved(4, (20, 10, 2), 0)
    for method, start in (
        (baselines.augmented_lagrangian, (0.3, 0.3, 0.1, 0.5, 1.0)),
        (baselines.dual_ascent, (0.05,)),
    ):
        better = baselines.tuned(method, start, program, optimum, 40)
        before, after = (
            relative_error(method(program, s), optimum).mean() for s in (start, better)
        )
        assert after < 0.7 * before


def test_the_posters_networks_learn_without_labels():
    program = Program.random(8, *qp.TRAINING_SIZE, generator(5)).to(torch.float32)
    path = qp.train_poster(15, 0, constrained=True)(program)
    assert len(path) == 7
    assert all((point.duals >= 0).all() for point in path)
    assert program.gradient(*path[0]).norm() < 0.8 * program.q.norm()


def test_training_is_seeded_and_the_solver_is_saved(tmp_path):
    (first, error), (second, _) = qp.train_solver(2), qp.train_solver(2)
    cg.save(first, tmp_path / "qp")
    assert error < 1
    for name, tensor in cg.load(tmp_path / "qp").state_dict().items():
        assert torch.equal(tensor, second.state_dict()[name])
