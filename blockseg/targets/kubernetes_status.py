"""Reads what became of one index of a Kubernetes Job from the Job and its pod."""

import re
from typing import Any

from blockseg.targets.base import Cause, State, Status

Json = dict[str, Any]

CANCELLED = "blockseg/cancelled-"  # with an index, an annotation of the Job: a deleted pod leaves no other trace
NO_POD = Status(State.QUEUED, detail="The Job has made no pod yet.")
STUCK = (  # a pod that fits no node is not stuck: an autoscaler may add one
    r"ImagePullBackOff|InvalidImageName|ErrImageNeverPull|CreateContainerConfigError"
    r"|Unschedulable.*persistentvolumeclaim .* not found"
)
CAUSES = {  # matched at the start of `reason: message`; the first match wins
    r"OOMKilled": Cause.OUT_OF_MEMORY,
    r"DeadlineExceeded": Cause.TIME_LIMIT,
    r"Evicted.*(ephemeral|DiskPressure|EmptyDir|inodes)": Cause.DISK_FULL,
    r"(Evicted|Preempt|EvictionByEvictionAPI|OutOf)": Cause.PREEMPTED,
    r"(Terminated|Node|DeletionBy|UnexpectedAdmissionError|ContainerStatusUnknown)": Cause.NODE_FAILURE,
    r"(StartError|ContainerCannotRun)": Cause.CANNOT_START,
}


def _indexes(job: Json, field: str) -> set[int]:
    runs = re.findall(r"(\d+)(?:-(\d+))?", job["status"].get(field, ""))
    return {index for first, last in runs for index in range(int(first), int(last or first) + 1)}


def open_indexes(job: Json) -> set[int]:
    return set(range(job["spec"]["completions"])) - _indexes(job, "completedIndexes") - _indexes(job, "failedIndexes")


def is_over(pod: Json) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def read_status(job: Json, pod: Json, index: int) -> Status:
    if pod.get("status", {}).get("phase") == "Running" and "deletionTimestamp" in pod["metadata"]:
        return Status(State.RUNNING, detail="terminating")
    if not job:
        return Status(State.ENDED, Cause.CANCELLED, "The Job was deleted.")
    if f"{CANCELLED}{index}" in job["metadata"].get("annotations", {}):
        return Status(State.ENDED, Cause.CANCELLED, "The pod was deleted by blockseg.")
    if pod:
        return _pod_status(pod)
    if index in _indexes(job, "failedIndexes"):
        return Status(State.ENDED, Cause.NODE_FAILURE, "The pod vanished: it was deleted, or its node was removed.")
    if index in _indexes(job, "completedIndexes"):
        return Status(State.ENDED)
    for condition in job["status"].get("conditions", []):
        if condition["type"] == "Failed":
            return Status(State.ENDED, detail=_words(condition))
    return NO_POD


def _pod_status(pod: Json) -> Status:
    status = pod["status"]
    state: Json = next((c["state"] for c in status.get("containerStatuses", []) if c["name"] == "blockseg"), {})
    conditions = {condition["type"]: condition for condition in status.get("conditions", [])}
    if status["phase"] == "Pending":
        words = _words(state.get("waiting") or conditions.get("PodScheduled", {}))
        return (
            Status(State.ENDED, Cause.CANNOT_START, words)
            if re.match(STUCK, words)
            else Status(State.QUEUED, None, words)
        )
    if not is_over(pod):
        return Status(State.RUNNING)
    accounts = [_words(part) for part in (status, conditions.get("DisruptionTarget", {}), state.get("terminated", {}))]
    for words in accounts:
        for pattern, cause in CAUSES.items():
            if re.match(pattern, words):
                return Status(State.ENDED, cause, words)
    return Status(State.ENDED, detail=accounts[-1])


def _words(part: Json) -> str:
    code = f"exit code {part['exitCode']}" if "exitCode" in part else ""
    return ": ".join(filter(None, [part.get("reason"), code, part.get("message", "").strip()]))
