"""Runs on a real Slurm while things go wrong."""

import json
import os
import re
import shutil
import signal
import subprocess
from collections import Counter
from contextlib import contextmanager

import pytest

import blockseg
from blockseg.engine.driver.preflight import check_site
from blockseg.tools.runs.cancel import cancel_run
from blockseg.tools.site.doctor import examine_site
from tests.targets.jobs import SLEEP, submit
from tests.targets.site import on_sites, wait_for
from tests.targets.toy import Triple


def slurm(*args):
    return subprocess.check_output(args, text=True).strip()


@contextmanager
def disturbing(run):
    """Yield the id of a job in the middle of its work. The run must then succeed, redoing only that block."""
    (run.root / "hang_2").touch()
    with run.driver() as driver:
        yield run.hanging_job()
        wait_for(lambda: run.calls()[2] == 2)
        (run.root / "hang_2").unlink()
        assert driver.wait(90) == 0
    run.finish()
    assert run.calls() == Counter([0, 1, 2, 3, 2])


@on_sites("slurm")
class TestWithoutAccounting:
    def test_a_job_that_timed_out_gets_more_time(self, run):
        with disturbing(run) as job:
            slurm("scontrol", "update", f"JobId={job}", "EndTime=now+1")
        assert run.causes() == ["time limit"]
        assert slurm("squeue", "-h", "-t", "all", "-o", "%l", "-j", run.stage()["jobs"][0]["id"]) == "20:00"

    def test_a_requeue_is_no_failure_and_keeps_the_log(self, run):
        with disturbing(run) as job:
            slurm("scontrol", "requeue", job)
        assert run.causes() == []
        assert (run.tmp / "logs/triple_0.log").read_text().count("to do") == 2

    def test_a_job_whose_node_failed_runs_elsewhere(self, run):
        run.project.configure("global", slurm_extras=["#SBATCH --no-requeue"])
        with disturbing(run) as job:
            node = slurm("squeue", "-h", "-o", "%N", "-j", job)
            slurm("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
        subprocess.run(["scontrol", "update", f"NodeName={node}", "State=RESUME"])  # unless it is back already
        assert run.causes() == ["node failure"]

    def test_a_job_killed_without_a_word_is_retried(self, run):
        run.project.configure("global", grace_period=1)
        with disturbing(run) as job:
            slurm("scancel", "--batch", "--signal=USR1", job)
        assert run.causes() == ["death without output"]

    def test_scancel_is_obeyed(self, run):
        (run.root / "hang_2").touch()
        with run.driver() as driver:
            slurm("scancel", run.hanging_job())
            assert "1 of 4 blocks unfinished; job 0 failed (cancelled)" in driver.communicate(timeout=90)[1]
        assert run.calls() == Counter(range(4))

    @pytest.mark.parametrize("cancelled", [[0], [1], [0, 1]])
    def test_scancel_of_jobs_that_still_wait_is_obeyed(self, run, cancelled):
        run.project.configure("global", directives=["--hold"], grace_period=1)
        with run.driver() as driver:
            wait_for(lambda: run.states() == ["queued"] * 2)
            for job in run.stage()["jobs"]:
                slurm(*(["scancel"] if job["index"] in cancelled else ["scontrol", "release"]), job["id"])
            assert f"job {cancelled[0]} failed (cancelled)" in driver.communicate(timeout=90)[1]
        assert run.causes() == ["cancelled"] * len(cancelled)

    def test_a_node_that_is_powered_down_is_waited_for(self, run):
        run.project.configure("global", partition="cloud", grace_period=0)
        assert slurm("sinfo", "-h", "-p", "cloud", "-o", "%t") in ("", "idle~")
        with run.driver() as driver:
            wait_for(lambda: any("CONFIGURING" in job.get("reason", "") for job in run.stage()["jobs"]))
            assert driver.wait(120) == 0
        run.finish()
        assert run.causes() == []

    def test_a_controller_that_does_not_answer_is_waited_for(self, site, run):
        controller = int((site.folder / "slurmctld.pid").read_text())
        os.kill(controller, signal.SIGSTOP)
        with run.driver() as driver:
            try:
                wait_for(lambda: "waiting for the scheduler" in run.log())
            finally:
                os.kill(controller, signal.SIGCONT)
            assert driver.wait(90) == 0
        assert run.calls() == Counter(range(4))

    def test_jobs_whose_ids_never_arrived_are_adopted(self, run, monkeypatch):
        run.project.configure("global", directives=["--hold"], target_options={"array_size": 2})
        run.arguments["max_jobs"] = 4
        (mute := run.root / "sbatch").write_text(
            f'#!/bin/sh\n{shutil.which("sbatch")} "$@" >>{run.root}/replies\n'
            "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1\n"
        )
        mute.chmod(0o755)
        monkeypatch.setenv("PATH", str(run.root), prepend=os.pathsep)
        with run.driver() as driver:
            wait_for(lambda: run.states() == ["queued"] * 4)
            arrays = re.findall(r"\d+", (run.root / "replies").read_text())
            assert [job["id"] for job in run.stage()["jobs"]] == [f"{array}_{i}" for array in arrays for i in (0, 1)]
            slurm("scontrol", "release", ",".join(arrays))
            assert driver.wait(90) == 0
        assert run.calls() == Counter(range(4))

    @pytest.mark.parametrize("then", ["cancel", "run again"])
    def test_a_dead_drivers_jobs_are_known_by_their_script_not_their_ids(self, site, run, prepare, then):
        run.project.configure("global", directives=["--hold"])
        with run.driver():
            wait_for(lambda: run.states() == ["queued"] * 2)
        other = submit(site, prepare(SLEEP, directives=["--hold"]), [0])[0]
        ledger = next(run.tmp.glob("jobs/*/ledger.json"))
        ledger.write_text(json.dumps(json.loads(ledger.read_text()) | {"ids": {"0": other}}))  # as if it was reused
        run.project.configure("global", directives=[])
        cancel_run(run.tmp) if then == "cancel" else run.finish()
        assert slurm("squeue", "-h", "-t", "pending", "-o", "%i") == other
        site.target.cancel([other])

    def test_the_doctor_takes_back_a_job_that_does_not_start(self, run):
        run.project.configure("global", directives=["--hold"])
        (finding,) = examine_site("slurm", str(run.project.config_dir), run.tmp, wait=6)
        assert finding.outcome == "untested"
        assert "JobHeldUser" in finding.message
        assert not slurm("squeue", "-h", "-t", "pending")
        assert not list(run.tmp.iterdir())


@on_sites("slurm-strict")
class TestWithAccounting:
    def test_a_later_stages_request_that_no_node_meets_now_is_a_warning(self, run, caplog):
        greedy = {"triple": {"mem_limit": 1450}}
        check_site([*Triple(**run.arguments).stages, *Triple(**run.arguments, overrides=greedy).stages])
        assert re.search(r'would not start its job now: .*node configuration.*\nChange "mem_limit" ', caplog.text)

    def test_a_refused_retry_lets_the_other_jobs_finish(self, run):
        run.project.configure("global", mem_limit=10)  # the largest node has less than 20
        (run.root / "insatiable_2").touch()
        with pytest.raises(
            blockseg.BlocksegError, match=r"1 of 4 .*out of memory(.|\n)*retry with 20 GB.* was refused"
        ):
            run.finish()
        assert run.states() == ["failed", "done"]
        assert "--mem=10240M" in (run.tmp / "slurm_triple.sh").read_text()

    def test_a_submit_limit_is_waited_out(self, site, run, prepare):
        wait_for(lambda: not slurm("squeue", "-h"))
        others = submit(site, prepare(SLEEP), range(6))
        with run.driver() as driver:
            wait_for(lambda: "MaxSubmit" in run.log())
            site.target.cancel([others[0]])
            assert driver.wait(90) == 0
        site.target.cancel(others.values())
        assert run.calls() == Counter(range(4))
