# %% [markdown]
# # A convex layer from scratch
#
# A convex problem maps its parameters to its solution. Here that map is taken apart, and
# differentiated by hand. The problem is the first example of "Differentiable Convex Optimization
# Layers" (Agrawal, Amos, Barratt, Boyd, Diamond and Kolter, 2019):
#
#     minimise |Fx - g| + λ|x|   subject to   x ≥ 0

# %%
import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np
import torch
from cvxpylayers.torch import CvxpyLayer
from numpy.linalg import norm

# %% tags=["parameters"]
rows, size = 20, 10

# %%
x = cp.Variable(size)
F, g, lam = parameters = cp.Parameter((rows, size)), cp.Parameter(rows), cp.Parameter(nonneg=True)
problem = cp.Problem(cp.Minimize(cp.norm(F @ x - g) + lam * cp.norm(x)), [x >= 0])

# %% [markdown]
# ## What DPP allows
#
# Disciplined parametrized programming treats parameters as affine, and allows a product only if
# one factor is free of them. The last two expressions are convex, and yet not DPP. The cure is to
# compute λ² or λF in torch, and pass the result as one parameter.

# %%
expressions = {
    "|Fx - g|": cp.norm(F @ x - g),
    "λ|x|": lam * cp.norm(x),
    "λ²|x|": lam * lam * cp.norm(x),
    "λ|Fx - g|": lam * cp.norm(F @ x - g),
}
for name, expression in expressions.items():
    print(f"{name:10} convex: {expression.is_convex()}, DPP: {expression.is_dpp()}")

# %% [markdown]
# ## Canonicalise, solve, retrieve
#
# CVXPY rewrites the problem as "minimise c'z subject to b - Az in a cone". DPP makes (A, b, c) an
# affine function of the parameters, and x is a slice of z. So the solve in the middle is the only
# part with a derivative that takes any work.


# %%
def canonicalise(values):
    for parameter, value in zip(parameters, values, strict=True):
        parameter.value = value
    return problem.get_problem_data(cp.SCS)


def solve(values):
    data, chain, inverse = canonicalise(values)
    cone_solution = chain.solve_via_data(problem, data, solver_opts={"eps": 1e-12})
    problem.unpack_results(cone_solution, chain, inverse)  # retrieves x from z
    return x.value


def cone_data(values):
    data = canonicalise(values)[0]
    return np.concatenate([data["A"].toarray().ravel(), data["b"], data["c"]])


random = np.random.default_rng(0)
values, others = ([random.normal(size=p.shape) for p in (F, g)] + [w] for w in (0.5, 2.0))
middle = [(a + b) / 2 for a, b in zip(values, others, strict=True)]
bend = norm(cone_data(middle) - (cone_data(values) + cone_data(others)) / 2)
print(f"the cone data at the midpoint are {bend:.0e} from the mean of both ends")
solution = solve(values)
print("x =", solution.round(3))

# %% [markdown]
# ## The adjoint by hand
#
# Entries of x that are 0 stay 0 under a small change. In the others the objective's slope
# vanishes: with r = Fx - g, that is F'r/|r| + λx/|x| = 0. Its derivative in x is the Hessian H.
# For a loss with the gradient v in x, solve Hw = -v once. The loss's gradient in any parameter is
# then w' times the slope's derivative in that parameter.


# %%
def curvature(v):
    """The Hessian of |v|."""
    return (np.eye(len(v)) - np.outer(v, v) / (v @ v)) / norm(v)


def adjoint(F, g, lam, x, v):
    free, r, w = x > 1e-6, F @ x - g, np.zeros_like(x)
    hessian = F.T @ curvature(r) @ F + lam * curvature(x)
    w[free] = np.linalg.solve(hessian[free][:, free], -v[free])
    in_r = curvature(r) @ F @ w
    return np.outer(r / norm(r), w) + np.outer(in_r, x), -in_r, w @ x / norm(x)


by_hand = np.concatenate([np.ravel(part) for part in adjoint(*values, solution, np.ones(size))])

# %% [markdown]
# ## The same from cvxpylayers
#
# A `CvxpyLayer` does all of this for any DPP problem. Its gradient is only as exact as its solve,
# and it returns no status, so set the tolerance in the constructor and check the answer.


# %%
def by_layer(**settings):
    layer = CvxpyLayer(problem, list(parameters), [x], **settings)
    tensors = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values]
    (found,) = layer(*tensors)
    assert np.allclose(found.detach().numpy(), solution, atol=1e-3)
    return torch.cat([part.ravel() for part in torch.autograd.grad(found.sum(), tensors)]).numpy()


gradients = {
    "Moreau, defaults": by_layer(),
    "diffcp, defaults": by_layer(solver=cp.DIFFCP),
    "diffcp, tight": by_layer(solver=cp.DIFFCP, solver_args={"eps": 1e-10, "mode": "dense"}),
}
errors = {name: norm(found - by_hand) / norm(by_hand) for name, found in gradients.items()}
for name, error in errors.items():
    print(f"{name}: {error:.0e} from the adjoint by hand")

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
weights = np.linspace(0.05, 2.0, 24)
sums = [solve([*values[:2], weight]).sum() for weight in weights]
left.plot(weights, sums, ".", label="solved anew")
left.axline((values[2], solution.sum()), slope=by_hand[-1], color="C1", label="the adjoint's slope")
left.plot(values[2], solution.sum(), "o", color="C1")
left.set(xlabel="λ", ylabel="sum of x", title="One solve gives the tangent")
left.legend()
for name, found in gradients.items():
    right.semilogy(np.sort(abs(found - by_hand)), label=name)
right.set(xlabel="entries of the gradient, sorted", ylabel="distance from the one by hand")
right.set(title="The back end's settings decide the accuracy")
right.legend()
figure.savefig("convex_layer.png")
