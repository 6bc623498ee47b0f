"""What is known about the shape of a function."""

from enum import StrEnum


class Curvature(StrEnum):
    """The shape of a model's readings as a function of its controls."""

    AFFINE = "affine"
    CONVEX = "convex"
    CONCAVE = "concave"
    UNKNOWN = "of unknown curvature"
