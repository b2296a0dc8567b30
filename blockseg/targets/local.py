"""Runs jobs on this machine, and queues those for which no core or GPU is free."""

import atexit
import json
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from blockseg.targets.base import Batch, Cause, Refused, Request, State, Status, Target
from blockseg.targets.script import HUGE_PAGES, render_script, save_script

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_IGNORED_KEYS = ("partition", "groupname", "qos", "constraints", "directives", "target_options", "gpu_type")
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _gpus(request: Request) -> list[str]:
    """Return the devices that jobs with this request may be given."""
    if not request.gpus_per_job:
        return []
    listed = request.env.get(VISIBLE_GPUS, os.environ.get(VISIBLE_GPUS))
    if listed is None and shutil.which("nvidia-smi"):
        answer = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True)
        listed = "" if answer.returncode else answer.stdout.decode()
    return [device for device in (listed or "").replace(",", " ").split() if device != "-1"]


def _environment() -> dict[str, str]:
    return {**_ONE_THREAD, "GLIBC_TUNABLES": HUGE_PAGES, **os.environ}


def _current_folder() -> str:
    with suppress(FileNotFoundError):
        return str(Path.cwd())
    return ""


class _Worker:
    """A preloaded process. It outlives its job and serves the next, of any stage or workflow."""

    def __init__(self, isolated: bool, env: Mapping[str, str]) -> None:
        self.environment, self.isolated, self.has_env = _environment() | dict(env), isolated, bool(env)
        command = [sys.executable, "-P", "-m", "blockseg.targets.local_worker"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self.environment)

    def start(self, batch: Batch, index: int) -> None:
        _, _, module, *arguments = batch.command
        logs = [str(batch.log(index)), str(batch.error_log(index))]
        job = {"module": module, "arguments": [*arguments, str(index)], "logs": logs, "isolated": self.isolated}
        self.send(job | {"folder": _current_folder()})

    def send(self, message: Mapping[str, object]) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # a dead worker shows as a dead job
            os.write(self.process.stdin.fileno(), json.dumps(message).encode() + b"\n")

    def poll(self) -> int | None:
        assert self.process.stdout
        waiting = select.poll()
        waiting.register(self.process.stdout, select.POLLIN)
        if not waiting.poll(0):
            return None
        answer = self.process.stdout.readline()
        if not answer:
            self.kill()
            return self.process.returncode
        _idle_workers.append(self)
        return int(answer)

    def kill(self) -> None:
        with self.process:
            self.process.kill()


_idle_workers: list[_Worker] = []
os.register_at_fork(after_in_child=_idle_workers.clear)


@atexit.register
def _end_idle_workers() -> None:
    while _idle_workers:
        _idle_workers.pop().kill()


def _take_worker(isolated: bool, env: Mapping[str, str]) -> _Worker:
    """Workers of another kind are kept for the stages that need them."""
    for worker in [each for each in reversed(_idle_workers) if (each.isolated, each.has_env) == (isolated, bool(env))]:
        _idle_workers.remove(worker)
        if worker.process.poll() is None and worker.environment == _environment() | dict(env):
            return worker
        worker.kill()
    return _Worker(isolated, env)


def warm_up(count: int, env: Mapping[str, str], now: Sequence[str], after_a_job: Sequence[str]) -> None:
    """Have workers import these modules at times when they would wait for the driver."""
    with _queue_lock:
        workers = [_take_worker(False, env) for _ in range(min(count, usable_cores()) - len(_live))]
        for worker in workers:
            worker.send({"now": now, "after_a_job": after_a_job})
        _idle_workers.extend(workers)


@dataclass
class _Job:
    batch: Batch
    index: int
    eligible_gpus: Sequence[str]
    gpus: Sequence[str] = ()
    runner: _Worker | subprocess.Popen[bytes] | None = None


# The queue belongs to the process, so that all workflows in it share the cores.
_live: dict[str, _Job] = {}
_ended: dict[str, Status] = {}
_queue_lock = threading.Lock()
os.register_at_fork(after_in_child=_live.clear)


class Local(Target):
    name = "local"
    poll_seconds = (0.12, 0.12)
    shares_host = True

    def check(self, request: Request) -> Sequence[str]:
        if (count := len(_gpus(request))) < request.gpus_per_job:
            found = f"{VISIBLE_GPUS}, or else nvidia-smi, shows {count} on this machine"
            raise Refused(f"Each job is to have {request.gpus_per_job} GPU(s), but {found}.", keys=["gpus_per_job"])
        return [key for key in _IGNORED_KEYS if getattr(request, key)]

    def write_script(self, batch: Batch) -> None:
        batch.make_log_folders()
        env = {name: value for name, value in batch.request.env.items() if name != VISIBLE_GPUS}
        request = replace(batch.request, env=env) if batch.request.gpus_per_job else batch.request  # they are dealt out
        save_script(self.script(batch), render_script(replace(batch, request=request)))

    def command(self, batch: Batch, index: int) -> str:
        script, log, errors = (
            shlex.quote(str(p)) for p in (self.script(batch), batch.log(index), batch.error_log(index))
        )
        return f"bash {script} {index} >> {log} 2>> {errors}"

    def submit(self, batch: Batch, indices: Sequence[int]) -> Iterator[dict[int, str]]:
        ids = {index: uuid.uuid4().hex[:12] for index in indices}
        gpus = _gpus(batch.request)
        with _queue_lock:
            _live.update({job_id: _Job(batch, index, gpus) for index, job_id in ids.items()})
            self._advance()
        yield ids

    def poll(self, ids: Collection[str]) -> dict[str, Status]:
        with _queue_lock:
            self._advance()
            live = {key: Status(State.RUNNING if _live[key].runner else State.QUEUED) for key in ids if key in _live}
            return live | {key: _ended[key] for key in ids if key in _ended}

    def wait(self, seconds: float) -> None:
        answers = select.poll()
        with _queue_lock:
            for job in _live.values():
                if isinstance(job.runner, _Worker) and job.runner.process.stdout:
                    answers.register(job.runner.process.stdout, select.POLLIN)
        if answers.poll(1000 * seconds):
            with _queue_lock:
                self._advance()

    def cancel(self, ids: Collection[str]) -> None:
        with _queue_lock:
            for job_id in _live.keys() & ids:
                if runner := _live.pop(job_id).runner:
                    runner.kill()
                _ended[job_id] = Status(State.ENDED, Cause.CANCELLED)

    def _advance(self) -> None:
        for job_id, job in list(_live.items()):
            if job.runner and (code := job.runner.poll()) is not None:
                _ended[job_id] = Status(State.ENDED, detail=_describe_exit(code))
                del _live[job_id]
        cores = usable_cores()
        free = cores - sum(job.batch.request.threads_per_job for job in _live.values() if job.runner)
        taken = {device for job in _live.values() for device in job.gpus}
        for job in (job for job in _live.values() if not job.runner):
            request = job.batch.request
            gpus = [device for device in job.eligible_gpus if device not in taken][: request.gpus_per_job]
            if free >= min(request.threads_per_job, cores) and len(gpus) == request.gpus_per_job:
                job.runner, job.gpus = self._start(job.batch, job.index, gpus), gpus
                free -= request.threads_per_job
                taken.update(gpus)

    def _start(self, batch: Batch, index: int, gpus: Sequence[str]) -> _Worker | subprocess.Popen[bytes]:
        can_preload = batch.preloadable and (sys.platform == "linux" or not batch.isolated)  # macOS cannot fork safely
        if can_preload and not (batch.request.modules or gpus):
            worker = _take_worker(batch.isolated, batch.request.env)
            worker.start(batch, index)
            return worker
        environment = _environment() | ({VISIBLE_GPUS: ",".join(gpus)} if gpus else {})
        shell = ["bash", "-l"] if batch.request.modules else ["bash"]
        with batch.log(index).open("ab") as log, batch.error_log(index).open("ab") as errors:
            command = [*shell, str(self.script(batch)), str(index)]
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=errors, env=environment)


class Inline(Local):
    """The driver does the work itself, in threads. It may be a job, whose request was for the scheduler."""

    name = "inline"

    def check(self, request: Request) -> Sequence[str]:
        return ()


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "killed by SIGKILL, which is also how the system ends a process when memory runs out"
    return f"exit code {code}" if code >= 0 else f"killed by signal {-code} ({signal.strsignal(-code)})"
