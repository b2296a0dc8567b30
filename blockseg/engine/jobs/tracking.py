"""What the driver knows of one job, and how it finds out why the job failed."""

import errno
import math
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from blockseg.engine.data.claims import holder
from blockseg.engine.jobs.retry import Failure
from blockseg.targets.base import Batch, Cause, Request, State, Status, Target

_TAIL_BYTES = 4000


@dataclass
class TrackedJob:
    index: int
    pending: set[int]
    request: Request
    state: str = "waiting"  # to be submitted; then queued, running, and done or failed
    id: str | None = None
    status: Status | None = None
    position: int = 0  # in its journal
    progressed: bool = False
    silent_since: float | None = None
    outlived_since: float | None = None  # infinite once the user has been told
    failed_with: Request | None = None
    receipt: dict[str, Any] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)

    @property
    def active(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def may_be_held(self) -> bool:
        """Some schedulers keep a failed job in the queue until it is removed."""
        return bool(self.id and self.status and not self.receipt)

    def submitted(self, job_id: str, request: Request) -> None:
        self.id, self.request, self.state, self.status = job_id, request, "queued", Status(State.QUEUED)
        self.progressed, self.silent_since, self.outlived_since = False, None, None

    def outlived_warning(self, claim: Path, grace: float) -> str:
        """Say once that the claim is held though the job is over: NFS 3 keeps the locks of a machine that vanished."""
        if not self.id or (self.status and self.status.state is not State.ENDED):
            return ""
        self.outlived_since = self.outlived_since or time.monotonic()
        if time.monotonic() - self.outlived_since <= grace or not (found := holder(claim)):
            return ""
        self.outlived_since = math.inf
        return (
            f"job {self.index} has ended, but process {found['pid']} on {found['host']} holds its lock, "
            f"so the run waits. If that machine is gone, delete {claim}."
        )

    def reported_failure(self, target: Target) -> Failure:
        """Return the failure that the job described in its receipt."""
        reports = self.receipt["failures"]
        # Under a limit on the address space, memory runs out as whatever error the next allocation gives,
        # and the other threads then fail in ways of their own.
        starved = [
            report
            for report in reports
            if Cause.OUT_OF_MEMORY in (report["cause"], target.explain(Status(State.ENDED), report["traceback"]).cause)
        ]
        first = (starved or reports)[0]
        cause = Cause.OUT_OF_MEMORY if starved else Cause(first["cause"])
        units = sorted(report["unit"] for report in reports if report["unit"] is not None)
        damaged = first.get("damaged", False)
        final = not first["traceback"] and cause is not Cause.NETWORK
        return Failure(cause, first["message"], first["traceback"], units, final, self.progressed, damaged=damaged)

    def silent_failure(self, target: Target, batch: Batch) -> Failure:
        """Explain the death of a job that left no receipt, from the scheduler's words and the end of its logs."""
        errors = _tail(batch.error_log(self.index))
        logs = "\n".join(_tail(path) for path in target.logs(batch, self.index))
        status = target.explain(self.status or Status(State.ENDED), logs)
        if status.cause:
            return Failure(status.cause, status.detail, progressed=self.progressed)
        if status.dropped and not any(path.exists() for path in target.logs(batch, self.index)):
            return Failure(Cause.CANCELLED, "It left the queue before it started.", presumed=True)
        last_line = errors.strip().rpartition("\n")[2]
        if any(os.strerror(number) in errors for number in (errno.ENOSPC, errno.EDQUOT)):
            return Failure(Cause.DISK_FULL, last_line)
        if "MemoryError" in last_line or "std::bad_alloc" in errors:
            return Failure(Cause.OUT_OF_MEMORY, last_line, progressed=self.progressed)
        if (start := errors.rfind("Traceback (most recent call last)")) >= 0:
            return Failure(Cause.PYTHON_ERROR, last_line, errors[start:])
        message = "; ".join(filter(None, [status.detail, last_line]))
        return Failure(Cause.NO_OUTPUT, message, progressed=self.progressed, maybe_at_limit=not target.names_kills)

    def describe(self, target: Target, batch: Batch) -> dict[str, Any]:
        """Return the job's entry in status.json."""
        entry: dict[str, Any] = {"index": self.index, "id": self.id, "state": self.state}
        entry |= {key: self.receipt[key] for key in ("host", "started", "ended", "peak_memory") if key in self.receipt}
        if self.state == "queued" and self.status and self.status.detail:
            entry["reason"] = self.status.detail
        if self.failures:
            entry["failures"] = [{"cause": failure.cause, "message": failure.message} for failure in self.failures]
            entry |= {"log": str(batch.error_log(self.index)), "command": target.command(batch, self.index)}
        return entry


def shelve_logs(target: Target, batch: Batch, index: int) -> None:
    """Give the logs of a job's earlier attempt a number, so that the next attempt starts with empty ones."""
    paths = [path for path in target.logs(batch, index) if path.exists()]
    attempt = 1
    while any(path.with_name(f"{path.name}.{attempt}").exists() for path in paths):
        attempt += 1
    for path in paths:
        path.rename(path.with_name(f"{path.name}.{attempt}"))


def _tail(path: Path) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""
