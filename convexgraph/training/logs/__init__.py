"""Fitting a model to a log of one plant."""
