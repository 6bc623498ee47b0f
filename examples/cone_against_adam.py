# %% [markdown]
# # Cone solves against gradient-based MPC
#
# The simplest way to plan with a neural model is to run Adam on the controls, and the simplest way
# to differentiate that is to backpropagate through its steps. The other way is to solve to the
# optimum, and differentiate the conditions that hold there. Both are tried here on one problem.

# %%
import matplotlib.pyplot as plt
import torch

import convexgraph as cg

# %% tags=["parameters"]
sensors, heaters, horizon = 20, 10, 5
adam_steps, rates = [8, 32, 128, 512], [0.005, 0.05]

# %%
torch.manual_seed(0)
layout = cg.Layout.random(sensors, heaters, dtype=torch.float64)
controls = 50 * torch.rand(4 + horizon, heaters)
states = cg.plants.Heat(layout).rollout(controls)
past, reference = cg.History(states[:4], controls[:4]), 1.1 * states[4:]
model = cg.pretrained("heat").requires_grad_(False)
mpc = cg.MPCLayer(model, cg.Tracking() + cg.Effort(1e-7), horizon=horizon)

# %% [markdown]
# ## One problem, every solver
#
# `"cone"` hands each local problem to a CvxpyLayer, and `"newton"` solves the same ones natively.
# The gradient is that of a random projection of the controls, in the heaters' positions. Each
# exact path is checked against the other.

# %%
exact = {"cone": "cone", "newton": {"solver": "newton", "gradient": "kkt"}}
adam = {f"Adam({steps}, {lr})": cg.Adam(steps, lr) for lr in rates for steps in adam_steps}
outcomes = cg.compare(mpc, layout, past, reference, solvers=exact | adam, show=False).outcomes
for name, outcome in outcomes.items():
    print(
        f"{name:17} {outcome.plan.status!s:14} {outcome.seconds:6.3f} s, cost "
        f"{outcome.above:8.1e} above the best, gradient error {outcome.gradient_error:.1e}"
    )

# %% [markdown]
# ## A good cost is not a good gradient
#
# The cost is flat near its minimum, so Adam's cost looks fine long before its controls have
# settled. Backpropagation gives the derivative of the steps that were taken, and that need not be
# near the derivative of the optimum.

# %%
figure, panels = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for axes, field in zip(panels, ("above", "gradient_error"), strict=True):
    points = {
        name: (outcome.seconds + outcome.backward_seconds, max(getattr(outcome, field), 1e-16))
        for name, outcome in outcomes.items()
    }
    for lr in rates:
        line = [points[f"Adam({steps}, {lr})"] for steps in adam_steps]
        label = f"Adam at rate {lr}, {adam_steps[0]} to {adam_steps[-1]} steps"
        axes.loglog(*zip(*line, strict=True), "o-", label=label)
    for name in exact:
        axes.plot(*points[name], "*", markersize=14, label=name)
    axes.set(xlabel="seconds, forward and backward")
panels[0].set(ylabel="relative, and at least 1e-16", title="Cost above the optimum")
panels[1].set(ylabel="relative", title="Error of the gradient")
panels[1].legend()
figure.savefig("cone_against_adam.png")
