"""The whole workflow, beside cluster_tools or beside another checkout of blockseg.

    python benchmarks/segmentation.py [speed] [small] [scaling] [accuracy]
    python benchmarks/segmentation.py --beside CHECKOUT [--repeats 3]

With --beside, the two checkouts segment medulla_520.n5 at the same time, each on one core, so that both meet the same
noise. After each run the same command is timed again, with nothing left to do. It fails if its results vary.
"""

import argparse
import hashlib
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple
from pathlib import Path

import numpy as np
from common import (
    Measured,
    data,
    job_megabytes,
    print_stages,
    read,
    run_workflow,
    scratch,
    seam_ratio,
    segmentation_arguments,
    split_and_merge,
    write,
    write_mirrored,
)

TOOLS = ["blockseg", *(["cluster_tools"] if os.environ.get("CLUSTER_TOOLS_PYTHON") else [])]
IN_3D = {"watershed": {"apply_dt_2d": False, "apply_ws_2d": False}}
MEDULLA_BLOCKS = [130, 260, 260]


def segment(tool, folder, path, key, block_shape, configs=IN_3D, checkout=None, automatic=False):
    single_job_stages = (
        "merge_sub_graphs",
        "merge_edge_features",
        "solve_subproblems",
        "reduce_problem",
        "solve_global",
    )
    threads = {name: {"threads_per_job": 2} for name in single_job_stages if tool == "cluster_tools"}
    arguments = segmentation_arguments(folder, path, key) | {"n_scales": 1}
    chooses = tool == "blockseg" and (not checkout or (checkout / "blockseg/engine/config/choices.py").exists())
    shared = {"block_shape": block_shape} | ({"automatic": False} if chooses and not automatic else {})
    configs = {"global": shared} | threads | configs
    return run_workflow(tool, "MulticutSegmentationWorkflow", folder, arguments, configs, checkout=checkout)


def warm_up(checkout=None):
    """Compile the kernels, which happens once per installation."""
    with scratch() as folder:
        segment("blockseg", folder, data("gala_train.h5"), "boundaries", [50, 50, 100], checkout=checkout)


def run_twice(checkout, core):
    os.sched_setaffinity(0, {core})
    with scratch() as folder:
        job = ("blockseg", folder, data("medulla_520.n5"), "boundaries", MEDULLA_BLOCKS)
        measured = {title: segment(*job, checkout=checkout) for title in ("run", "rerun")}
        return measured, hashlib.sha256(read(folder / "out.n5", "segments")).digest()


def beside(other, repeats):
    checkouts = {"this": Path(__file__).resolve().parents[1], "other": other.resolve()}
    figures, results = {}, set()
    for checkout in checkouts.values():
        if not (checkout / "blockseg/__init__.py").exists():
            sys.exit(f"{checkout} is no checkout of blockseg.")
        warm_up(checkout)
    cores = sorted(os.sched_getaffinity(0))[:2]
    for repeat in range(repeats):
        with ProcessPoolExecutor(2) as pool:
            outcomes = pool.map(run_twice, checkouts.values(), cores[:: -1 if repeat % 2 else 1])
            for name, (runs, segments) in zip(checkouts, outcomes, strict=True):
                results.add((name, segments))
                for title, measured in runs.items():
                    print(f"{title}, {name}: {measured}", flush=True)
                    figures.setdefault((title, name), []).append(astuple(measured)[:4])
    medians = {key: np.median(values, axis=0) for key, values in figures.items()}
    for (title, name), values in sorted(medians.items(), reverse=True):
        print(f"median {title}, {name}: {Measured(*values)}")
    ratios = medians["run", "this"] / medians["run", "other"]
    print("this / other: time {:.3f}, CPU {:.3f}, driver's memory {:.3f}, largest job's {:.3f}".format(*ratios))
    if len(results) > len(checkouts):
        sys.exit("The segments of one checkout differ from run to run.")
    print("The two give", "the same" if len({segments for _, segments in results}) == 1 else "other", "segments.")


def side_by_side(title, path, key, block_shape):
    times = {}
    for tool in TOOLS:
        with scratch() as folder:
            measured = segment(tool, folder, path, key, block_shape)
            print(f"{title}, {tool}: {measured}", flush=True)
            print_stages(folder)
            times[tool] = measured.seconds
    if "cluster_tools" in times:
        print(f"{title}: {times['cluster_tools'] / times['blockseg']:.1f} times faster", flush=True)


def speed():
    side_by_side("medulla_520", data("medulla_520.n5"), "boundaries", MEDULLA_BLOCKS)


def small():
    with scratch() as folder:
        write(
            folder / "in.n5", "boundaries", read(data("medulla_520.n5"), "boundaries")[:100, :100, :100], (50, 50, 50)
        )
        side_by_side("1 megavoxel", folder / "in.n5", "boundaries", [50, 100, 100])


def scaling():
    times, memory = [], []
    for copies in ((1, 1, 1), (5, 2, 1)):
        with scratch() as folder:
            boundaries = read(data("medulla_520.n5"), "boundaries")
            write_mirrored(folder / "in.n5", "boundaries", boundaries, copies, (65, 130, 130))
            measured = segment("blockseg", folder, folder / "in.n5", "boundaries", MEDULLA_BLOCKS)
            print(f"medulla_520 mirrored {copies}: {measured}", flush=True)
            print_stages(folder)
            times.append(measured.seconds)
            memory.append(job_megabytes(folder)["watershed"])
    print(
        f"10 times the voxels: {times[1] / times[0]:.1f} times the time, {memory[1] / memory[0]:.2f} times the memory"
    )


def accuracy():
    slab, gala = data("medulla_slab.h5"), data("gala_train.h5")
    snemi = 255 - read(data("snemi/train-probabilities.tif"))
    cases = [
        ("medulla_slab", read(slab, "boundaries"), read(slab, "groundtruth"), [40, 128, 128], IN_3D),
        ("gala_train", read(gala, "boundaries"), read(gala, "groundtruth"), [50, 50, 100], IN_3D),
        ("snemi", snemi, read(data("snemi/train-labels.tif")), [16, 80, 80], {}),
    ]
    for name, boundaries, truth, block_shape, configs in cases:
        for tool in TOOLS:
            with scratch() as folder:
                write(folder / "in.n5", "boundaries", boundaries, block_shape)
                segment(tool, folder, folder / "in.n5", "boundaries", block_shape, configs, automatic=True)
                segments = read(folder / "out.n5", "segments")
                split, merge = split_and_merge(segments, truth)
                seams = seam_ratio(segments, block_shape)
                print(f"{name}, {tool}: {split:.2f} + {merge:.2f} = {split + merge:.2f}; seams {seams:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["speed", "small", "scaling", "accuracy"])
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.beside:
        beside(options.beside, options.repeats)
    else:
        warm_up()
        for case in options.cases:
            globals()[case]()
