"""The shipped QP solver: its time beside its baseline, OSQP and DAQP, and public MPC problems."""

import os
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

import convexgraph as cg
from benchmarks.common import print_table, timed
from convexgraph.reproduce.unrolled import classical
from convexgraph.solvers.unrolled.program import Program, relative_error
from convexgraph.training.qp import TRAINING_SIZE, solved

BATCH = 256
# OSQP stops at the loosest of these that is as accurate as the learned answer.
OSQP_TOLERANCES = (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 1e-4, 1e-5, 1e-6)


@torch.no_grad()
def report(seed: int) -> None:
    solver, baselines = cg.pretrained("qp"), classical(False, seed)
    rows = []
    for size, count in ((TRAINING_SIZE, 1), (TRAINING_SIZE, BATCH), ((400, 225, 50), 16)):
        program, optimum = solved(count, size, seed + 1)
        single = program.to(torch.float32)
        methods = {name: partial(baselines[name], single) for name in list(baselines)[1:]}
        methods = {"learned, float32": partial(_learned, solver, single)} | methods
        label = f"{count} of n = {size[0]}"
        rows += [[label, *row] for row in _race(solver, program, optimum, methods)]
    print_table(["Batch", "Method", "Time", "Mean error"], rows)
    if "MPC_QP_DATA" in os.environ:
        _public(solver, Path(os.environ["MPC_QP_DATA"]))
    else:
        print("Set MPC_QP_DATA to a folder with qpsolvers/mpc_qpbenchmark's .npz files.")


def _learned(solver: cg.QPSolver, program: Program, **options: Any) -> Tensor:
    return solver(program.P, program.q, program.A, program.b, **options).x


def _race(solver: cg.QPSolver, program: Program, optimum: Tensor, methods: Any) -> list[list[str]]:
    def error(x: Tensor) -> float:
        return float(relative_error(x, optimum).mean())

    reached = error(next(iter(methods.values()))())
    enough = next((t for t in OSQP_TOLERANCES if error(_osqp(program, t)) <= reached), 1e-6)
    methods = methods | {
        f"OSQP at {enough:.0e}": partial(_osqp, program, enough),
        "learned and polished": partial(_learned, solver, program, polish=True),
        "DAQP": partial(_daqp, program),
    }
    results = {name: timed(method, 5) for name, method in methods.items()}
    return [[name, f"{1e3 * t:.1f} ms", f"{error(x):.0e}"] for name, (t, x) in results.items()]


def _each(program: Program) -> Any:
    return zip(
        *(part.numpy() for part in (program.P, program.q, program.A, program.b)), strict=True
    )


def _osqp(program: Program, tolerance: float) -> Tensor:
    import osqp

    found, settings = [], {"eps_abs": tolerance, "eps_rel": tolerance, "check_termination": 5}
    for P, q, A, b in _each(program):
        problem, sparse = osqp.OSQP(), scipy.sparse.csc_matrix
        problem.setup(sparse(np.triu(P)), q, sparse(A), None, b, verbose=False, **settings)
        found.append(problem.solve(raise_error=False).x)
    return torch.tensor(np.array(found))


def _daqp(program: Program) -> Tensor:
    import daqp

    return torch.tensor(np.array([daqp.solve(*parts)[0] for parts in _each(program)]))


def read_public(path: Path) -> Program:
    """One problem, with each equality as two rows."""
    with np.load(path) as file:

        def get(key: str) -> Any:
            try:
                return torch.tensor(file[key], dtype=torch.float64)
            except ValueError:  # an unused key holds a pickled None
                return None

        P, q, G, h, A, b, lower, upper = map(get, ("P", "q", "G", "h", "A", "b", "lb", "ub"))
    eye = torch.eye(len(q), dtype=torch.float64)
    sides = ((1, G, h), (1, A, b), (-1, A, b), (1, eye, upper), (-1, eye, lower))
    pairs = [(sign * rows, sign * ends) for sign, rows, ends in sides if ends is not None]
    rows, ends = (torch.cat(column) for column in zip(*pairs, strict=True))
    return Program(*(part[None] for part in (P, q, rows[ends.isfinite()], ends[ends.isfinite()])))


def _public(solver: cg.QPSolver, folder: Path) -> None:
    families, rows = defaultdict(list), []
    for path in sorted(folder.glob("*.npz")):
        families[path.stem.rstrip("0123456789")].append(read_public(path))
    for family, programs in families.items():
        optima, alone, longer, misses = [_daqp(program) for program in programs], [], [], []
        for program, optimum in zip(programs, optima, strict=True):
            alone.append(float(relative_error(_learned(solver, program), optimum)))
            longer.append(float(relative_error(_learned(solver, program, rounds=10), optimum)))
            ours, best = (
                float(program.lagrangian(x, program.zeros().duals))
                for x in (_learned(solver, program, polish=True), optimum)
            )
            misses.append(abs(ours - best) / max(1, abs(best)))
        alike = [program for program in programs if program.A.shape == programs[0].A.shape]
        batch = Program(*(torch.cat([getattr(p, name) for p in alike]) for name in "PqAb"))
        methods = (partial(_learned, solver, polish=True), partial(_osqp, tolerance=1e-6), _daqp)
        times = (f"{1e3 * timed(partial(method, batch), 3)[0]:.1f} ms" for method in methods)
        errors = (f"{median(found):.0e} ({max(found):.0e})" for found in (alone, longer))
        rows.append([family, len(programs), *errors, f"{max(misses):.0e}", len(alike), *times])
    header = ["Family", "Problems", "Error alone", "10 rounds", "Polished cost's error", "Batch"]
    print_table([*header, "Polished", "OSQP at 1e-6", "DAQP"], rows)
