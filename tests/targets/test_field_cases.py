"""What real sites answer, played by small programs."""

import json
import os
import shlex
import shutil
from collections import Counter

import pytest

from blockseg.engine.data import leases
from blockseg.engine.data.claims import Claimed, claim, holder
from blockseg.engine.jobs import compiling
from blockseg.targets import find_target
from blockseg.targets.base import Batch, Cause, Full, Refused, Request, State, Status
from blockseg.tools.site.doctor import examine_site
from tests.targets.jobs import SLEEP, submit, wait_for_end
from tests.targets.site import on_sites, wait_for


@pytest.fixture
def play(tmp_path, monkeypatch):
    """Put a program on the PATH that prints this answer, or runs this shell code."""
    (folder := tmp_path / "played").mkdir()
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)

    def install(program, answer="", *, fails=False, code=""):
        code = code or f"printf %s {shlex.quote(answer)}{' >&2; exit 1' if fails else ''}"
        (folder / program).write_text(f"#!/bin/bash\n{code}\n")
        (folder / program).chmod(0o755)

    return install


def submit_one(name, folder, **request):
    target, batch = find_target(name), Batch("stage", folder, ["true"], Request(**request))
    target.write_script(batch)
    return list(target.submit(batch, [0]))


def test_a_submit_limit_with_an_empty_queue_is_about_the_account(play, tmp_path):
    play("sbatch", "sbatch: error: AssocMaxSubmitJobLimit", fails=True)
    play("squeue", "47\n")
    with pytest.raises(Full):
        submit_one("slurm", tmp_path)
    play("squeue")
    with pytest.raises(Full):
        submit_one("slurm", tmp_path, directives=["--clusters=other"])
    with pytest.raises(Refused, match="no jobs in the queue") as refusal:
        submit_one("slurm", tmp_path)
    assert refusal.value.keys == ["groupname"]


@pytest.mark.parametrize(("way", "flags"), [("job", ["--mem=1024M"]), ("cpu", ["--mem-per-cpu=342M"]), ("none", [])])
def test_the_ways_to_ask_for_memory(tmp_path, way, flags):
    request = Request(threads_per_job=3, mem_request=way)
    lines = find_target("slurm").directives(Batch("stage", tmp_path, ["true"], request))
    assert [line for line in lines if "mem" in line] == flags
    assert find_target("pbs").check(request) == ["mem_request"] * (way != "job")


@pytest.mark.parametrize(
    ("words", "key"),
    [
        ("Requesting memory by node is not supported. Use --mem-per-cpu.", "mem_request"),
        ("The option --mem is not allowed here", "mem_request"),
        ("Memory specification can not be satisfied", "mem_limit"),
    ],
)
def test_a_refusal_of_memory_names_its_key(play, tmp_path, words, key):
    play("sbatch", f"sbatch: error: {words}", fails=True)
    with pytest.raises(Refused) as refusal:
        submit_one("slurm", tmp_path)
    assert refusal.value.keys == [key]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("PENDING|launch failed requeued held", Cause.NODE_FAILURE),
        ("PENDING|user env retrieval failed requeued held", Cause.NODE_FAILURE),
        ("REQUEUE_HOLD|launch failure limit exceeded requeued held", Cause.NODE_FAILURE),
        ("REQUEUE_HOLD|job requeued in held state", None),
    ],
)
def test_a_job_that_slurm_holds_after_a_failed_launch(play, row, cause):
    play("squeue", f"47|{row}|normal")
    assert find_target("slurm").poll(["47"])["47"].cause is cause


def test_newer_slurms_line_for_scancel():
    line = "error: *** JOB 47 ON n1 CANCELLED AT 2026-01-02T03:04:05 DUE to SIGNAL Terminated ***"
    assert find_target("slurm").explain(Status(State.ENDED), line).cause is Cause.CANCELLED


@on_sites("lsf", "pbs", "torque")
def test_cancelling_a_forgotten_job_is_no_error(site):
    site.target.cancel(["99999"])


def test_a_kubernetes_that_is_too_old_is_named(play, tmp_path):
    play("kubectl", 'strict decoding error: unknown field "spec.backoffLimitPerIndex"', fails=True)
    with pytest.raises(Refused, match=r"1\.29 or later"):
        submit_one("kubernetes", tmp_path, target_options={"image": "x", "volumes": {str(tmp_path): "data"}})
    job = json.dumps({"metadata": {"name": "stage-x"}, "spec": {"completions": 1}})
    play("kubectl", code=f"[[ $4 != jobs ]] || echo {shlex.quote(job)}")
    with pytest.raises(Refused, match=r"1\.29 or later"):
        find_target("kubernetes").poll(["lab/stage-x/0"])


@on_sites("lsf", "pbs", "torque", "loadleveler")
def test_lost_jobs_are_found_and_a_reused_id_is_let_go(site, prepare):
    batch = prepare(SLEEP, target_options={"array_size": 2} if site.target.array_size > 1 else {})
    ids, other = submit(site, batch, [0, 3, 4]), submit(site, prepare(SLEEP, folder="other"), [0])[0]
    found = site.target.find(site.target.script(batch), {ids[3]: 3, other: 0})
    assert sorted(found.values()) == [0, 3, 4]
    assert found[ids[3]] == 3
    site.target.cancel(found)
    wait_for_end(site, ids.values())
    assert site.target.poll([other])[other].state is not State.ENDED
    site.target.cancel([other])


@on_sites("lsf")
def test_a_submission_whose_reply_is_lost_is_not_repeated(run, play):
    play("bsub", code=f'{shutil.which("bsub")} "$@" >>{run.root}/replies; echo "Connection timed out" >&2; exit 255')
    for block in 0, 1:
        (run.root / f"hang_{block}").touch()
    with run.driver() as driver:
        wait_for(lambda: run.states() == ["running"] * 2)
        for block in 0, 1:
            (run.root / f"hang_{block}").unlink()
        assert driver.wait(90) == 0
    assert (run.root / "replies").read_text().count("submitted") == 2
    assert run.calls() == Counter(range(4))


def test_grid_engine_knows_jobs_by_their_script(play, tmp_path):
    script = tmp_path / "sge_stage.sh"
    row = "<job_list><JB_job_number>{}</JB_job_number><JB_name>{}</JB_name><tasks>{}</tasks></job_list>"
    rows = "".join(row.format(*job) for job in [(5, "stage_0", ""), (6, "stage", 2), (7, "stage_1", "")])
    play(
        "qstat",
        code=f"case $2 in 5|6) echo script_file: {script};; 7) echo script_file: x;; *) echo '<q>{rows}</q>';; esac",
    )
    assert find_target("sge").find(script, {"7": 1, "8": 3}) == {"5": 0, "6.2": 2, "8": 3}


def test_htcondor_knows_jobs_by_their_script(play, tmp_path):
    job = {"ProcId": 0, "JobStatus": 1, "Iwd": str(tmp_path), "Args": "4"}
    play("condor_q", json.dumps([job | {"ClusterId": 5, "Cmd": "jobs/a/s.sh"}, job | {"ClusterId": 7, "Cmd": "x"}]))
    assert find_target("htcondor").find(tmp_path / "jobs/a/s.sh", {"7.0": 1, "8.0": 3}) == {"5.0": 4, "8.0": 3}


def test_kubernetes_knows_jobs_by_their_script(play, tmp_path):
    request = Request(target_options={"image": "x", "volumes": {str(tmp_path): "data"}})
    target, batch = find_target("kubernetes"), Batch("stage", tmp_path, ["true"], request)
    target.write_script(batch)
    job = target._job(batch, [4, 9]) | {"metadata": {"namespace": "lab", "name": "a"}, "status": {"failedIndexes": "0"}}
    play("kubectl", json.dumps({"items": [job]}))
    assert target.find(target.script(batch), {}) == {"lab/a/1": 9}
    play("kubectl", "Error from server (Forbidden): jobs.batch is forbidden", fails=True)
    assert target.find(target.script(batch), {"lab/b/0": 1}) == {"lab/b/0": 1}


@pytest.mark.parametrize("way", ["cpu", "none"])
def test_the_doctor_finds_how_to_ask_for_memory(play, tmp_path, way):
    refuse = "echo 'sbatch: error: Requesting memory by node is not supported' >&2; exit 1"
    forbidden = "mem=" if way == "cpu" else "mem"
    run = '"${@: -2}" >&2; echo Submitted batch job 47'
    play("sbatch", code=f'if grep -q "SBATCH --{forbidden}" "${{@: -2:1}}"; then {refuse}; fi; {run}')
    play("squeue", "47|COMPLETED|None|normal")
    (finding,) = examine_site("slurm", tmp_folder=tmp_path)
    assert finding.outcome == "failed"
    assert f'global.config: "mem_request": "{way}"' in finding.message
    assert "locks between machines are untested" in str(finding)


@pytest.mark.parametrize(
    ("mount", "needed"),
    [("beegfs rw", True), ("lustre rw,localflock", True), ("lustre rw,flock", False), ("nfs4 local_lock=none", False)],
)
def test_a_claim_holds_where_locks_stay_on_their_machine(tmp_path, monkeypatch, mount, needed):
    (mounts := tmp_path / "mounts").write_text(f"root / ext4 rw 0 0\nserver {tmp_path} {mount} 0 0\n")
    monkeypatch.setattr(leases, "_MOUNTS", mounts)
    path = tmp_path / "0.claim"
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "other")
        (theirs := leases.lease(path, {"host": "other", "pid": 7})).__enter__()
    assert holder(path) == ({"host": "other", "pid": 7} if needed else None)
    if needed:
        with pytest.raises(Claimed, match="process 7 on other"), claim(path):
            pass
        monkeypatch.setattr(leases, "LEASE_SECONDS", -1)  # it has died
    with claim(path):
        theirs.__exit__(None, None, None)
    assert not list(tmp_path.glob("*.leases"))


@on_sites("lsf")
def test_a_run_works_with_leases(run, monkeypatch):
    monkeypatch.setenv(leases.VARIABLE, "1")
    run.finish()


@pytest.mark.parametrize("in_a_pod", [False, True])
def test_a_job_compiles_in_turn_once_for_each_processor(tmp_path, monkeypatch, in_a_pod):
    loaded = []
    monkeypatch.setenv(compiling.CACHE_VARIABLE, "")
    monkeypatch.setattr(compiling.os, "access", lambda *_: in_a_pod)
    if in_a_pod:
        monkeypatch.setenv(compiling.FLEETING_DISK, "1")
    monkeypatch.setattr(compiling, "import_module", lambda name: loaded.append(list(tmp_path.glob("blockseg/.edges*"))))
    for kind in "old", "old", "new":
        monkeypatch.setattr(compiling, "processor", lambda kind=kind: kind)
        compiling.load_kernels(["edges.grouping"], tmp_path)
    assert [len(locks) for locks in loaded] == [1, 1]
    assert os.environ[compiling.CACHE_VARIABLE] == str(tmp_path)
