"""A folder with data, configs and a run, as a user would have it."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import z5py
from click.testing import CliRunner

import blockseg
from blockseg import storage
from blockseg.cli import main
from blockseg.engine.data.run_folder import RunFolder
from blockseg.storage import Location


class Project:
    def __init__(self, root):
        self.root = root
        self.data = str(root / "data.n5")
        self.problem = str(root / "problem.n5")
        self.tmp = root / "tmp"
        self.config_dir = root / "configs"
        self.config_dir.mkdir(parents=True, exist_ok=True)

    @property
    def common(self):
        return {"tmp_folder": str(self.tmp), "max_jobs": 2, "config_dir": str(self.config_dir), "target": "local"}

    def at(self, **keys):
        """at(input="raw") gives input_path and input_key for a dataset in data.n5."""
        pairs = [((f"{prefix}_path", self.data), (f"{prefix}_key", key)) for prefix, key in keys.items()]
        return dict(item for pair in pairs for item in pair)

    def put(self, key, array, chunks=None):
        file = z5py.File(self.data, "a")
        if key in file:
            del file[key]
        file.create_dataset(key, data=array, chunks=chunks or tuple(min(side, 16) for side in array.shape))

    def get(self, key, path=None):
        array = storage.open_array(Location(str(path or self.data), key))
        return array[tuple(slice(0, size) for size in array.shape)]

    def attrs(self, key, path=None):
        return storage.open_array(Location(str(path or self.data), key)).attrs

    def configure(self, name, **values):
        path = self.config_dir / f"{name}.config"
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))

    def workflow(self, kind=None, **arguments):
        """A segmentation of data.n5/boundaries into data.n5/fragments and data.n5/segments."""
        places = self.at(input="boundaries", ws="fragments", output="segments")
        places |= {"problem_path": self.problem, "node_labels_key": "node_labels"}
        return (kind or blockseg.MulticutSegmentationWorkflow)(**self.common | places | arguments)

    def segment(self, **arguments):
        workflow = self.workflow(**arguments)
        blockseg.run(workflow, progress=False)
        return self.get(workflow.output_key, workflow.output_path)

    def receipts(self):
        return {receipt["label"]: receipt for receipt in RunFolder(self.tmp).receipts()}

    def stages_run_by(self, action):
        """Return the stages that had work to do during `action()`."""
        before = self.receipts()
        action()
        return {
            label for label, receipt in self.receipts().items() if receipt != before.get(label) and receipt["units"]
        }

    def submitted_jobs(self):
        return list(self.tmp.glob("logs/*"))


def check_ahead(workflow):
    """Make the checks that come before the first job, and return the stages."""
    chain = workflow.chain()
    chain.check()
    chain.check_ahead(chain.stages)
    return chain.stages


def view(*words):
    """Run `blockseg view` with a Ctrl-C as soon as it serves, and return what it prints."""
    with mock.patch("blockseg.cli.view.threading") as threading:
        threading.Event().wait.side_effect = KeyboardInterrupt
        result = CliRunner().invoke(main, ["view", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert "http://127.0.0.1:" in result.output
    return result.output


@contextmanager
def chromium(url, folder, *more):
    """Keep a page open in a browser that reaches only this machine."""
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("BLOCKSEG_REQUIRE_BROWSER") == "1" else pytest.skip)("chromium is not on PATH")
    options = ["headless", "use-angle=swiftshader", "enable-unsafe-swiftshader", "disable-quic", "no-first-run"]
    options += ["disable-background-networking", "disable-component-update", "disable-sync", "no-proxy-server"]
    options += ["host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", f"user-data-dir={folder / 'profile'}", *more]
    options += ["no-sandbox"] * (os.geteuid() == 0)
    with subprocess.Popen([program, *(f"--{each}" for each in options), url], stderr=subprocess.DEVNULL) as browser:
        try:
            yield
        finally:
            browser.terminate()


def same_partition(first, second):
    pairs = np.unique(np.stack([first.ravel().astype("uint64"), second.ravel().astype("uint64")]), axis=1)
    return pairs.shape[1] == len(np.unique(first)) == len(np.unique(second))


def grid_graph(side, seed=0):
    """Edges, costs and positions of a noisy cubic lattice that is made of some thirty cells."""
    rng = np.random.default_rng(seed)
    positions = np.argwhere(np.ones((side,) * 3))
    cells = np.linalg.norm(positions[:, None] - rng.uniform(0, side, (30, 3)), axis=2).argmin(axis=1)
    ids = np.arange(side**3, dtype="uint32").reshape((side,) * 3)
    planes = [np.moveaxis(ids, axis, 0) for axis in range(3)]
    edges = np.concatenate([np.c_[each[:-1].ravel(), each[1:].ravel()] for each in planes])
    costs = np.where(cells[edges[:, 0]] == cells[edges[:, 1]], 1, -1) + rng.normal(0, 1.3, len(edges))
    return edges, costs.astype("float32"), positions


def membranes(cells):
    """A clean boundary map: 1 on both sides of each face between cells."""
    boundaries = np.zeros(cells.shape, "float32")
    for axis in range(cells.ndim):
        own, out = np.moveaxis(cells, axis, 0), np.moveaxis(boundaries, axis, 0)
        differ = own[1:] != own[:-1]
        out[1:][differ] = out[:-1][differ] = 1
    return boundaries
