"""Times the workflows on label volumes beside those of cluster_tools, with two jobs.

The volumes are copies of medulla_slab.h5, 120 Mvoxel in all, with other ids in each copy. The size filters of
cluster_tools call `numpy.in1d`, so its environment needs "numpy<2.4".
"""

import argparse
import json
import os
import sys
from pathlib import Path

import numpy as np
from common import data, measure, print_stages, read, run_workflow, scratch

from blockseg import storage
from blockseg.storage import Location

BLOCK_SHAPE, CHUNKS = [50, 512, 512], [25, 256, 256]

# name: class, module of cluster_tools, inputs, other arguments
CASES = {
    "components": (
        "ConnectedComponentsWorkflow",
        "connected_components",
        {"input": "boundaries"},
        {"assignment_key": "table", "threshold": 0.3, "threshold_mode": "less"},
    ),
    "relabel": ("RelabelWorkflow", "relabel", {"input": "fragments"}, {}),
    "size-filter": ("SizeFilterWorkflow", "postprocess", {"input": "fragments"}, {"size_threshold": 100}),
    "refill": (
        "SizeFilterWorkflow",
        "postprocess",
        {"input": "fragments", "hmap": "boundaries"},
        {"size_threshold": 100},
    ),
    "write": ("Write", "write", {"input": "fragments", "assignment": "lookup"}, {"identifier": "benchmark"}),
    "node-labels": ("NodeLabelWorkflow", "node_labels", {"ws": "fragments", "input": "groundtruth"}, {}),
    "morphology": ("MorphologyWorkflow", "morphology", {"input": "fragments"}, {}),
    "evaluation": ("EvaluationWorkflow", "evaluation", {"seg": "fragments", "gt": "groundtruth"}, {}),
}

_WRITE_SCRIPT = """
import json, sys, luigi
from cluster_tools.write import WriteLocal
sys.exit(not luigi.build([WriteLocal(**json.loads(sys.argv[1]))], local_scheduler=True, log_level="ERROR"))
"""


def make_volumes(path, copies):
    for key in ("boundaries", "groundtruth", "fragments"):
        values = read(data("medulla_slab.h5"), key)
        is_labels, step = key != "boundaries", int(values.max())
        values = values.astype(np.uint64) if is_labels else values
        shape = np.multiply(values.shape, copies)
        array = storage.create_array(Location(str(path), key), shape, values.dtype, CHUNKS)
        for number, position in enumerate(np.ndindex(*copies)):
            box = tuple(slice(i * side, (i + 1) * side) for i, side in zip(position, values.shape, strict=True))
            copy = np.ascontiguousarray(np.flip(values, np.flatnonzero(np.array(position) % 2)))
            array[box] = (copy + number * step) * (copy > 0) if is_labels else copy
        array.update_attrs({"maxId": (number + 1) * step})
    lookup = np.arange((number + 1) * step + 1, dtype=np.uint64) // 7
    storage.create_array(Location(str(path), "lookup"), lookup.shape, lookup.dtype, [2**19])[:] = lookup


def arguments_for(case, volumes, folder):
    _, _, inputs, arguments = CASES[case]
    for prefix, key in inputs.items():
        arguments = arguments | {f"{prefix}_path": str(volumes), f"{prefix}_key": key}
    if case == "evaluation":
        return arguments | {"output_path": f"{folder}/scores.json"}
    if case == "relabel":
        arguments |= {"assignment_path": f"{folder}/out.n5", "assignment_key": "table"}
    return arguments | {"output_path": f"{folder}/out.n5", "output_key": "out"}


def run_cluster_tools(case, folder, arguments, timeout):
    name, module, *_ = CASES[case]
    config = {"block_shape": BLOCK_SHAPE}
    if name != "Write":
        return run_workflow(f"cluster_tools.{module}", name, folder, arguments, {"global": config}, timeout)
    python = os.environ["CLUSTER_TOOLS_PYTHON"]  # there it is a stage, which takes no target and has no get_config()
    (folder / "global.config").write_text(json.dumps(config | {"shebang": python}))
    common = {"tmp_folder": f"{folder}/tmp", "config_dir": str(folder), "max_jobs": 2}
    return measure([python, "-c", _WRITE_SCRIPT, json.dumps(common | arguments)], timeout)


def compare(case, volumes, timeout):
    with scratch() as folder:
        arguments = arguments_for(case, volumes, folder)
        ours = run_workflow("blockseg", CASES[case][0], folder, arguments, {"global": {"block_shape": BLOCK_SHAPE}})
        print(f"{case}\n  blockseg: {ours}")
        print_stages(folder)
    if not os.environ.get("CLUSTER_TOOLS_PYTHON"):
        return
    with scratch() as folder:
        try:
            theirs = run_cluster_tools(case, folder, arguments_for(case, volumes, folder), timeout)
            bound = "" if theirs.finished else "more than "
            print(f"  cluster_tools: {theirs}; {bound}{theirs.seconds / ours.seconds:.1f} times as long")
        except RuntimeError as error:
            print(f"  cluster_tools failed: {error}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of: {', '.join(CASES)}; default: all")
    parser.add_argument("--volumes", type=Path, help="an N5 container that keeps the inputs between calls")
    parser.add_argument("--copies", type=int, nargs=3, default=[2, 3, 4], help="of the slab, along z, y and x")
    parser.add_argument("--timeout", type=float, help="seconds after which cluster_tools is stopped")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        sys.exit(f"There is no case {unknown.pop()}. Choose from: {', '.join(CASES)}.")
    with scratch() as temporary:
        volumes = (options.volumes or temporary / "volumes.n5").absolute()
        if not volumes.exists():
            make_volumes(volumes, options.copies)
        for case in options.cases:
            compare(case, volumes, options.timeout)
