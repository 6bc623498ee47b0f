"""Fitting a model to recordings of a plant."""

from convexgraph.training.loop import FitResult, fit
from convexgraph.training.windows import prediction_error

__all__ = ["FitResult", "fit", "prediction_error"]
