"""How the learned solvers of quadratic programs are trained."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from convexgraph.progress import progress_bar
from convexgraph.seeding import seeded
from convexgraph.solvers.unrolled.exact import TOLERANCE, finish, residual
from convexgraph.solvers.unrolled.poster import PlainNetwork, PrimalDual, shift_operator
from convexgraph.solvers.unrolled.program import Program, relative_error
from convexgraph.solvers.unrolled.solver import QPSolver

# n, m and r.
TRAINING_SIZE = (80, 45, 10)
STEPS = 5000
# Each layer must cut the primal gradient's norm, or the violation, to this share.
_DESCENT, _ASCENT = 0.98, 0.95
_MULTIPLIER_RATE = 1e-2
_PRIMAL_STEPS = 4


def solved(count: int, size: tuple[int, int, int], seed: int) -> tuple[Program, Tensor]:
    """Random programs, and their optima."""
    program = Program.random(count, *size, torch.Generator().manual_seed(seed))
    optima = []
    for rows in torch.arange(count).split(64):
        scaled, units = program.select(rows).equilibrated()
        optimum = finish(scaled, scaled.zeros())
        if not (residual(scaled, optimum) <= TOLERANCE).all():
            raise FloatingPointError(f"a random program of seed {seed} was not solved")
        optima.append(optimum.x * units.x)
    return program, torch.cat(optima)


def train_solver(steps: int = STEPS, seed: int = 0) -> tuple[QPSolver, float]:
    """The shipped solver, by default, and its mean error on programs held out from training."""
    program, optimum = solved(min(4096, 64 + steps), TRAINING_SIZE, seed)
    scaled, units = program.equilibrated()
    scaled, optimum = scaled.to(torch.float32), (optimum / units.x).float()
    with seeded(seed), progress_bar("training", steps, shown=True) as advance:
        solver = QPSolver()
        optimizer = _Descent(solver.parameters(), 3e-3, steps)
        for _ in range(steps):
            rows = torch.randint(32, len(optimum), (32,))
            part = scaled.select(rows)
            path = list(solver.network(part, part.zeros()))[5::6]
            errors = torch.stack([relative_error(point.x, optimum[rows]) for point in path]) + 1e-11
            # The mean is set by the hardest programs, and the early layers keep training stable.
            optimizer.step(
                errors[-1].mean().log() + errors[-1].log().mean() + 0.2 * errors.log().mean()
            )
            advance(f"error {errors[-1].mean():.1e}")
    held = scaled.select(torch.arange(32))
    with torch.no_grad():
        return solver, float(relative_error(solver.improve(held, 1).x, optimum[:32]).mean())


def train_poster(steps: int, seed: int, *, constrained: bool) -> PrimalDual:
    """Alternate the two unsupervised problems. The constraints' multipliers follow dual ascent.

    The primal network sees the multipliers that the dual network has just passed through.
    """
    with seeded(seed), progress_bar("training", steps, shown=True) as advance:
        model = PrimalDual()
        primal = _Descent(model.primal.parameters(), 1e-2, steps * _PRIMAL_STEPS)
        dual = _Descent(model.dual.parameters(), 3e-3, steps)
        prices = torch.zeros(2, len(model.primal))

        def charged(price: Tensor, norms: list[Tensor], share: float) -> Tensor:
            means = torch.stack([vectors.norm(dim=1).mean() for vectors in norms])
            slack = means[1:] - share * means[:-1]
            charge = price.clone() @ slack
            price.add_(constrained * _MULTIPLIER_RATE * slack.detach()).clamp_min_(0)
            return charge

        for _ in range(steps):
            program = Program.random(8, *TRAINING_SIZE).to(torch.float32)
            model.primal.requires_grad_(False)
            path = model(program)
            violations = [program.excess(point.x).relu() for point in path]
            dual.step(
                charged(prices[1], violations, _ASCENT) - program.lagrangian(*path[-1]).mean()
            )

            model.primal.requires_grad_()
            seen, shift = (
                torch.stack([point.duals for point in path]).detach(),
                shift_operator(program),
            )
            for _ in range(_PRIMAL_STEPS):
                duals = seen[torch.randint(len(seen), (8,)), torch.arange(8)]
                xs = model.minimise(program, shift, duals)
                charge = charged(prices[0], [program.gradient(x, duals) for x in xs], _DESCENT)
                primal.step(program.lagrangian(xs[-1], duals).mean() + charge)
            advance("")
    return model


def train_plain(steps: int, seed: int) -> PlainNetwork:
    """Supervised, on exact optima."""
    program, optimum = solved(min(2048, 16 + steps), TRAINING_SIZE, seed)
    program, optimum = program.to(torch.float32), optimum.float()
    with seeded(seed), progress_bar("training", steps, shown=True) as advance:
        model = PlainNetwork()
        optimizer = _Descent(model.parameters(), 5e-3, steps)
        for _ in range(steps):
            rows = torch.randint(len(optimum), (8,))
            optimizer.step(relative_error(model(program.select(rows)), optimum[rows]).mean())
            advance("")
    return model


class _Descent:
    """Adam with a warm-up, a cosine decay and clipped gradients."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, steps: int) -> None:
        self.parameters = list(parameters)
        self.optimizer = torch.optim.Adam(self.parameters, lr, fused=True)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(
            self.optimizer, lr, total_steps=max(steps, 40), pct_start=0.1, cycle_momentum=False
        )

    def step(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        if nn.utils.clip_grad_norm_(self.parameters, 1.0).isfinite():
            self.optimizer.step()
            self.schedule.step()
