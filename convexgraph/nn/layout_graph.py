"""The edges of a sparse `Layout`, found in time and memory that follow their number."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from convexgraph.data import Layout
from convexgraph.nn.graphs import Graph
from convexgraph.nn.topology import Topology

Nodes = Literal["sensors", "actuators", "all"]
MAX_EDGES = 20_000_000


def layout_graph(layout: Layout, sources: Nodes, targets: Nodes, dtype: torch.dtype) -> Graph:
    """The edges between two kinds of nodes. `"all"` numbers the sensors first.

    Each node hears itself. Rows of a batch are padded to one count by edges of weight 0.
    """
    n, m, batch = layout.n_sensors, layout.n_actuators, layout.batch_shape
    spans = {"sensors": (0, n), "actuators": (n, n + m), "all": (0, n + m)}
    shared = not layout.padded and (layout.edges is not None or not layout.sparse or not batch)
    points = [p.detach().expand(*batch, -1, 2) for p in layout.tensors().values()]
    positions = torch.cat(points, dim=-2).reshape(-1, n + m, 2).double().numpy(force=True)
    real = real_nodes(layout).reshape(-1, n + m).numpy(force=True)
    rows = [
        _edges(layout, places, kept, spans[sources], spans[targets])
        for places, kept in zip(positions, real, strict=True)
        if not shared
    ] or [
        _edges(
            layout, positions[0] if len(positions) else None, None, spans[sources], spans[targets]
        )
    ]
    index = np.zeros((len(rows), 3, max(row.shape[1] for row in rows)), dtype=np.int64)
    for padded, row in zip(index, rows, strict=True):
        padded[:2, : row.shape[1]], padded[2, : row.shape[1]] = row, 1
    with torch.inference_mode(False):
        parts = torch.from_numpy(index).to(layout.sensors.device)
        parts = parts.view(*(() if shared or not batch.numel() else batch), *index.shape[1:])
        out_of, into, present = (part.contiguous() for part in parts.unbind(-2))
    counts = (stop - start for start, stop in (spans[sources], spans[targets]))
    return Graph(Topology(out_of, into, *counts), present.to(dtype).unsqueeze(-1))


def real_nodes(layout: Layout) -> Tensor:
    """Which nodes are not padding, `(..., n + m)`."""
    pairs = zip(layout.tensors().values(), (layout.sensor_mask, layout.actuator_mask), strict=True)
    masks = [torch.ones_like(p[..., 0], dtype=torch.bool) if k is None else k for p, k in pairs]
    return torch.cat([mask.expand(*layout.batch_shape, -1) for mask in masks], dim=-1)


def _edges(
    layout: Layout,
    positions: np.ndarray | None,
    real: np.ndarray | None,
    sources: tuple[int, int],
    targets: tuple[int, int],
) -> np.ndarray:
    """`(2, edges)`, with each end counted from the start of its span."""
    n, nodes = layout.n_sensors, np.arange(layout.n_sensors + layout.n_actuators)
    nodes = nodes if real is None else nodes[real]
    senders, hearers = (
        nodes[(start <= nodes) & (nodes < stop)] for start, stop in (sources, targets)
    )
    if layout.edges is not None:
        pairs = layout.edges.numpy(force=True)
    elif layout.sparse and positions is not None:
        kinds = [kind for kind in (senders[senders < n], senders[senders >= n]) if len(kind)]
        pairs = np.hstack([_near(layout, positions, kind, hearers) for kind in kinds])
    else:
        _check_count(len(senders) * len(hearers))
        pairs = np.stack(np.meshgrid(senders, hearers)).reshape(2, -1)
    lonely = np.setdiff1d(nodes, pairs[0, pairs[0] == pairs[1]])
    pairs = np.hstack([pairs, [lonely, lonely]])
    kept = np.isin(pairs[0], senders) & np.isin(pairs[1], hearers)
    return pairs[:, kept] - np.array([[sources[0]], [targets[0]]])


def _near(
    layout: Layout, positions: np.ndarray, senders: np.ndarray, hearers: np.ndarray
) -> np.ndarray:
    from scipy.spatial import KDTree

    tree = KDTree(positions[senders])
    if layout.neighbours is not None:
        count = min(layout.neighbours, len(senders))
        _check_count(count * len(hearers))
        found = tree.query(positions[hearers], list(range(1, count + 1)))[1]
        return np.stack([senders[found.ravel()], hearers.repeat(count)])
    other = KDTree(positions[hearers])
    _check_count(int(other.count_neighbors(tree, layout.radius)))
    found = other.sparse_distance_matrix(tree, layout.radius, output_type="ndarray")
    return np.stack([senders[found["j"]], hearers[found["i"]]])


def _check_count(edges: int) -> None:
    if edges > MAX_EDGES:
        raise ValueError(
            f"the layout's graph would have {edges:,} edges, and the limit is {MAX_EDGES:,}: "
            "give the Layout fewer neighbours, or a smaller radius"
        )
