"""What is particular to Kubernetes."""

import json
import os
import subprocess

import pytest

from blockseg.targets.base import Cause, Refused, State
from blockseg.targets.kubernetes_status import read_status
from tests.targets.jobs import REPORT, SLEEP, read, said, submit, wait_for_end
from tests.targets.site import on_sites, wait_for

on_kubernetes = on_sites("kubernetes")


def kubectl(*args, send=None):
    return subprocess.run(["kubectl", *args], input=json.dumps(send), check=True, capture_output=True, text=True).stdout


def create(kind, name, spec=None, **metadata):
    manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}
    kubectl("create", "-f", "-", send=manifest)


def pod_of(job):
    namespace, name, index = job.split("/")
    selector = f"job-name={name},batch.kubernetes.io/job-completion-index={index}"
    return wait_for(lambda: json.loads(kubectl("get", "pods", "-n", namespace, "-l", selector, "-ojson"))["items"])[0]


def end_of(site, job):
    status = wait_for_end(site, [job])[job]
    site.target.cancel([job])
    return status


@on_kubernetes
def test_the_image_runs_the_demo_as_its_own_user(site):
    container = {"name": "demo", "image": site.config["target_options"]["image"], "args": ["demo"]}
    container |= {"workingDir": "/tmp", "terminationMessagePolicy": "FallbackToLogsOnError"}
    spec = {"containers": [container], "restartPolicy": "Never", "securityContext": {"runAsNonRoot": True}}
    create("Pod", "demo", spec)
    query = "-ojsonpath={.status.containerStatuses[0].state.terminated}"
    end = json.loads(wait_for(lambda: kubectl("get", "pod", "demo", query), 600))
    assert end["exitCode"] == 0, end.get("message")


@on_kubernetes
def test_every_setting_reaches_a_pod_that_runs(site, prepare, tmp_path):
    create("Namespace", "lab")
    size = {"storage": "1Gi"}
    shared = {"accessModes": ["ReadWriteMany"]}
    create("PersistentVolume", "data", shared | {"capacity": size, "hostPath": {"path": str(tmp_path)}})
    create("PersistentVolumeClaim", "data", shared | {"resources": {"requests": size}}, namespace="lab")
    wait_for(lambda: "Bound" in kubectl("get", "pvc", "-n", "lab"))
    (tmp_path / "marker").write_text("through the claim")
    options = {
        "namespace": "lab",
        "volumes": {"/claimed": "data", str(tmp_path): "data"},
        "node_selector": {"kubernetes.io/hostname": "node"},
        "ephemeral_storage": "1Gi",
        "pod_spec": {"enableServiceLinks": False},
    }
    batch = prepare("print(open('/claimed/marker').read())", mem_limit=1.9, target_options=options)
    job = submit(site, batch, [5])[5]
    wait_for_end(site, [job])
    assert read(batch.log(5)) == "through the claim\n"
    spec = pod_of(job)["spec"]
    limits = {"memory": "1946Mi", "ephemeral-storage": "1Gi"}
    assert spec["containers"][0]["resources"] == {"limits": limits, "requests": limits | {"cpu": "1"}}
    assert spec["nodeSelector"] == options["node_selector"]
    assert spec["securityContext"]["runAsUser"] == os.getuid()
    assert spec["enableServiceLinks"] is False


@on_kubernetes
def test_a_pod_over_its_disk_is_evicted_and_named(site, prepare, tmp_path):
    volumes = {str(tmp_path): {"hostPath": {"path": str(tmp_path)}}, "/scratch": {"emptyDir": {}}}
    code = f"open('/scratch/big', 'wb').write(b'x' * 20 * 2**20); {SLEEP}"
    batch = prepare(code, target_options={"volumes": volumes, "ephemeral_storage": "5Mi"})
    status = end_of(site, submit(site, batch, [0])[0])
    assert status.cause is Cause.DISK_FULL
    assert "ephemeral local storage" in status.detail


@on_kubernetes
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"image": "localhost/missing:1"}, "localhost/missing:1"),
        ({"volumes": {"/": "unclaimed"}}, '"unclaimed" not found'),
        ({"pod_spec": {"priorityClassName": "royal"}}, "no PriorityClass with name royal"),
    ],
)
def test_a_pod_that_can_never_start_ends_with_the_reason(site, prepare, options, words):
    job = submit(site, prepare(REPORT, target_options=options), [0])[0]
    status = end_of(site, job)
    assert status.cause is Cause.CANNOT_START
    assert words in status.detail
    assert job.split("/")[1] not in kubectl("get", "jobs")


@on_kubernetes
def test_a_pod_that_fits_no_node_waits_and_says_why(site, prepare):
    job = submit(site, prepare(REPORT, target_options={"node_selector": {"pool": "large"}}), [0])[0]
    wait_for(lambda: "selector" in site.target.poll([job])[job].detail)
    assert site.target.poll([job])[job].state is State.QUEUED
    site.target.cancel([job])


@on_kubernetes
def test_a_pod_that_vanishes_is_named_and_not_replaced(site, prepare):
    batch = prepare(f"{REPORT}\n{SLEEP}")
    job = submit(site, batch, [0])[0]
    wait_for(lambda: said(batch, 0))
    kubectl("delete", "pod", pod_of(job)["metadata"]["name"])
    status = end_of(site, job)
    assert status.cause is Cause.NODE_FAILURE
    assert "vanished" in status.detail
    assert len(said(batch, 0)) == 1


@on_kubernetes
def test_a_volume_that_is_not_shared_shows_in_the_status(site, prepare, tmp_path):
    batch = prepare(REPORT, target_options={"volumes": {str(tmp_path): {"emptyDir": {}}}})
    assert "kubernetes_stage.sh: No such file" in end_of(site, submit(site, batch, [0])[0]).detail


@on_kubernetes
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"image": None}, "image is not set"),
        ({"volumes": {"/elsewhere": "data"}}, "Pods cannot see"),
        ({"volumes": {"data": "/data"}}, "An example"),
        ({"ephemeral_storage": "10GB"}, "quantities must match"),
        ({"pod_spec": {"toleration": []}}, "unknown field"),
    ],
)
def test_a_wrong_option_is_refused(site, prepare, options, words):
    with pytest.raises(Refused, match=words) as refusal:
        submit(site, prepare(REPORT, target_options=options), [0])
    assert "target_options" in refusal.value.keys


@pytest.mark.parametrize(
    ("reason", "message", "cause"),
    [
        ("Evicted", "The node was low on resource: ephemeral-storage. Threshold quantity: 1Gi.", Cause.DISK_FULL),
        ("Evicted", "Pod was rejected: The node had condition: [DiskPressure]. ", Cause.DISK_FULL),
        ("Evicted", "The node was low on resource: memory. Threshold quantity: 100Mi.", Cause.PREEMPTED),
        ("Terminated", "Pod was terminated in response to imminent node shutdown.", Cause.NODE_FAILURE),
    ],
)
def test_the_troubles_of_a_whole_node_are_named(reason, message, cause):
    pod = {"metadata": {}, "status": {"phase": "Failed", "reason": reason, "message": message}}
    assert read_status({"metadata": {}}, pod, 0).cause is cause
