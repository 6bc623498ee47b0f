"""Each contestant runs in a process of its own, which may hang or die without ending the run."""

import importlib
import io
import multiprocessing
import os
import pickle
import resource
import sys
import warnings
from collections.abc import Mapping
from multiprocessing.connection import Connection
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.common import timed
from benchmarks.speed.tasks import NotApplicableError, Referee, Task

# Quick solves are repeated for this many seconds, and their median is kept.
_REPEAT_FOR = 0.15
_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "torch._dynamo", "cvxpylayers.torch"])


class Job(NamedTuple):
    """One contestant on one draw.

    Attributes:
        settings: those of the module's `prepare`, and optionally torch's "threads".
        cap: the seconds after which the solve is stopped.
        patience: the seconds allowed for the build and the rehearsal.
        rehearse: first take one iteration off the clock, so that nothing is set up on it.
    """

    module: str
    settings: Mapping[str, Any]
    task: Task
    best: Tensor
    cap: float
    patience: float
    rehearse: bool


class Worker:
    """A process that keeps its builds from job to job, and is replaced if it has to be stopped."""

    def __init__(self) -> None:
        self._process: Any = None

    def run(self, job: Job) -> dict[str, Any]:
        """The outcome: "seconds", with "controls" and "gradient" if it ended; or a "note"."""
        if self._process is None:
            self._pipe, theirs = _CONTEXT.Pipe()
            self._process = _CONTEXT.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._pipe.send_bytes(pickle.dumps(job))
            built = self._receive(job.patience, {"note": f"no start in {job.patience:.0f} s"})
            if "note" in built:
                return built
            return built | self._receive(1.5 * job.cap + 1, {"seconds": job.cap, "late": True})
        except (EOFError, ConnectionError):
            self.stop()
            return {"note": "its process died"}

    def _receive(self, seconds: float, otherwise: dict[str, Any]) -> dict[str, Any]:
        if self._pipe.poll(seconds):
            return pickle.loads(self._pipe.recv_bytes())
        self.stop()
        return otherwise

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(pipe: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    warnings.simplefilter("ignore")
    # mpc.pytorch prints warnings, which would land in the tables.
    sys.stdout, threads = io.StringIO(), torch.get_num_threads()
    while True:
        job = pickle.loads(pipe.recv_bytes())
        settings = dict(job.settings)
        torch.set_num_threads(settings.pop("threads", threads))
        try:
            prepare = importlib.import_module(job.module).prepare
            build, solve = timed(lambda: prepare(job.task, **settings))  # noqa: B023
            if job.rehearse:
                solve(Referee(job.task, job.best, 0))
            pipe.send_bytes(pickle.dumps({"build": build}))
            outcome = _measure(solve, job)
        except NotApplicableError as error:
            outcome = {"note": str(error)}
        except ModuleNotFoundError:
            outcome = {"note": "not installed"}
        except MemoryError:
            outcome = {"note": f"needs over {_MEMORY / 1e9:.0f} GB"}
        except Exception as error:
            print(f"{job.module}: {error!r:.300}", file=sys.stderr)
            outcome = {"note": f"failed: {type(error).__name__}"}
        pipe.send_bytes(pickle.dumps(outcome))


def _measure(solve: Any, job: Job) -> dict[str, Any]:
    times: list[float] = []
    while sum(times) < _REPEAT_FOR:
        referee = Referee(job.task, job.best, job.cap)
        controls, gradient = solve(referee)
        times.append(referee.seconds)
    controls = controls.detach().reshape(job.task.start.shape)
    late = times[-1] > job.cap
    return {"seconds": median(times), "late": late, "controls": controls, "gradient": gradient}
