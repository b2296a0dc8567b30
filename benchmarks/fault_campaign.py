"""Segments a tiny volume many times under faults, and compares each result with a clean one.

    python benchmarks/fault_campaign.py FOLDER [--trials 200] [--first 0] [--target local] [--at-once 1]
    python benchmarks/fault_campaign.py FOLDER --replay 17

Trials take turns: jobs and drivers are killed; files are damaged after a finished run; files are damaged after a
killed run; jobs of an earlier attempt start late. A trial passes if it ends in the clean voxels, as z5py reads them,
or in an error that has the full path of a damaged file. The folder of a failed trial is kept.

A trial's number seeds all its choices; what a kill hits, and so which files there are, also depends on timing.
Drivers and jobs are forks of this process, which spares each of them seconds of imports. A scheduler, whose nodes must
be this machine, runs a small relay that lives and dies with the fork; with --no-relay it runs the job itself.

With --target slurm, every second trial has Slurm cancel, requeue or time out the trial's own jobs. Only a cancellation
may stop such a run, and the next one must end in the clean voxels. To start a Slurm for this, as root:

    tests/targets/slurm.sh start DIR && . DIR/env && PATH=DIR/bin:$PATH
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import shlex
import shutil
import signal
import socketserver
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, chdir, redirect_stdout, suppress
from fnmatch import fnmatch
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import z5py
from common import cell_walls

import blockseg
from blockseg.engine.data.claims import holder, kill_holder
from blockseg.engine.data.job_folder import JobFolder
from blockseg.engine.jobs import job
from blockseg.storage.files import read_json
from blockseg.targets.local import Local
from blockseg.tools.runs.verify import verify

FORK = multiprocessing.get_context("fork")
SHAPE, BLOCK_SHAPE = (16, 32, 48), (8, 16, 16)
OUTPUTS = "fragments", "node_labels", "segments"
MOST_KILLS = 6
OTHER_SETTINGS = [
    {"probs_to_costs": {"beta": 0.05}},
    {"watershed": {"threshold": 0.6}},
    {"global": {"block_shape": (16, 16, 16)}},
]
# A kind is drawn before a file, or nearly all damage would hit chunks and logs. The first pattern that fits counts.
KINDS_OF_FILE = [
    "output.n5/*attributes.json",
    "output.n5/fragments/*",
    "output.n5/*",
    "problem.n5/*attributes.json",
    "problem.n5/*",
    "tmp/scratch/*attributes.json",
    "tmp/scratch/*",
    "tmp/receipts/*.table",
    "tmp/receipts/*",
    "tmp/jobs/*.journal",
    "tmp/jobs/*",
    "tmp/run.json",
    "*",
]
RELAY = """import _socket, os, sys
os.chdir(os.path.dirname(__file__))
line = _socket.socket(_socket.AF_UNIX)
line.connect("relay")
line.send("\\0".join([*sys.argv[-2:], *(os.readlink(f"/proc/self/fd/{log}") for log in (1, 2))]).encode())
code = int(line.recv(8))
os.kill(os.getpid(), -code) if code < 0 else os._exit(code)"""
SLURM_FAULTS = {
    "cancel": "scancel {}",
    "requeue": "scontrol requeue {}",
    "time out": "scontrol update JobId={} EndTime=now+1",
}


class Failed(Exception):
    pass


class Fork:
    """Calls a function in a fork of this process."""

    def __init__(self, function, *arguments, **options):
        self.errors = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.process = FORK.Process(target=self.work, args=(function, arguments, options))
        self.process.start()

    def work(self, function, arguments, options):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a warning that names a file is no error that does
        try:
            function(*arguments, **options)
        except Exception as error:
            self.errors.write(f"{type(error).__name__}: {error}".encode())
            sys.exit(1)

    def poll(self):
        return self.process.exitcode

    def kill(self):
        self.process.kill()
        self.process.join()

    def error(self, timeout=None):
        """Wait for the end, and return what went wrong."""
        self.process.join(timeout)
        if self.poll() is None:
            self.kill()
            return f"no end after {timeout:.0f} s"
        self.errors.seek(0)
        return (self.errors.read().decode() or f"exit code {self.poll()}") if self.poll() else ""


def run_job(job_file, index, logs):
    for descriptor, path in enumerate(logs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    sys.exit(job.main([str(job_file), str(index)]))


class RelayServer(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    request_queue_size = max_children = 200

    def finish_request(self, line, _address):
        job_file, index, *logs = line.recv(2**16).decode().split("\0")
        fork = Fork(run_job, job_file, index, logs)
        if line in wait([line, fork.process.sentinel]):  # the scheduler has ended the relay
            fork.kill()
        else:
            fork.process.join()
            line.send(b"%d" % fork.poll())


def serve_relays(root):
    """Return the server, which the caller must kill, and the shebang that reaches it."""
    (root / "relay.py").write_text(RELAY)
    with chdir(root), RelayServer("relay", None) as server:  # the whole path may be too long for a socket
        return Fork(server.serve_forever), shlex.join([sys.executable, "-IS", str(root / "relay.py")])


def make_workflow(folder, site, max_jobs, settings):
    output = str(folder / "output.n5")
    shared = {"block_shape": BLOCK_SHAPE, "max_num_retries": MOST_KILLS, "grace_period": 1} | site.config
    return blockseg.MulticutSegmentationWorkflow(
        input_path=str(folder.parent / "input.n5"),
        input_key="boundaries",
        ws_path=output,
        ws_key="fragments",
        problem_path=str(folder / "problem.n5"),
        node_labels_key="node_labels",
        output_path=output,
        output_key="segments",
        n_scales=1,
        tmp_folder=str(folder / "tmp"),
        config_dir="",
        target=site.target,
        max_jobs=max_jobs,
        overrides=settings | {"global": shared | settings.get("global", {})},
    )


def preload(folder):
    """Run all stages in this process, so that its forks find every library and kernel loaded."""

    def run_here(_target, batch, index, _gpus):
        with redirect_stdout(None):
            code = job.main([batch.command[-1], str(index)])
        return SimpleNamespace(poll=lambda: code)

    Local._start = run_here
    blockseg.run(make_workflow(folder, SimpleNamespace(target="local", config={}), 1, {}), progress=False)
    Local._start = lambda _target, batch, index, _gpus: Fork(
        run_job, batch.command[-1], index, (batch.log(index), batch.error_log(index))
    )


def read_outputs(folder):
    return {key: z5py.File(folder / "output.n5", "r")[key][:] for key in OUTPUTS}


def compare(folder, expected):
    if wrong := [key for key, values in read_outputs(folder).items() if not np.array_equal(values, expected[key])]:
        raise Failed(f"wrong values in {', '.join(wrong)}")


def is_stopped(found):
    with suppress(OSError):
        return bool(found) and "T (stopped)" in Path(f"/proc/{found['pid']}/status").read_text()


def stop_holder(claim):
    """Say whether a job now stands still with its claim in hand."""
    with suppress(ProcessLookupError):
        if found := holder(claim):
            os.kill(found["pid"], signal.SIGSTOP)
            time.sleep(0.05)
            if holder(claim) == found:
                return True
            os.kill(found["pid"], signal.SIGCONT)
    return False


class Trial:
    def __init__(self, number, folder, site, clean):
        self.chance, self.folder, self.site, self.clean = random.Random(number), folder, site, clean
        self.patience = 30 + 20 * clean.seconds
        self.story, self.damaged, self.faults = [], [], Counter()

    def kills(self):
        kinds = self.chance.choices(["job", "driver", "driver and jobs"], k=self.chance.randint(1, MOST_KILLS))
        driver = self.start()
        for kind, moment in zip(kinds, self.moments(len(kinds)), strict=True):
            self.wait_for(driver, moment)
            if not self.kill(driver, kind):
                break
            if kind != "job":
                driver = self.start()
        return self.judge(driver)

    def damage_after_finish(self):
        self.earlier_attempt(killed=False)
        return self.damage_and_rerun()

    def damage_after_kill(self):
        self.earlier_attempt(killed=True)
        return self.damage_and_rerun()

    def late_jobs(self):
        """The jobs of the last stage that began, which may have work left, and two others."""
        self.earlier_attempt(killed=self.chance.random() < 0.8)
        ledgers = sorted(self.folder.glob("tmp/jobs/*/ledger.json"), key=lambda path: path.stat().st_mtime)
        saved = [[(JobFolder(x.parent).job_file, i) for i in range(read_json(x)["n_jobs"])] for x in ledgers]
        chosen = [*saved[-1], *(self.pick(self.pick(saved)) for _ in range(2))]
        # They start as the rerun does, as it reaches the stage that was cut off, at any time, or after its end.
        times = [(0, 0), (self.stages_done(), self.chance.random()), *self.moments(1), (np.inf, 0)]
        starts = sorted(zip(self.chance.choices(times, k=len(chosen)), chosen, strict=True))
        driver, jobs = self.start(), []
        for moment, (job_file, index) in starts:
            self.wait_for(driver, moment)
            when = "during" if driver.poll() is None else "after"
            self.note(f"late job {when} the rerun", f"{job_file.parent.name} {index}")
            jobs.append(Fork(run_job, job_file, index, [self.folder / "late.log"] * 2))
        for each in jobs:
            each.error(self.patience)
        self.judge(driver)
        self.story.append("run once more")
        return self.judge(self.start())

    def slurm_faults(self):
        """Some hit jobs whose driver is dead. The next one starts while they die, or after that."""
        kinds = self.chance.choices(list(SLURM_FAULTS), k=self.chance.randint(1, 4))
        driver = self.start()
        for kind, moment in zip(kinds, self.moments(len(kinds)), strict=True):
            at_work, orphaned, several = (self.chance.random() < share for share in (0.7, 0.3, 0.3))
            pause = self.chance.choice([0, 0, 3])
            self.wait_for(driver, moment)
            if not (jobs := self.catch_jobs(driver, at_work=at_work or kind == "time out", several=several)):
                break
            if orphaned:
                self.kill(driver, "driver")
            for job_id, claim in jobs.items():
                self.hit(kind, job_id, claim)
            if orphaned:
                time.sleep(pause)
                driver = self.start()
            elif kind == "cancel" and (error := driver.error(self.patience)):
                if "failed (cancelled)" not in error:
                    raise Failed(f"an error that does not name the cancellation: {error}")
                self.note("run stopped by a cancellation", error.partition("\n")[0])
                driver = self.start()
            self.await_deaths(jobs)
        ending = self.judge(driver)
        logs = "".join(path.read_text() for path in self.folder.glob("tmp/*.log"))
        for cause in re.findall(r"job \d+ failed: (.*?)\.", logs):
            if {"cancelled": "cancel", "time limit": "time out"}.get(cause) not in kinds:
                raise Failed(f"a job's end was put down to {cause}")
            self.faults[f"named as {cause}"] += 1
        return ending

    def catch_jobs(self, driver, *, at_work, several):
        """Return submitted jobs by id. Those at work are stopped, so that they still are when Slurm acts."""
        jobs, deadline = {}, time.monotonic() + self.patience
        while not jobs and driver.poll() is None and time.monotonic() < deadline:
            time.sleep(0.005)
            for stage in (read_json(self.folder / "tmp/status.json") or {}).get("stages", [])[-1:]:
                folder = JobFolder(self.folder / "tmp/jobs" / stage["folder"])
                for index, job_id in (read_json(folder.ledger) or {"ids": {}})["ids"].items():
                    claim = folder.claim(int(index))
                    if (several or not jobs) and (not at_work or stop_holder(claim)):
                        jobs[job_id] = claim if at_work else None
        return jobs

    def hit(self, kind, job_id, claim):
        """Slurm turns down some of these for a job that has not started or is over."""
        answer = subprocess.run(SLURM_FAULTS[kind].format(job_id).split(), capture_output=True, text=True)
        if not answer.returncode:
            self.note(f"{kind} {'at work' if claim else 'as submitted'}", f"{job_id} {claim or ''}")
        elif claim:
            raise Failed(f"Slurm did not {kind} {job_id}: {answer.stderr}")

    def await_deaths(self, jobs):
        """Slurm looks at time limits only twice a minute."""
        deadline = time.monotonic() + self.patience
        while any(claim and is_stopped(holder(claim)) for claim in jobs.values()):
            if time.monotonic() > deadline:
                raise Failed(f"Slurm did not end {', '.join(jobs)}")
            time.sleep(0.1)

    def earlier_attempt(self, *, killed):
        settings = self.chance.choice(OTHER_SETTINGS) if self.chance.random() < 0.5 else {}
        self.story.append(f"{'start' if killed else 'finish'} with {settings or 'the same settings'}")
        driver = self.start(settings)
        if killed:
            while driver.poll() is None and not any(self.folder.glob("tmp/jobs/*/ledger.json")):
                time.sleep(0.005)
            self.wait_for(driver, *self.moments(1))
            self.kill(driver, self.chance.choice(["driver", "driver and jobs"]))
        elif error := driver.error(self.patience):
            raise Failed(error)

    def damage_and_rerun(self):
        ways = self.chance.choices(["delete", "truncate", "flip", "hidden flip"], k=self.chance.choice([1, 1, 2, 3]))
        for way in ways:
            self.damage(way)
        if "hidden flip" in ways:  # only reading the file can show it
            self.story.append("verify")
            if error := Fork(verify, self.folder / "tmp", progress=False).error(self.patience):
                self.require_name(error)
        self.story.append("rerun")
        return self.judge(self.start())

    def damage(self, way):
        by_kind = defaultdict(list)
        for path in sorted(self.folder.rglob("*")):
            with suppress(FileNotFoundError):  # a job may have outlived its driver
                if path.is_file() and not path.is_symlink() and (stat := path.stat()).st_size:
                    kind = next(kind for kind in KINDS_OF_FILE if fnmatch(path.relative_to(self.folder), kind))
                    by_kind[kind].append((path, stat))
        kinds = self.chance.sample(KINDS_OF_FILE, len(KINDS_OF_FILE))
        files = next(by_kind[kind] for kind in kinds if kind in by_kind)
        if self.chance.random() < 0.4:  # those of the stage that was at work
            files = sorted(files, key=lambda file: file[1].st_mtime)[-4:]
        path, stat = self.pick(files)
        place, bit = self.pick(range(stat.st_size)), self.chance.randrange(8)
        with suppress(FileNotFoundError):
            if way == "delete":
                path.unlink()
            elif way == "truncate":
                os.truncate(path, place)
            else:
                with path.open("r+b", buffering=0) as file:
                    byte = int.from_bytes(os.pread(file.fileno(), 1, place))
                    os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), place)
            if way == "hidden flip":
                os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
            self.damaged.append(path)
            detail = {"delete": "", "truncate": f" at {place}"}.get(way, f" at {place}, bit {bit}")
            self.note(way, f"{path.relative_to(self.folder)}{detail}")

    def judge(self, driver):
        if error := driver.error(self.patience):
            self.require_name(error)
            return "error that names the file"
        if error := Fork(compare, self.folder, self.clean.outputs).error(self.patience):
            raise Failed(f"exit 0, but reading the output gives {error}")
        return "clean result"

    def require_name(self, error):
        words = {word.strip("'\"().,:;") for word in error.split()}
        if words.isdisjoint(map(str, self.damaged)):
            raise Failed(f"an error that names no damaged file: {error}")
        self.story.append(error)

    def start(self, settings=None):
        workflow = make_workflow(self.folder, self.site, self.chance.randint(1, 4), settings or {})
        return Fork(blockseg.run, workflow, progress=False)

    def moments(self, count):
        """A moment is a number of finished stages, and a share of the time that a stage takes."""
        return sorted((self.chance.randrange(self.clean.n_stages), self.chance.random()) for _ in range(count))

    def wait_for(self, driver, moment):
        deadline = time.monotonic() + self.patience
        while driver.poll() is None and self.stages_done() < moment[0] and time.monotonic() < deadline:
            time.sleep(0.01)
        driver.process.join(moment[1] * self.clean.seconds / self.clean.n_stages)

    def kill(self, driver, kind):
        """Say whether there still was something to kill."""
        while kind == "job" and driver.poll() is None and not self.busy_claims():
            time.sleep(0.001)
        if driver.poll() is not None:
            return False
        stages = (read_json(self.folder / "tmp/status.json") or {}).get("stages")
        self.note(f"kill {kind}", f"in {stages[-1]['name'] if stages else 'the start'}")
        if kind != "job":
            driver.kill()
        for claim in self.busy_claims()[: {"job": 1, "driver": 0, "driver and jobs": None}[kind]]:
            kill_holder(claim)
        return True

    def stages_done(self):
        return len(list(self.folder.glob("tmp/receipts/[!.]*.json")))

    def busy_claims(self):
        return [path for path in sorted(self.folder.glob("tmp/jobs/*/*.claim")) if holder(path)]

    def pick(self, options):
        """Unlike `choice`, this leaves later draws the same however many options there are."""
        return options[int(self.chance.random() * len(options))]

    def note(self, fault, detail):
        self.faults[fault] += 1
        self.story.append(f"{fault}: {detail}")


SCENARIOS = Trial.kills, Trial.damage_after_finish, Trial.damage_after_kill, Trial.late_jobs


def clean_run(root, site):
    workflow, began = make_workflow(root / "clean", site, 2, {}), time.monotonic()
    if error := Fork(blockseg.run, workflow, progress=False).error():
        sys.exit(error)
    seconds, outputs = time.monotonic() - began, read_outputs(root / "clean")
    assert len(np.unique(outputs["segments"])) > 1
    return SimpleNamespace(seconds=seconds, outputs=outputs, n_stages=len(workflow.stages))


def run_trial(root, site, clean, replay, number):
    trial, scenario = Trial(number, root / f"trial_{number}", site, clean), SCENARIOS[number % len(SCENARIOS)]
    if site.target == "slurm":
        scenario = SCENARIOS[number // 2 % len(SCENARIOS)] if number % 2 else Trial.slurm_faults
    try:
        ending = scenario(trial)
    except Failed as failure:
        ending = f"FAILED: {failure}"
    for claim in trial.busy_claims():
        kill_holder(claim)
    if replay or ending.startswith("FAILED"):
        print("\n    ".join([f"trial {number}, {scenario.__name__}", *trial.story, ending]), flush=True)
    else:
        shutil.rmtree(trial.folder, ignore_errors=True)
    return ending, trial.faults


def campaign(root, target, numbers, *, replay, at_once, relay):
    began, site = time.monotonic(), SimpleNamespace(target=target, config={})
    z5py.File(root / "input.n5", "w").create_dataset("boundaries", data=cell_walls(SHAPE), chunks=BLOCK_SHAPE)
    preload(root / "warm-up")
    with ExitStack() as stack:
        if target != "local":
            site.config["max_time_limit"] = 60 * 2**MOST_KILLS
            if relay:
                server, site.config["shebang"] = serve_relays(root)
                stack.callback(server.kill)
        clean = clean_run(root, site)
        pool = stack.enter_context(ProcessPoolExecutor(at_once, FORK))
        results = dict(zip(numbers, pool.map(partial(run_trial, root, site, clean, replay), numbers), strict=True))
    failed = [number for number, (ending, _) in results.items() if ending.startswith("FAILED")]
    endings = Counter(ending for number, (ending, _) in results.items() if number not in failed)
    faults = sum((faults for _, faults in results.values()), Counter())
    times = {"seconds": round(time.monotonic() - began), "clean seconds": round(clean.seconds, 1)}
    return {"trials": len(numbers), **endings, "failed": failed, "faults": faults, **times}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the number of the first trial")
    parser.add_argument("--replay", type=int, nargs="+", help="run just these trials, tell each, and keep its folder")
    parser.add_argument("--target", default="local")
    parser.add_argument("--at-once", type=int, default=1, help="on a scheduler, trials mostly wait")
    parser.add_argument("--relay", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    root = Path(tempfile.mkdtemp(prefix="campaign_", dir=arguments.folder.resolve()))
    numbers = arguments.replay or range(arguments.first, arguments.first + arguments.trials)
    options = {"replay": bool(arguments.replay), "at_once": arguments.at_once, "relay": arguments.relay}
    outcome = campaign(root, arguments.target, numbers, **options)
    print(json.dumps(outcome))
    if outcome["failed"] or arguments.replay:
        print(f"The trials are in {root}", file=sys.stderr)
    else:
        shutil.rmtree(root)
    sys.exit(bool(outcome["failed"]))
