"""Two independent ways to solve the adjoint system of an `ActiveProblem`.

    Kp + A'y + z = cotangent,   Ap = 0,   p = 0 at the active bounds, and z = 0 off them

Each returns p, y and z.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from convexgraph.problems.active import DEPENDENT, ActiveProblem
from convexgraph.problems.batched import (
    diagonal,
    leading,
    left_product,
    right_product,
    take_columns,
    take_rows,
)
from convexgraph.problems.errors import SolveError
from convexgraph.problems.local import LocalProblem
from convexgraph.problems.whitened import Whitening
from convexgraph.solvers.qp import solve_local

_CONE_TOLERANCE = 1e-8
_REFINED = 1e-9
_CONE_ENTRIES = 200_000
# From whitened rows and a whitened cotangent to p and y.
_Method = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def kkt_adjoint(active: ActiveProblem, cotangent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Eliminate the bounds, factorise K, and project onto rows that may depend on each other."""
    if active.rows.shape[1]:
        return _without_bounds(_by_projection, active, cotangent)
    # With no rows it is a local problem whose active bounds are closed, and whose others are open.
    zeros, none = torch.zeros_like(cotangent), cotangent[:, :0]
    room = zeros.masked_fill(active.sides == 0, torch.inf)
    parts = (zeros, -cotangent, active.rows, none, none, none, -room, room)
    direction, on_bounds = solve_local(LocalProblem(active.hessian, *parts), zeros, first=False)
    return direction, none, on_bounds


def cone_adjoint(active: ActiveProblem, cotangent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Solve the active problem with a CvxpyLayer, and take that layer's own backward pass.

    The layer's time grows as the cube of its rows. So where the active bounds would make it large,
    they are eliminated first, and if it is still too large, this is `kkt_adjoint`.
    """
    (bounds, used), (count, size) = leading(active.sides != 0), active.rows.shape[1:]
    if (count + bounds.shape[1]) * size > _CONE_ENTRIES:
        if count * size > _CONE_ENTRIES:
            return kkt_adjoint(active, cotangent)
        return _without_bounds(_through_layer, active, cotangent)
    sides = active.sides.gather(1, bounds) * used
    bound_rows = torch.nn.functional.one_hot(bounds, size) * sides.unsqueeze(2)
    rows = torch.cat([active.rows, bound_rows], dim=1)
    direction, forces = _whitened(_through_layer, active.hessian, rows, cotangent)
    on_bounds = torch.zeros_like(cotangent).scatter_(1, bounds, forces[:, count:] * sides)
    return direction * (active.sides == 0), forces[:, :count], on_bounds


def _without_bounds(
    method: _Method, active: ActiveProblem, cotangent: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    free, used = leading(active.sides == 0)
    hessian = take_columns(take_rows(active.hessian, free), free)
    if not used.all():
        hessian *= used.unsqueeze(1) & used.unsqueeze(2)
        diagonal(hessian).add_(~used)
    rows = take_columns(active.rows, free) * used.unsqueeze(1)
    direction, on_rows = torch.zeros_like(cotangent), rows.new_zeros(rows.shape[:2])
    if free.shape[1]:
        found, on_rows = _whitened(method, hessian, rows, cotangent.gather(1, free) * used)
        direction.scatter_(1, free, found)
    rest = cotangent - left_product(direction, active.hessian) - left_product(on_rows, active.rows)
    return direction, on_rows, rest * (active.sides != 0)


def _whitened(
    method: _Method, hessian: Tensor, rows: Tensor, cotangent: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply `method` in coordinates where K is the identity, and all else has length 1."""
    whitening = Whitening(hessian)
    (rows, lengths), whitened = whitening.rows(rows), whitening.gradient(cotangent)
    size = whitened.norm(dim=1, keepdim=True).clamp_min(1e-300)
    direction, forces = method(rows, whitened / size)
    return whitening.step(size * direction), size * forces / lengths


def _by_projection(rows: Tensor, cotangent: Tensor) -> tuple[Tensor, Tensor]:
    forces = rows.new_zeros(rows.shape[:2])
    inverse = torch.linalg.pinv(rows, rtol=DEPENDENT)
    for _ in range(2):  # the second projection removes the first one's rounding
        share = left_product(cotangent, inverse)
        cotangent, forces = cotangent - left_product(share, rows), forces + share
    return cotangent, forces


def _through_layer(rows: Tensor, cotangent: Tensor) -> tuple[Tensor, Tensor]:
    on_linear, on_limits, error = _layer_backward(rows, cotangent)
    if not error <= _CONE_TOLERANCE:
        # Rows that depend on each other cannot all hold the solution. A basis of them can.
        left, singular, right = torch.linalg.svd(rows, full_matrices=False)
        kept = singular > DEPENDENT * singular[:, :1]
        on_linear, on_basis, error = _layer_backward(right * kept.unsqueeze(2), cotangent)
        on_limits = right_product(left, (on_basis / singular).where(kept, 0.0))
    if not error <= _CONE_TOLERANCE:
        raise SolveError(
            f'the cone layer\'s adjoint misses its own equations by {error:.1e}: use gradient="kkt"'
        )
    return -on_linear, on_limits


def _layer_backward(rows: Tensor, cotangent: Tensor) -> tuple[Tensor, Tensor, float]:
    """The gradients in q and b of min ½|v|² + q'v subject to Gv ≤ b, and how wrong they are."""
    from convexgraph.problems.cone import cone_layer

    # The derivative does not depend on how large the positive multipliers are. This linear term
    # makes them all 1, so that the back end cannot mistake a weakly held row for an inactive one.
    linear = -rows.sum(1)
    limits = (rows == 0).all(2).double()
    batch, count, variables = rows.shape
    with cone_layer(batch, variables, count) as layer, torch.enable_grad():
        solution, _ = layer(linear.requires_grad_(), rows, limits.requires_grad_())
        backward = partial(torch.autograd.grad, solution, (linear, limits), retain_graph=True)
        on_linear, on_limits = backward(cotangent)
        # Where the rows hold nearly all of the cotangent, the back end's ridge is most of the rest.
        if (right_product(rows, on_linear).norm(dim=1) > _REFINED * on_linear.norm(dim=1)).any():
            on_linear, more = backward(-on_linear)
            on_limits = on_limits + more
    # cvxpylayers reports no status, so its answer is put back into the system.
    errors = [right_product(rows, on_linear), cotangent + on_linear - left_product(on_limits, rows)]
    return on_linear, on_limits, float(torch.cat(errors, dim=1).abs().max())
