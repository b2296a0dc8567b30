"""Makes an archive of runs: `PYTHONPATH=<a checkout of the release> python tests/released/stored.py FORMAT`.

Each run is made in a folder under /tmp/lab and copied into the archive. The release then goes on with it, and what
it gives is stored under `expected/`.
"""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import h5py
import numpy as np
import runs
import z5py
from scipy import ndimage

import blockseg

LAB = Path("/tmp/lab")
TIME = 1_700_000_000  # of every stored file

OWN_STAGE = """import blockseg


class MembranesConfig(blockseg.Config, file="membranes"):
    threshold: float = 127


class Membranes(blockseg.VolumeStage):
    name = "membranes"
    config_classes = (MembranesConfig,)
    dtype = "uint8"

    def compute(self, block):
        return self.source.read(block.box) > self.config.threshold


if __name__ == "__main__":
    volumes = {"input_path": "in.n5", "input_key": "boundaries", "output_path": "out.n5", "output_key": "membranes"}
    blocks = {"global": {"block_shape": [16, 16, 16]}}
    blockseg.run(Membranes(**volumes, tmp_folder="run", config_dir="", max_jobs=1, overrides=blocks), progress=False)
"""

# As `sitecustomize`, this kills the driver and the job when that opens a chunk after it has journalled two blocks.
POWER_CUT = """import glob, json, os, sys

def cut(event, arguments):
    if event == "open" and {chunks!r} in str(arguments[0]) and "attributes" not in str(arguments[0]):
        for journal in glob.glob("{folder}/jobs/{stage}-*/0.journal"):
            if len(open(journal).read().split()) == 2:
                os.kill(json.load(open("{folder}/driver.claim"))["pid"], 9)
                os.kill(os.getpid(), 9)

sys.addaudithook(cut)
"""


def make_inputs(folder):
    from blockseg.kernels.tissue import synthetic_tissue

    boundaries, cells = synthetic_tissue((16, 32, 32))
    z, y, x = np.indices(cells.shape)
    pieces = np.unique(np.stack([cells, z // 8, y // 8, x // 8]).reshape(4, -1), axis=1, return_inverse=True)[1]
    same = [cells == np.roll(cells, np.negative(offset), (0, 1, 2)) for offset in runs.OFFSETS]
    ids = np.arange(64, dtype="uint32").reshape(4, 4, 4)
    planes = [np.moveaxis(ids, axis, 0) for axis in range(3)]
    edges = np.concatenate([np.c_[each[:-1].ravel(), each[1:].ravel()] for each in planes])
    datasets = {
        "boundaries": np.uint8(boundaries * 255),
        "affinities": np.float32(same) * 0.8 + 0.1,
        "cells": cells,
        "pieces": np.uint64(pieces.reshape(cells.shape) + 1),
        "nuclei": cells * (ndimage.distance_transform_edt(boundaries < 0.5) > 3),
        "spot": np.uint8((z == 8) & (y > 16)),
        "mask": np.uint8(x + y < 44),
        "names": np.arange(cells.max() + 1, dtype="uint64") * 7,
        "graph/edges": edges,
        "graph/costs": np.random.default_rng(0).normal(0.3, 1, len(edges)).astype("float32"),
        "graph/positions": np.argwhere(ids >= 0),
    }
    file = z5py.File(folder / "in.n5", "a")
    for key, values in datasets.items():
        chunks = tuple(min(side, 16) for side in values.shape) if key == "boundaries" else values.shape
        file.create_dataset(key, data=values, chunks=chunks)
    with h5py.File(folder / "in.h5", "w") as file:
        file.create_dataset("boundaries", data=datasets["boundaries"], chunks=(16, 16, 16))
    runs.command(f"config {folder}/configs")
    for name, values in {"learn_rf": {"n_trees": 3}, "watershed": {"size_filter": 10}}.items():
        config = folder / "configs" / f"{name}.config"
        config.write_text(json.dumps(json.loads(config.read_text()) | values, indent=2))
    (folder / "membranes.py").write_text(OWN_STAGE)


def copy_inputs(folder):
    with tarfile.open(runs.ARCHIVE) as file, tempfile.TemporaryDirectory() as first:
        file.extractall(first, filter="fully_trusted")
        for name in runs.INPUTS:
            shutil.move(Path(first, "multicut", name), folder)


def start_and_kill(run, stage):
    chunks = "blocks.n5/labels/" if stage == "watershed" else "out.n5/segments/"
    with tempfile.TemporaryDirectory() as hooks:
        code = POWER_CUT.format(chunks=chunks, folder=Path(run.folder).absolute(), stage=stage)
        Path(hooks, "sitecustomize.py").write_text(code)
        environment = os.environ | {"PYTHONPATH": f"{hooks}:{os.environ['PYTHONPATH']}"}
        driver = subprocess.run([sys.executable, "-m", "blockseg.cli", *shlex.split(run.call.line)], env=environment)
    assert driver.returncode == -signal.SIGKILL


def make(name, run, kept):
    if name in runs.STOPPED_IN:
        start_and_kill(run, runs.STOPPED_IN[name])
    else:
        run.call()
    if name == "reviewed":
        runs.use("sweep", run.folder)
        runs.use("doubts", run.folder)
    shutil.copytree(".", kept / name, symlinks=True)

    answers = {tool: runs.use(tool, run.folder) for tool in run.tools if tool != "view"}
    (kept / "expected" / f"{name}.json").write_text(json.dumps(answers))
    if name in runs.STOPPED_IN:
        run.call()
    arrays = {result: runs.read(result) for result in run.results}
    if name in ("masked", "trained_by_script", "stored_problem", "scales_2", "stored_problem_2"):
        arrays |= {f"problem/{key}": value for key, value in vars(blockseg.read_problem("problem.n5")).items()}
    if run.takes_beta:
        run.call(beta=runs.NEW_BETA)
        arrays["new beta"] = runs.read(run.results[0])
    if name in ("multicut", "masked"):
        runs.replace_the_map()
        run.call()
        arrays["new map"] = runs.read(run.results[0])
    np.savez(kept / "expected" / f"{name}.npz", **{key: value for key, value in arrays.items() if value is not None})


def scrub(kept):
    """Drop the logs, and what names this machine."""
    host = f'"{socket.gethostname()}"'.encode()
    for path in sorted(kept.rglob("*")):
        if path.is_symlink() or path.is_dir():
            continue
        if {".log", ".err"} & set(path.suffixes):
            path.unlink()
            continue
        content = path.read_bytes()
        if path.suffix in (".json", ".copy", ".claim", ".sh", ".html"):
            content = re.sub(rb'"command": "[^"]*"', b'"command": "blockseg"', content)
            content = content.replace(sys.executable.encode(), b"python").replace(host, b'"lab"')
            path.write_bytes(content)
        if path.suffix in (".json", ".copy") and b'"checksum"' in content:
            from blockseg.storage.files import write_checked_json

            write_checked_json(path, {key: value for key, value in json.loads(content).items() if key != "checksum"})
        for private in (sys.prefix, Path(blockseg.__file__).parents[1], runs.ARCHIVE.parents[2]):
            assert str(private).encode() not in content, path


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=TIME, deep=False)


if __name__ == "__main__":
    target, chosen, fill = {
        "1": (runs.ARCHIVE, runs.RUNS_1, make_inputs),
        "2": (runs.ARCHIVE_2, runs.RUNS_2, copy_inputs),
    }[sys.argv[1]]
    LAB.mkdir()
    try:
        with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory() as kept:
            fill(Path(inputs))
            Path(kept, "expected").mkdir()
            for name, run in chosen.items():
                print(name, flush=True)
                os.chdir(shutil.copytree(inputs, LAB / name))
                make(name, run, Path(kept))
            scrub(Path(kept))
            with tarfile.open(target, "w:xz", format=tarfile.GNU_FORMAT, preset=9) as archive:
                for path in sorted(Path(kept).iterdir()):
                    archive.add(path, path.name, filter=anonymous)
    finally:
        shutil.rmtree(LAB)
