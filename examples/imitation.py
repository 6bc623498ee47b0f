# %% [markdown]
# # Recovering a cost by imitation
#
# An MPC layer is a module like any other. This policy has a small network that turns a dial's
# setting into a temperature, and an MPC layer with two unknown cost weights. It sees only an
# expert's controls. The gradient of the imitation loss reaches all four unknowns through the
# optimum of each control problem.

# %%
import matplotlib.pyplot as plt
import torch

import convexgraph as cg

# %% tags=["parameters"]
demonstrations, evaluations = 16, 60

# %%
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
layout = cg.Layout.random(12, 10)
model = cg.pretrained("heat").requires_grad_(False)


class Policy(torch.nn.Module):
    def __init__(self, offset, slope, effort, slew):
        super().__init__()
        self.temperature = torch.nn.Linear(1, 1)
        torch.nn.init.constant_(self.temperature.bias, offset)
        torch.nn.init.constant_(self.temperature.weight, slope)
        # Logarithms keep the weights positive. Only ratios matter, so Tracking's stays at 1.
        self.logs = torch.nn.Parameter(torch.tensor([effort, slew]).log())
        self.mpc = cg.MPCLayer(model, horizon=5, bounds=(0, 50))

    def forward(self, dial):
        effort, slew = self.logs.exp()
        cost = cg.Tracking() + cg.Effort(effort) + cg.Slew(slew)
        reference = 0.1 * self.temperature(dial).view(-1, 1, 1)
        return self.mpc(layout, cg.History.rest(layout), reference, cost=cost).controls

    def unknowns(self):
        line = self.temperature
        return torch.cat([line.bias, line.weight[0], self.logs.exp()]).detach()


expert = Policy(offset=0.2, slope=0.6, effort=1e-6, slew=4e-6).requires_grad_(False)
policy = Policy(offset=0.5, slope=0.0, effort=1e-5, slew=1e-6)
dials, new_dials = torch.rand(2, demonstrations, 1)
shown, before = expert(dials), policy(new_dials).detach()

# %% [markdown]
# ## Training
#
# The gradients are exact, so a quasi-Newton optimiser can use them. The cost is passed in each
# call, and nothing is compiled again.

# %%
optimizer = torch.optim.LBFGS(
    [*policy.temperature.parameters(), policy.logs],
    max_iter=evaluations,
    max_eval=evaluations,
    line_search_fn="strong_wolfe",
)
path = []


def imitation_loss():
    optimizer.zero_grad()
    loss = (policy(dials) - shown).square().mean()
    loss.backward()
    path.append(policy.unknowns())
    return loss


optimizer.step(imitation_loss)
names = ["offset", "slope", "effort", "slew"]
learned = dict(zip(names, policy.unknowns().tolist(), strict=True))
for name, true in zip(names, expert.unknowns(), strict=True):
    print(f"{name}: learned {learned[name]:.3g}, and the expert uses {true:.3g}")
wanted, after = expert(new_dials), policy(new_dials).detach()
errors = [float((found - wanted).norm() / wanted.norm()) for found in (before, after)]
print(f"error of the controls at new settings: {errors[0]:.0e} before, {errors[1]:.0e} after")

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
left.plot(torch.stack(path) / expert.unknowns(), label=names)
left.axhline(1, color="black", linewidth=0.8)
left.set_yscale("symlog", linthresh=2)
left.set_yticks([0, 1, 2, 5, 10], ["0", "1", "2", "5", "10"])
left.set(xlabel="evaluation", ylabel="learned / true", title="The four unknowns")
left.legend()
right.plot(wanted.ravel(), before.ravel(), ".", color="0.6", markersize=3, label="before")
right.plot(wanted.ravel(), after.ravel(), ".", color="C3", markersize=3, label="after")
right.set(xlabel="the expert's control", ylabel="the policy's", title="At new settings of the dial")
right.legend()
figure.savefig("imitation.png")
