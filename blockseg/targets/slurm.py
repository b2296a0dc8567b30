"""Slurm."""

import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from blockseg.errors import BlocksegError
from blockseg.targets.base import Batch, Busy, Cause, Full, Refused, Request, State, Status
from blockseg.targets.command import Command
from blockseg.targets.scheduler import Array, Scheduler, chunks, clock, job_name, mebibytes

_ENDED = {
    "COMPLETED": None,
    "FAILED": None,
    "OUT_OF_MEMORY": Cause.OUT_OF_MEMORY,
    "TIMEOUT": Cause.TIME_LIMIT,
    "DEADLINE": Cause.CANNOT_START,
    "PREEMPTED": Cause.PREEMPTED,
    "NODE_FAIL": Cause.NODE_FAILURE,
    "BOOT_FAIL": Cause.NODE_FAILURE,
    "CANCELLED": Cause.CANCELLED,
}
_RUNNING = "RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING", "STAGE_OUT"
# By default Slurm accepts a job that is over a limit, and lets it wait for ever.
_HOPELESS = (
    r"Partition(TimeLimit|Config)|MaxMemPerLimit|(QOS|Assoc)Max\w+Per(Job|Node)\w*|QOSMin\w+|BadConstraints"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed|DependencyNeverSatisfied"
)
_LASTING = r"invalid|unrecognized option"  # a dry run also fails while the nodes that would fit are down
_DROPPED = Status(State.ENDED, dropped=True)
_OVERRIDES = {
    "SBATCH_PARTITION": "partition",
    "SBATCH_ACCOUNT": "groupname",
    "SBATCH_QOS": "qos",
    "SBATCH_CONSTRAINT": "constraints",
    "SBATCH_GRES": "gpus_per_job",
    "SBATCH_TIMELIMIT": "time_limit",
    "SBATCH_MEM_PER_NODE": "mem_limit",
    "SBATCH_MEM_PER_CPU": "mem_limit",
}


class Slurm(Scheduler):
    name = "slurm"
    prefix = "#SBATCH"
    array_index = "$((${SLURM_ARRAY_TASK_ID:?give the index of the job} + ${2:-0}))"
    reply = r"Submitted batch job (?P<id>\d+)(?P<cluster> on cluster \S+)?"
    job_id = "{id}{cluster}"
    element_id = "{id}_{element}{cluster}"
    query_variables = "SQUEUE_", "SCANCEL_"
    limits_elements = True
    ranges_per_array = 1000
    mem_requests = "job", "cpu", "none"
    constraint = r"[\w\[(!][\w.,:&|*!()\[\]-]*"
    blocked = (
        rf"\(({_HOPELESS}"
        r"|Partition(Down|Inactive|NodeLimit)|JobHeldAdmin|JobHoldMaxRequeue|\w+Grp\w*(?<!Run)Minutes\w*)\)"
    )
    full = r"(Max|Grp)Submit"
    busy = r"unable to contact|timed out|temporarily|try again|connection|zero bytes|standby mode|backup controller"
    blame: ClassVar = {
        r"invalid account": ["groupname", "partition"],
        r"invalid qos": ["qos"],
        r"invalid feature": ["constraints"],
        r"time limit is invalid|MaxWall": ["time_limit", "partition"],
        r"mem-per-cpu|(memory|--mem)\b.*\b(not (supported|allowed|permitted)|forbidden)": ["mem_request"],
        r"memory|MaxMem": ["mem_limit", "partition"],
        r"more processors|CPU count|MaxCpu": ["threads_per_job", "partition"],
        r"node configuration": ["mem_limit", "threads_per_job", "gpus_per_job", "gpu_type", "constraints", "partition"],
        r"invalid generic|gres": ["gpus_per_job", "gpu_type", "directives"],
        r"partition": ["partition"],
        r"unrecognized option|invalid (option|directive)": ["directives"],
        r"job array": ["target_options"],
    }
    log_causes: ClassVar = {
        r"oom.kill event|Exceeded job memory limit": Cause.OUT_OF_MEMORY,
        r"DUE TO TIME LIMIT": Cause.TIME_LIMIT,
        r"CANCELLED AT \S+ (\*\*\*|DUE to SIGNAL)": Cause.CANCELLED,
        r"DUE TO NODE FAILURE": Cause.NODE_FAILURE,
        r"DUE TO PREEMPTION": Cause.PREEMPTED,
    }

    def check(self, request: Request) -> Sequence[str]:
        for line in request.directives if request.gpus_per_job else ():
            if re.search(r"--gres[= ](?!\S*gpu)", line):
                message = f"Slurm keeps only the last --gres, so {line!r} would drop the GPUs. Add `,{_gres(request)}`."
                raise Refused(message, keys=["directives"])
        return super().check(request)

    def directives(self, batch: Batch) -> Iterator[str]:
        request = batch.request
        yield from ("--nodes=1", "--ntasks=1", f"--cpus-per-task={request.threads_per_job}")
        if request.mem_request == "job":
            yield f"--mem={mebibytes(request)}M"
        elif request.mem_request == "cpu":
            yield f"--mem-per-cpu={math.ceil(mebibytes(request) / request.threads_per_job)}M"
        yield from (f"--time={clock(request)}", "--open-mode=append")
        named = {"partition": request.partition, "account": request.groupname, "qos": request.qos}
        named["constraint"] = "&".join(request.constraints)  # of several such flags, Slurm would keep the last
        named["gres"] = _gres(request) if request.gpus_per_job else None
        yield from (f"--{flag}={value}" for flag, value in named.items() if value)

    def submission(self, batch: Batch, index: int) -> Command:
        logs = _literal(batch.log(index)), _literal(batch.error_log(index))
        return _sbatch(
            batch, "-o", logs[0], "-e", logs[1], "-J", job_name(batch, index), self.script(batch), str(index)
        )

    def array_submission(self, batch: Batch, array: Array) -> Command:
        logs = [_literal(path).replace("\0", "%a") for path in array.logs(batch, "\0")]
        name = f"{job_name(batch)}+{array.offset}".removesuffix("+0")  # `find` reads the offset from it
        flags = "-o", logs[0], "-e", logs[1], "-J", name, "-a", array.ranges
        return _sbatch(batch, *flags, self.script(batch), "", str(array.offset))

    def submit(self, batch: Batch, indices: Sequence[int]) -> Iterator[dict[int, str]]:
        try:
            # With a backslash in the path, all jobs of an array would share one log.
            for group in chunks(indices, 1) if "\\" in str(batch.log(0)) else [indices]:
                yield from super().submit(batch, group)
        except Full as full:
            if "AssocMaxSubmitJobLimit" not in str(full) or self._may_have_jobs(batch.request):
                raise
            message = f"{full}\nYou have no jobs in the queue, so this account, or your default one, may submit none."
            raise Refused(message, keys=["groupname"]) from None

    def _may_have_jobs(self, request: Request) -> bool:
        """Jobs that have ended count too: one may have filled the queue a moment ago."""
        if "SBATCH_CLUSTERS" in os.environ or re.search(r"--cluster|(^|\s)-M", " ".join(request.directives)):
            return True
        return bool(self.ask("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--states=all", "--format=%i"))

    def dry_run(self, batch: Batch) -> Refused | None:
        self.write_script(batch)
        result = _sbatch(batch, "--test-only", self.script(batch)).run()
        objection = self.objection(result, batch.request, "") if result.returncode else None
        if isinstance(objection, Busy) or (objection and re.search(_LASTING, str(objection), re.IGNORECASE)):
            raise objection
        return objection

    def find(self, script: Path, known: Mapping[str, int]) -> dict[str, int]:
        live = "--states=PENDING,CONFIGURING,RUNNING,SUSPENDED"
        query = "squeue", "--noheader", "--all", "--array", f"--user={os.getuid()}", live, "--format=%i|%j|%o"
        row = rf"^(\d+(?:_(\d+))?)\|([^|\n]*)\|{re.escape(str(script))}(?: |$)"
        found = {}
        for suffix, flags, _ in _by_cluster(known or [""]):
            for job, element, name in re.findall(row, self.ask(*query, *flags), re.MULTILINE):
                number = re.search(r"\+(\d+)$" if element else r"_(\d+)$", name)
                if job + suffix in known:
                    found[job + suffix] = known[job + suffix]
                elif element or number:
                    found[job + suffix] = int(element or 0) + int(number[1] if number else 0)
        return found

    def site_array_size(self) -> int:
        limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", self.ask("scontrol", "show", "config"))
        return max(1, min(map(int, limits), default=self.array_size))

    def poll(self, ids: Collection[str]) -> dict[str, Status]:
        query = "squeue", "--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%r|%P"
        found = self._query(ids, *query)
        arrays = set(map(_array, found))
        with suppress(BlocksegError):  # many sites keep no accounts
            query_past = "sacct", "--noheader", "--parsable2", "--allocations", "--format=JobID,State,Reason,Partition"
            past = self._query(set(ids) - set(found), *query_past)
            found = {job: status for job, status in past.items() if status.state is State.ENDED} | found
        # Slurm keeps no record of an array's element that is cancelled on its own before it starts.
        found = {job: found.get(job, _DROPPED) for job in ids if job in found or _array(job) in arrays}
        # Where accounts are not enforced, some versions show this reason for jobs that start all the same.
        doubted = [job for job, status in found.items() if status.detail == "PENDING (InvalidAccount)"]
        if doubted and re.search(r"AccountingStorageEnforce\s*= none", self.ask("scontrol", "show", "config")):
            found |= {job: Status(State.QUEUED, detail=found[job].detail) for job in doubted}
        return found

    def _query(self, ids: Collection[str], *command: str) -> dict[str, Status]:
        """The answer covers the whole arrays of these jobs."""
        found: dict[str, Status] = {}
        for suffix, flags, jobs in _by_cluster(ids):
            for part in chunks({job.partition("_")[0] for job in jobs}):
                answer = self.ask(*command, *flags, f"--jobs={','.join(part)}", harmless="Invalid job id")
                rows = (line.split("|") for line in answer.splitlines())
                found |= {row[0] + suffix: _status(*row[1:]) for row in rows if len(row) == 4}
        return found

    def cancel(self, ids: Collection[str]) -> None:
        for _, flags, jobs in _by_cluster(ids):
            for part in chunks(jobs):
                self.ask("scancel", *flags, *part, harmless="Invalid job id|already complet")


def _array(job: str) -> str:
    return re.sub(r"^(\d+)_\S+", r"\1", job)


def _gres(request: Request) -> str:
    return ":".join(filter(None, ["gpu", request.gpu_type, str(request.gpus_per_job)]))


def _sbatch(batch: Batch, *args: str | Path) -> Command:
    """Variables in the user's shell would silently win over the script's directives."""
    unset = [name for name, key in _OVERRIDES.items() if name in os.environ and getattr(batch.request, key)]
    return Command(["sbatch", *args], unset=unset)


def _literal(path: Path) -> str:
    """Slurm fills in `%` patterns, unless the path has a backslash."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


def _by_cluster(ids: Collection[str]) -> Iterator[tuple[str, list[str], list[str]]]:
    """Ids from `--clusters` read `47 on cluster NAME`. Yield each such suffix, its flags and its bare ids."""
    parts = [job.partition(" on cluster ") for job in ids]
    for words, cluster in {part[1:] for part in parts}:
        yield words + cluster, ["-M", cluster] if cluster else [], [part[0] for part in parts if part[2] == cluster]


def _status(state: str, reason: str, partitions: str) -> Status:
    detail = state if reason in ("None", "") else f"{state} ({reason})"
    state = state.partition(" ")[0]  # "CANCELLED by 1000"
    if state in _ENDED:
        return Status(State.ENDED, _ENDED[state], detail)
    if state in ("PENDING", "REQUEUE_HOLD") and re.search("fail.*requeued.held", reason):
        return Status(State.ENDED, Cause.NODE_FAILURE, detail)
    if state == "PENDING" and re.fullmatch(_HOPELESS, reason) and "," not in partitions:
        return Status(State.ENDED, Cause.CANNOT_START, detail)
    return Status(State.RUNNING if state in _RUNNING else State.QUEUED, detail=detail)
