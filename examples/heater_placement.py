# %% [markdown]
# # Heater placement
#
# Where should the heaters go? The best place depends on how they will be driven, so design is a
# problem with MPC inside it. The plan's cost is differentiable in the positions, and
# `optimize_design` follows that gradient.

# %%
import matplotlib.pyplot as plt
import torch

import convexgraph as cg
from convexgraph.plots import draw_paths

# %% tags=["parameters"]
heaters, steps, starts = 6, 60, 3
scenarios, held_out = 8, 32

# %%
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
line = torch.linspace(-0.3, 0.3, 5)
sensors = torch.cartesian_prod(line, line)
layout = cg.Layout(sensors, cg.Layout.random(1, heaters).actuators)


def draw_references(count):
    """A broad warm patch, somewhere near the middle: `(count, 1, sensors)`."""
    centres = 0.3 * torch.rand(count, 1, 2) - 0.15
    return 0.1 * torch.exp(-(sensors - centres).square().sum(-1) / 0.35**2)[:, None]


# %% [markdown]
# ## The design
#
# A batch of references is a set of scenarios, whose costs are summed. The search is local, so it
# also tries random starts.

# %%
model = cg.pretrained("heat").requires_grad_(False)
mpc = cg.MPCLayer(model, cg.Tracking() + cg.Effort(1e-7), horizon=8)
references = draw_references(scenarios)
best = cg.optimize_design(mpc, layout, None, references, steps=steps, starts=starts, progress=False)
print(f"the model's cost fell from {best.initial_loss:.3f} to {best.loss:.3f}")
print(f"cone and KKT gradients differed by at most {best.disagreement:.0e}")

# %% [markdown]
# ## Does it hold on the plant?
#
# An optimiser can exploit a model's errors, and its scenarios. So the test is a closed loop on the
# simulator, with new references. A ring of heaters is what one might have built without it.

# %%
angles = torch.arange(heaters) * 2 * torch.pi / heaters
ring = cg.Layout(sensors, 0.2 * torch.stack([angles.cos(), angles.sin()], dim=1))
new, errors = draw_references(held_out), {}
for name, each in {"random": layout, "ring": ring, "designed": best.layout}.items():
    episode = cg.closed_loop(mpc, cg.plants.Heat(each), new, steps=mpc.horizon)
    errors[name] = (episode.states - new).square().mean((1, 2)).sqrt()
    print(f"{name}: mean RMS tracking error {errors[name].mean():.4f}")

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.6), layout="constrained")
draw_paths(left, best)
left.set(title="The best start's way", xlim=(-0.52, 0.52), ylim=(-0.52, 0.52))
figure.legend(loc="outside lower left", ncols=3, frameon=False)
right.boxplot([error.numpy() for error in errors.values()])
right.set_xticks([1, 2, 3], list(errors))
right.set(ylabel="RMS tracking error", title="On the plant, with new references", ylim=(0, None))
figure.savefig("heater_placement.png")
