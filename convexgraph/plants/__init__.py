"""Simulated plants, and control signals to excite them with."""

from convexgraph.plants.excitation import SIGNALS, excite
from convexgraph.plants.heat import Heat

__all__ = ["SIGNALS", "Heat", "excite"]
