"""Simulated plants, and control signals to excite them with."""

from convexgraph.plants.excitation import SIGNALS, excite
from convexgraph.plants.heat import Heat, Joule, Radiating
from convexgraph.plants.plate import Plate
from convexgraph.plants.truth import true_model

__all__ = ["SIGNALS", "Heat", "Joule", "Plate", "Radiating", "excite", "true_model"]
