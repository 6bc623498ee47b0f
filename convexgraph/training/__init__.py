"""Fitting a model to recordings or to a log of a plant."""

from typing import Any, overload

from torch import nn

from convexgraph.data import Recording
from convexgraph.training.logs.fitting import LogFit, fit_log
from convexgraph.training.loop import FitResult, fit_network
from convexgraph.training.windows import prediction_error

__all__ = ["FitResult", "LogFit", "fit", "fit_log", "fit_network", "prediction_error"]


@overload
def fit(model: nn.Module, /, *data: Any, **settings: Any) -> FitResult: ...
@overload
def fit(log: object, /, *arrays: Any, **settings: Any) -> LogFit: ...
def fit(first: Any, /, *others: Any, **settings: Any) -> FitResult | LogFit:
    """Learn a plant's dynamics.

    - `fit(log)` and `fit(states, controls, disturbances=None)` make a model of one plant. The
      settings are those of `fit_log`.
    - `fit(model, recordings)` trains a network that reads positions, such as an `ICGRNN`. The
      settings are those of `fit_network`.
    """
    lead = first[0] if isinstance(first, list | tuple) and first else first
    if isinstance(lead, nn.Module | Recording):
        return fit_network(first, *others, **settings)
    return fit_log(first, *others, **settings)
