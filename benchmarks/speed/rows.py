"""The rows of the table. Each differs from the paper's tracking problem as its title says."""

from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.common import EFFORT, MODELS


class Term(NamedTuple):
    """A cost term of the library, by name. Only `Effort` has a target."""

    name: str
    weight: float = 1.0
    target: float = 0.0


TRACKING = (Term("Tracking"), Term("Effort", EFFORT["Tracking"]))
PEERS = ("lbfgsb", "cvxpylayers", "mpc", "ipopt")
DIFFERENTIABLE = ("cone", "cvxpylayers", "mpc")


@dataclass(frozen=True)
class Row:
    """A kind of problem, and who races on it.

    Attributes:
        nodes: the sensors, and as many heaters.
        limit: a hard limit beside the bounds.
        warm: a step of a closed loop, from the last plan.
        gradient: time the backward pass too.
        linearised: the QP alone, for the model's tangent in the middle of the bounds.
        uncapped: the peers that run to the end.
    """

    title: str
    nodes: int = 50
    horizon: int = 10
    batch: tuple[int, ...] = ()
    terms: tuple[Term, ...] = TRACKING
    limit: str | None = None
    model: str = "heat"
    warm: bool = False
    gradient: bool = False
    linearised: bool = False
    uncapped: tuple[str, ...] = ()

    @property
    def peers(self) -> tuple[str, ...]:
        """Adam takes all its steps whatever it reaches, so it races only where it has no cap."""
        if self.linearised:
            return ("qpth",)
        adam = ("adam",) if "adam" in self.uncapped else ()
        return DIFFERENTIABLE if self.gradient else adam + PEERS


_MANY = {"nodes": 10, "batch": (128,)}
ROWS = {
    "paper": Row("50 x 50, horizon 10", uncapped=("adam", "lbfgsb", "cvxpylayers")),
    "warm": Row("warm closed-loop step", warm=True, uncapped=("adam",)),
    "2x2": Row("2 x 2", nodes=2),
    "10x10": Row("10 x 10", nodes=10),
    "80x80": Row("80 x 80", nodes=80),
    "horizon5": Row("horizon 5", horizon=5),
    "horizon50": Row("horizon 50", horizon=50),
    "batch": Row("128 of 10 x 10", **_MANY),
    "shortfall": Row("Shortfall", terms=(Term("Shortfall"), Term("Effort", EFFORT["Shortfall"]))),
    "excess": Row("Excess", terms=(Term("Excess"), Term("Effort", 2.5e-7, 50.0))),
    "total": Row("with Total", terms=(*TRACKING, Term("Total", 0.02))),
    "slew": Row("with Slew", terms=(*TRACKING, Term("Slew", 1e-6))),
    "price": Row("with Price", terms=(*TRACKING, Term("Price", 2e-5))),
    "peak": Row("with Peak", terms=(*TRACKING, Term("Peak", 2e-4))),
    **{name: Row(f"with a {name}", limit=name) for name in ("floor", "ceiling", "budget", "rate")},
    # Joule's power is u², in which a plain Effort is linear and leaves long, flat valleys.
    "joule": Row("joule model", model="joule", terms=(TRACKING[0], Term("Effort", 2.5e-7, 25.0))),
    "radiating": Row("radiating model", model="radiating"),
    "brief": Row("briefly trained model", model=MODELS[1]),
    "qp": Row("the QP alone", linearised=True),
    "batch-qp": Row("128 QPs of 10 x 10", linearised=True, **_MANY),
    "paper-gradient": Row("50 x 50, horizon 10", gradient=True),
    "2x2-gradient": Row("2 x 2", nodes=2, gradient=True),
    "10x10-gradient": Row("10 x 10", nodes=10, gradient=True),
    "80x80-gradient": Row("80 x 80", nodes=80, gradient=True),
    "batch-gradient": Row("128 of 10 x 10", gradient=True, uncapped=DIFFERENTIABLE[:2], **_MANY),
    "qp-gradient": Row("the QP alone", linearised=True, gradient=True),
}
