"""Hands a stage's jobs to the target, and keeps their ids where a later driver or `blockseg cancel` finds them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace

from blockseg.engine.data.claims import kill_holder
from blockseg.engine.data.run_folder import RunFolder, digest
from blockseg.engine.jobs.dealing import Work
from blockseg.engine.jobs.interrupts import deferring_ctrl_c
from blockseg.engine.jobs.retry import explain_refusal
from blockseg.engine.jobs.status import append_to_log, log
from blockseg.engine.jobs.tracking import TrackedJob, shelve_logs
from blockseg.storage.files import write_checked_json, write_json
from blockseg.targets.base import Batch, Busy, Full, Refused, Request, Target


class Submitter:
    def __init__(self, work: Work, target: Target, run_folder: RunFolder) -> None:
        self.work, self.target, self.run_folder = work, target, run_folder
        self.folder = work.folder
        resources = work.resources
        command = [*resources.interpreter, "-m", "blockseg.engine.jobs.job", str(self.folder.job_file)]
        self.batch = Batch(work.label, run_folder.path, command, resources.request, work.preloadable, self.folder.path)
        self.batch = replace(self.batch, isolated=work.isolated)
        self.accepted = resources.request  # the largest request that the site has taken
        self.configured = digest([asdict(resources.request), resources.interpreter])
        self._reply_lost = False  # the scheduler may have taken jobs whose ids never arrived

    def write_job_files(self) -> None:
        keys = "mem_limit", "time_limit", "threads_per_job", "gpus_per_job"
        limits = {key: getattr(self.batch.request, key) for key in keys}
        write_checked_json(self.folder.job_file, self.work.spec | {"request": limits})
        try:
            self.target.write_script(self.batch)
        except Refused as refusal:
            raise explain_refusal(refusal, self.work.label, self.work.config_files) from None
        # Workflows that share tmp_folder share this name, so logged commands use the script behind it.
        script = self.target.script(self.batch)
        link = self.run_folder.path / script.name
        link.unlink(missing_ok=True)
        with suppress(OSError):  # exFAT and some network drives have no links
            link.symlink_to(script.relative_to(self.run_folder.path))

    def ask_for(self, request: Request) -> None:
        """Change the request of all later submissions."""
        if request != self.batch.request:
            self.batch = replace(self.batch, request=request)
            self.write_job_files()

    def save_ledger(self, jobs: Sequence[TrackedJob]) -> None:
        ledger = {
            "target": self.target.name,
            "script": str(self.target.script(self.batch)),
            "request": self.configured,
            "max_jobs": self.work.max_jobs,
            "n_jobs": len(jobs),
            "ids": {job.index: job.id for job in jobs if job.id and job.active},
            "submitting": any(job.state == "waiting" for job in jobs),
        }
        write_json(self.folder.ledger, ledger)

    def poll(self, jobs: Sequence[TrackedJob]) -> None:
        if watched := {job.id: job for job in jobs if job.active and job.id}:
            statuses = self.target.poll(list(watched))
            for job_id, job in watched.items():
                job.status = statuses.get(job_id)

    def submit(self, jobs: Sequence[TrackedJob]) -> None:
        """Submit those that are waiting."""
        self._adopt_lost(jobs)
        self.save_ledger(jobs)
        fresh = []
        for job in (job for job in jobs if job.state == "waiting"):
            self.folder.receipt(job.index).unlink(missing_ok=True)
            shelve_logs(self.target, self.batch, job.index)
            if job.id and self.target.resume(job.id, self.batch):
                job.submitted(job.id, self.batch.request)
                self.save_ledger(jobs)
            else:
                fresh.append(job)
        if replaced := [str(job.id) for job in fresh if job.may_be_held]:
            self.target.cancel(replaced)
        groups = self.target.submit(self.batch, [job.index for job in fresh]) if fresh else iter(())
        try:
            while self._submit_next(jobs, groups):
                self.accepted = self.batch.request
        except Busy as error:
            self._reply_lost = not isinstance(error, Full)
            raise

    def _submit_next(self, jobs: Sequence[TrackedJob], groups: Iterator[dict[int, str]]) -> bool:
        with deferring_ctrl_c():  # a job whose id got lost could not be cancelled
            ids = next(groups, None)
            if ids is not None:
                self._record(jobs, ids)
        return ids is not None

    def _adopt_lost(self, jobs: Sequence[TrackedJob]) -> None:
        if self._reply_lost:
            known = {job.id: job.index for job in jobs if job.id}
            found = self.target.find(self.target.script(self.batch), known)
            waiting = {job.index for job in jobs if job.state == "waiting"}
            self._record(jobs, {i: job_id for job_id, i in found.items() if i in waiting and job_id not in known})
            self._reply_lost = False

    def _record(self, jobs: Sequence[TrackedJob], ids: dict[int, str]) -> None:
        for index, job_id in ids.items():
            jobs[index].submitted(job_id, self.batch.request)
        self.save_ledger(jobs)
        lines = (f"job {i} is {ids[i]}; to run it again:\n{self.target.command(self.batch, i)}" for i in ids)
        append_to_log(self.run_folder.log(self.work.label), *lines)

    def cancel(self, jobs: Sequence[TrackedJob]) -> None:
        """End those that are unfinished."""
        unfinished = [job for job in jobs if job.active or job.state == "waiting"]
        try:
            with suppress(OSError):
                self._adopt_lost(jobs)
            if ids := [job.id for job in unfinished if job.id]:
                self.target.cancel(ids)
        except (Busy, Refused) as error:
            message = "Jobs may be left in the queue (%s). A new run adopts them, and `blockseg cancel %s` ends them."
            log.warning(message, error, self.run_folder.path)
            return
        for job in unfinished:
            job.state = "cancelled"
            if self.target.shares_host:
                kill_holder(self.folder.claim(job.index))
        with suppress(OSError):
            self.save_ledger(jobs)
