"""Sites that are slow, late or full, a site's own target, and the configs that ship with blockseg."""

import json
import os
import shutil
import signal
import subprocess
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import blockseg
from blockseg.engine.data.job_folder import JobFolder
from blockseg.engine.jobs import supervisor
from blockseg.engine.jobs.tracking import TrackedJob
from blockseg.targets import find_target
from blockseg.targets.base import Batch, Request, State, Status
from blockseg.tools.runs.status import format_status, watch_status
from blockseg.tools.site import doctor
from tests.targets.jobs import wait_for_end
from tests.targets.site import Site, on_sites, wait_for
from tests.targets.test_runs import cli
from tests.targets.toy import Run

CONFIGS = Path(__file__).parents[2] / "configs"


@on_sites("lsf")
class TestTroubledSite:
    def test_a_failing_status_query_is_waited_out(self, site, run):
        run.project.configure("global", grace_period=0)
        (run.root / "hang_2").touch()
        with run.driver() as driver:
            run.hanging_job()
            (site.folder / "down").touch()
            try:
                wait_for(lambda: "waiting for the scheduler: LSF is down" in cli("status", run.tmp).output)
            finally:
                (site.folder / "down").unlink()
            (run.root / "hang_2").unlink()
            assert driver.wait(90) == 0
        assert run.causes() == []

    def test_files_that_show_up_late_are_waited_for(self, site, run, monkeypatch):
        ended_at, read_journal = [], JobFolder.read_journal

        def read_late(folder, index, position=0):
            if not ended_at and (ids := [job["id"] for job in run.stage()["jobs"]]):
                wait_for_end(site, ids)
                ended_at.append(time.monotonic())
            visible = ended_at and time.monotonic() > ended_at[0] + 2
            return read_journal(folder, index, position) if visible else ({}, position)

        monkeypatch.setattr(JobFolder, "read_journal", read_late)
        monkeypatch.setattr(supervisor, "read_json", lambda path: None)
        run.finish()
        assert run.log().count("to run it again") == 2

    def test_ctrl_c_during_a_submission_still_cancels_its_jobs(self, site, run, monkeypatch):
        slow = run.root / "bin" / "bsub"
        slow.parent.mkdir()
        slow.write_text(f'#!/bin/sh\n{shutil.which("bsub")} "$@" | tee {run.root}/reply\nsleep 2\n')
        slow.chmod(0o755)
        monkeypatch.setenv("PATH", str(slow.parent), prepend=os.pathsep)
        (run.root / "hang_0").touch()
        with run.driver() as driver:
            wait_for((run.root / "reply").exists)
            driver.send_signal(signal.SIGINT)
            assert driver.wait(90) != 0
        job = run.stage()["jobs"][0]["id"]
        assert wait_for_end(site, [job])[job].cause == "cancelled"

    @pytest.mark.scheduler
    def test_a_full_disk_is_named_and_a_rerun_finishes(self, run):
        run.tmp.mkdir()
        if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", run.tmp]).returncode:
            pytest.skip("only root can mount a small disk")
        try:
            (run.root / "hang_2").touch()
            with run.driver() as driver:
                run.hanging_job()
                with subprocess.Popen(
                    ["sh", "-c", "while :; do head -c 4096 /dev/zero; done >>fill 2>&-"], cwd=run.tmp
                ) as fill:
                    try:
                        wait_for(lambda: not shutil.disk_usage(run.tmp).free)
                        (run.root / "hang_2").unlink()
                        assert "StageError: triple: disk full" in driver.communicate(timeout=90)[1]
                    finally:
                        fill.kill()
            (run.tmp / "fill").unlink()
            run.finish()
        finally:
            subprocess.run(["umount", "--lazy", run.tmp], check=True)


@on_sites("local")
class TestTools:
    def test_watching_follows_a_run_to_its_end(self, run):
        (run.root / "hang_2").touch()
        with run.driver() as driver:
            job = run.hanging_job()
            first = next(looks := watch_status(run.tmp, 0.1))
            (run.root / "hang_2").unlink()
            *_, last = looks
        assert first["driver"]["pid"] == driver.pid
        assert f"1 running: {job}" in format_status(first)
        assert "triple: done, 4/4 blocks" in format_status(last)
        assert " of 0.5 GB" in format_status(last)
        assert json.loads(cli("status", run.tmp, "--json").output) == last
        assert cli("cancel", run.tmp).output == "Nothing was running.\n"

    @pytest.mark.parametrize("command", ["status", "cancel"])
    def test_a_folder_without_a_run_is_left_alone(self, site, tmp_path, command):
        result = cli(command, tmp_path)
        assert result.exit_code == 1
        assert "holds no blockseg run" in result.output
        assert not list(tmp_path.iterdir())

    def test_the_doctor_compares_versions(self, site, tmp_path, monkeypatch):
        assert cli("doctor", "--tmp-folder", tmp_path).exit_code == 0
        assert not list(tmp_path.iterdir())
        monkeypatch.setattr(doctor, "__version__", "99.0")
        (finding,) = doctor.examine_site("local", tmp_folder=tmp_path)
        assert finding.outcome == "failed"
        assert "99.0" in finding.message
        assert blockseg.__version__ in finding.message

    def test_the_doctor_finds_locks_that_a_node_does_not_see(self, site, tmp_path, monkeypatch):
        monkeypatch.setattr(doctor, "claim", nullcontext)
        (finding,) = doctor.examine_site("local", tmp_folder=tmp_path)
        assert finding.outcome == "failed"
        assert "file locks" in finding.message


@pytest.mark.parametrize(("target", "cause"), [("sge", "out of memory"), ("slurm", "Python error")])
def test_any_threads_error_can_show_that_the_address_space_ran_out(target, cause):
    errors = "ImportError: cannot import name 'label'", "ImportError: failed to map segment from shared object"
    reports = [{"unit": 0, "cause": "Python error", "message": error, "traceback": error} for error in errors]
    job = TrackedJob(0, {0}, Request(), receipt={"failures": reports})
    assert job.reported_failure(find_target(target)).cause == cause


def test_a_job_that_the_queue_dropped_counts_as_cancelled_only_while_it_has_no_log(tmp_path):
    slurm, batch = find_target("slurm"), Batch("stage", tmp_path, [], Request())
    job = TrackedJob(0, {0}, Request(), status=Status(State.ENDED, dropped=True))
    failure = job.silent_failure(slurm, batch)
    assert (failure.cause, failure.explains_itself) == ("cancelled", False)  # its files may be late
    batch.make_log_folders()
    batch.log(0).touch()
    assert job.silent_failure(slurm, batch).cause == "death without output"


def test_a_third_party_target_is_found_through_its_entry_point(project, monkeypatch):
    with pytest.raises(blockseg.BlocksegError, match="no target 'background'"):
        find_target("background")
    packages = project.root / "site-packages"
    (info := packages / "background-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: background\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[blockseg.targets]\nbackground = background_target:Background\n")
    shutil.copy(Path(__file__).with_name("third_party.py"), packages / "background_target.py")
    monkeypatch.syspath_prepend(packages)
    run = Run(project, Site("background"))
    run.finish()
    assert run.calls() == Counter(range(4))
    assert (run.tmp / "background_triple.sh").exists()


@pytest.mark.parametrize("folder", ["slurm", "slurm-large-memory", "lsf", "pbs", "torque", "loadleveler"])
def test_the_shipped_configs_suit_their_target(project, folder):
    project.put("boundaries", np.zeros((4, 8, 8), "float32"))
    target = find_target(folder.partition("-")[0])
    workflow = project.workflow(config_dir=str(CONFIGS / folder), target=target.name)
    assert {path.stem for path in (CONFIGS / folder).glob("*.config")} <= workflow.get_config().keys()
    with (chain := workflow.chain()).foreseeing(chain.stages):
        requests = {stage.name: stage.resources().request for stage in chain.stages}
    assert not any(map(target.check, requests.values()))
    assert requests["solve_global"].time_limit > requests["watershed"].time_limit
    assert requests["solve_global"].partition != requests["watershed"].partition or "large" not in folder
