"""Graphs of DGL and PyTorch Geometric, and plain index tensors. Neither library is imported."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from convexgraph.checks import check_edge_shape, check_indices
from convexgraph.nn.topology import Topology

# Sorting edges costs more than a layer, so a graph's topology is kept while that graph lives.
_KNOWN = WeakIdKeyDictionary()


def read_graph(
    source: Any, nodes: int | tuple[int, int] | None, batch: Tensor | None
) -> tuple[Topology, Tensor | None, Topology | None]:
    """The edges, their weights if it has any, and the nodes' graphs if it is a batch of them."""
    library = {kind.__module__.split(".")[0] for kind in type(source).__mro__}
    weights = graphs = None
    if "dgl" in library:
        if not source.is_homogeneous:
            raise ValueError("the DGL graph has several types: pass dgl.to_homogeneous(graph)")
        ends, nodes, sizes = source.edges(), source.num_nodes(), source.batch_num_nodes()
        if batch is None and len(sizes) > 1:
            batch, graphs = torch.repeat_interleave(sizes.long()), len(sizes)
    elif "torch_geometric" in library and not isinstance(source, Tensor):
        if getattr(source, "edge_index", None) is None:
            raise ValueError("the PyG data has no edge_index: pass a homogeneous Data or Batch")
        ends, weights = _ends(source.edge_index), getattr(source, "edge_weight", None)
        nodes = source.num_nodes if "x" in source or "num_nodes" in source else nodes
        if batch is None and source.batch is not None:
            batch, graphs = source.batch, getattr(source, "num_graphs", None)
    else:
        source = torch.from_numpy(source) if isinstance(source, np.ndarray) else source
        ends = _ends(source)
    if nodes is None:
        raise ValueError("the number of nodes is missing: isolated ones are in no edge, so pass it")
    counts = nodes if isinstance(nodes, tuple) else (int(nodes), int(nodes))
    topology = _KNOWN.get(source)
    if topology is None or not _same(topology, ends, counts):
        topology = _KNOWN[source] = _checked("an edge names node", ends, counts)
    if batch is None:
        return topology, weights, None
    if batch.shape != (counts[1],) or batch.is_floating_point():
        raise ValueError(f"batch has shape {tuple(batch.shape)}: pass {counts[1]} whole numbers")
    ends = (torch.arange(len(batch), device=batch.device), batch)
    graphs = graphs or (int(batch.max()) + 1 if len(batch) else 0)
    return topology, weights, _checked("batch names graph", ends, (len(batch), graphs))


def _ends(index: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(index, Tensor):
        raise TypeError(
            "graph must be an edge_index, a DGLGraph, a PyG Data or Batch, or dense weights, "
            f"not {index!r:.60}"
        )
    check_edge_shape("edge_index", index, ", or for an adjacency matrix, floating-point weights")
    index = index.as_tensor() if hasattr(index, "as_tensor") else index
    return index[0], index[1]


def _same(known: Topology, ends: tuple[Tensor, Tensor], counts: tuple[int, int]) -> bool:
    if counts != (known.n_sources, known.n_targets) or known.sources.device != ends[0].device:
        return False
    return known.sources.equal(ends[0]) and known.targets.equal(ends[1])


def _checked(cause: str, ends: tuple[Tensor, Tensor], counts: tuple[int, int]) -> Topology:
    for nodes, count in zip(ends, counts, strict=True):
        check_indices(cause, nodes, count)
    with torch.inference_mode(False):
        sources, targets = (nodes.to(torch.int64, copy=True) for nodes in ends)
    return Topology(sources, targets, *counts)
