"""A process that runs one job's entry point after another, so that libraries and kernels load only once.

It reads one JSON line per job, answers with the exit code, and ends when its driver does. A line that names only
modules to import gets no answer.
"""

import ctypes
import gc
import importlib
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

_SET_PARENT_DEATH_SIGNAL = 1  # of Linux's prctl


def serve() -> None:
    on_ctrl_c = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the driver, which then ends its jobs
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    later: list[str] = []
    for line in sys.stdin:
        if "module" not in (job := json.loads(line)):
            _import_ahead(job["now"])
            later = job["after_a_job"]
            continue
        for descriptor, path in enumerate(job["logs"], start=1):
            with Path(path).open("ab") as log:
                os.dup2(log.fileno(), descriptor)
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # each job measures its own peak memory
        with suppress(OSError):
            os.chdir(job["folder"])
        entry = importlib.import_module(job["module"])
        code = _run_in_fork(entry, job, answers, on_ctrl_c) if job["isolated"] else entry.main(job["arguments"])
        with suppress(BrokenPipeError):
            answers.write(b"%d\n" % code)
        gc.collect()
        _import_ahead(later)


def _import_ahead(modules: list[str]) -> None:
    gc.disable()
    with suppress(Exception):  # the job that needs them reports it
        while modules:
            importlib.import_module(modules.pop(0))
    gc.freeze()  # what is there is loaded libraries; later collections need not look at them
    gc.enable()


def _run_in_fork(entry: Any, job: dict[str, Any], answers: BinaryIO, on_ctrl_c: Any) -> int:
    """The fork is made to look like a new `python -m`. Such a worker runs no job itself, so it has no threads."""
    _import_ahead(entry.preloadable(job["arguments"]))
    worker = os.getpid()
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)  # a job is cancelled by killing its worker
    if os.getppid() != worker:
        os._exit(1)
    answers.close()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGINT, on_ctrl_c)
    sys.path.insert(0, job["folder"])
    importlib.invalidate_caches()
    if random := sys.modules.get("numpy.random"):
        random.seed()
    sys.exit(entry.main(job["arguments"]))


if __name__ == "__main__":
    serve()
    os._exit(0)
