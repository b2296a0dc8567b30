"""Decides whether a failed job is worth another try, and what to tell the user if not."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, cast

from blockseg.engine.config.resources import Resources
from blockseg.errors import StageError
from blockseg.targets.base import Cause, Refused, Request

_GROWING_KEY = {Cause.OUT_OF_MEMORY: "mem_limit", Cause.TIME_LIMIT: "time_limit"}
_HOPELESS = (Cause.CANCELLED, Cause.DISK_FULL, Cause.CANNOT_START)
_NOT_THE_JOBS_FAULT = (Cause.PREEMPTED, Cause.NODE_FAILURE, Cause.NETWORK)


@dataclass(frozen=True)
class Failure:
    cause: Cause
    message: str = ""
    traceback: str = ""
    units: list[int] = field(default_factory=list)
    final: bool = False  # the job itself explained why it cannot work
    progressed: bool = False  # it finished some units first
    maybe_at_limit: bool = False  # the scheduler would not have said so
    damaged: bool = False  # it met a damaged file
    presumed: bool = False  # the cause rests on files that are absent

    @property
    def limits(self) -> list[str]:
        """The keys of the limits that the job may have hit."""
        return [key for cause, key in _GROWING_KEY.items() if self.maybe_at_limit or cause is self.cause]

    @property
    def explains_itself(self) -> bool:
        """If not, the job may have succeeded, and its files are merely late."""
        return self.cause is not Cause.NO_OUTPUT and not self.presumed


def next_request(failures: list[Failure], used: Request, current: Request, resources: Resources) -> Request | None:
    """Return what to ask for after the last of a job's failures, or None to give up.

    `used` is what the job had. `current` is larger if another job of the stage has hit the same limit already.
    """
    last = failures[-1]
    counted = [failure for failure in failures if not (failure.progressed and failure.cause in _NOT_THE_JOBS_FAULT)]
    if last.final or last.cause in _HOPELESS or max(len(counted), 1) > resources.max_num_retries:
        return None
    if last.cause is Cause.PYTHON_ERROR and any(earlier.message == last.message for earlier in failures[:-1]):
        return None
    larger = {
        key: max(getattr(current, key), min(2 * getattr(used, key), getattr(resources, f"max_{key}")))
        for key in last.limits
    }
    if any(value > getattr(used, key) for key, value in larger.items()):
        return replace(current, **cast(Any, larger))
    at_ceiling = last.cause is Cause.OUT_OF_MEMORY or (last.cause is Cause.TIME_LIMIT and not last.progressed)
    return None if at_ceiling else current


def explain_refusal(
    refusal: Refused, label: str, files: dict[str, str], verdict: str = "the job was refused"
) -> StageError:
    """`files` holds the path of the config file for each key."""
    lines = [f"{label}: {verdict}: {refusal}"]
    lines += [f"Command: {refusal.command}"] if refusal.command else []
    by_file = defaultdict(list)
    for key in refusal.keys:
        if key in files:
            by_file[files[key]].append(f'"{key}"')
    changes = ", or ".join(f"{' or '.join(keys)} in {file}" for file, keys in by_file.items())
    lines += [f"Change {changes}."] if changes else []
    if "mem_request" in refusal.keys:
        lines.append('It can be "job", "cpu" or "none"; `blockseg doctor` finds the one that this site takes.')
    return StageError("\n".join(lines))


def advice(failure: Failure, used: Request, files: dict[str, str], unit_name: str = "") -> str:
    """Return the next step after a failure for good."""
    if failure.cause is Cause.OUT_OF_MEMORY and used.mem_request == "none":
        return (
            f'With "mem_request": "none" in {files["mem_request"]}, the site decides how much memory a job gets. '
            "Choose a partition with more, or use smaller blocks, and run again."
        )
    if failure.limits:
        changes = " or ".join(f'"{key}" above {getattr(used, key):g} in {files[key]}' for key in failure.limits)
        other_way = {"block": ", or use smaller blocks", "problem": ", or raise n_scales"}.get(unit_name, "")
        return f"Set {changes}{other_way}, and run again."
    if failure.cause is Cause.DISK_FULL:
        return "Free some space or quota, and run again."
    if failure.cause is Cause.CANNOT_START:
        places = " and ".join(
            dict.fromkeys(files[key] for key in ("mem_limit", "time_limit", "partition", "groupname"))
        )
        return f"Check the request in {places} against the site's limits, and run again."
    return (
        "Run again to go on."
        if failure.cause in (Cause.CANCELLED, *_NOT_THE_JOBS_FAULT)
        else "Mend this and run again."
    )


def growth_advice(first: Request, last: Request, files: dict[str, str]) -> list[str]:
    """Return what to put in the configs so that the next run needs no retries."""
    grown = [key for key in _GROWING_KEY.values() if getattr(last, key) > getattr(first, key)]
    return [
        f'Set "{key}": {getattr(last, key):g} in {files[key]}; jobs failed with {getattr(first, key):g}.'
        for key in grown
    ]
