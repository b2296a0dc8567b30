"""The entry point of every job: `python -m blockseg.engine.jobs.job JOB_FILE INDEX`."""

import errno
import gc
import re
import resource
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from blockseg.engine.context import Context, Job
from blockseg.engine.data.claims import Claimed, claim, this_process
from blockseg.engine.data.job_folder import JobFolder, journal_line
from blockseg.engine.data.run_folder import RunFolder
from blockseg.engine.jobs.compiling import load_kernels
from blockseg.engine.jobs.heap import give_back_memory, recycling_memory
from blockseg.engine.stage import Stage, Worker
from blockseg.engine.values import decode
from blockseg.errors import BlocksegError, Damaged, StageError
from blockseg.storage.files import read_checked_json, write_json
from blockseg.storage.formats.folders.kept import keeping_chunks
from blockseg.targets.base import Cause, Request
from blockseg.version import __version__

_MAX_FAILED_UNITS = 5


def main(arguments: Sequence[str]) -> int:
    folder, index = JobFolder(Path(arguments[0]).parent), int(arguments[1])
    if not folder.job_file.exists():
        print(
            f"{folder.job_file} is missing: this job is stale, or this node does not see tmp_folder.", file=sys.stderr
        )
        return 1
    try:
        with claim(folder.claim(index), started=time.time()):
            return _run(folder, index)
    except Claimed as taken:
        print(f"Job {index} is already running: {taken}.", file=sys.stderr)
        return 1


def preloadable(arguments: Sequence[str]) -> list[str]:
    """Return the modules that blockseg itself needs in a job that also runs a user's code."""
    with suppress(OSError, ValueError):  # `main` reports them
        named = re.findall(r'"module": "(blockseg\.[\w.]+)"', Path(arguments[0]).read_text())
        return ["blockseg.engine.user_stage", "numpy.ma", *named]  # `np.unique` imports it when first called
    return []


def _run(folder: JobFolder, index: int) -> int:
    folder.receipt(index).unlink(missing_ok=True)
    started = time.time()
    try:
        spec = read_checked_json(folder.job_file)
        stage = _load_stage(spec, folder, started)
        finished, _ = folder.read_journal(index)
        pending = [unit for unit in folder.share(index).tolist() if unit not in finished]
        print(f"{spec['label']}, job {index}: {len(pending)} to do, on {this_process()['host']}", flush=True)
        at_once = stage.units_at_once(Request(**spec["request"]))
        with ExitStack() as kept:
            for keeping in (recycling_memory, keeping_chunks) if spec.get("keeps_memory") else ():
                kept.enter_context(keeping())
            failures = _work(stage.worker(), pending, folder.journal(index), at_once)
    except Exception as error:
        failures = [_describe(error, None)]
    times = {"started": started, "ended": time.time(), "peak_memory": _peak_gigabytes()}
    write_json(folder.receipt(index), this_process() | times | {"failures": failures})
    print("failed" if failures else "finished", f"after {times['ended'] - started:.1f} s", flush=True)
    give_back_memory()
    return 1 if failures else 0


def _load_stage(spec: dict[str, Any], folder: JobFolder, started: float) -> Stage:
    if spec["version"] != __version__:
        raise StageError(
            f"The driver runs blockseg {spec['version']}, but this job's {sys.executable} has {__version__}. "
            'Install the same version there, or change "shebang" in global.config.'
        )
    run_folder = RunFolder(spec["tmp_folder"])
    if not folder.path.resolve().is_relative_to(run_folder.path.resolve()):
        raise StageError(f"This job is stale: it was written for {run_folder.path}. Run the workflow again.")
    load_kernels(spec.get("kernels", ()), run_folder.path / "kernels")
    job = Job(Request(**spec["request"]), started, folder.path, folder.inputs_file)
    return decode(spec["stage"], Context(run_folder, **spec["context"], job=job))


def _work(process: Worker, units: Iterable[int], journal_path: Path, threads: int) -> list[dict[str, Any]]:
    failures: list[dict[str, Any]] = []
    queue, lock = iter(units), threading.Lock()

    def work_through_queue() -> None:
        # A failed unit does not hold up the others, so that only it is left after the repair.
        while len(failures) < _MAX_FAILED_UNITS and (unit := next(queue, None)) is not None:
            try:
                line = journal_line(unit, process(unit))
                with lock:
                    journal.write(line)
                    journal.flush()
            except Exception as error:
                failures.append(_describe(error, unit))

    with journal_path.open("ab") as journal:
        journal.write(b"\n")  # ends a line that a killed attempt left open
        if threads == 1:
            work_through_queue()
        else:
            with ThreadPoolExecutor(threads) as pool:
                for future in [pool.submit(work_through_queue) for _ in range(threads)]:
                    future.result()
    return failures


def _describe(error: Exception, unit: int | None) -> dict[str, Any]:
    trace = "".join(traceback.format_exception(error))
    print(trace if unit is None else f"Unit {unit}:\n{trace}", file=sys.stderr, flush=True)
    cause = Cause.PYTHON_ERROR
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        cause = Cause.OUT_OF_MEMORY
    elif getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        cause = Cause.DISK_FULL
    elif isinstance(error, ConnectionError):
        cause = Cause.NETWORK
    explained = isinstance(error, BlocksegError)
    message = str(error) if explained else f"{type(error).__name__}: {error}"
    report = {"unit": unit, "cause": cause, "message": message, "traceback": "" if explained else trace}
    return report | {"damaged": isinstance(error, Damaged)}


def _peak_gigabytes() -> float:
    if sys.platform == "linux":  # getrusage would report the peak of the process that started this one
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30


if __name__ == "__main__":
    gc.freeze()  # spares the exit from taking these libraries apart
    sys.exit(main(sys.argv[1:]))
