"""Runs jobs, each in a process of its own. They compile side by side, and then measure one at a time.

So a job that hangs, fills the card or corrupts its CUDA context costs no other its result.
"""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

Figures = dict[str, Any]
Measurement = Callable[[], Figures]
Job = Callable[[], Measurement]
"""Compiles, and returns what is left to do once it has the machine to itself. It must pickle."""

FAILED, LATE = "FAILED", "out of time"
COMPILING_SHARE = 0.7
"""Of the time that is left. Jobs that have not compiled by then give way to those that have."""

CONTEXT = multiprocessing.get_context("forkserver")  # The server imports once, and starts none of JAX's backends.
CONTEXT.set_forkserver_preload(["benchmarks.accelerator.rows"])


def _serve(job: Job, parent: Connection) -> None:
    try:
        measure = job()
        parent.send({})
        parent.recv()
        parent.send(measure())
    except Exception as error:
        traceback.print_exc()
        parent.send({"problem": f"{FAILED}: {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"})


class Worker:
    """The process of one job. It answers once when it has compiled, and again when it has measured."""

    def __init__(self, job: Job) -> None:
        self.pipe, other_end = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=_serve, args=(job, other_end), daemon=True)
        self.process.start()
        other_end.close()

    def answer(self, deadline: float, request: str | None = None) -> Figures:
        """Its next answer, or the problem that there was. The deadline is by `time.monotonic`."""
        try:
            if request:
                self.pipe.send(request)
            return self.pipe.recv() if self.pipe.poll(max(0, deadline - time.monotonic())) else {"problem": LATE}
        except (EOFError, ConnectionError):
            return {"problem": f"{FAILED}: its process crashed"}

    def stop(self) -> None:
        """Ends the process, which frees its memory on the card."""
        self.process.kill()
        self.process.join()


def partway(deadline: float, share: float) -> float:
    """The moment at which this share of the time from now to the deadline has passed."""
    return deadline - (1 - share) * max(0, deadline - time.monotonic())


def run(jobs: Mapping[Any, Job], width: int, deadline: float) -> Iterator[tuple[Any, Figures]]:
    """Each job's key and figures. They go in waves of `width`, and no wave starts after the deadline."""
    waiting = list(jobs)
    while waiting and time.monotonic() < deadline:
        wave, waiting = {key: Worker(jobs[key]) for key in waiting[:width]}, waiting[width:]
        compiled_by = partway(deadline, COMPILING_SHARE)
        for key, worker in list(wave.items()):
            if problem := worker.answer(compiled_by):
                wave.pop(key).stop()
                yield key, problem
        for key, worker in wave.items():
            is_last = key == list(wave)[-1]
            figures = worker.answer(partway(deadline, 1 if is_last else 0.5), "measure")  # One that hangs leaves half.
            worker.stop()
            yield key, figures
