# %% [markdown]
# # Fine-tuning a model on closed-loop cost
#
# A model is usually trained to predict, but it is used to control. When the plant is a
# differentiable simulator, gradients flow through a whole closed loop, so the model can be trained
# on what the controller achieves. Here the model of the linear plate controls a plate that also
# radiates, and so stays colder than the model expects.

# %%
import matplotlib.pyplot as plt
import torch

import convexgraph as cg

# %% tags=["parameters"]
iterations, steps = 30, 10
batch, held_out = 4, 32  # plates in each iteration, and in the final test

# %%
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)


def draw_tasks(count):
    """Plates of 8 sensors and 16 heaters, and readings that each can reach."""
    layout = cg.Layout.random(8, 16, batch=(count,))
    plant = cg.plants.Radiating(cg.Layout(0.5 * layout.sensors, 0.5 * layout.actuators))
    return plant, plant.rollout((15 + 25 * torch.rand(count, 1, 16)).expand(-1, steps + 2, -1))


def incurred(model, plant, reference):
    """The controller's own cost, but on the plant's readings: its mean in each step."""
    cost = cg.Tracking() + cg.Effort(1e-8)
    mpc = cg.MPCLayer(model, cost, horizon=3, bounds=(0, 50), gradient="kkt")
    run = cg.closed_loop(mpc, plant, reference, steps=steps)
    errors = run.states - reference[:, :steps]
    return (errors.square().sum(-1) + 1e-8 * run.controls.square().sum(-1)).mean(0)


test = draw_tasks(held_out)

# %% [markdown]
# ## Training
#
# Each iteration draws new plates, and differentiates every plan and every step of the plant. The
# model stays convex, since its layers see to that. It is now tuned to this cost and these tasks,
# and need not predict any better.

# %%
model, untuned = cg.pretrained("heat"), cg.pretrained("heat").requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)
curve = []
for _ in range(iterations):
    optimizer.zero_grad()
    tasks = draw_tasks(batch)
    loss = incurred(model, *tasks).mean() / incurred(untuned, *tasks).mean()
    loss.backward()
    optimizer.step()
    schedule.step()
    curve.append(loss.item())

# %% [markdown]
# ## On plates that it has not seen
#
# All three controllers have `closed_loop`'s usual correction for a biased model. The last has the
# shipped model of this very plant, which was trained to predict. Most of the cost that remains is
# the effort of heating, which no controller can avoid.

# %%
models = {
    "linear plate's model": untuned,
    "fine-tuned": model,
    "radiating plate's model": cg.pretrained("radiating"),
}
with torch.no_grad():
    costs = {name: incurred(each, *test) for name, each in models.items()}
for name, cost in costs.items():
    print(f"{name}: mean cost {cost.mean():.2e}")

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
left.plot(curve, color="C1")
left.set(xlabel="iteration", ylabel="cost, over the untuned model's", title="Training")
for name, cost in costs.items():
    right.plot(range(1, steps + 1), cost, "o-", label=name)
right.set(xlabel="step", ylabel="mean cost", title="Held-out plates", ylim=(0, None))
right.legend()
figure.savefig("fine_tuning.png")
