"""Kubernetes: an Indexed Job for each submission, whose pods run the job script from a shared volume.

A job's id is `namespace/job/completion index`.
"""

import json
import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import ClassVar

from blockseg.targets.base import FLEETING_DISK, Batch, Busy, Cause, Refused, Request, State, Status
from blockseg.targets.command import Command
from blockseg.targets.kubernetes_status import CANCELLED, NO_POD, Json, is_over, open_indexes, read_status
from blockseg.targets.scheduler import Option, Scheduler, chunks, job_name, mebibytes, names_script, seconds
from blockseg.targets.script import render_script, save_script

KEEP_SECONDS = 24 * 3600  # how long a finished Job and its pods stay to be asked about
MANAGED_BY = "app.kubernetes.io/managed-by"
COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
PICK_INDEX = 'indices=($BLOCKSEG_INDICES); exec "$0" "${indices[JOB_COMPLETION_INDEX]:?}"'
TOO_OLD = "blockseg needs Kubernetes 1.29 or later: this cluster lacks backoffLimitPerIndex."


class Kubernetes(Scheduler):
    name = "kubernetes"
    reply = r"^(?P<id>[a-z0-9-]+/[a-z0-9-]+)$"
    options: ClassVar = {
        "image": Option("The container image, which holds the same version of blockseg. Required."),
        "namespace": Option("Where the Jobs go, if not into the namespace of kubectl's context."),
        "volumes": Option("For each folder to mount, a PersistentVolumeClaim's name or a volume source.", {}, dict),
        "node_selector": Option("Labels that a node must have.", {}, dict),
        "ephemeral_storage": Option('Local disk for each pod, such as "10Gi".'),
        "pod_spec": Option("Further fields of the pod, such as tolerations or serviceAccountName.", {}, dict),
    }
    without_effect = ("partition", "groupname", "qos", "constraints", "directives")
    busy = r"connection refused|unable to connect|was refused|ServiceUnavailable|TooManyRequests|timeout"
    blocked = r"^Unschedulable(?!.*(Insufficient|Too many pods))"
    full = r"exceeded quota"
    blame: ClassVar = {r"": ["target_options"]}

    def check(self, request: Request) -> Sequence[str]:
        idle = super().check(request)
        for name in "image", "volumes":
            if not self.option(request, name):
                raise Refused(f"{name} is not set. {self.options[name].description}", keys=["target_options"])
        for folder, source in self.option(request, "volumes").items():
            if not Path(folder).is_absolute() or not isinstance(source, str | dict):
                message = f'volumes has {folder!r}: {source!r}. An example that works is {{"/data": "my-claim"}}.'
                raise Refused(message, keys=["target_options"])
        return idle

    def directives(self, batch: Batch) -> Sequence[str]:
        return ()

    def manifest(self, batch: Batch) -> Path:
        return self.script(batch).with_suffix(".json")

    def write_script(self, batch: Batch) -> None:
        self.check(batch.request)
        if not any(batch.folder.is_relative_to(mount) for mount in self.option(batch.request, "volumes")):
            message = f"Pods cannot see {batch.folder}. Mount it in `volumes`, at the path that it has on this machine."
            raise Refused(message, keys=["target_options"])
        batch.make_log_folders()
        save_script(self.script(batch), render_script(batch, redirect=True))
        # `command` fills in the index. It must be blank here: kubectl prints nothing for an edit that changes nothing.
        save_script(self.manifest(batch), json.dumps(self._job(batch, [""]), indent=2))

    def _job(self, batch: Batch, indices: Sequence[int | str]) -> Json:
        request = batch.request
        mounts = self.option(request, "volumes")
        sources = list(mounts.values())
        # A pod that lists one claim as two volumes never starts.
        names = {folder: f"volume-{sources.index(source)}" for folder, source in mounts.items()}
        volumes = {names[folder]: _volume_source(source) for folder, source in mounts.items()}
        limits = {"memory": f"{mebibytes(request)}Mi", "ephemeral-storage": self.option(request, "ephemeral_storage")}
        limits["nvidia.com/gpu"] = request.gpus_per_job
        model = {"nvidia.com/gpu.product": request.gpu_type} if request.gpu_type else {}
        limits = {resource: amount for resource, amount in limits.items() if amount}
        container = {
            "name": "blockseg",
            "image": self.option(request, "image"),
            # Kubernetes expands `$(NAME)` in a command, unless the `$` is doubled.
            "command": ["/bin/bash", "-c", PICK_INDEX, str(self.script(batch)).replace("$", "$$")],
            "env": [
                {"name": "BLOCKSEG_INDICES", "value": " ".join(map(str, indices))},
                {"name": FLEETING_DISK, "value": "1"},
            ],
            "resources": {"requests": {**limits, "cpu": request.threads_per_job}, "limits": limits},
            "volumeMounts": [{"name": name, "mountPath": folder} for folder, name in names.items()],
            "terminationMessagePolicy": "FallbackToLogsOnError",  # what bash says before the script opens its logs
        }
        pod = {
            "containers": [container],
            "shareProcessNamespace": True,  # as process 1, Python would ignore SIGTERM
            "restartPolicy": "Never",
            "activeDeadlineSeconds": seconds(request),  # on the Job, this would count time in the queue
            "nodeSelector": model | self.option(request, "node_selector"),
            "securityContext": {"runAsUser": os.getuid(), "runAsGroup": os.getgid()},  # so the files are the user's
            "volumes": [{"name": name, **source} for name, source in volumes.items()],
            **self.option(request, "pod_spec"),
        }
        labels = {MANAGED_BY: "blockseg"}
        name = job_name(batch).lower().replace("_", "-")[:40]
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"generateName": f"{name}-", "namespace": self.option(request, "namespace"), "labels": labels},
            "spec": {
                "completionMode": "Indexed",
                "completions": len(indices),
                "parallelism": len(indices),
                "backoffLimitPerIndex": 0,  # retries are the engine's
                "ttlSecondsAfterFinished": KEEP_SECONDS,
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
        }

    def submission(self, batch: Batch, index: int) -> Command:
        edit = f"BLOCKSEG_INDICES={index}"
        return Command(["kubectl", "set", "env", "--local", "-o", "json", "-f", "-", edit], self.manifest(batch))

    def command(self, batch: Batch, index: int) -> str:
        return f"{self.submission(batch, index)} | kubectl create -f -"

    def submit(self, batch: Batch, indices: Sequence[int]) -> Iterator[dict[int, str]]:
        manifest = self.manifest(batch).with_suffix(".submitted.json")
        create = Command(
            ["kubectl", "create", "-o", "jsonpath={.metadata.namespace}/{.metadata.name}", "-f", "-"], manifest
        )
        for some in chunks(indices, self.option(batch.request, "array_size") or self.array_size):
            save_script(manifest, json.dumps(self._job(batch, some), indent=2))
            job = self.send(create, batch.request)["id"]
            yield {index: f"{job}/{completion}" for completion, index in enumerate(some)}

    def objection(self, result: subprocess.CompletedProcess[str], request: Request, command: str) -> Busy | Refused:
        if re.search("unknown field.*backoffLimitPerIndex", result.stderr):
            return Refused(TOO_OLD, command)
        return super().objection(result, request, command)

    def poll(self, ids: Collection[str]) -> dict[str, Status]:
        known = self._look_up(ids)
        if any(job and "backoffLimitPerIndex" not in job["spec"] for job, _, _ in known.values()):
            raise Refused(TOO_OLD)  # the server has dropped the field without a word
        statuses = {job_id: read_status(*found) for job_id, found in known.items()}
        podless = {job_id: job_id.rpartition("/")[0] for job_id in statuses if statuses[job_id] is NO_POD}
        reasons = {path: self._why_no_pod(*path.split("/")) for path in set(podless.values())}
        return statuses | {job_id: reasons[path] for job_id, path in podless.items()}

    def listed(self, script: Path, known: Mapping[str, int]) -> Iterator[tuple[str, int | None]]:
        """Names are never reused. Without the right to list Jobs, a lost one is not found."""
        with suppress(FileNotFoundError):
            namespace = json.loads(script.with_suffix(".json").read_text())["metadata"]["namespace"]
            query = "kubectl", "get", *(["-n", namespace] if namespace else []), "jobs", "-ojson"
            answer = self.ask(*query, "--selector", f"{MANAGED_BY}=blockseg", harmless="forbidden")
            for job in json.loads(answer or "{}").get("items", []):
                about, container = job["metadata"], job["spec"]["template"]["spec"]["containers"][0]
                if not names_script(" ".join(container.get("command", [])), script):
                    continue
                indices = next(each["value"] for each in container["env"] if each["name"] == "BLOCKSEG_INDICES").split()
                for place in open_indexes(job):
                    if f"{CANCELLED}{place}" not in about.get("annotations", {}):
                        yield f"{about['namespace']}/{about['name']}/{place}", int(indices[place])

    def _why_no_pod(self, namespace: str, name: str) -> Status:
        """A pod that the cluster's policies forbid shows only in the Job's events."""
        events = self._get(namespace, "events", f"--field-selector=reason=FailedCreate,involvedObject.name={name}")
        if not events:
            return NO_POD
        words = events[-1]["message"]
        if re.search("is forbidden|is invalid|denied the request", words) and "quota" not in words:
            return Status(State.ENDED, Cause.CANNOT_START, words)
        return Status(State.QUEUED, detail=words)

    def _look_up(self, ids: Collection[str]) -> dict[str, tuple[Json, Json, int]]:
        """Return each id's Job, pod and completion index. What does not exist is empty."""
        found = {}
        parts = sorted(job_id.split("/") for job_id in ids)
        for namespace, group in groupby(parts, itemgetter(0)):
            wanted = [(name, index) for _, name, index in group]
            names = sorted({name for name, _ in wanted})
            # In this order, a pod that its Job has counted is either listed or really gone.
            jobs = {job["metadata"]["name"]: job for job in self._get(namespace, "jobs", *names)}
            pods = {
                (pod["metadata"]["labels"]["job-name"], pod["metadata"]["annotations"][COMPLETION_INDEX]): pod
                for pod in self._get(namespace, "pods", "--selector", f"job-name in ({','.join(names)})")
            }
            for name, index in wanted:
                found[f"{namespace}/{name}/{index}"] = jobs.get(name, {}), pods.get((name, index), {}), int(index)
        return found

    def _get(self, namespace: str, *query: str) -> list[Json]:
        answer = json.loads(self.ask("kubectl", "get", "-n", namespace, *query, "-ojson", "--ignore-not-found") or "{}")
        return answer.get("items", [answer] if answer else [])

    def cancel(self, ids: Collection[str]) -> None:
        """Delete a Job that has nothing else left to run. Otherwise delete pods, which a Job here never replaces."""
        doomed: dict[str, dict[int, Json]] = defaultdict(dict)
        jobs = {}
        for job_id, (job, pod, index) in self._look_up(ids).items():
            if job and index in open_indexes(job) and not is_over(pod):
                path = job_id.rpartition("/")[0]
                jobs[path], doomed[path][index] = job, pod
        for path, pods in doomed.items():
            namespace, name = path.split("/")
            delete = "kubectl", "delete", "-n", namespace, "--wait=false", "--ignore-not-found"
            if open_indexes(jobs[path]) <= pods.keys():
                self.ask(*delete, "job", name)
                continue
            if not all(pods.values()):
                raise Busy(f"the Job {name} has not made all its pods yet")
            self.ask("kubectl", "annotate", "-n", namespace, "job", name, *(f"{CANCELLED}{i}=true" for i in pods))
            self.ask(*delete, "pods", *(pod["metadata"]["name"] for pod in pods.values()))


def _volume_source(source: str | Json) -> Json:
    return {"persistentVolumeClaim": {"claimName": source}} if isinstance(source, str) else source
