"""A back end for CvxpyLayer that checks its status, keeps no state, and has accurate derivatives.

Clarabel solves min ½x'Px + q'x subject to Ax + s = b, s ∈ K. The derivative is that of its own
path conditions, Px + q + A'z = 0 and s ∘ z = μ, by one sparse factorisation.
"""

from typing import Any, NamedTuple

import clarabel
import numpy as np
from cvxpylayers.interfaces.base import SolverInterface
from scipy import sparse
from scipy.sparse.linalg import splu

from convexgraph.problems.errors import SolveError

# It aims for the first error, and an answer needs the second.
_AIM, _ANSWER = 1e-14, 1e-8
# Above these errors, derivatives of full epigraphs begin to be wrong in the first digits.
_LINEAR_DERIVATIVE, _CURVED_DERIVATIVE = 1e-12, 1e-10
# Units that hardly matter drown in the default regularisation, and others need it.
_REGULARISATIONS = (1e-8, 1e-12, 1e-14, 1e-10)
_RIDGES = (1e-7, 1e-9, 1e-11, 1e-13, 1e-15)
_DUAL_RIDGE, _REFINEMENTS = 1e-20, 6
# Misfits of the adjoint system, as shares of its right-hand side.
_NEAR, _ENOUGH, _EXACT = 1e-2, 1e-5, 1e-10


class _Solved(NamedTuple):
    """Of the problem whose objective is divided by `unit`."""

    hessian: sparse.csc_array
    matrix: sparse.csc_array
    x: np.ndarray
    s: np.ndarray
    z: np.ndarray
    unit: float
    error: float


class CheckedClarabel(SolverInterface):
    """For linear and second-order cones."""

    canon_solver = "CLARABEL"
    supports_quad_obj = True

    def setup(self, ctx: Any) -> None:
        self._dims = dims = ctx.cone_dims
        if dims.exp or dims.psd or dims.p3d or dims.pnd:
            raise ValueError(
                "this layer takes linear and second-order cones: for others, pass solver=cp.DIFFCP"
            )
        self._rows = _pattern(ctx.reduced_A.problem_data_index)
        self._square = _pattern(ctx.reduced_P.problem_data_index)

    def solve_numpy(
        self, P: Any, q: Any, A: Any, dims: Any, solver_args: Any, needs_grad: bool
    ) -> tuple[np.ndarray, np.ndarray, _Solved]:
        if not all(part is None or np.isfinite(part).all() for part in (P, q, A)):
            raise ValueError("a parameter of the cone problem is not finite")
        size, count = len(q) - 1, dims.zero + dims.nonneg + sum(dims.soc)
        whole = sparse.csc_array((A, self._rows), (count, size + 1))
        matrix, limits = -whole[:, :-1], whole[:, [-1]].toarray().ravel()
        hessian = sparse.csc_array((np.zeros(0) if P is None else P, self._square), (size, size))
        cones = [clarabel.ZeroConeT(dims.zero), clarabel.NonnegativeConeT(dims.nonneg)]
        cones += [clarabel.SecondOrderConeT(length) for length in dims.soc]

        unit, best = 1.0, None
        for regularisation in (_REGULARISATIONS[0], *_REGULARISATIONS):
            data = (sparse.triu(hessian / unit, format="csc"), q[:-1] / unit, matrix, limits)
            settings = _settings({"static_regularization_constant": regularisation} | solver_args)
            result = clarabel.DefaultSolver(*data, cones, settings).solve()
            if "Infeasible" in str(result.status):
                cause = "is infeasible" if "Primal" in str(result.status) else "is unbounded"
                raise SolveError(f"the cone problem {cause}")
            x, s, z = (np.array(part) for part in (result.x, result.s, result.z))
            # Its tolerances are absolute for a cost below 1, unless that is zero.
            cost = abs(result.obj_val)
            cost = cost if cost * unit > 1e3 * _AIM else 1.0
            gap = abs(result.obj_val - result.obj_val_dual) / cost
            error = np.max([result.r_prim, result.r_dual / min(cost, 1), gap])
            if error <= (_ANSWER if best is None else best.error):
                best = _Solved(hessian / unit, matrix, x, s, z, unit, error)
            if error <= _LINEAR_DERIVATIVE / 3:
                break
            unit *= cost
        if best is None:
            raise SolveError(
                f"the cone problem was not solved to {_ANSWER:.0e}: "
                f"Clarabel ended as {result.status}"
            )
        return best.x, best.z * best.unit, best

    def derivative_numpy(
        self, dprimal: np.ndarray, ddual: np.ndarray, saved_state: _Solved
    ) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
        hessian, matrix, x, s, z, unit, error = saved_state
        if error > (_CURVED_DERIVATIVE if self._dims.soc else _LINEAR_DERIVATIVE):
            raise SolveError(
                f"the cone problem was solved to {error:.0e}, too roughly for its derivative: "
                "lift fewer units, or differentiate the MPCLayer itself"
            )
        on_duals, on_slacks = self._products(s, z)
        system = sparse.block_array(
            [[hessian, matrix.T], [-on_slacks @ matrix, on_duals]]
        ).T.tocsc()
        adjoint = _least_solution(system, np.concatenate([dprimal, ddual * unit]), len(x))
        direction, pushes = adjoint[: len(x)], on_slacks.T @ adjoint[len(x) :]
        rows, columns = self._rows
        on_rows = (
            z[rows] * np.append(direction, 0)[columns] - pushes[rows] * np.append(x, 1)[columns]
        )
        on_square = -direction[self._square[0]] * x[self._square[1]] / unit
        return on_square if len(on_square) else None, np.append(-direction / unit, 0), on_rows

    def _products(self, s: np.ndarray, z: np.ndarray) -> list[sparse.csr_array]:
        """The derivatives of s ∘ z in z and in s, with each cone's rows scaled to size 1."""
        dims = self._dims
        lengths = np.array([1] * (dims.zero + dims.nonneg) + list(dims.soc), dtype=int)
        heads, index = np.repeat(np.cumsum(lengths) - lengths, lengths), np.arange(len(s))
        s, z = np.where(index < dims.zero, 0, s), np.where(index < dims.zero, 1, z)
        tails = index[index != heads]
        places = (np.r_[index, tails, heads[tails]], np.r_[index, heads[tails], tails])
        arrows = (np.r_[v[heads], v[tails], v[tails]] / (s + z)[heads][places[0]] for v in (s, z))
        return [sparse.csr_array((arrow, places), (len(s), len(s))) for arrow in arrows]


def _least_solution(system: sparse.csc_array, wanted: np.ndarray, count: int) -> np.ndarray:
    """Solve with ever smaller ridges on the first `count` unknowns, until they blow up.

    Units that hardly matter make the system nearly singular. An exact solution would turn the
    solver's errors in them into errors of the whole gradient.
    """
    kept, error, size = wanted, np.inf, np.abs(wanted).max()
    for ridge in _RIDGES:
        ridges = np.where(np.arange(len(wanted)) < count, ridge, _DUAL_RIDGE)
        factors = splu(system + sparse.diags_array(ridges, format="csc"))
        solution, misfit = np.zeros_like(wanted), wanted
        for _ in range(_REFINEMENTS):
            solution += factors.solve(misfit)
            misfit = wanted - system @ solution
        if (
            error <= _NEAR * size
            and np.abs(solution[:count]).max() > 10 * np.abs(kept[:count]).max()
        ):
            break
        kept, error = solution, np.abs(misfit).max()
        if error <= _EXACT * size:
            break
    if error <= _ENOUGH * size:
        return kept
    raise SolveError(
        "the cone problem's solution has no clear derivative: it may not be unique. "
        "Add an Effort term, or lift fewer units"
    )


def _pattern(index: Any) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of each entry, from CVXPY's compressed columns."""
    rows, starts, _ = index or (np.zeros(0, dtype=int), np.zeros(1, dtype=int), None)
    return rows, np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def _settings(changes: dict[str, Any]) -> Any:
    settings = clarabel.DefaultSettings()
    tolerances = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), _AIM)
    for name, value in ({"verbose": False} | tolerances | changes).items():
        setattr(settings, name, value)
    return settings
