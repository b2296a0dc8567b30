"""Prepares a stage's job folder: keeps what an earlier driver left valid, and deals out the rest."""

import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from blockseg.engine.config.resources import Resources
from blockseg.engine.data.claims import holder, kill_holder
from blockseg.engine.data.job_folder import JobFolder
from blockseg.engine.jobs.status import log
from blockseg.errors import StageError
from blockseg.storage.files import read_json, write_json
from blockseg.storage.tables.store import runs
from blockseg.storage.tables.table import write_parcels
from blockseg.targets import find_target
from blockseg.targets.base import Busy, State, Target

_PATIENCE_MINUTES = 30
_DYING_SECONDS = 120
_FEWEST_TURNS, _LARGEST_HAND = 8, 16

T = TypeVar("T")


@dataclass
class Deal:
    results: dict[int, Any]  # of the units that are finished already
    shares: dict[int, set[int]]  # the unfinished units of each job
    live: dict[int, str]  # scheduler ids of jobs that an earlier driver left queued or running


@dataclass(frozen=True)
class Work:
    """A stage as the supervisor sees it."""

    label: str
    key: str
    folder: JobFolder
    unit_name: str
    units: np.ndarray
    max_jobs: int
    spec: dict[str, Any]  # the job file
    resources: Resources
    config_files: dict[str, str]
    waits: dict[str, float]  # the values of `WAITING_KEYS`
    preloadable: bool
    isolated: bool


def deal(folder: JobFolder, units: np.ndarray, max_jobs: int, target: Target, request: str, minutes: float) -> Deal:
    """`request` identifies the configured resources. Jobs that still wait for other ones are replaced.

    A scheduler that is down is given `minutes` to come back.
    """
    folder.path.mkdir(parents=True, exist_ok=True)
    results = folder.results()
    ledger = read_json(folder.ledger) or {"target": target.name, "n_jobs": 0, "max_jobs": None}
    if ledger["target"] != target.name:
        stop_jobs(folder)
    left = jobs_left(folder, minutes)
    statuses = patiently(lambda: target.poll(left), minutes) if left else {}
    worth_keeping = (State.RUNNING, State.QUEUED) if ledger.get("request") == request else (State.RUNNING,)
    alive = {job_id for job_id, status in statuses.items() if status.state in worth_keeping}
    live = {index: job_id for job_id, index in left.items() if job_id in alive}
    if over := statuses.keys() - alive:
        patiently(lambda: target.cancel(over), minutes)  # a held job stays in the queue until it is removed

    if live or folder.is_claimed() or (ledger["max_jobs"] == max_jobs and folder.units_file.exists()):
        shares = {index: set(folder.share(index).tolist()) - results.keys() for index in range(ledger["n_jobs"])}
        if results.keys() | set().union(*shares.values()) >= set(units.tolist()):
            return Deal(results, shares, live)
        stop_jobs(folder)
    pending = units[~np.isin(units, np.fromiter(results, np.int64))] if results else units
    n_jobs = min(max_jobs, len(pending))
    # Dealing in turn spreads costly and empty regions evenly over the jobs. Neighbours share chunks, so it is by the
    # handful while many are left.
    turn = max(n_jobs, 1)
    hand = min(max(len(pending) // (_FEWEST_TURNS * turn), 1), _LARGEST_HAND)
    places = np.arange(len(pending))
    jobs = np.where(places < len(pending) - len(pending) % (hand * turn), places // hand, places) % turn
    write_parcels(folder.units_file, jobs, units=pending)
    return Deal(results, {index: set(pending[rows].tolist()) for index, rows in runs(jobs)}, {})


def jobs_left(folder: JobFolder, minutes: float = _PATIENCE_MINUTES) -> Mapping[str, int]:
    """Return the index by id of the jobs that an earlier driver may have left with its scheduler."""
    ledger = read_json(folder.ledger)
    if not ledger or Path(ledger["script"]).parent != folder.path:  # those of a copy's original are not its own
        return {}
    # Schedulers reuse ids, so that of a job which has reported its end may be another job's by now.
    known = {job_id: int(index) for index, job_id in ledger["ids"].items() if not folder.receipt(int(index)).exists()}
    if not known and not ledger["submitting"]:
        return {}
    return patiently(lambda: find_target(ledger["target"]).find(Path(ledger["script"]), known), minutes)


def stop_jobs(folder: JobFolder) -> None:
    """Cancel the folder's jobs and wait until none of them can write any more."""
    if (ledger := read_json(folder.ledger)) and (ledger["ids"] or ledger["submitting"]):
        if left := jobs_left(folder):
            patiently(lambda: find_target(ledger["target"]).cancel(left))
        write_json(folder.ledger, ledger | {"ids": {}, "submitting": False})  # dying jobs are not to be adopted
    deadline = time.monotonic() + _DYING_SECONDS
    for path in folder.path.glob("*.claim"):
        while (found := holder(path)) is not None:
            kill_holder(path)
            if time.monotonic() > deadline:
                raise StageError(
                    f"Process {found.get('pid')} on {found.get('host')} still works for an earlier run in "
                    f"{folder.path}. End it, and run again."
                )
            time.sleep(0.05)


def discard_jobs(folder: JobFolder) -> None:
    if folder.path.exists():
        stop_jobs(folder)
        folder.job_file.unlink(missing_ok=True)
        shutil.rmtree(folder.path)


def patiently(call: Callable[[], T], minutes: float = _PATIENCE_MINUTES) -> T:
    """Wait out a scheduler that is briefly down."""
    deadline, pause = time.monotonic() + 60 * minutes, 0.5
    while True:
        try:
            return call()
        except Busy as error:
            if time.monotonic() > deadline:
                raise StageError(f"The scheduler has not answered for {minutes:g} minutes: {error}") from None
            if pause < 1:
                log.warning("waiting for the scheduler, for up to %g minutes: %s", minutes, error)
        time.sleep(pause)
        pause = min(2 * pause, 30)
