"""Graph layers, forward and backward, against the matching ones of DGL and PyTorch Geometric."""

import os
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import torch
from torch import Tensor

from benchmarks.common import print_table
from convexgraph import nn

WIDTH, HEADS, ROUNDS = 64, 8, 21
Run = Callable[[], Tensor]


def report(seed: int) -> None:
    """It reads the data sets from the folder that GRAPH_DATA names."""
    if "GRAPH_DATA" not in os.environ:
        print("Set GRAPH_DATA to a folder for PyTorch Geometric's data sets.")
        return
    os.environ["DGLBACKEND"] = "pytorch"
    from torch_geometric import data, datasets

    torch.manual_seed(seed)
    root = os.environ["GRAPH_DATA"]
    graphs = {name: datasets.Planetoid(root, name)[0] for name in ("Cora", "PubMed")}
    graphs["128 of MUTAG"] = data.Batch.from_data_list(
        list(datasets.TUDataset(root, "MUTAG")[:128])
    )
    header = ["Graph", "Layer", "Inputs", "Ours", "DGL", "PyG", "The faster over ours"]
    print_table(header, (row for name, graph in graphs.items() for row in _rows(name, graph)))


def _rows(name: str, data: Any) -> Iterator[list[str]]:
    fresh = data.batch is not None
    for x in (data.x, torch.randn(data.num_nodes, WIDTH, requires_grad=True)):
        for layer, runs in _layers(x, data.edge_index, fresh).items():
            seconds = list[list[float]]([] for _ in runs)
            cotangent = torch.randn(len(x), WIDTH)
            for _ in range(ROUNDS):
                for run, times in zip(runs, seconds, strict=True):
                    began = time.perf_counter()
                    run().backward(cotangent)
                    times.append(time.perf_counter() - began)
            ours, *peers = (median(times[1:]) for times in seconds)
            cells = (f"{1e3 * value:.1f} ms" for value in (ours, *peers))
            yield [name, layer, str(x.shape[1]), *cells, f"{min(peers) / ours:.2f}x"]


def _layers(x: Tensor, edges: Tensor, fresh: bool) -> dict[str, tuple[Run, Run, Run]]:
    """A `fresh` graph is new in each call, as a mini-batch is. Otherwise all three may cache."""
    import dgl
    from torch_geometric import nn as pyg
    from torch_geometric.utils import to_torch_csr_tensor

    size, kept = x.shape[1], dgl.graph(tuple(edges), num_nodes=len(x))
    # PyG's sums are fastest on a CSR matrix, unless that must be built each time.
    adjacency = edges if fresh else to_torch_csr_tensor(edges.flip(0), size=len(x))

    def index() -> Tensor:
        return edges.clone() if fresh else edges

    def race(ours: Any, first: Any, second: Any, graph: Tensor, *more: Tensor) -> Any:
        return (
            lambda: ours(x, index(), *more),
            lambda: first(dgl.graph(tuple(edges), num_nodes=len(x)) if fresh else kept, x).flatten(
                1
            ),
            lambda: second(x, graph),
        )

    def gin(how: Any, graph: Tensor) -> Any:
        theirs = dgl.nn.GINConv(torch.nn.Linear(size, WIDTH), how)
        other = pyg.GINConv(torch.nn.Linear(size, WIDTH), aggr=how)
        return race(nn.ICGIN(size, [], WIDTH, aggregate=how), theirs, other, graph)

    each = WIDTH // HEADS
    return {
        "GCN": race(
            nn.ICGCN(size, WIDTH, slope=None),
            dgl.nn.GraphConv(size, WIDTH, allow_zero_in_degree=True),
            pyg.GCNConv(size, WIDTH, cached=not fresh, add_self_loops=False),
            adjacency,
        ),
        "GIN": gin("sum", adjacency),
        "GIN, max": gin("max", edges),
        "GAT": race(
            nn.PICGAT(size, each, size, heads=HEADS, slope=None),
            dgl.nn.GATConv(size, each, HEADS, allow_zero_in_degree=True),
            pyg.GATConv(size, each, HEADS, add_self_loops=False),
            edges,
            x,
        ),
    }
