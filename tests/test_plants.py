import math

import pytest
import torch

import convexgraph as cg
from tests.helpers import DOUBLE, directional_derivatives, generator

GRID = torch.cartesian_prod(*[torch.linspace(-0.4, 0.4, 9, dtype=DOUBLE)] * 2)
every_plant = pytest.mark.parametrize(
    "kind", [cg.plants.Heat, cg.plants.Joule, cg.plants.Radiating]
)


def mode(kx, ky):
    x, y = (GRID + 0.5).T
    return torch.sin(kx * math.pi * x) * torch.sin(ky * math.pi * y)


@pytest.mark.parametrize(("kx", "ky", "tolerance"), [(1, 1, 0.01), (2, 1, 0.03), (2, 3, 0.07)])
def test_a_mode_heats_up_as_the_pde_says(kx, ky, tolerance):
    # The tolerance is the five-point stencil's error in the rate, (kπΔx)²/12.
    rate = math.pi**2 * (kx**2 + ky**2)
    times = 0.01 * torch.arange(1, 31, dtype=DOUBLE)[:, None]
    expected = (1 - torch.exp(-rate * times)) / rate * mode(kx, ky)
    found = cg.plants.Heat(cg.Layout(GRID, GRID)).rollout(mode(kx, ky).expand(30, -1))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=1e-12)


def test_a_step_is_400_euler_substeps_with_bilinear_weights():
    layout = cg.Layout(*torch.tensor([[[0.125, -0.07]], [[-0.03, 0.26]]], dtype=DOUBLE))
    source, field = torch.zeros(2, 11, 11, dtype=DOUBLE)
    source[4:6, 7:9] = 20 * torch.outer(*torch.tensor([[0.3, 0.7], [0.4, 0.6]], dtype=DOUBLE))
    for _ in range(800):
        around = field[2:, 1:-1] + field[:-2, 1:-1] + field[1:-1, 2:] + field[1:-1, :-2]
        field[1:-1, 1:-1] += 2.5e-5 * ((around - 4 * field[1:-1, 1:-1]) / 0.01 + source[1:-1, 1:-1])
    across, along = torch.tensor([[0.75, 0.25], [0.7, 0.3]], dtype=DOUBLE)
    plant = cg.plants.Heat(layout)
    plant.step([20.0])
    torch.testing.assert_close(plant.step([20.0])[0], across @ field[6:8, 4:6] @ along)
    torch.testing.assert_close(plant.field, field)


def test_joule_is_the_heat_plant_under_the_square_of_its_controls():
    layout, controls = cg.Layout.random(5, 3, dtype=DOUBLE), 50 * torch.rand(6, 3, dtype=DOUBLE)
    expected = cg.plants.Heat(layout).rollout(0.03 * controls**2)
    torch.testing.assert_close(cg.plants.Joule(layout).rollout(controls), expected)


def test_radiating_settles_where_losses_and_conduction_meet_the_source():
    plant = cg.plants.Radiating(cg.Layout(GRID, GRID))
    for _ in range(60):
        plant.step(torch.full((81,), 30.0, dtype=DOUBLE))
    field, inner = plant.field, plant.field[1:-1, 1:-1]
    around = field[2:, 1:-1] + field[:-2, 1:-1] + field[1:-1, 2:] + field[1:-1, :-2]
    lost = 14 * inner**4 - (around - 4 * inner) / 0.01
    torch.testing.assert_close(lost, torch.full_like(lost, 30), atol=1e-6, rtol=0)
    with pytest.raises(ValueError, match="pass smaller controls"):
        plant.step(torch.full((81,), 1e4))


@every_plant
def test_batches_steps_and_rollouts_agree(kind):
    layout = cg.Layout.random(5, 3, batch=(2,), dtype=DOUBLE)
    controls = 50 * torch.rand(4, 1, 6, 3, dtype=DOUBLE)
    plant = kind(layout)
    first = plant.step(controls[..., 0, :])
    whole = plant.rollout(controls)
    stepped = [first, *(plant.step(u) for u in controls.unbind(-2)[1:])]
    torch.testing.assert_close(torch.stack(stepped, -2), whole)
    alone = kind(cg.Layout(layout.sensors[1], layout.actuators[1]))
    torch.testing.assert_close(alone.rollout(controls[2, 0]), whole[2, 1])
    assert not plant.reset().any()


@every_plant
def test_readings_are_differentiable_in_positions(kind):
    layout = cg.Layout.random(5, 3, dtype=DOUBLE)
    controls = 50 * torch.rand(6, 3, dtype=DOUBLE)
    positions = [layout.sensors, layout.actuators]
    torch.testing.assert_close(
        *directional_derivatives(lambda: kind(layout).rollout(controls)[-1], positions)
    )


def test_the_edge_is_cold_and_beyond_it_is_refused():
    plant = cg.plants.Heat(cg.Layout([[0.5, 0.1], [0.0, 0.0]], [[0.3, 0.1]]))
    edge, centre = plant.rollout(torch.full((9, 1), 50.0))[-1]
    assert edge == 0 < centre
    with pytest.raises(ValueError, match=r"layout.actuators holds 0.6 .* off the plate"):
        cg.plants.Heat(cg.Layout([[0.0, 0.0]], [[0.6, 0.0]]))


def test_each_signal_has_its_character():
    drawn = {
        name: cg.plants.excite(20, 100, 6, (10, 50), signal=name, generator=generator(0))
        for name in cg.plants.SIGNALS
    }
    assert all(u.min() >= 10 and u.max() <= 50 for u in drawn.values())
    assert drawn["noise"].diff(dim=1).abs().mean() > 10
    assert (drawn["held"].diff(dim=1) == 0).float().mean() > 0.7
    assert 0 < drawn["ramped"].diff(dim=1).abs().median() < 2
    assert drawn["saturated"].unique().tolist() == [10, 50]
    assert 0.3 < (drawn["resting"] == 10).all(2).float().mean() < 0.7
