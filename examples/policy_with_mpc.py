"""An MPC layer inside a PyTorch model: a network learns which reference to hand to the controller.

An expert's controls are all that it sees. The gradient of the imitation loss reaches the network
through the optimum of each control problem.
"""

import torch

import convexgraph as cg


class Policy(torch.nn.Module):
    """Maps a dial's setting to a temperature, and lets MPC work out the heaters."""

    def __init__(self) -> None:
        super().__init__()
        self.temperature = torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(self.temperature.weight)
        torch.nn.init.constant_(self.temperature.bias, 0.5)
        model = cg.pretrained("heat").requires_grad_(False)
        self.mpc = cg.MPCLayer(model, cg.Tracking() + cg.Effort(1e-6), horizon=5, bounds=(0, 50))

    def forward(self, layout: cg.Layout, past: cg.History, dial: torch.Tensor) -> torch.Tensor:
        reference = 0.1 * self.temperature(dial).view(-1, 1, 1)
        return self.mpc(layout, past, reference).controls


torch.manual_seed(0)
layout = cg.Layout.random(12, 10)
past, dial = cg.History.rest(layout), torch.rand(16, 1)
policy = Policy()
expert = policy.mpc(layout, past, 0.1 * (0.2 + 0.6 * dial).view(-1, 1, 1)).controls

optimizer = torch.optim.Adam(policy.temperature.parameters(), lr=0.05, betas=(0.7, 0.99))
for _ in range(100):
    optimizer.zero_grad()
    (policy(layout, past, dial) - expert).square().mean().backward()
    optimizer.step()

slope, offset = (parameter.item() for parameter in policy.temperature.parameters())
print(f"learned {offset:.2f} + {slope:.2f} * dial; the expert uses 0.20 + 0.60 * dial")
