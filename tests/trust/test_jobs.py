"""Late jobs, logged commands, and runs that meet or are interrupted."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

import blockseg
from blockseg.engine.jobs import job
from blockseg.storage.formats.folders.n5 import N5Array
from tests.trust.lab import MAP, RUN, VALUES, read, refuse, refused, started, succeed, times, untouched, wait_until


def failed_job(project, **arguments):
    """Run `times` in one job whose last block fails, take the fault away, and return the logged command."""
    fault = project.tmp.with_suffix(".fail_7")
    fault.touch()
    with refused("a broken block"):
        times(project, max_jobs=1, **arguments)
    fault.unlink()
    project.tmp.with_suffix(".calls").write_text("")
    return re.findall(r"^bash .*", (project.tmp / "times.log").read_text(), re.M)[-1]


def paste(command):
    return subprocess.run(command, shell=True, timeout=60).returncode


def test_a_late_job_leaves_alone_an_output_that_another_run_has_finished(toy):
    command = failed_job(toy)
    other = {"factor": 3, "tmp_folder": str(toy.root / "other")}
    times(toy, **other, overwrite=True)
    with untouched(toy.data):
        assert paste(command) != 0
    assert times(toy, **other) == []
    assert_array_equal(toy.get("out"), VALUES * 3)


def test_a_job_that_is_overtaken_in_the_middle_of_a_block_does_not_write_it(toy):
    command = failed_job(toy)
    other = {"factor": 3, "tmp_folder": str(toy.root / "other"), "overwrite": True}
    wait = toy.tmp.with_suffix(".wait")
    wait.touch()
    with started("bash", "-c", command) as late:
        wait_until(toy.tmp.with_suffix(".calls").read_text)
        try:
            times(toy, **other)
            overtaken = True
        except blockseg.BlocksegError:  # because a job is at work on the output
            overtaken = False
        wait.unlink()
        late.wait(60)
    if not overtaken:
        times(toy, **other)
    assert_array_equal(toy.get("out"), VALUES * 3)


def test_a_logged_command_runs_its_own_job_in_a_shared_run_folder(toy):
    command = failed_job(toy)
    failed_job(toy, factor=3, output_key="second")
    with untouched(Path(toy.data, "second")):
        assert paste(command) == 0
    assert times(toy) == []
    assert_array_equal(toy.get("out"), VALUES * 2)


def test_a_logged_command_does_not_run_the_job_that_replaced_its_own(toy):
    command = failed_job(toy)
    failed_job(toy, factor=3)
    with untouched(toy.data):
        assert paste(command) != 0
    assert times(toy, factor=3) == [7]
    assert_array_equal(toy.get("out"), VALUES * 3)


@contextmanager
def run_at_work(project):
    """Start the command, whose first jobs wait until the file `hold` is deleted, and add their ids to `waiting`."""
    hold, waiting, python = (project.root / name for name in ("hold", "waiting", "python"))
    python.write_text(
        f'#!/bin/sh\nif [ -e "{hold}" ]; then echo $$ >> "{waiting}"; fi\n'
        f'while [ -e "{hold}" ]; do sleep 0.05; done\nexec "{sys.executable}" "$@"\n'
    )
    python.chmod(0o755)
    hold.touch()
    project.configure("watershed", shebang=str(python))
    try:
        with started(sys.executable, "-m", "blockseg.cli", *RUN.split()) as driver:
            wait_until(lambda: driver.poll() is not None or (waiting.exists() and waiting.read_text()))
            assert driver.poll() is None, driver.stdout.read()
            project.configure("watershed", shebang=None)
            yield driver
    finally:
        hold.unlink(missing_ok=True)


def test_a_second_run_on_one_output_is_refused_and_the_first_finishes(lab, clean):
    with run_at_work(lab) as first:
        for flags in ("", "--tmp-folder other", "--tmp-folder other --overwrite"):
            assert "Errno" not in refuse(f"{RUN} --beta 0.9 {flags}", "out.n5/segments" if flags else "in use")
        Path("hold").unlink()
        assert first.wait(120) == 0, first.stdout.read()
    assert_array_equal(read("out.n5/segments"), clean.segments)
    assert not Path("other").exists()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_ctrl_c_ends_the_jobs_and_the_command_dies_of_the_signal(lab, clean):
    with run_at_work(lab) as driver:
        os.kill(driver.pid, signal.SIGINT)
        assert driver.wait(60) == -signal.SIGINT  # by which a shell knows to leave its loop
        wait_until(lambda: not any(map(is_running, Path("waiting").read_text().split())))
    succeed(RUN)
    assert_array_equal(read("out.n5/segments"), clean.segments)


def run_here(journal):
    """Do a finished job again in this process, where its calls can be watched."""
    journal.write_text("")
    assert job.main([str(journal.with_name("job.json")), journal.stem]) == 0


def test_a_block_is_on_the_disk_before_the_journal_says_so(toy, monkeypatch):
    times(toy, max_jobs=1)
    journal, synced = next(toy.tmp.glob("jobs/times-*/0.journal")), {}

    def note(descriptor):
        synced.setdefault(Path(f"/proc/self/fd/{descriptor}").resolve(), len(journal.read_text().split()) // 2)

    monkeypatch.setattr(os, "fsync", note)
    run_here(journal)
    for block, (z, y, x) in enumerate(np.ndindex(2, 2, 2)):
        assert synced[Path(toy.data, f"out/{2 * x}/{2 * y}/{2 * z}").resolve()] == block


def test_a_chunk_with_all_48_channels_is_decoded_once_per_stage(lab, monkeypatch):
    offsets = [[0] * axis + [-step] + [0] * (2 - axis) for step in range(1, 17) for axis in range(3)]
    lab.put("boundaries", np.stack([MAP] * 48), chunks=(48, *MAP.shape))
    lab.configure("global", offsets=offsets, block_shape=MAP.shape)
    lab.segment()
    decoded, decode = [], N5Array._decode
    monkeypatch.setattr(N5Array, "_decode", lambda self, data: decoded.append(self.location.key) or decode(self, data))
    for stage in ("watershed", "block_edge_features"):
        decoded.clear()
        run_here(next(lab.tmp.glob(f"jobs/{stage}-*/0.journal")))
        assert decoded.count("boundaries") == 1
