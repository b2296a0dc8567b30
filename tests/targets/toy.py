"""A run of a small stage on a site."""

import json
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import blockseg
from tests.targets.site import wait_for
from tests.targets.triple import Triple

VALUES = np.arange(4 * 8 * 8, dtype="uint16").reshape(4, 8, 8)  # four blocks; job 0 has blocks 0 and 2


class Run:
    def __init__(self, project, site):
        self.project, self.root, self.tmp = project, project.root, project.tmp
        self.arguments = project.common | project.at(input="in", output="out") | {"target": site.target_name}
        project.put("in", VALUES, chunks=(4, 4, 4))
        settings = site.settings(mem_limit=0.5, time_limit=10, shebang=site.python)
        project.configure("global", block_shape=[4, 4, 4], **settings)

    def finish(self):
        blockseg.run(Triple(**self.arguments), progress=False)
        np.testing.assert_array_equal(self.project.get("out"), VALUES * 3)

    @contextmanager
    def driver(self):
        """Run it in a process of its own."""
        code = f"import blockseg, {__name__} as toy; blockseg.run(toy.Triple(**{self.arguments!r}))"
        ctrl_c = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # a shell's `&` turns it off
        command = [sys.executable, "-c", f"{ctrl_c}; {code}"]
        with subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.kill()

    def calls(self):
        path = self.root / "calls"
        return Counter(map(int, path.read_text().split())) if path.exists() else Counter()

    def log(self):
        path = self.tmp / "triple.log"
        return path.read_text() if path.exists() else ""

    def stage(self):
        path = self.tmp / "status.json"
        return json.loads(path.read_text())["stages"][-1] if path.exists() else {"jobs": []}

    def states(self):
        return [job["state"] for job in self.stage()["jobs"]]

    def hanging_job(self):
        """Wait until job 0 hangs in block 2 and job 1 is done, and return the id of the first."""
        wait_for(lambda: self.calls()[2] and self.states() == ["running", "done"])
        return self.stage()["jobs"][0]["id"]

    def causes(self):
        return [failure["cause"] for job in self.stage()["jobs"] for failure in job.get("failures", [])]
