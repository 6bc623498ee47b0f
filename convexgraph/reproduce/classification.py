"""Table 1: convex GCN and GIN against their unconstrained twins, on public data.

Each run reports the test accuracy of the epoch that validated best.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional

from convexgraph import nn
from convexgraph.checks import check_choice
from convexgraph.progress import progress_bar
from convexgraph.reproduce.cases import Report
from convexgraph.seeding import seeded

# The paper's accuracy without and with the constraint.
PAPER = {
    "Cora": (0.81, 0.81),
    "CiteSeer": (0.70, 0.73),
    "PubMed": (0.79, 0.79),
    "MUTAG": (0.85, 0.89),
    "IMDB-BINARY": (0.65, 0.52),
    "IMDB-MULTI": (0.43, 0.39),
    "COLLAB": (0.67, 0.60),
}
_CITATIONS = ("Cora", "CiteSeer", "PubMed")
_SEEDS, _FOLDS, _WIDTH, _BATCH = 10, 10, 32, 32
# Epochs, and how many runs go through the folds.
_SCHEDULES = {"MUTAG": (100, 30), "COLLAB": (20, 5)}
_USUAL_SCHEDULE = (40, 10)


class Scores(NamedTuple):
    validation: float
    test: float


class _Batch(NamedTuple):
    features: Callable[[], Tensor]
    graph: nn.Graph
    labels: Tensor


def table1(quick: bool, seed: int, data: Path, names: Sequence[str] = ()) -> Report:
    """Train on the sets `names` under `data`, which PyTorch Geometric fetches if absent."""
    for name in names:
        check_choice("a data set", name, PAPER)
    names = list(names or (("Cora", "MUTAG") if quick else PAPER))
    figure, rows = Figure(figsize=(9, 4), layout="constrained"), []
    axes = figure.subplots()
    with progress_bar("training", len(names), shown=True) as advance:
        for place, name in enumerate(names):
            pairs = np.array([[s.test for s in pair] for pair in runs(name, data, quick, seed)])
            twin, convex = pairs.T
            error = np.std(convex - twin, ddof=1) / len(pairs) ** 0.5
            cells = [f"{scores.mean():.3f} ± {scores.std(ddof=1):.3f}" for scores in pairs.T]
            difference = f"{(convex - twin).mean():+.3f} ± {error:.3f}"
            rows.append(
                [name, str(len(pairs)), *cells, difference, *(f"{p:.2f}" for p in PAPER[name])]
            )
            for side, (title, colour) in enumerate((("twin", "C3"), ("convex", "C0"))):
                x, scores = place + 0.3 * side - 0.15, pairs[:, side]
                labels = [None, None] if place else [title, f"the paper's {title}"]
                axes.errorbar(
                    x, scores.mean(), scores.std(ddof=1), fmt="o", color=colour, label=labels[0]
                )
                axes.plot(x, PAPER[name][side], "x", color=colour, label=labels[1])
            advance(name)
    axes.set_xticks(range(len(names)), names)
    axes.set(ylabel="test accuracy: mean and standard deviation")
    axes.legend()
    header = ["Data", "Runs", "Twin", "Convex", "Difference", "Paper: twin", "Paper: convex"]
    return Report(
        "Accuracy ± standard deviation; difference ± standard error", header, rows, figure
    )


def runs(name: str, data: Path, quick: bool, seed: int) -> Iterator[tuple[Scores, Scores]]:
    """For each seed or fold, the scores of the twin and of the convex network."""
    try:
        from torch_geometric import datasets
    except ImportError:
        raise ValueError("table1 needs PyTorch Geometric: pip install 'convexgraph[pyg]'") from None
    if name in _CITATIONS:
        citations, (epochs, count) = datasets.Planetoid(str(data), name)[0], (200, _SEEDS)
    else:
        folds = _folds(datasets.TUDataset(str(data), name), seed)
        epochs, count = _SCHEDULES.get(name, _USUAL_SCHEDULE)
    epochs, count = (epochs // 10, 2) if quick else (epochs, count)

    def run(index: int, convex: bool) -> Scores:
        with seeded(seed + index):
            if name in _CITATIONS:
                return _classify_nodes(citations, convex, epochs)
            turn = index % _FOLDS
            return _classify_graphs(folds[turn:] + folds[:turn], convex, epochs, name == "MUTAG")

    for index in range(count):
        yield run(index, False), run(index, True)


def _classify_nodes(data: Any, convex: bool, epochs: int) -> Scores:
    x, graph, labels = functional.normalize(data.x, p=1), nn.Graph.of(data), data.y
    network = nn.Sequential(
        nn.ICGCN(x.shape[1], _WIDTH, self_loops=True),
        nn.Dropout(),
        nn.ICGCN(_WIDTH, int(labels.max()) + 1, self_loops=True, monotone=True, slope=None),
    )
    optimizer = torch.optim.Adam(_prepared(network, convex), 0.01, weight_decay=5e-4)
    # Dropout on the entries that are not 0 is the same as on all, and far cheaper.
    present, dropped, history = x.nonzero(as_tuple=True), x.clone(), []
    for _ in range(epochs):
        dropped[present] = functional.dropout(x[present])
        _descend(
            optimizer, network.train()(dropped, graph)[data.train_mask], labels[data.train_mask]
        )
        with torch.no_grad():
            logits = network.eval()(x, graph)
        history.append([_judge(logits[k], labels[k]) for k in (data.val_mask, data.test_mask)])
    return _best(history)


def _classify_graphs(folds: list[list[_Batch]], convex: bool, epochs: int, summed: bool) -> Scores:
    """Test on the first fold, validate on the second, and train on the others."""
    test, validation, *others = folds
    training = [batch for fold in others for batch in fold]
    classes = max(int(batch.labels.max()) for batch in training) + 1
    layers: list[Any] = [nn.ConvexLinear(test[0].features().shape[1], _WIDTH)]
    for depth in range(3):
        layers += [nn.ICGIN(_WIDTH, [_WIDTH], _WIDTH, monotone=depth > 0)]
        layers += [nn.BatchNorm(_WIDTH), nn.PReLU(_WIDTH)]
    last = [nn.Pool("sum" if summed else "mean"), nn.BatchNorm(_WIDTH), nn.Dropout()]
    network = nn.Sequential(*layers, *last, nn.ConvexLinear(_WIDTH, classes, monotone=True))
    optimizer = torch.optim.Adam(_prepared(network, convex), 0.01, fused=True)
    schedule, history = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs), []

    @torch.no_grad()
    def judge(fold: list[_Batch]) -> tuple[float, float]:
        logits = torch.cat([network.eval()(batch.features(), batch.graph) for batch in fold])
        return _judge(logits, torch.cat([batch.labels for batch in fold]))

    for _ in range(epochs):
        network.train()
        for batch in (training[index] for index in torch.randperm(len(training))):
            _descend(optimizer, network(batch.features(), batch.graph), batch.labels)
        schedule.step()
        history.append([judge(validation), judge(test)])
    return _best(history)


def _folds(dataset: Any, seed: int) -> list[list[_Batch]]:
    """Stratified folds, cut into batches. Without node labels, features are one-hot degrees."""
    from torch_geometric.data import Batch

    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(dataset), generator=generator)
    order = order[dataset.y[order].argsort(stable=True)]
    most = max(int(graph.edge_index[1].bincount().max()) for graph in dataset)

    def batch(indices: Tensor) -> _Batch:
        data = Batch.from_data_list([dataset[int(index)] for index in indices])
        x, degrees = data.x, data.edge_index[1].bincount(minlength=data.num_nodes)
        features = (lambda: torch.eye(most + 1)[degrees]) if x is None else (lambda: x)
        return _Batch(features, nn.Graph.of(data, data.num_nodes), data.y)

    folds = [order[first::_FOLDS] for first in range(_FOLDS)]
    folds = [fold[torch.randperm(len(fold), generator=generator)] for fold in folds]
    return [list(map(batch, fold.tensor_split(-(-len(fold) // _BATCH)))) for fold in folds]


def _prepared(network: nn.Sequential, convex: bool) -> Iterator[torch.nn.Parameter]:
    """The parameters to train. The twin loses its constraints, and starts as plain networks do."""
    if not convex:
        nn.constrain(network, "none")
        for layer in network.modules():
            if isinstance(layer, nn.ConvexLinear):
                torch.nn.init.xavier_uniform_(layer.weight)
                torch.nn.init.zeros_(layer.bias)
    return network.parameters()


def _descend(optimizer: torch.optim.Optimizer, logits: Tensor, labels: Tensor) -> None:
    optimizer.zero_grad()
    functional.cross_entropy(logits, labels).backward()
    optimizer.step()


def _judge(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """The accuracy, and minus the loss to break its ties."""
    right = (logits.argmax(1) == labels).double().mean()
    return float(right), -float(functional.cross_entropy(logits, labels))


def _best(history: list[list[tuple[float, float]]]) -> Scores:
    validation, test = max(history, key=lambda epoch: epoch[0])
    return Scores(validation[0], test[0])
