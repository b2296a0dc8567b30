"""What the benchmarks share. They take real data from BLOCKSEG_DATA, and cluster_tools from CLUSTER_TOOLS_PYTHON."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from skimage.metrics import variation_of_information

from blockseg import storage
from blockseg.storage import Location

_WORKFLOW_SCRIPT = """
import importlib, json, pathlib, sys
import luigi
module, name, arguments, changes = json.loads(sys.argv[1])
workflow = getattr(importlib.import_module(module), name)
folder = pathlib.Path(arguments["config_dir"])
folder.mkdir(parents=True, exist_ok=True)
try:
    defaults = workflow.get_config()
except AttributeError:
    defaults = importlib.import_module(module.partition(".")[0]).MulticutSegmentationWorkflow.get_config()
for file, values in changes.items():
    (folder / f"{file}.config").write_text(json.dumps(defaults.get(file, {}) | values))
sys.exit(not luigi.build([workflow(**arguments)], local_scheduler=True, log_level="ERROR"))
"""


def data(name):
    return Path(os.environ["BLOCKSEG_DATA"], name)


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="blockseg-benchmark-") as folder:
        yield Path(folder)


@dataclass
class Measured:
    seconds: float
    megabytes: float  # peak resident memory of the largest process
    finished: bool = True

    def __str__(self):
        return (
            f"{'' if self.finished else 'stopped after '}{self.seconds:.1f} s, largest process {self.megabytes:.0f} MB"
        )


def measure(command, timeout=None):
    """Run a command to its end or the timeout, and watch the memory of all its processes."""
    started, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while True:
            with suppress(subprocess.TimeoutExpired):
                if process.wait(0.2):
                    raise RuntimeError(f"{command[0]} ended with exit code {process.returncode}")
                return Measured(time.perf_counter() - started, peak / 1024)
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            peak = max(peak, *map(_peak_kilobytes, family))
            if timeout and time.perf_counter() - started > timeout:
                for member in family:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
                return Measured(timeout, peak / 1024, finished=False)


def _peak_kilobytes(process):
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
    return 0


def run_workflow(module, name, folder, arguments, configs, timeout=None):
    """Run one script, the same for both tools but for `module`: "blockseg", or "cluster_tools.workflows" and so on.

    `configs` holds the changes to `get_config()`. The run folder is `folder/tmp`.
    """
    python = sys.executable if module == "blockseg" else os.environ["CLUSTER_TOOLS_PYTHON"]
    common = {"tmp_folder": f"{folder}/tmp", "config_dir": f"{folder}/configs", "max_jobs": 2, "target": "local"}
    spec = json.dumps([module, name, common | arguments, configs], default=str)
    measured = measure([python, "-c", _WORKFLOW_SCRIPT, spec], timeout)
    measured.megabytes = max(measured.megabytes, *job_megabytes(folder).values(), 0)
    return measured


def stage_statuses(folder):
    path = Path(folder, "tmp/status.json")
    return json.loads(path.read_text())["stages"] if path.exists() else []


def job_megabytes(folder):
    """Return the peak memory that the jobs of each of blockseg's stages recorded."""
    stages = stage_statuses(folder)
    return {stage["name"]: 1024 * max(job.get("peak_memory", 0) for job in stage["jobs"]) for stage in stages}


def print_stages(folder):
    for stage in stage_statuses(folder):
        print(f"    {stage['name']:24}{stage['seconds']:7.1f} s{job_megabytes(folder)[stage['name']]:7.0f} MB")


def segmentation_arguments(folder, path, key):
    return {
        "input_path": str(path),
        "input_key": key,
        "ws_path": f"{folder}/out.n5",
        "ws_key": "fragments",
        "problem_path": f"{folder}/problem.n5",
        "node_labels_key": "node_labels",
        "output_path": f"{folder}/out.n5",
        "output_key": "segments",
    }


def read(path, key=""):
    array = storage.open_array(Location(str(path), key))
    return array[tuple(slice(0, size) for size in array.shape)]


def write(path, key, values, chunks):
    array = storage.create_array(Location(str(path), key), values.shape, values.dtype, chunks)
    array[tuple(slice(0, size) for size in values.shape)] = np.ascontiguousarray(values)


def write_mirrored(path, key, values, copies, chunks):
    """Write the volume `copies` times per axis, every other copy flipped, so that objects run on."""
    shape = [side * count for side, count in zip(values.shape, copies, strict=True)]
    array = storage.create_array(Location(str(path), key), shape, values.dtype, chunks)
    for position in np.ndindex(*copies):
        box = tuple(slice(index * side, (index + 1) * side) for index, side in zip(position, values.shape, strict=True))
        array[box] = np.ascontiguousarray(np.flip(values, np.flatnonzero(np.array(position) % 2)))


def split_and_merge(segments, truth):
    """Return the variation of information in bits, over the voxels that have a true label."""
    labelled = truth > 0
    return tuple(map(float, variation_of_information(truth[labelled], segments[labelled])))


def seam_ratio(segments, block_shape):
    """Return how much more often neighbouring voxels differ across block faces than across the planes around them."""
    on_faces, around = [], []
    for axis, side in enumerate(block_shape):
        planes = np.moveaxis(segments, axis, 0)
        for face in range(side, len(planes) - 8, side):
            on_faces.append(np.mean(planes[face] != planes[face - 1]))
            around += [np.mean(planes[at] != planes[at - 1]) for at in range(face - 8, face + 9) if at != face]
    return np.mean(on_faces) / np.mean(around)
