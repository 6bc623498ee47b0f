"""Which parts of a control problem are convex in the controls, by the rules of DCP."""

from collections.abc import Collection
from dataclasses import dataclass

from convexgraph.nn import Curvature
from convexgraph.problems.costs import Cost, Trend

_LIMIT_TRENDS: dict[str, Trend] = {
    "floor": "falling",
    "ceiling": "rising",
    "budget": "ignored",
    "rate": "ignored",
}
_EXACT_TREND = {Curvature.CONVEX: "rising", Curvature.CONCAVE: "falling"}
_TERM_WORDS = {
    "rising": "rises with the readings",
    "falling": "falls as the readings rise",
    "mixed": "can both rise and fall with the readings",
}
_LIMIT_WORDS = {"rising": "holds the readings down", "falling": "holds the readings up"}


def is_exact(trend: Trend, curvature: Curvature) -> bool:
    """Whether a convex function of the readings with this trend is convex in the controls too."""
    return (
        trend == "ignored" or curvature is Curvature.AFFINE or _EXACT_TREND.get(curvature) == trend
    )


@dataclass(frozen=True)
class Part:
    """A term or a limit, whether it is convex in the controls, and the reason in words."""

    name: str
    convex: bool
    reason: str


@dataclass(frozen=True)
class Analysis:
    """The verdict on a control problem. Print it to read it."""

    curvature: Curvature
    parts: tuple[Part, ...]

    @property
    def convex(self) -> bool:
        return not self.breaking

    @property
    def breaking(self) -> tuple[str, ...]:
        """The names of the terms and limits that are not convex in the controls."""
        return tuple(part.name for part in self.parts if not part.convex)

    def __str__(self) -> str:
        verdict = "The problem is convex: a solved plan is a global optimum, and has a gap."
        if self.breaking:
            verdict = (
                f"The problem is not convex, because of {' and '.join(self.breaking)}: "
                "a solved plan is a local optimum."
            )
        lines = [f"- {part.name} {part.reason}." for part in self.parts]
        return "\n".join([verdict, f"The model is {self.curvature} in the controls.", *lines])

    __repr__ = __str__


def analyse(curvature: Curvature, cost: Cost, limits: Collection[str]) -> Analysis:
    """Judge each term of `cost`, and each of the named limits, under a model of this curvature."""
    parts = [
        _judge(term.name, term.readings, curvature, _TERM_WORDS)
        if term.convex
        else Part(term.name, False, "is not declared convex")
        for term in cost.terms()
    ]
    named = ((name, trend) for name, trend in _LIMIT_TRENDS.items() if name in limits)
    parts += [_judge(name, trend, curvature, _LIMIT_WORDS) for name, trend in named]
    return Analysis(curvature, tuple(parts))


def _judge(name: str, trend: Trend, curvature: Curvature, words: dict[str, str]) -> Part:
    if trend == "ignored":
        return Part(name, True, "is convex, and involves the controls alone")
    if curvature is Curvature.AFFINE:
        return Part(name, True, "is convex in the readings, and so in the controls")
    if is_exact(trend, curvature):
        return Part(name, True, f"{words[trend]}, so the model's epigraph form is exact for it")
    return Part(name, False, f"{words[trend]}, so the model must be linearised for it")
