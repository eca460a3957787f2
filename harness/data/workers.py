"""Processes that work ahead, and are replaced when they die or hang.

torch's DataLoader cannot rewind without a restart, and raises a worker's death from a signal
handler, in the middle of whatever the trainer is doing.
"""

import itertools
import logging
import os
import queue
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, TypeVar

import torch

from harness.errors import MORE_SHARED_MEMORY, describe, is_out_of_shared_memory

Job = TypeVar("Job")
Result = TypeVar("Result")

log = logging.getLogger(__name__)

MAX_DEFAULT_WORKERS = 8
JOBS_AHEAD = 2  # For each worker.
STARTUP_S = 60  # A worker that is spawned, not forked, imports torch first.


class WorkerError(OSError):
    """The function raised in a worker. To get its own exception, call it in this process."""


class WorkerLost(OSError):
    """A worker died or hung. Its job may do the same to any other process."""


class _Unusable(Exception):
    """No worker can do its job here, whatever that job is. The message says why."""


def usable_cores() -> int:
    """Under Slurm or taskset, they are fewer than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def default_count(device: torch.device) -> int:
    """On a CPU, workers would only take cores from the step. A GPU waits without them."""
    if device.type == "cpu":
        return 0
    each = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(0, min(MAX_DEFAULT_WORKERS, each - 1))  # One core is the trainer's.


class Workers(Generic[Job, Result]):
    def __init__(self, function: Callable[[Job], Result], count: int, timeout_s: float) -> None:
        self.function = function
        self.count = count
        self.timeout_s = timeout_s
        # Says why, once loading has fallen back to the main process.
        self.warning: str | None = None
        self._pool: list[_Worker] = []

    @property
    def reach(self) -> int:
        """How many upcoming jobs it starts."""
        return JOBS_AHEAD * self.count

    def result(self, job: Job, upcoming: Iterable[Job] = ()) -> Result:
        """The function's result for `job`. The first few of `upcoming` start meanwhile."""
        try:
            if self.count:
                return self._from_a_worker(job, upcoming)
        except _Unusable as error:
            self.give_up(str(error))
        return self.function(job)

    def has_done(self, job: Job) -> bool:
        """Whether its result is there to be taken."""
        worker = next((each for each in self._pool if each.jobs and each.jobs[0] == job), None)
        return bool(worker and worker.started and worker.pipe.poll())

    def give_up(self, reason: str) -> None:
        self.warning = f"Loading without workers, because {reason}."
        log.warning(self.warning)
        self.close()
        self.count = 0

    def _from_a_worker(self, job: Job, upcoming: Iterable[Job]) -> Result:
        wanted = [job, *itertools.islice(upcoming, self.reach)]
        for worker in list(self._pool):
            while worker.jobs and worker.jobs[0] not in wanted:  # Sent before a rollback.
                self._receive(worker)
        self._pool += [_Worker(self.function) for _ in range(self.count - len(self._pool))]
        for one in wanted:
            if not any(one in worker.jobs for worker in self._pool):
                min(self._pool, key=lambda worker: len(worker.jobs)).send(one)
        worker = next(worker for worker in self._pool if job in worker.jobs)
        while worker.jobs[0] != job:
            self._receive(worker)
        result, error = self._receive(worker)
        if is_out_of_shared_memory(error):
            raise _Unusable(MORE_SHARED_MEMORY)
        if error:
            raise WorkerError(f"in a loader worker, {error}")
        return result

    def close(self) -> None:
        while self._pool:
            self._pool.pop().end()

    def _receive(self, worker: "_Worker") -> Any:
        worker.jobs.popleft()
        fate = "died"
        try:
            if not worker.started and worker.answers_within(STARTUP_S):
                worker.started = worker.pipe.recv()
            if worker.answers_within(self.timeout_s):
                return worker.pipe.recv()
            if worker.process.is_alive():
                fate = f"hung for data.worker_timeout_s={self.timeout_s:g}"
        except (EOFError, OSError):
            pass
        self._pool.remove(worker)
        worker.end()
        if not worker.started:  # It has not seen a job, so no sample is to blame.
            raise _Unusable(f"they cannot be started (one {fate} before its first job)")
        raise WorkerLost(f"a loader worker {fate} and was replaced")


class _Worker:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.jobs: deque[Any] = deque()
        self.started = False
        self.pipe, theirs = torch.multiprocessing.Pipe()
        self.process = torch.multiprocessing.Process(
            target=_serve, args=(function, theirs), daemon=True
        )
        try:
            self.process.start()
        except Exception as error:  # Without fork, `function` and all that it holds are pickled.
            raise _Unusable(f"they cannot be started ({describe(error)})") from None
        finally:
            theirs.close()

    def send(self, job: Any) -> None:
        self.jobs.append(job)
        try:
            self.pipe.send(job)
        except OSError:  # The worker is dead. `_receive` reports that when the result is needed.
            return

    def answers_within(self, seconds: float) -> bool:
        return self.pipe in wait([self.pipe, self.process.sentinel], seconds)

    def end(self) -> None:
        self.process.kill()
        self.process.join(1)
        self.pipe.close()


def _serve(function: Callable[[Any], Any], pipe: Connection) -> None:
    # Ctrl-C and the like reach every process. The trainer handles them after its step.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    torch.set_num_threads(1)
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen(parent: int) -> None:
        try:
            while os.getppid() == parent:
                if pipe.poll(0.2):
                    jobs.put(pipe.recv())
        finally:
            os._exit(0)

    threading.Thread(target=listen, args=(os.getppid(),), daemon=True).start()
    pipe.send(True)
    while True:
        job = jobs.get()
        try:
            pipe.send((function(job), None))
        except Exception as error:
            pipe.send((None, describe(error)))
