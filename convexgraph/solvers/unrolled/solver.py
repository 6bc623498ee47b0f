"""The learned solver of quadratic programs, as users call it."""

from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from convexgraph.checks import (
    as_floating,
    broadcast_batches,
    check_choice,
    check_count,
    check_devices,
    check_finite,
)
from convexgraph.data import common_dtype
from convexgraph.problems.definite import is_definite
from convexgraph.problems.errors import SolveError
from convexgraph.solvers.solution import Status, statuses
from convexgraph.solvers.unrolled import exact
from convexgraph.solvers.unrolled.network import StepNetwork
from convexgraph.solvers.unrolled.program import Iterate, Program

MAX_SIZE = 20_000


@dataclass(frozen=True, eq=False)
class QPResult:
    """The answer for each batch row. `x` and `duals` are differentiable.

    Attributes:
        stationarity: the largest entry of |Px + q + A'λ|.
        violation: the largest entry of Ax - b, or 0.
        residual: the largest relative KKT residual, after equilibration.
        status: `APPROXIMATE`, unless `polish` has proved an optimum or failed to.
        ok: whether that is `OPTIMAL`.
    """

    x: Tensor
    duals: Tensor
    stationarity: Tensor
    violation: Tensor
    residual: Tensor
    status: Any
    ok: Tensor


class QPSolver(nn.Module):
    """Minimises ½ x'Px + q'x subject to Ax ≤ b approximately, by 36 learned primal-dual layers.

    `cg.pretrained("qp")` is a trained one. It computes in the dtype of its arguments.
    """

    def __init__(self, *, width: int = 32) -> None:
        super().__init__()
        check_count("width", width)
        self.config, self.network = {"width": int(width)}, StepNetwork(width)

    def forward(
        self,
        P: Tensor,
        q: Tensor,
        A: Tensor,
        b: Tensor,
        *,
        rounds: int = 1,
        polish: bool = False,
        on_failure: Literal["raise", "mask"] = "raise",
    ) -> QPResult:
        """Take `(..., n, n)`, `(..., n)`, `(..., m, n)` and `(..., m)`; an infinite b is no limit.

        Args:
            rounds: how often to run all layers. A round that makes things worse is taken back.
            polish: finish exactly in float64, from the learned answer. Gradients are then those of
                the optimum, and otherwise those of the layers.
            on_failure: `"mask"` returns a row that fails with its status, and does not raise.
        """
        check_count("rounds", rounds)
        check_choice("on_failure", on_failure, ("raise", "mask"))
        program, batch, dtype = _read(P, q, A, b)
        scaled, units = (program.to(torch.float64) if polish else program).equilibrated()
        with torch.set_grad_enabled(torch.is_grad_enabled() and not polish):
            point = self.improve(scaled, rounds)
        if polish:
            if not is_definite(
                scaled.P.detach(), -1e-6 if dtype == torch.float32 else -1e-10
            ).all():
                raise ValueError("P has a negative eigenvalue: pass a convex program")
            point = exact.finish(scaled, point) if len(point.x) else point
        with torch.no_grad():
            residual = exact.residual(scaled, point)
        ok = (residual <= exact.TOLERANCE) & polish
        status = torch.where(
            ok, Status.OPTIMAL, Status.ITERATION_LIMIT if polish else Status.APPROXIMATE
        )
        status = status.masked_fill(~residual.isfinite(), Status.NUMERICAL_ERROR)
        if on_failure == "raise" and (failed := (status > Status.APPROXIMATE).nonzero()).numel():
            raise SolveError(
                f"row {int(failed[0])} of the flat batch ended with residual "
                f"{float(residual[failed[0]]):.1e}: check that it is feasible and bounded"
            )
        if (
            polish
            and torch.is_grad_enabled()
            and any(t.requires_grad for t in (scaled.P, scaled.q, scaled.A, scaled.b))
        ):
            live = exact.with_gradient(scaled, point)
            point = Iterate(
                *(a.where(ok.unsqueeze(1), c) for a, c in zip(live, point, strict=True))
            )
        x, duals = ((part * unit).to(dtype) for part, unit in zip(point, units, strict=True))
        with torch.no_grad():
            stationarity = program.gradient(x, duals).abs().amax(1)
            violation = nn.functional.pad(program.excess(x), (0, 1)).amax(1)
        fields = [part.view(*batch, *part.shape[1:]) for part in (x, duals)]
        fields += [part.to(dtype).view(batch) for part in (stationarity, violation, residual)]
        return QPResult(*fields, statuses(status, batch), ok.view(batch))  # type: ignore[call-arg]

    def improve(self, program: Program, rounds: int, duals: Tensor | None = None) -> Iterate:
        """The best end of `rounds` runs on an equilibrated program, each from the best so far."""
        best, trust = program.zeros(), torch.ones_like(program.q[:, :1])
        best = best if duals is None else best._replace(duals=duals)
        least = program.errors(best).detach().norm(dim=1, keepdim=True)
        for _ in range(rounds):
            (end,) = deque(self.network(program, best, trust), maxlen=1)
            error = program.errors(end).detach().norm(dim=1, keepdim=True)
            better = error < least
            best = Iterate(*(new.where(better, old) for new, old in zip(end, best, strict=True)))
            least, trust = error.where(better, least), trust.where(better, trust / 2)
        return best


def _read(*given: Any) -> tuple[Program, torch.Size, torch.dtype]:
    tensors = {name: as_floating(name, part) for name, part in zip("PqAb", given, strict=True)}
    check_devices(tensors)
    (P, q, A, b), dtype = tensors.values(), common_dtype(*tensors.values())
    n, m = (q.shape[-1:] or (0,))[0], (b.shape[-1:] or (-1,))[0]
    if not n or P.shape[-2:] != (n, n) or A.shape[-2:] != (m, n):
        shapes = ", ".join(f"{name} {tuple(part.shape)}" for name, part in tensors.items())
        raise ValueError(
            f"the shapes are {shapes}: pass (..., n, n), (..., n), (..., m, n), (..., m)"
        )
    if max(n, m) > MAX_SIZE:
        raise ValueError(f"the program has {n} variables and {m} rows, and the limit is {MAX_SIZE}")
    if dtype not in (torch.float32, torch.float64):
        raise TypeError(f"the program is {dtype}: pass float32 or float64")
    for name, tensor in tensors.items():
        check_finite(name, tensor.masked_fill(tensor.isposinf(), 0) if name == "b" else tensor)
    if (absent := b.isposinf()).any():
        A, b = A * ~absent.unsqueeze(-1), b.masked_fill(absent, 0.0)
    parts = dict(zip("PqAb", (((P + P.mT) / 2, 2), (q, 1), (A, 2), (b, 1)), strict=True))
    batch = broadcast_batches({name: part.shape[:-rank] for name, (part, rank) in parts.items()})
    flat = (
        part.to(dtype)
        .expand(*batch, *part.shape[-rank:])
        .reshape(batch.numel(), *part.shape[-rank:])
        for part, rank in parts.values()
    )
    return Program(*flat), batch, dtype
