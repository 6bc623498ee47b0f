# %% [markdown]
# # Why tracking with a convex model is not convex
#
# An input-convex network F makes each reading convex in the controls u. A cost keeps that only
# where it rises with the reading. The tracking cost (F(u) - r)² falls with the reading below r,
# and there it can bend the wrong way. The plant here heats with u², so its model is well curved.

# %%
import matplotlib.pyplot as plt
import torch

import convexgraph as cg

torch.set_default_dtype(torch.float64)
model = cg.pretrained("joule").requires_grad_(False)
layout = cg.Layout(sensors=[[0.0, 0.0]], actuators=[[0.1, 0.0], [-0.04, 0.09]])
past = cg.History.rest(layout)


def reading(controls):
    """The one sensor after one step, for controls `(..., 2)`."""
    return model(layout, past, controls[..., None, :])[..., 0, 0]


levels = torch.linspace(0, 50, 51)
readings = reading(torch.stack([levels, 0 * levels], dim=1))  # the first heater alone
reference = readings[40].item()
tracking = (readings / reference - 1) ** 2

# %% [markdown]
# ## The usual cure fails
#
# Convex solvers replace x = F(u) by x ≥ F(u). That is exact if the cost pushes x down. Below the
# reference it pushes x up, so the solver sets x = r at no cost, whatever the heaters do. What is
# left is the convex half of the cost, `Excess`, and its optimum leaves the plate cold.

# %%
relaxed = (readings / reference - 1).clamp_min(0) ** 2
weight, price = reference**-2, 0.004
mpc = cg.MPCLayer(model, cg.Tracking(weight) + cg.Price(price), horizon=1, bounds=(0, 50))
half = mpc(layout, past, reference, cost=cg.Excess(weight) + cg.Price(price))
print(f"relaxed: {half.status}, with controls {half.controls[0].tolist()}")
print(mpc.explain())

# %% [markdown]
# ## Two valleys
#
# `MPCLayer` solves the true problem instead, and reports a local optimum. With two heaters and a
# price on u there are two of those, and the start decides which one is found.

# %%
starts = torch.tensor([[[45.0, 15.0]], [[10.0, 48.0]]])
plans = mpc(layout, past, reference, warm_start=starts)
for status, controls, cost in zip(plans.status, plans.controls[:, 0], plans.cost, strict=True):
    print(f"{status} at u = ({controls[0]:.1f}, {controls[1]:.1f}), with cost {cost:.3f}")

# %%
figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
left.plot(levels, readings, label="F(u)")
left.axhline(reference, color="black", linestyle="--", label="reference r")
left.set(title="The model is convex", xlabel="u", ylabel="reading")
middle.plot(levels, tracking, label="(F(u) - r)² / r²")
middle.plot(levels[[0, 30]], tracking[[0, 30]], "o-", color="C3", label="a chord below it")
middle.plot(levels, relaxed, "--", color="C2", label="what x ≥ F(u) leaves")
middle.set(title="Its tracking cost is not", xlabel="u", ylabel="cost")
grid = torch.stack(torch.meshgrid(levels, levels, indexing="xy"), dim=-1)
costs = (reading(grid) / reference - 1) ** 2 + price * grid.sum(-1)
filled = right.contourf(levels, levels, costs.log10(), levels=20, cmap="Blues_r")
figure.colorbar(filled, label="log₁₀ cost", format="%.1f")
right.plot(*starts[:, 0].T, "o", color="C1", label="starts")
right.plot(*plans.controls[:, 0].T, "*", color="C3", ms=15, clip_on=False, label="plans")
for start, end in zip(starts[:, 0], plans.controls[:, 0], strict=True):
    right.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": "C1", "shrinkB": 8})
right.set(title="Two heaters, two local optima", xlabel="u₁", ylabel="u₂")
for axes in (left, middle, right):
    axes.legend()
figure.savefig("not_convex.png")
