"""The one loop that watches and retries jobs, whatever the target."""

import errno
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from blockseg.engine.data.claims import holder
from blockseg.engine.data.run_folder import RunFolder
from blockseg.engine.jobs.dealing import Work, deal
from blockseg.engine.jobs.report import StageReport
from blockseg.engine.jobs.retry import Failure, explain_refusal, next_request
from blockseg.engine.jobs.submitter import Submitter
from blockseg.engine.jobs.tracking import TrackedJob
from blockseg.engine.jobs.waiting import Wait
from blockseg.errors import Damaged, StageError
from blockseg.storage.files import read_json
from blockseg.targets.base import Busy, Cause, Refused, Request, State, Target


class Cancelled(StageError):
    """`blockseg cancel` stopped the run."""


class MetDamage(StageError, Damaged):
    """A job met a file that is missing or damaged."""


class Supervisor:
    def __init__(self, work: Work, target: Target, run_folder: RunFolder) -> None:
        self.work, self.target, self.run_folder = work, target, run_folder
        self.submitter = Submitter(work, target, run_folder)
        self.folder = self.submitter.folder
        dealt = deal(
            self.folder, work.units, work.max_jobs, target, self.submitter.configured, work.waits["max_outage_wait"]
        )
        self.results = dealt.results
        self.jobs = [TrackedJob(index, share, work.resources.request) for index, share in dealt.shares.items()]
        for job in self.jobs:
            if job.index in dealt.live:
                job.submitted(dealt.live[job.index], job.request)
            elif holder(self.folder.claim(job.index)) is not None:
                job.state = "running"
            elif not job.pending:
                job.state, job.receipt = "done", read_json(self.folder.receipt(job.index)) or {}
        self.report = StageReport(work, target, run_folder, self.jobs)
        self._resources = work.resources
        self._interval, self._next_call, self._next_report = target.poll_seconds[0], 0.0, 0.0
        self._wait = Wait(work, target)
        self._complaint: Busy | None = None

    def run(self) -> dict[int, Any]:
        """Return the result of every unit, or raise."""
        try:
            self.submitter.write_job_files()
            self.submitter.save_ledger(self.jobs)
            self.report.begin()
            while self._step():
                pass
            self.submitter.save_ledger(self.jobs)
        except BaseException as error:
            self._stop(error)
            raise
        if failed := [job for job in self.jobs if job.state == "failed"]:
            self.report.publish(self.submitter.batch, "failed")
            self.report.note(message := self.report.describe_failure(self.submitter.batch, failed))
            raise (MetDamage if failed[0].failures[-1].damaged else StageError)(message)
        self.report.note("all jobs finished")
        self.report.publish(self.submitter.batch, "done")
        return dict(sorted(self.results.items()))

    def _stop(self, error: BaseException) -> None:
        self.submitter.cancel(self.jobs)
        words = str(error) if isinstance(error, StageError) else repr(error)
        self.report.note(f"stopped: {words}")
        if isinstance(error, KeyboardInterrupt | Cancelled):
            self.report.publish(self.submitter.batch, "cancelled")
        else:
            self.report.publish(self.submitter.batch, "failed", words)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StageError(
                f"{self.work.label}: {Cause.DISK_FULL}: nothing can be written to {self.run_folder.path}. "
                "Free some space or quota, and run again; finished work is kept."
            ) from None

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
                self.target.wait(0.001)
                return True
            return False
        if began >= self._next_report:
            if reminder := self._wait.check(self.jobs, self._complaint):
                self.report.warn(reminder)
            self.report.publish(self.submitter.batch, "running")
            self._next_report = began + 0.5
        # Never spend more than a fifth of the time on looking, however many jobs there are.
        nap = min(self._interval / 4, 1 + len(self.jobs) / 200)
        self.target.wait(max(nap, 4 * (time.monotonic() - began)))
        return True

    def _any_still_exiting(self) -> bool:
        statuses = self.target.poll([job.id for job in self.jobs if job.id])
        return any(status.state is not State.ENDED for status in statuses.values())

    def _call_scheduler(self) -> None:
        shortest, longest = self.target.poll_seconds
        self._interval = min(1.3 * self._interval, longest)
        try:
            self.submitter.poll(self.jobs)
            if any(job.state == "waiting" for job in self.jobs):
                self.submitter.submit(self.jobs)
                self._interval = shortest
            self._complaint = None
        except Busy as error:
            self._complaint = error
        except Refused as refusal:
            if self.submitter.batch.request == self.submitter.accepted:
                raise explain_refusal(refusal, self.work.label, self.work.config_files) from None
            self._stop_growing(self.submitter.batch.request, str(refusal))
        self.report.wait_for_scheduler(str(self._complaint or ""))
        self._next_call = time.monotonic() + self._interval

    def _stop_growing(self, asked: Request, refusal: str) -> None:
        """The site's limit is below the ceiling of retries. Go on with what it takes, and let other jobs finish."""
        accepted = self.submitter.accepted
        note = f"A retry with {asked.mem_limit:g} GB for {asked.time_limit:g} min was refused: {refusal}"
        grown = [key for key in ("mem_limit", "time_limit") if getattr(asked, key) > getattr(accepted, key)]
        self._resources = replace(self._resources, **{f"max_{key}": getattr(accepted, key) for key in grown})
        self.submitter.ask_for(accepted)
        self.report.note(note)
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
        if working or results:
            self._wait.restart()
        if working:
            job.state, job.silent_since = "running", None
            if warning := job.outlived_warning(self.folder.claim(job.index), self.work.waits["grace_period"]):
                self.report.warn(warning)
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
            failure = job.silent_failure(self.target, self.submitter.batch)
            grace = 0 if self.target.shares_host else self.work.waits["grace_period"]
            if failure.explains_itself or time.monotonic() - job.silent_since >= grace:
                self._fail(job, failure)

    def _fail(self, job: TrackedJob, failure: Failure) -> None:
        hide = job.request.concealed
        failure = replace(failure, message=hide(failure.message), traceback=hide(failure.traceback))
        if failure.cause is Cause.CANNOT_START and job.failed_with and job.request != job.failed_with:
            # Some schedulers take a retry that is over their limit, and only then say that it will never start.
            asked, self.submitter.accepted = job.request, job.failed_with
            job.request, job.state, job.failed_with = job.failed_with, "waiting", None
            self._stop_growing(asked, failure.message)
            return
        job.failed_with = job.request
        job.failures.append(failure)
        self.report.note(f"job {job.index} failed: {failure.cause}. {failure.message}")
        self._retry_or_give_up(job)

    def _retry_or_give_up(self, job: TrackedJob) -> None:
        request = next_request(job.failures, job.request, self.submitter.batch.request, self._resources)
        job.state = "waiting" if request else "failed"
        if request:
            self.submitter.ask_for(request)
        elif job.may_be_held:
            with suppress(Busy):
                self.target.cancel([str(job.id)])
