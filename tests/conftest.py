import pytest
import torch

# The problems here are small, and a second thread only waits, most of all on a busy machine.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
