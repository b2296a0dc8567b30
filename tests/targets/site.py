"""A scheduler to test against, described by sites/NAME.toml and started by TARGET.sh (see lib.sh)."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from blockseg.targets import find_target

HERE = Path(__file__).parent


@dataclass
class Site:
    """The keys of a site's file.

    In `config` and `refused`, "{dir}" is the site's folder, "{tmp}" its parent, and "{tests}" the folder of the tests.
    """

    target_name: str  # the file's name, unless it says otherwise
    real: bool = False
    everywhere: bool = True  # false: only for tests that name it
    variables: dict = field(default_factory=dict)  # for TARGET.sh
    config: dict = field(default_factory=dict)  # fields of Request that every job here needs
    refused: dict = field(default_factory=dict)  # one field of Request with a value that the site turns down
    causes: list = field(default_factory=lambda: ["out of memory", "time limit", "cancelled"])  # those it can name
    expire: list = field(default_factory=list)  # a command that makes job "{id}" reach its time limit early
    line_breaks: bool = True  # false: it refuses a folder with a line break in its name
    python: str = sys.executable  # in jobs
    folder: Path | None = None

    @classmethod
    def named(cls, name):
        return cls(**{"target_name": name} | tomllib.loads((HERE / "sites" / f"{name}.toml").read_text()))

    @property
    def target(self):
        return find_target(self.target_name)

    def settings(self, **changes):
        """Return `config` with these changes; tables are merged."""
        merged = self.config | changes
        merged |= {key: self.config[key] | changes[key] for key in changes if isinstance(self.config.get(key), dict)}
        return self._fill(merged)

    def _fill(self, value):
        if isinstance(value, dict):
            return {self._fill(key): self._fill(item) for key, item in value.items()}
        if isinstance(value, str):
            for name, folder in {"dir": self.folder, "tmp": tempfile.gettempdir(), "tests": HERE.parent}.items():
                value = value.replace(f"{{{name}}}", str(folder))
        return value

    def control(self, *args):
        script = HERE / f"{self.target_name}.sh"
        command = [script, *args] if script.exists() else ["true"]  # the local target needs no scheduler
        return subprocess.run(command, env=os.environ | self.variables, capture_output=True, text=True, timeout=300)

    def require(self):
        if (result := self.control("installed")).returncode:
            reason = f"{result.stdout.strip()}; run tests/targets/{self.target_name}.sh install"
            (pytest.fail if os.environ.get("BLOCKSEG_REQUIRE_SERVERS") == "1" else pytest.skip)(reason)

    @contextmanager
    def running(self):
        self.folder = Path(tempfile.mkdtemp(prefix=f"{self.target_name}-"))  # short, for the sockets in it
        try:
            result = self.control("start", self.folder)
            assert not result.returncode, result.stdout + result.stderr
            yield self
        finally:
            self.control("stop", self.folder)
            shutil.rmtree(self.folder, ignore_errors=True)

    def environment(self):
        file = self.folder / "env"
        words = shlex.split(file.read_text()) if file.exists() else []
        variables = dict(word.split("=", 1) for word in words if word != "export")
        return variables | {"PATH": f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}


def site_parameters(*names):
    """Return pytest parameters for these sites, or for all."""
    sites = {path.stem: Site.named(path.stem) for path in sorted((HERE / "sites").glob("*.toml"))}
    names = names or [name for name, site in sites.items() if site.everywhere]
    return [pytest.param(name, marks=[pytest.mark.scheduler] if sites[name].real else []) for name in names]


def on_sites(*names):
    """Run a test on these sites only."""
    return pytest.mark.parametrize("running_site", site_parameters(*names), indirect=True, scope="module")


def wait_for(condition, seconds=90):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting after {seconds} s"
        time.sleep(0.1)
    return value
