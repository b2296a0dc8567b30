"""The one loop that submits, watches and retries jobs, whatever the target."""

import errno
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from blockseg.engine.claims import holder, kill_holder
from blockseg.engine.dealing import deal
from blockseg.engine.interrupts import deferring_ctrl_c
from blockseg.engine.job_folder import JobFolder
from blockseg.engine.resources import Resources
from blockseg.engine.retry import Failure, advice, growth_advice, next_request
from blockseg.engine.run_folder import RunFolder
from blockseg.engine.stage import digest
from blockseg.engine.status import log, publish_status
from blockseg.engine.tracking import TrackedJob, shelve_logs
from blockseg.errors import StageError
from blockseg.storage.files import read_json, write_json
from blockseg.targets.base import Batch, Busy, Cause, Refused, Request, State, Target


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


class Cancelled(StageError):
    """`blockseg cancel` stopped the run."""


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
        self._configured = digest([asdict(work.resources.request), work.resources.interpreter])
        dealt = deal(self.folder, work.units, work.max_jobs, target, self._configured)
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
        self._resources, self._accepted = work.resources, self.batch.request
        self._interval, self._next_call, self._next_report, self._waiting_for = target.poll_seconds[0], 0.0, 0.0, ""

    def run(self) -> dict[int, Any]:
        """Return the result of every unit, or raise."""
        try:
            self._start()
            while self._step():
                pass
            self._save_ledger()
        except BaseException as error:
            self._cancel()
            self._log(f"stopped: {error!r}")
            self._report("cancelled" if isinstance(error, KeyboardInterrupt | Cancelled) else "failed")
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StageError(
                    f"{self.work.label}: {Cause.DISK_FULL}: nothing can be written to {self.run_folder.path}. "
                    "Free some space or quota, and run again; finished work is kept."
                ) from None
            raise
        if failed := [job for job in self.jobs if job.state == "failed"]:
            self._report("failed")
            self._log(message := self._describe_failure(failed))
            raise StageError(message)
        self._log("all jobs finished")
        self._report("done")
        return dict(sorted(self.results.items()))

    def _start(self) -> None:
        self._write_job_files()
        self._save_ledger()
        self._log(f"{len(self.work.units) - self.done_before} of {len(self.work.units)} {self.work.unit_name}s to do")
        self._log(*(f"job {job.index} adopted: {job.id or 'it is running'}" for job in self.jobs if job.active))

    def _step(self) -> bool:
        if holder(self.run_folder.cancel_request) is not None:
            raise Cancelled(f"{self.work.label}: cancelled. Run again to go on; finished work is kept.")
        if time.monotonic() >= self._next_call:
            self._call_scheduler()
        began = time.monotonic()
        for job in self.jobs:
            if job.active:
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
        nap = min(self._interval / 4, 1 + len(self.jobs) / 200)
        time.sleep(max(nap, 4 * (time.monotonic() - began)))
        return True

    def _any_still_exiting(self) -> bool:
        statuses = self.target.poll([job.id for job in self.jobs if job.id])
        return any(status.state is not State.ENDED for status in statuses.values())

    def _call_scheduler(self) -> None:
        shortest, longest = self.target.poll_seconds
        self._interval = min(1.3 * self._interval, longest)
        try:
            if watched := {job.id: job for job in self.jobs if job.active and job.id}:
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
            if not self._waiting_for:  # only the user can tell a passing fault from a blocked account
                log.warning("%s: waiting for the scheduler: %s", self.work.label, error)
            self._waiting_for = str(error)
        except Refused as refusal:
            if self.batch.request == self._accepted:
                raise explain_refusal(refusal, self.work.label, self.work.config_files) from None
            self._stop_growing(self.batch.request, str(refusal))
        self._next_call = time.monotonic() + self._interval

    def _submit(self, waiting: list[TrackedJob]) -> None:
        fresh = []
        for job in waiting:
            self.folder.receipt(job.index).unlink(missing_ok=True)
            shelve_logs(self.target, self.batch, job.index)
            if job.id and self.target.resume(job.id, self.batch):
                job.submitted(job.id, self.batch.request)
                self._save_ledger()
            else:
                fresh.append(job)
        if replaced := [str(job.id) for job in fresh if job.may_be_held]:
            self.target.cancel(replaced)
        groups = self.target.submit(self.batch, [job.index for job in fresh]) if fresh else iter(())
        while self._submit_next(groups):
            self._accepted = self.batch.request

    def _submit_next(self, groups: Iterator[dict[int, str]]) -> bool:
        with deferring_ctrl_c():  # a job whose id got lost could not be cancelled
            ids = next(groups, None)
            if ids is None:
                return False
            for index, job_id in ids.items():
                self.jobs[index].submitted(job_id, self.batch.request)
            self._save_ledger()
        self._log(*(f"job {i} is {job_id}; to run it again:\n{self._command(i)}" for i, job_id in ids.items()))
        return True

    def _stop_growing(self, asked: Request, refusal: str) -> None:
        """The site's limit is below the ceiling of retries. Go on with what it takes, and let other jobs finish."""
        accepted = self._accepted
        note = f"A retry with {asked.mem_limit:g} GB for {asked.time_limit:g} min was refused: {refusal}"
        grown = [key for key in ("mem_limit", "time_limit") if getattr(asked, key) > getattr(accepted, key)]
        self._resources = replace(self._resources, **{f"max_{key}": getattr(accepted, key) for key in grown})
        self._request(accepted)
        self._log(note)
        for job in self.jobs:
            if job.state == "waiting" and job.failures:
                job.failures[-1] = replace(job.failures[-1], message=f"{job.failures[-1].message}\n{note}")
                self._retry_or_give_up(job)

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
            if warning := job.outlived_warning(self.folder.claim(job.index), self.work.grace_period):
                self._log(warning)
                log.warning("%s: %s", self.work.label, warning)
        elif not job.pending:
            job.state = "done"
        elif job.receipt.get("failures"):
            self._fail(job, job.reported_failure(self.target))
        elif scheduled is not State.ENDED:
            job.state, job.silent_since = scheduled.value, None
        elif not job.id:  # pasted by hand, or cancelled by an earlier run
            job.state = "waiting"
        else:
            job.silent_since = job.silent_since or time.monotonic()
            failure = job.silent_failure(self.target, self.batch)
            grace = 0 if self.target.shares_host else self.work.grace_period
            if failure.explains_itself or time.monotonic() - job.silent_since >= grace:
                self._fail(job, failure)

    def _fail(self, job: TrackedJob, failure: Failure) -> None:
        if failure.cause is Cause.CANNOT_START and job.failed_with and job.request != job.failed_with:
            # Some schedulers take a retry that is over their limit, and only then say that it will never start.
            asked, self._accepted = job.request, job.failed_with
            job.request, job.state, job.failed_with = job.failed_with, "waiting", None
            self._stop_growing(asked, failure.message)
            return
        job.failed_with = job.request
        job.failures.append(failure)
        self._log(f"job {job.index} failed: {failure.cause}. {failure.message}")
        self._retry_or_give_up(job)

    def _retry_or_give_up(self, job: TrackedJob) -> None:
        request = next_request(job.failures, job.request, self.batch.request, self._resources)
        job.state = "waiting" if request else "failed"
        if request:
            self._request(request)
        elif job.may_be_held:
            with suppress(Busy):
                self.target.cancel([str(job.id)])

    def _request(self, request: Request) -> None:
        if request != self.batch.request:
            self.batch = replace(self.batch, request=request)
            self._write_job_files()

    def _cancel(self) -> None:
        unfinished = [job for job in self.jobs if job.active or job.state == "waiting"]
        try:
            if ids := [job.id for job in unfinished if job.id]:
                self.target.cancel(ids)
        except (Busy, Refused) as error:
            log.warning("Jobs are left in the queue (%s). Run `blockseg cancel %s` later.", error, self.run_folder.path)
            return
        for job in unfinished:
            job.state = "cancelled"
            if self.target.shares_host:
                kill_holder(self.folder.claim(job.index))
        with suppress(OSError):
            self._save_ledger()

    def _write_job_files(self) -> None:
        write_json(self.folder.job_file, self.work.spec | {"request": asdict(self.batch.request)})
        try:
            self.target.write_script(self.batch)
        except Refused as refusal:
            raise explain_refusal(refusal, self.work.label, self.work.config_files) from None

    def _save_ledger(self) -> None:
        ids = {job.index: job.id for job in self.jobs if job.id and job.active}
        ledger = {"target": self.target.name, "max_jobs": self.work.max_jobs, "n_jobs": len(self.jobs), "ids": ids}
        write_json(self.folder.ledger, ledger | {"request": self._configured})

    def _command(self, index: int) -> str:
        return self.target.command(self.batch, index)

    def _log(self, *messages: str) -> None:
        stamp = time.strftime("%Y-%m-%d %H:%M:%S")
        with suppress(OSError), self.run_folder.log(self.work.label).open("a", encoding="utf-8") as file:
            file.writelines(f"{stamp} {message}\n" for message in messages)

    def _describe_failure(self, failed: list[TrackedJob]) -> str:
        job, failure, noun = failed[0], failed[0].failures[-1], self.work.unit_name
        place = f" in {noun} {', '.join(map(str, failure.units))}" if failure.units else ""
        others = f", as did {len(failed) - 1} more" if failed[1:] else ""
        lines = [
            f"{self.work.label}: {len(self.work.units) - len(self.results)} of {len(self.work.units)} {noun}s "
            f"unfinished; job {job.index} failed{place}{'' if failure.final else f' ({failure.cause})'}{others}.",
            failure.traceback.rstrip()
            if failure.cause is Cause.PYTHON_ERROR and failure.traceback
            else failure.message,
            f"{advice(failure, job.request, self.work.config_files)} Finished {noun}s are kept.",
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
            "jobs": [job.describe(self.target, self.batch) for job in self.jobs],
        }
        publish_status(self.run_folder, stage)
