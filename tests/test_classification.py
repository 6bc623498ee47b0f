"""`convexgraph reproduce table1`, on made-up data sets whose classes are easy to tell apart."""

import pytest
import torch

from convexgraph.reproduce import classification

datasets = pytest.importorskip("torch_geometric.datasets")
Data = pytest.importorskip("torch_geometric.data").Data


@pytest.fixture(autouse=True)
def _made_up(tmp_path, monkeypatch):
    """Two rings of citations with telling words, and a collection of paths and stars."""
    nodes = torch.arange(60)
    labels, ring = nodes % 2, torch.stack([nodes, (nodes + 2) % 60])
    parts = enumerate(("train_mask", "val_mask", "test_mask"))
    citations = Data(
        torch.eye(2)[labels].repeat(1, 4),
        torch.cat([ring, ring.flip(0)], dim=1),
        y=labels,
        **{name: nodes // 20 == part for part, name in parts},
    )
    monkeypatch.setattr(datasets, "Planetoid", lambda root, name: [citations])
    monkeypatch.setattr(datasets.TUDataset, "download", lambda _: pytest.fail("a file is missing"))
    pairs = [(5 * g + (1 if g % 2 else k), 5 * g + k + 1) for g in range(40) for k in range(1, 5)]
    files = {
        "A": [f"{a}, {b}\n{b}, {a}" for a, b in pairs],
        "graph_indicator": [1 + node // 5 for node in range(200)],
        "graph_labels": [graph % 2 for graph in range(40)],
    }
    (raw := tmp_path / "MUTAG" / "raw").mkdir(parents=True)
    for name, lines in files.items():
        (raw / f"MUTAG_{name}.txt").write_text("".join(f"{line}\n" for line in lines))


def test_both_networks_learn_nodes_and_graphs(tmp_path):
    rows = classification.table1(True, 0, tmp_path).rows
    assert [row[:2] for row in rows] == [["Cora", "2"], ["MUTAG", "2"]]
    assert all(float(cell.split()[0]) > 0.9 for row in rows for cell in row[2:4])


def test_the_command_takes_its_data_and_names(run, tmp_path):
    code, output = run("reproduce", "table1", "--quick", "--data", ".", "--only", "Cora")
    assert (code, "Cora" in output, "MUTAG" in output) == (0, True, False)
    assert (tmp_path / "table1.png").read_bytes().startswith(b"\x89PNG")
    assert "needs --data" in run("reproduce", "table1")[0]
    assert "a data set is 'cora'" in run("reproduce", "table1", "--data", ".", "--only", "cora")[0]


def test_the_epoch_is_chosen_by_validation_alone():
    epochs = [[(0.8, -0.5), (1.0, 0.0)], [(0.9, -0.4), (0.7, 0.0)], [(0.9, -0.3), (0.6, 0.0)]]
    assert classification._best(epochs) == (0.9, 0.6)
