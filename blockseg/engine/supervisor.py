"""The one loop that submits, watches and retries jobs, whatever the target."""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from blockseg.engine.claims import holder, kill_holder
from blockseg.engine.dealing import deal
from blockseg.engine.job_folder import JobFolder
from blockseg.engine.resources import Resources
from blockseg.engine.retry import Failure, advice, growth_advice, next_request
from blockseg.engine.run_folder import RunFolder
from blockseg.engine.status import publish_status
from blockseg.engine.tracking import TrackedJob, shelve_logs
from blockseg.errors import StageError
from blockseg.storage.files import read_json, write_json
from blockseg.targets.base import Batch, Busy, Refused, State, Target

_ACTIVE = ("queued", "running")
_LONGEST_NAP = 1.0


@dataclass(frozen=True)
class Work:
    """A stage as the supervisor sees it."""

    label: str
    key: str
    unit_name: str
    units: np.ndarray
    max_jobs: int
    spec: dict[str, Any]  # the job file
    resources: Resources
    config_files: dict[str, str]
    grace_period: float
    preloadable: bool


def explain_refusal(refusal: Refused, label: str, config_files: dict[str, str]) -> StageError:
    lines = [f"{label}: the job was refused: {refusal}"]
    lines += [f"Command: {refusal.command}"] if refusal.command else []
    lines += [f'Change "{key}" in {config_files[key]}.' for key in refusal.keys if key in config_files]
    return StageError("\n".join(lines))


class Supervisor:
    def __init__(self, work: Work, target: Target, run_folder: RunFolder) -> None:
        self.work, self.target, self.run_folder = work, target, run_folder
        self.folder = JobFolder(run_folder.jobs(work.key))
        command = [*work.resources.interpreter, "-m", "blockseg.engine.job", str(self.folder.job_file)]
        self.batch = Batch(work.label, run_folder.path, command, work.resources.request, work.preloadable)
        dealt = deal(self.folder, work.units, work.max_jobs, target)
        self.results = dealt.results
        self.jobs = [TrackedJob(index, share, self.batch.request) for index, share in dealt.shares.items()]
        for job in self.jobs:
            if job.index in dealt.live:
                job.submitted(dealt.live[job.index], job.request)
            elif holder(self.folder.claim(job.index)) is not None:
                job.state = "running"
            elif not job.pending:
                job.state, job.receipt = "done", read_json(self.folder.receipt(job.index)) or {}
        self.started, self.done_before = time.time(), len(self.results)
        self._interval, self._next_call, self._next_report, self._waiting_for = target.poll_seconds[0], 0.0, 0.0, ""

    def run(self) -> dict[int, Any]:
        """Return the result of every unit, or raise."""
        self.run_folder.cancel_request.unlink(missing_ok=True)
        self._write_job_files()
        self._save_ledger()
        self._log(f"{len(self.work.units) - self.done_before} of {len(self.work.units)} {self.work.unit_name}s to do")
        for job in self.jobs:
            if job.state in _ACTIVE:
                self._log(f"job {job.index} adopted: {job.id or 'it is running'}")
        try:
            while self._step():
                pass
        except BaseException as error:
            self._cancel()
            self._log(f"stopped: {error!r}")
            with suppress(OSError):
                self._report("failed" if isinstance(error, Exception) else "cancelled")
            raise
        if failed := [job for job in self.jobs if job.state == "failed"]:
            self._report("failed")
            self._log(message := self._describe_failure(failed))
            raise StageError(message)
        self._save_ledger()
        self._log("all jobs finished")
        self._report("done")
        return dict(sorted(self.results.items()))

    def _step(self) -> bool:
        began = time.monotonic()
        if self.run_folder.cancel_request.exists():
            raise StageError(f"{self.work.label}: cancelled. Run again to go on; finished work is kept.")
        if began >= self._next_call:
            self._call_scheduler()
        for job in self.jobs:
            if job.state in _ACTIVE:
                self._inspect(job)
        if all(job.state in ("done", "failed") for job in self.jobs):
            if self.target.shares_host and self._any_still_exiting():
                time.sleep(0.001)
                return True
            return False
        if began >= self._next_report:
            self._report("running")
            self._next_report = began + 0.5
        # Never spend more than a fifth of the time on looking, however many jobs there are.
        time.sleep(
            min(max(self._interval / 2, 4 * (time.monotonic() - began)), _LONGEST_NAP * (1 + len(self.jobs) / 200))
        )
        return True

    def _any_still_exiting(self) -> bool:
        statuses = self.target.poll([job.id for job in self.jobs if job.id])
        return any(status.state is not State.ENDED for status in statuses.values())

    def _call_scheduler(self) -> None:
        shortest, longest = self.target.poll_seconds
        self._interval = min(1.3 * self._interval, longest)
        try:
            if watched := {job.id: job for job in self.jobs if job.state in _ACTIVE and job.id}:
                statuses = self.target.poll(list(watched))
                for job_id, job in watched.items():
                    job.status = statuses.get(job_id)
            if waiting := [job for job in self.jobs if job.state == "waiting"]:
                self._submit(waiting)
                self._interval = shortest
            self._waiting_for = ""
        except Busy as error:
            if str(error) != self._waiting_for:
                self._log(f"waiting for the scheduler: {error}")
            self._waiting_for = str(error)
        except Refused as refusal:
            raise explain_refusal(refusal, self.work.label, self.work.config_files) from None
        self._next_call = time.monotonic() + self._interval

    def _submit(self, waiting: list[TrackedJob]) -> None:
        fresh = []
        for job in waiting:
            self.folder.receipt(job.index).unlink(missing_ok=True)
            shelve_logs(self.target, self.batch, job.index)
            if job.id and self.target.resume(job.id, self.batch):
                job.submitted(job.id, self.batch.request)
            else:
                fresh.append(job)
        if replaced := [job.id for job in fresh if job.id and job.status and not job.receipt]:
            self.target.cancel(replaced)
        for ids in self.target.submit(self.batch, [job.index for job in fresh]) if fresh else ():
            for index, job_id in ids.items():
                self.jobs[index].submitted(job_id, self.batch.request)
            self._save_ledger()
            self._log(
                *(f"job {index} is {job_id}; to run it again:\n{self._command(index)}" for index, job_id in ids.items())
            )

    def _inspect(self, job: TrackedJob) -> None:
        # In this order, a job that ends meanwhile is never taken for one that died.
        working = holder(self.folder.claim(job.index)) is not None
        receipt = None if working else read_json(self.folder.receipt(job.index))
        results, job.position = self.folder.read_journal(job.index, job.position)
        self.results |= results
        job.progressed |= not job.pending.isdisjoint(results)
        job.pending.difference_update(results)
        job.receipt = receipt or {}
        scheduled = job.status.state if job.status else State.ENDED
        if working:
            job.state, job.silent_since = "running", None
        elif not job.pending:
            job.state = "done"
        elif job.receipt.get("failures"):
            self._fail(job, job.reported_failure())
        elif scheduled is not State.ENDED:
            job.state, job.silent_since = scheduled.value, None
        else:
            job.silent_since = job.silent_since or time.monotonic()
            failure = job.silent_failure(self.target, self.batch)
            grace = 0 if self.target.shares_host else self.work.grace_period
            if failure.explains_itself or time.monotonic() - job.silent_since >= grace:
                self._fail(job, failure)

    def _fail(self, job: TrackedJob, failure: Failure) -> None:
        job.failures.append(failure)
        request = next_request(job.failures, job.request, self.batch.request, self.work.resources)
        self._log(f"job {job.index} failed: {failure.cause}. {failure.message}")
        job.state = "waiting" if request else "failed"
        if request and request != self.batch.request:
            self.batch = replace(self.batch, request=request)
            self._write_job_files()
        if not request and job.id and job.status and not job.receipt:
            with suppress(Busy):
                self.target.cancel([job.id])

    def _cancel(self) -> None:
        unfinished = [job for job in self.jobs if job.state in (*_ACTIVE, "waiting")]
        if ids := [job.id for job in unfinished if job.id]:
            with suppress(Busy):
                self.target.cancel(ids)
        for job in unfinished:
            job.state = "cancelled"
            if self.target.shares_host:
                kill_holder(self.folder.claim(job.index))

    def _write_job_files(self) -> None:
        write_json(self.folder.job_file, self.work.spec | {"request": asdict(self.batch.request)})
        try:
            self.target.write_script(self.batch)
        except Refused as refusal:
            raise explain_refusal(refusal, self.work.label, self.work.config_files) from None

    def _save_ledger(self) -> None:
        ids = {job.index: job.id for job in self.jobs if job.id and job.state in _ACTIVE}
        ledger = {"target": self.target.name, "max_jobs": self.work.max_jobs, "n_jobs": len(self.jobs), "ids": ids}
        write_json(self.folder.ledger, ledger)

    def _command(self, index: int) -> str:
        return self.target.command(self.batch, index)

    def _log(self, *messages: str) -> None:
        stamp = time.strftime("%Y-%m-%d %H:%M:%S")
        with suppress(OSError), self.run_folder.log(self.work.label).open("a", encoding="utf-8") as log:
            log.writelines(f"{stamp} {message}\n" for message in messages)

    def _describe_failure(self, failed: list[TrackedJob]) -> str:
        job, failure, noun = failed[0], failed[0].failures[-1], self.work.unit_name
        place = f" in {noun} {', '.join(map(str, failure.units))}" if failure.units else ""
        others = f", as did {len(failed) - 1} more" if failed[1:] else ""
        lines = [
            f"{self.work.label}: {len(self.work.units) - len(self.results)} of {len(self.work.units)} {noun}s "
            f"unfinished; job {job.index} failed{place}{'' if failure.final else f' ({failure.cause})'}{others}.",
            failure.traceback.rstrip() or failure.message,
            f"{advice(failure.cause, job.request, self.work.config_files)} Finished {noun}s are kept.",
            f"Log: {self.batch.error_log(job.index)}",
            f"To run only this job: {self._command(job.index)}",
        ]
        return "\n".join(filter(None, lines))

    def _report(self, state: str) -> None:
        seconds, total, done = time.time() - self.started, len(self.work.units), len(self.results)
        stage = {
            "key": self.work.key,
            "name": self.work.label,
            "state": state,
            "target": self.target.name,
            "unit": self.work.unit_name,
            "total": total,
            "done": done,
            "started": self.started,
            "seconds": seconds,
            "seconds_left": seconds * (total - done) / (done - self.done_before) if done > self.done_before else None,
            "waiting_for": self._waiting_for,
            "mem_limit": self.batch.request.mem_limit,
            "time_limit": self.batch.request.time_limit,
            "advice": growth_advice(self.work.resources.request, self.batch.request, self.work.config_files),
            "jobs": [self._job_status(job) for job in self.jobs],
        }
        publish_status(self.run_folder, stage)

    def _job_status(self, job: TrackedJob) -> dict[str, Any]:
        status: dict[str, Any] = {"index": job.index, "id": job.id, "state": job.state}
        status |= {key: job.receipt[key] for key in ("host", "started", "ended", "peak_memory") if key in job.receipt}
        if job.failures:
            status["failures"] = [{"cause": failure.cause, "message": failure.message} for failure in job.failures]
            status |= {"log": str(self.batch.error_log(job.index)), "command": self._command(job.index)}
        return status
