"""What the engine asks of a place that runs jobs."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, ClassVar

from blockseg.errors import BlocksegError

FLEETING_DISK = "BLOCKSEG_FLEETING_DISK"  # a variable that is set in jobs whose own disk ends with them
_SHORTEST_SECRET = 8


@dataclass(frozen=True)
class Request:
    """What one job needs. Fields carry the names of their config keys, so that a refusal can name the key."""

    mem_limit: float = 1.0  # GiB
    time_limit: float = 60.0  # minutes
    threads_per_job: int = 1
    gpus_per_job: int = 0
    gpu_type: str | None = None
    partition: str | None = None
    groupname: str | None = None
    qos: str | None = None
    constraints: Sequence[str] = ()
    directives: Sequence[str] = ()  # lines that go into the script as they are
    modules: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    target_options: Mapping[str, Any] = field(default_factory=dict)
    mem_request: str = "job"

    def concealed(self, text: str) -> str:
        """Return the words of a scheduler or a job without the config values in them that may be secrets."""
        assigned = (value for line in self.directives for value in re.findall(r"[= ]['\"]?([^\s=,'\"]+)", line))
        nested = _texts([value for value in self.target_options.values() if not isinstance(value, str)])
        for value in sorted({*self.env.values(), *assigned, *nested}, key=len, reverse=True):
            if len(value) >= _SHORTEST_SECRET and not value.startswith(("/", "--")):
                text = text.replace(value, "***")
        return text


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)


@dataclass(frozen=True)
class Batch:
    """The jobs of one stage. Job `i` runs `command` with `i` appended; indices start at 0."""

    name: str
    folder: Path
    command: Sequence[str]
    request: Request
    preloadable: bool = False  # `command` is `python -m MODULE ...` of this Python, and its `main` may run repeatedly
    script_folder: Path | None = None  # inside `folder`, if the script is not to lie there itself
    isolated: bool = False  # `main` needs a new process, but for the imports that the module's `preloadable` names

    def make_log_folders(self) -> None:
        for log in self.log(0), self.error_log(0):
            log.parent.mkdir(parents=True, exist_ok=True)

    def log(self, index: int | str) -> Path:
        return self.folder / "logs" / f"{self.name}_{index}.log"

    def error_log(self, index: int | str) -> Path:
        return self.folder / "error_logs" / f"{self.name}_{index}.err"


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    ENDED = "ended"


class Cause(StrEnum):
    OUT_OF_MEMORY = "out of memory"
    TIME_LIMIT = "time limit"
    PREEMPTED = "preempted"
    NODE_FAILURE = "node failure"
    NETWORK = "network failure"
    CANCELLED = "cancelled"
    DISK_FULL = "disk full"
    PYTHON_ERROR = "Python error"
    CANNOT_START = "cannot start"
    NO_OUTPUT = "death without output"


@dataclass(frozen=True)
class Status:
    """A scheduler's view of a job. `ENDED` never means success: only the job's own records do."""

    state: State
    cause: Cause | None = None
    detail: str = ""  # the scheduler's own words
    dropped: bool = False  # it is gone from the queue in the way of a job that was cancelled while it waited


class Refused(BlocksegError):
    """The scheduler will not take this request. `keys` are the fields of `Request` to look at."""

    def __init__(self, message: str, command: str = "", keys: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.command = command
        self.keys = keys


class Busy(BlocksegError):
    """The scheduler is down or at a submit limit; the same call may work later."""


class Full(Busy):
    """The scheduler answers, but takes no more of this user's jobs for now."""


class Target(ABC):
    """A place that runs jobs. It keeps no state that a restarted driver would need: job ids say it all."""

    name: ClassVar[str]
    shares_host: ClassVar[bool] = False  # jobs run beside the driver, so their files never show up late
    names_kills: ClassVar[bool] = True  # if not, a job that dies silently gets more memory and more time
    mem_requests: ClassVar[Sequence[str]] = ("job",)  # the ways in which it can ask for memory
    blocked: ClassVar[str] = r"(?!)"  # finds, in `Status.detail`, a reason to wait that only a person can clear
    poll_seconds: ClassVar[tuple[float, float]] = (0.25, 30.0)  # the first and the longest wait between polls

    def script(self, batch: Batch) -> Path:
        return (batch.script_folder or batch.folder) / f"{self.name}_{batch.name}.sh"

    @abstractmethod
    def check(self, request: Request) -> Sequence[str]:
        """Raise `Refused` for what is wrong without asking the scheduler; return the set keys that have no effect."""

    @abstractmethod
    def write_script(self, batch: Batch) -> None:
        """Write `script(batch)`, and whatever else `command` and `submit` need."""

    @abstractmethod
    def command(self, batch: Batch, index: int) -> str:
        """Return a shell command that submits this one job from any folder."""

    @abstractmethod
    def submit(self, batch: Batch, indices: Sequence[int]) -> Iterator[dict[int, str]]:
        """Submit jobs, yielding the ids of each group as soon as it is accepted. May raise `Refused` or `Busy`."""

    @abstractmethod
    def poll(self, ids: Collection[str]) -> dict[str, Status]:
        """Return the status of the jobs that the scheduler still knows. May raise `Busy`."""

    @abstractmethod
    def cancel(self, ids: Collection[str]) -> None:
        """End these jobs and no others. Jobs that are over already are no error."""

    def wait(self, seconds: float) -> None:
        """Let this time pass, or less if the target learns without asking that a job has ended."""
        time.sleep(seconds)

    def dry_run(self, batch: Batch) -> Refused | None:
        """Ask about a request without queueing it. Raise a refusal that is sure to last; return one that may pass."""
        return None

    def find(self, script: Path, known: Mapping[str, int]) -> Mapping[str, int]:
        """Return the index by id of the jobs that may still run this script. May raise `Busy`.

        `known` are those that were submitted. A scheduler that can tell leaves out ids that it has since given to
        other jobs, and adds jobs whose ids never arrived.
        """
        return known

    def logs(self, batch: Batch, index: int) -> Sequence[Path]:
        """Return every file in which the job or the scheduler may say why the job died."""
        return batch.log(index), batch.error_log(index)

    def explain(self, status: Status, error_log: str) -> Status:
        """Name the cause of a job's death where only the scheduler's lines in its error log tell."""
        return status

    def resume(self, job_id: str, batch: Batch) -> bool:
        """Let a job that failed but is still held run again under its id, with `batch.request`, if possible."""
        return False
