# %% [markdown]
# # A policy that is a convex problem
#
# Approximate dynamic programming (ADP) picks the control that minimises a quadratic guess at the
# cost to come. That is a convex layer, so the guess can be learned by gradient descent through
# simulated runs, as in "Differentiable Convex Optimization Layers" (Agrawal and others, 2019).
#
# The system here is one that needs control: gusts push a puck on ice, and a thruster with
# |u| ≤ 1 must keep it near the origin. The state x holds its position and its velocity.

# %%
import cvxpy as cp
import matplotlib.pyplot as plt
import scipy.linalg
import torch
from cvxpylayers.torch import CvxpyLayer

# %% tags=["parameters"]
iterations, steps = 40, 25
batch, held_out = 16, 200  # runs in each iteration, and in the final test

# %%
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
A = torch.kron(torch.tensor([[1.0, 0.5], [0.0, 1.0]]), torch.eye(2))
B = torch.kron(torch.tensor([[0.125], [0.5]]), torch.eye(2))
EFFORT = 0.1


def draw_gusts(runs):
    return 0.7 * torch.randn(steps, runs, 2)


def simulate(policy, gusts):
    """The mean of |x|² + 0.1 |u|² over steps and runs, the states and the controls."""
    state, path = torch.zeros(gusts.shape[1], 4), []
    for gust in gusts:
        control = policy(state)
        state = state @ A.T + (control + gust) @ B.T
        path.append((state, control))
    states, controls = map(torch.stack, zip(*path, strict=True))
    return (states.square().sum(-1) + EFFORT * controls.square().sum(-1)).mean(), states, controls


# %% [markdown]
# ## The policy
#
#     u = argmin ½|Pu|² + u'(Qx + q)   subject to   |u| ≤ 1
#
# Qx would be a product of two parameters, which DPP forbids, so torch computes it. With Q = 0 and
# q = 0 the policy starts by doing nothing.

# %%
u, root, linear = cp.Variable(2), cp.Parameter((2, 2)), cp.Parameter(2)
problem = cp.Problem(cp.Minimize(cp.sum_squares(root @ u) / 2 + linear @ u), [cp.norm(u) <= 1])
layer = CvxpyLayer(problem, [root, linear], [u])
P, Q, q = weights = [t.requires_grad_() for t in (torch.eye(2), torch.zeros(2, 4), torch.zeros(2))]


def policy(state):
    return layer(P, state @ Q.T + q)[0]


optimizer = torch.optim.Adam(weights, lr=0.1, betas=(0.7, 0.9))
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)
curve = []
for _ in range(iterations):
    optimizer.zero_grad()
    cost = simulate(policy, draw_gusts(batch))[0]
    cost.log().backward()  # the cost falls a hundredfold, and its logarithm keeps one scale
    optimizer.step()
    schedule.step()
    curve.append(cost.item())

# %% [markdown]
# ## On gusts that it has not seen
#
# The baselines are no control at all, and the optimal controller for an unlimited thruster (LQR),
# cut back to |u| ≤ 1. The second is hard to beat, and it is given A and B.

# %%
value = torch.tensor(scipy.linalg.solve_discrete_are(A, B, torch.eye(4), EFFORT * torch.eye(2)))
gain = torch.linalg.solve(EFFORT * torch.eye(2) + B.T @ value @ B, B.T @ value @ A)
policies = {
    "no control": lambda state: torch.zeros(len(state), 2),
    "clipped LQR": lambda state: (-state @ gain.T).renorm(2, 0, 1.0),
    "learned": policy,
}
gusts = draw_gusts(held_out)
with torch.no_grad():
    runs = {name: simulate(rule, gusts) for name, rule in policies.items()}
costs = {name: run[0].item() for name, run in runs.items()}
thrust = runs["learned"][2].norm(dim=-1)
print(", ".join(f"{name}: {cost:.3g}" for name, cost in costs.items()))
print(f"largest thrust {thrust.max():.6f}; at its limit in {(thrust > 0.999).double().mean():.0%}")

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
left.semilogy(curve, color="C2", label="learning, on new gusts each time")
for (name, cost), style in zip(costs.items(), ("C0--", "C1--", "C2:"), strict=True):
    left.plot([0, iterations - 1], [cost, cost], style, label=f"{name}, held out: {cost:.3g}")
left.set(xlabel="iteration", ylabel="mean cost of a step", title="Learning through the runs")
left.legend()
for name, colour in (("no control", "C0"), ("learned", "C2")):
    paths = runs[name][1][:, :8]
    right.plot(paths[..., 0], paths[..., 1], color=colour, linewidth=1)[0].set_label(name)
right.set(title="The puck under the same held-out gusts", aspect="equal", xlabel="x", ylabel="y")
right.legend()
figure.savefig("adp_policy.png")
