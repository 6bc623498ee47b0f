"""Runs a design's starts, here or on the workers that `joblib.parallel_config` names."""

import math
import pickle
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from convexgraph.design.descent import Descent, Settings, Visit
from convexgraph.design.objective import Objective

# Workers report after this many steps, so that a run that is cut short loses no more.
ROUND = 10
# Unpickling rebinds a script's classes in the whole process, so one process takes one job at once.
_LOCK = threading.Lock()


def visits(
    objective: Objective, starts: list[Tensor], settings: Settings
) -> Iterator[tuple[int, Visit]]:
    """Yield each design that has a plan, with the number of its start. The given one is first."""
    descents = [Descent(start, settings, given=not k) for k, start in enumerate(starts)]
    yield 0, next(descents[0].advance(objective, 1))
    if len(starts) > 1 and _has_workers():
        yield from _in_rounds(objective, descents, [Descent(start, settings) for start in starts])
        return
    for number, descent in enumerate(descents):
        for visit in descent.advance(objective, descent.remaining):
            yield number, visit


def _has_workers() -> bool:
    """Threads do not count: they would all move the same tensors."""
    import joblib  # type: ignore[import-untyped]

    backend, _ = joblib.parallel.get_active_backend()
    return joblib.effective_n_jobs(None) > 1 and not getattr(backend, "supports_sharedmem", False)


def _in_rounds(
    objective: Objective, descents: list[Descent], twins: list[Descent]
) -> Iterator[tuple[int, Visit]]:
    import cloudpickle  # type: ignore[import-untyped]
    import joblib

    # One pickle keeps a tensor the same object in the variables, the layer and the functions, and
    # bytes keep a back end from sharing its memory.
    try:
        problem = cloudpickle.dumps((objective, torch.get_default_dtype()))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"the design cannot be sent to a worker ({error}): let its model and functions read "
            "only what can be pickled, or run it outside joblib.parallel_config"
        ) from error
    checked = False
    with joblib.Parallel(batch_size=1) as parallel:
        while live := [number for number, descent in enumerate(descents) if descent.remaining]:
            jobs = (joblib.delayed(_work)(problem, pickle.dumps(descents[k])) for k in live)
            found = []
            for number, result in zip(live, parallel(jobs), strict=True):
                descents[number], made = pickle.loads(result)
                if number and made and not checked:
                    _check_alike(made[0], next(twins[number].advance(objective, 1), None))
                    checked = True
                found += [(number, visit) for visit in made]
            yield from found


def _work(problem: bytes, state: bytes) -> bytes:
    with _LOCK:
        (objective, dtype), descent = pickle.loads(problem), pickle.loads(state)
        own = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            with objective.variables.borrowed():
                return pickle.dumps((descent, list(descent.advance(objective, ROUND))))
        finally:
            torch.set_default_dtype(own)


def _check_alike(there: Visit, here: Visit | None) -> None:
    """A function of an imported module reads the worker's own globals, which do not move."""
    loss = math.nan if here is None else here.loss
    if not math.isclose(there.loss, loss, rel_tol=1e-6, abs_tol=1e-14):
        raise ValueError(
            f"one design has the loss {loss:.9g} here, but {there.loss:.9g} on a worker: a "
            "function draws random numbers, or reads a global of an imported module. Bind such "
            "tensors with functools.partial, or run it outside joblib.parallel_config"
        )
