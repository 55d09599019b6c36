"""Processes that build candidates.

They are plain interpreters. A fork would not survive CUDA, and `multiprocessing` would run the user's script again.
"""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, Self

from ...codegen.pickling import children_first
from ...errors import Error
from ...lang.schedule.schedule import Schedule
from ...runtime.cpu.pool import usable_cores
from .build import Built, Job

_MOST_WORKERS = 16  # more would only wait for the one process that times
_PROGRAM = f"from {__name__} import serve; serve()"


def usual_workers() -> int:
    cores = usable_cores()
    return min(cores - (cores > 4), _MOST_WORKERS)


class Workers:
    """The processes that lower and compile.

    A thread for each process takes tasks to it, and brings back the answers.
    """

    def __init__(self, job: Job, count: int) -> None:
        self._job = pickle.dumps((children_first(job.pipeline), job))
        self._closed, self._lock = False, threading.Lock()
        self._tasks: queue.SimpleQueue[tuple[Schedule, float] | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[tuple[Schedule, Built] | Error] = queue.SimpleQueue()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._threads = [threading.Thread(target=self._attend, daemon=True) for _ in range(count)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
        for process in self._processes:
            process.kill()
        for _thread in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            if thread.is_alive():
                thread.join()

    def submit(self, schedule: Schedule, most_modelled: float) -> None:
        self._tasks.put((schedule, most_modelled))
        if idle := next((thread for thread in self._threads if thread.ident is None), None):
            idle.start()

    def answer(self, seconds: float) -> tuple[Schedule, Built] | None:
        """The next to be finished, if one is within that time."""
        try:
            answer = self._answers.get(timeout=max(seconds, 0))
        except queue.Empty:
            return None
        if isinstance(answer, Error):
            raise answer
        return answer

    def _attend(self) -> None:
        """Takes tasks to one process. If that dies, it costs the candidate that it had, and is replaced."""
        while True:
            task = None
            try:
                with self._lock:
                    if self._closed:
                        return
                    self._processes.append(process := _start())
                with process:
                    try:
                        _ask(process, self._job)
                        while task := self._tasks.get():
                            self._answers.put((task[0], _ask(process, pickle.dumps(task))))
                    finally:
                        process.kill()
            except Exception as error:
                if task is None:
                    cause = f"{type(error).__name__}: {error}"
                    self._answers.put(Error(f"the tuner could not start {sys.executable!r} as a worker ({cause})"))
                    return
                self._answers.put((task[0], Built("refused", "the process that was compiling it died")))


def _start() -> subprocess.Popen[bytes]:
    """Starts a worker in a session of its own, so that Ctrl-C reaches only the parent."""
    paths = [str(Path(__file__).parents[3]), *(os.path.abspath(path) for path in sys.path)]
    # The parent's order decides, unless it finds this package in some other way.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths[paths[0] in paths[1:] :])}
    return subprocess.Popen(
        [sys.executable, "-P", "-W", "ignore", "-c", _PROGRAM],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment | {"OPENBLAS_NUM_THREADS": "1", "TERM": "dumb"},  # which shows no progress bar
        start_new_session=True,
    )


def _ask(process: subprocess.Popen[bytes], message: bytes) -> Any:
    assert process.stdin and process.stdout
    process.stdin.write(message)
    process.stdin.flush()
    return pickle.load(process.stdout)


def serve() -> None:
    """A worker's life."""
    threading.Thread(target=_follow, args=(os.getppid(),), daemon=True).start()
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints is no answer
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        job: Job = pickle.load(sys.stdin.buffer)[1]
        answer = None
        while True:
            pickle.dump(answer, answers)
            answers.flush()
            answer = job.build(*pickle.load(sys.stdin.buffer))
    os._exit(0)


def _follow(parent: int) -> None:
    """Ends this process with its parent, even in the middle of a compilation."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)
