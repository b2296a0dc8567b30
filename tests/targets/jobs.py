"""Small jobs that need no engine."""

import json

from blockseg.targets.base import Batch, Request, State, Status
from tests.targets.site import wait_for

REPORT = """import json, os, sys
print("said", json.dumps([sys.argv[1:], os.environ.get("NOTE")]))
print("aside", file=sys.stderr)"""
SLEEP = "import time; print('started', flush=True); time.sleep(600)"


def prepare_batch(site, folder, code, *args, **request):
    settings = site.settings(**{"mem_limit": 0.25, "time_limit": 10} | request)
    batch = Batch("stage", folder, [site.python, "-Sc", code, *args], Request(**settings))
    for log in batch.log(0), batch.error_log(0):
        log.parent.mkdir(parents=True, exist_ok=True)
    site.target.check(batch.request)
    site.target.write_script(batch)
    return batch


def submit(site, batch, indices):
    return {index: job for group in site.target.submit(batch, indices) for index, job in group.items()}


def read(path):
    return path.read_text() if path.exists() else ""


def said(batch, index):
    return [json.loads(line[5:]) for line in read(batch.log(index)).splitlines() if line.startswith("said ")]


def wait_for_end(site, ids):
    """Ask with a new target each time, as a restarted driver does."""

    def ended():
        known = site.target.poll(ids)
        statuses = {job: known.get(job, Status(State.ENDED)) for job in ids}
        return all(status.state is State.ENDED for status in statuses.values()) and statuses

    return wait_for(ended)


def cause_of_death(site, batch, index, job):
    status = wait_for_end(site, [job])[job]
    cause = site.target.explain(status, "\n".join(map(read, site.target.logs(batch, index)))).cause
    site.target.cancel([job])
    return cause
