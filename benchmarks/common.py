"""What the benchmarks share. They take real data from BLOCKSEG_DATA, and cluster_tools from CLUSTER_TOOLS_PYTHON."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from scipy.spatial import KDTree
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
    return Path(os.environ["BLOCKSEG_DATA"], name).absolute()


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="blockseg-benchmark-") as folder:
        yield Path(folder)


@dataclass
class Measured:
    seconds: float
    cpu_seconds: float
    driver_megabytes: float  # peak resident memory
    job_megabytes: float  # that of the largest other process
    finished: bool = True
    total_megabytes: float = 0  # of all processes at one time, with shared libraries counted once

    def __str__(self):
        return (
            f"{'' if self.finished else 'stopped after '}{self.seconds:.2f} s, CPU {self.cpu_seconds:.2f} s, "
            f"driver {self.driver_megabytes:.0f} MB, largest job {self.job_megabytes:.0f} MB"
        )


def measure(command, timeout=None, **options):
    """Run a command to its end or the timeout, and watch the memory of all its processes."""
    started, cpu, driver, job, finished = time.perf_counter(), children_cpu_seconds(), 0, 0, True
    total = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as process:
        while finished:
            with suppress(subprocess.TimeoutExpired):
                if process.wait(0.1):
                    raise RuntimeError(f"{command[0]} ended with exit code {process.returncode}")
                break
            first = psutil.Process(process.pid)
            others = first.children(recursive=True)
            driver, job = max(driver, _kilobytes(first)), max([job, *map(_kilobytes, others)])
            own, shared = ([_kilobytes(each, kind) for each in (first, *others)] for kind in ("RssAnon", "RssFile"))
            total = max(total, sum(own) + max(shared))
            if timeout and time.perf_counter() - started > timeout:
                finished = False
                for member in (first, *others):
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
    seconds = time.perf_counter() - started
    return Measured(seconds, children_cpu_seconds() - cpu, driver / 1024, job / 1024, finished, total / 1024)


def children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _kilobytes(process, kind="VmHWM"):
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{process.pid}/status").read_text().split(f"{kind}:")[1].split()[0])
    return 0


def workflow_command(module, name, folder, arguments, configs):
    """Return one script, the same for both tools but for `module`: "blockseg", or "cluster_tools.workflows" and so on.

    `configs` holds the changes to `get_config()`. The run folder is `folder/tmp`.
    """
    python = sys.executable if module == "blockseg" else os.environ["CLUSTER_TOOLS_PYTHON"]
    common = {"tmp_folder": f"{folder}/tmp", "config_dir": f"{folder}/configs", "max_jobs": 2, "target": "local"}
    spec = json.dumps([module, name, common | arguments, configs], default=str)
    return [python, "-c", _WORKFLOW_SCRIPT, spec]


def run_workflow(module, name, folder, arguments, configs, timeout=None, checkout=None):
    """`checkout` is a folder to import blockseg from."""
    options = {"cwd": checkout, "env": os.environ | {"PYTHONPATH": str(checkout)}} if checkout else {}
    began = time.time()
    measured = measure(workflow_command(module, name, folder, arguments, configs), timeout, **options)
    jobs = (job for stage in stage_statuses(folder) for job in stage["jobs"] if job.get("started", 0) > began)
    measured.job_megabytes = max([measured.job_megabytes, *(1024 * job["peak_memory"] for job in jobs)])
    return measured


def stage_statuses(folder, run="tmp"):
    path = Path(folder, run, "status.json")
    return json.loads(path.read_text())["stages"] if path.exists() else []


def job_megabytes(folder, run="tmp"):
    """Return the peak memory that the jobs of each of blockseg's stages recorded."""
    stages = stage_statuses(folder, run)
    return {stage["name"]: 1024 * max([0, *(job.get("peak_memory", 0) for job in stage["jobs"])]) for stage in stages}


def print_stages(folder, run="tmp"):
    for stage in stage_statuses(folder, run):
        print(f"    {stage['name']:24}{stage['seconds']:7.1f} s{job_megabytes(folder, run)[stage['name']]:7.0f} MB")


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


def cell_walls(shape):
    """Return a map that is high where two of a few random centres are equally near."""
    chance = np.random.default_rng(0)
    distances, _ = KDTree(chance.random((10, 3)) * shape).query(np.moveaxis(np.indices(shape), 0, -1), k=2)
    walls = np.exp(-((distances[..., 1] - distances[..., 0]) ** 2) / 3)
    return (0.85 * walls + 0.15 * chance.random(shape)).astype("float32")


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
