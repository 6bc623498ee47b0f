"""`fit` under `torchrun`. This file is also the script that each process runs."""

import os
import subprocess
import sys
from pathlib import Path

import torch

import convexgraph as cg


def train(rank, checkpoint):
    torch.manual_seed(0)
    layout = cg.Layout.random(3, 2, dtype=torch.float64)
    controls = cg.plants.excite(runs=2, steps=30, actuators=2, bounds=(0, 50)).double()
    data = cg.Recording(layout, cg.plants.Heat(layout).rollout(controls), controls)
    torch.manual_seed(rank)
    model = cg.ICGRNN(width=2, rank=4, waves=2).double()
    settings = {"steps": 6, "horizon": 2, "batch_size": 5, "progress": False}
    return cg.fit(model, data, checkpoint=checkpoint, **settings)


def test_two_processes_reach_the_weights_of_one(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    settings = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    settings |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run(
        [*launch, __file__], cwd=tmp_path, env=os.environ | settings, check=True, timeout=600
    )
    alone = train(0, None)
    assert alone.error < alone.curve[0][1]
    for rank in (0, 1):
        shared = cg.load(tmp_path / f"{rank}.safetensors")
        torch.testing.assert_close(shared.state_dict(), alone.model.state_dict())
    assert (tmp_path / "run.checkpoint").exists()


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    cg.save(train(rank, "run.checkpoint").model, f"{rank}.safetensors")
