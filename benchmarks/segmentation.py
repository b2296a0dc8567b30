"""The whole workflow beside cluster_tools: `python benchmarks/segmentation.py [speed] [small] [scaling] [accuracy]`."""

import os
import sys

from common import (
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


def segment(tool, folder, path, key, block_shape, configs=IN_3D):
    single_job_stages = (
        "merge_sub_graphs",
        "merge_edge_features",
        "solve_subproblems",
        "reduce_problem",
        "solve_global",
    )
    threads = {name: {"threads_per_job": 2} for name in single_job_stages if tool == "cluster_tools"}
    arguments = segmentation_arguments(folder, path, key) | {"n_scales": 1}
    configs = {"global": {"block_shape": block_shape}} | threads | configs
    return run_workflow(tool, "MulticutSegmentationWorkflow", folder, arguments, configs)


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
                segment(tool, folder, folder / "in.n5", "boundaries", block_shape, configs)
                segments = read(folder / "out.n5", "segments")
                split, merge = split_and_merge(segments, truth)
                seams = seam_ratio(segments, block_shape)
                print(f"{name}, {tool}: {split:.2f} + {merge:.2f} = {split + merge:.2f}; seams {seams:.2f}", flush=True)


if __name__ == "__main__":
    with scratch() as warm_up:  # compiles the kernels, which happens once per installation
        segment("blockseg", warm_up, data("gala_train.h5"), "boundaries", [50, 50, 100])
    for case in sys.argv[1:] or ["speed", "small", "scaling", "accuracy"]:
        globals()[case]()
