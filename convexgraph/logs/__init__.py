"""Logs of real plants: from CSV files as people save them to evenly spaced series."""

from convexgraph.logs.log import Log, Schema
from convexgraph.logs.reading import read_log

__all__ = ["Log", "Schema", "read_log"]
