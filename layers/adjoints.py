"""Two independent ways to solve the adjoint system of an `ActiveProblem`.

    Kp + A'y + z = cotangent,   Ap = 0,   p = 0 at the active bounds, and z = 0 off them

Each returns p, y and z.
"""

from functools import partial

import torch
from torch import Tensor

from convexgraph.problems.active import DEPENDENT, ActiveProblem
from convexgraph.problems.batched import diagonal, leading, left_product, right_product
from convexgraph.problems.errors import SolveError
from convexgraph.problems.whitened import Whitening

_CONE_TOLERANCE = 1e-8
_REFINED = 1e-9


def kkt_adjoint(active: ActiveProblem, cotangent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Eliminate the bounds, factorise K, and project onto rows that may depend on each other."""
    free = active.sides == 0
    hessian = active.hessian * (free.unsqueeze(1) & free.unsqueeze(2))
    diagonal(hessian).copy_(diagonal(active.hessian))
    whitening = Whitening(hessian)
    rows, lengths = whitening.rows(active.rows * free.unsqueeze(1))
    whitened = whitening.gradient(cotangent * free)
    inverse, on_rows = torch.linalg.pinv(rows, rtol=DEPENDENT), torch.zeros_like(lengths)
    for _ in range(2):  # the second projection removes the first one's rounding
        share = left_product(whitened, inverse)
        whitened, on_rows = whitened - left_product(share, rows), on_rows + share
    direction, on_rows = whitening.step(whitened), on_rows / lengths
    rest = cotangent - left_product(direction, active.hessian) - left_product(on_rows, active.rows)
    return direction, on_rows, rest * ~free


def cone_adjoint(active: ActiveProblem, cotangent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Solve the active problem with a CvxpyLayer, and take that layer's own backward pass."""
    bounds, used = leading(active.sides != 0)
    sides = active.sides.gather(1, bounds) * used
    bound_rows = torch.nn.functional.one_hot(bounds, cotangent.shape[1]) * sides.unsqueeze(2)
    whitening = Whitening(active.hessian)
    rows, lengths = whitening.rows(torch.cat([active.rows, bound_rows], dim=1))
    whitened = whitening.gradient(cotangent)
    size = whitened.norm(dim=1, keepdim=True).clamp_min(1e-300)
    whitened = whitened / size

    on_linear, on_limits, error = _layer_backward(rows, whitened)
    if not error <= _CONE_TOLERANCE:
        # Rows that depend on each other cannot all hold the solution. A basis of them can.
        left, singular, right = torch.linalg.svd(rows, full_matrices=False)
        kept = singular > DEPENDENT * singular[:, :1]
        on_linear, on_basis, error = _layer_backward(right * kept.unsqueeze(2), whitened)
        on_limits = right_product(left, (on_basis / singular).where(kept, 0.0))
    if not error <= _CONE_TOLERANCE:
        raise SolveError(
            f'the cone layer\'s adjoint misses its own equations by {error:.1e}: use gradient="kkt"'
        )
    on_rows, on_bounds = (size * on_limits / lengths).split(
        [active.rows.shape[1], sides.shape[1]], 1
    )
    on_bounds = torch.zeros_like(cotangent).scatter_(1, bounds, on_bounds * sides)
    return whitening.step(-size * on_linear) * (active.sides == 0), on_rows, on_bounds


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
