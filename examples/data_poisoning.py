# %% [markdown]
# # Data poisoning
#
# Fitting a classifier is a convex problem whose parameters are the training points. As a layer, it
# tells how the test loss changes with each point, and so which small changes harm it most. This
# repeats the first experiment of "Differentiable Convex Optimization Layers" (Agrawal and
# others, 2019).

# %%
import cvxpy as cp
import matplotlib.pyplot as plt
import torch
from cvxpylayers.torch import CvxpyLayer
from torch.nn.functional import binary_cross_entropy_with_logits

# %% tags=["parameters"]
budgets = [0.1, 0.2, 0.3, 0.4, 0.5]  # how far each coordinate of a training point may move
trials = 20  # random changes to compare with

# %%
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
labels = torch.arange(60.0) % 2
points = (4 * labels[:, None] - 2) + 3 * torch.randn(60, 2)  # two blobs, at ±(2, 2)
(train, test), (train_labels, test_labels) = points.chunk(2), labels.chunk(2)

# %% [markdown]
# ## Training as a layer
#
#     minimise mean logistic loss of Xβ + b,  plus 0.1 |β|₁ + 0.1 |β|²
#
# The tolerance is set in the constructor, since the default leaves gradients rough.

# %%
X, beta, bias = cp.Parameter((30, 2)), cp.Variable(2), cp.Variable()
scores = X @ beta + bias
misfit = cp.mean(cp.logistic(scores) - cp.multiply(train_labels.numpy(), scores))
problem = cp.Problem(cp.Minimize(misfit + 0.1 * cp.norm1(beta) + 0.1 * cp.sum_squares(beta)))
exact = {"eps": 1e-10, "mode": "dense"}
fit = CvxpyLayer(problem, [X], [beta, bias], solver=cp.DIFFCP, solver_args=exact)


def held_out_loss(beta, bias):
    return binary_cross_entropy_with_logits(test @ beta + bias, test_labels)


leaf = train.clone().requires_grad_()
(gradient,) = torch.autograd.grad(held_out_loss(*fit(leaf)), leaf)

# %% [markdown]
# ## The attack
#
# Each coordinate moves by the whole budget, in the direction of its gradient. Plain CVXPY then
# trains again, which also checks the layer: for small budgets the loss must rise as predicted.


# %%
def retrain(points):
    X.value = points.numpy()
    problem.solve(solver=cp.CLARABEL)
    assert problem.status == cp.OPTIMAL
    return torch.tensor(beta.value), torch.tensor(bias.value)


def rise(change):
    return (held_out_loss(*retrain(train + change)) - clean).item()


clean, slope = held_out_loss(*retrain(train)), gradient.abs().sum().item()
measured_slope = (rise(0.01 * gradient.sign()) - rise(-0.01 * gradient.sign())) / 0.02
attacked = [rise(budget * gradient.sign()) for budget in budgets]
signs = torch.randn(trials, 30, 2).sign()
by_chance = [max(rise(budget * sign) for sign in signs) for budget in budgets]
print(f"slope of the test loss: {slope:.5f} by the layer, {measured_slope:.5f} by retraining")
print(f"test loss {clean:.3f}; attacked +{attacked[-1]:.3f}; by chance +{by_chance[-1]:.3f}")

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.4), layout="constrained")
left.scatter(*train.T, c=[f"C{int(label)}" for label in train_labels])
left.quiver(*train.T, *gradient.T, angles="xy", width=0.004)
poisoned = train + budgets[-1] * gradient.sign()
for name, data, style in (("clean", train, "-"), ("poisoned", poisoned, "--")):
    normal, offset = retrain(data)
    foot = -offset * normal / normal.square().sum()
    left.axline(foot, slope=float(-normal[0] / normal[1]), color="0.4", ls=style, label=name)
left.set(title="Training points, gradients and the boundary", aspect="equal")
left.legend()
right.plot([0, *budgets], [0, *attacked], "o-", color="C3", label="along the gradient's signs")
right.plot([0, *budgets], [0, *by_chance], "o-", color="0.4", label=f"worst of {trials} random")
right.axline((0, 0), slope=slope, color="C3", linestyle=":", label="predicted by the gradient")
right.set(xlabel="budget", ylabel="rise of the test loss", title="The harm done")
right.legend()
figure.savefig("data_poisoning.png")
