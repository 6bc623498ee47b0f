import json
import os
import subprocess
import sys
from importlib import resources

import pytest
import safetensors.torch
import torch

import convexgraph as cg
from benchmarks.curved import curved_model
from tests.helpers import curved_case, normal


@pytest.fixture
def path(tmp_path):
    cg.save(curved_model(0), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def rewrite(path, **changes):
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["convexgraph"])
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(tensors, path, {"convexgraph": json.dumps(header | changes)})


def test_a_saved_model_comes_back_whole(path):
    model, random_state = curved_model(0), torch.get_rng_state()
    loaded = cg.load(str(path))
    assert torch.equal(torch.get_rng_state(), random_state)
    path.write_bytes(b"")
    layout, past, _ = curved_case(model, 0)
    assert torch.equal(loaded(layout, past, normal(4, 3)), model(layout, past, normal(4, 3)))
    assert all(p.dtype == torch.float64 and p.requires_grad for p in loaded.parameters())


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.9999])
def test_a_truncated_file_is_named(path, share):
    content = path.read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        cg.load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "format version 2.*upgrade convexgraph"),
        ({"kind": "training checkpoint"}, "of kind 'training checkpoint'"),
        ({"config": {"width": 9, "update_layers": 3, "decoder_layers": 4}}, "do not fit"),
        ({"config": {"update_layers": 10**9, "decoder_layers": 4}}, "more layers than"),
    ],
)
def test_a_header_that_does_not_fit_is_named(path, changes, message):
    rewrite(path, **changes)
    with pytest.raises(ValueError, match=message):
        cg.load(path)


@pytest.mark.parametrize("size", ["width", "window", "rank", "waves", "source_width"])
def test_a_header_cannot_ask_for_more_memory_than_the_weights_need(path, size):
    rewrite(path, config=curved_model(0).config | {size: 10**6})
    with pytest.raises(ValueError, match="more weights than it has"):
        cg.load(path)


def test_loading_does_not_import_the_compiler():
    code = "import sys, convexgraph as cg; cg.pretrained('heat'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "convexgraph.storage" in modules
    assert "torch._dynamo" not in modules


def test_other_files_are_refused(path):
    torch.save(curved_model(0).state_dict(), path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        cg.load(path)
    safetensors.torch.save_file({"x": torch.zeros(1)}, path)
    with pytest.raises(ValueError, match="no convexgraph header"):
        cg.load(path)
    with pytest.raises(FileNotFoundError, match="there is no file"):
        cg.load(path.with_name("absent"))


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    content, broken = path.read_bytes(), curved_model(1)
    broken.log_radius.data.fill_(float("nan"))
    with pytest.raises(ValueError, match="log_radius holds NaN"):
        cg.save(broken, path)

    def disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        cg.save(curved_model(1), path)
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


def test_the_shipped_model_is_small_and_each_copy_is_fresh():
    assert len((resources.files("convexgraph") / "weights/heat.safetensors").read_bytes()) < 1e6
    cg.pretrained("heat").log_radius.data.fill_(99)
    assert cg.pretrained("heat").log_radius != 99
    with pytest.raises(ValueError, match="choose heat"):
        cg.pretrained("cold")
