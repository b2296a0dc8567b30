"""The local target runs a user's code in forks of a preloaded process, which must behave like new processes."""

import json
import sys
from dataclasses import replace

import psutil
import pytest

from blockseg.targets.base import Batch, Request, State
from blockseg.targets.local import Local
from tests.trust.lab import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there are jobs forked")

ENTRY = """
import atexit, json, os, sys, time

calls = []

def preloadable(arguments):
    return ["numpy.random"]

def main(arguments):
    import neighbour, numpy

    calls.append(1)
    facts = {"calls": len(calls), "word": neighbour.WORD, "random": numpy.random.random(), "stdin": sys.stdin.read()}
    print(json.dumps(facts | {"pid": os.getpid(), "parent": os.getppid(), "note": os.environ.get("NOTE")}), flush=True)
    atexit.register(print, "goodbye")
    time.sleep(int(arguments[0]))
    return 3
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    (tmp_path / "entry.py").write_text(ENTRY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")

    def start(word, seconds=0, **env):
        (folder := tmp_path / word).mkdir()
        (folder / "neighbour.py").write_text(f"WORD = {word!r}")
        monkeypatch.chdir(folder)
        batch = Batch(word, folder, [sys.executable, "-m", "entry", str(seconds)], Request(env=env), True)
        batch = replace(batch, isolated=True)
        Local().write_script(batch)
        (ids,) = Local().submit(batch, [0])
        wait_until(lambda: batch.log(0).exists() and "\n" in batch.log(0).read_text())
        return ids[0], json.loads(batch.log(0).read_text().splitlines()[0]), batch.log(0)

    return start


def test_forks_of_one_worker_share_no_state_and_end_in_order(start):
    seen = []
    for word in ("first", "second"):
        job, facts, log = start(word)
        wait_until(lambda job=job: Local().poll([job])[job].state is State.ENDED)
        assert (facts["calls"], facts["word"], facts["stdin"]) == (1, word, "")
        assert Local().poll([job])[job].detail == "exit code 3"
        assert log.read_text().endswith("goodbye\n")
        seen.append(facts)
    assert seen[0]["parent"] == seen[1]["parent"]
    assert seen[0]["random"] != seen[1]["random"]


def test_a_job_has_the_variables_of_its_own_request(start):
    for word, env in {"a": {"NOTE": "it's $a"}, "b": {"NOTE": "b"}, "none": {}}.items():
        job, facts, _ = start(word, **env)
        wait_until(lambda job=job: Local().poll([job])[job].state is State.ENDED)
        assert facts["note"] == env.get("NOTE")


def test_cancelling_ends_the_fork(start):
    job, facts, _ = start("sleeper", 600)
    fork = psutil.Process(facts["pid"])
    Local().cancel([job])

    def has_ended():
        try:
            return fork.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)
    assert Local().poll([job])[job].state is State.ENDED
