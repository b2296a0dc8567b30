"""The mutex watershed, the lifted multicut, clustering and the watershed's later steps.

python benchmarks/other_methods.py accuracy
python benchmarks/other_methods.py time CASE     one of: mws, lifted, clustering, two-pass, agglomerate, slices
"""

import sys

import numpy as np
from common import (
    data,
    print_stages,
    read,
    run_workflow,
    scratch,
    seam_ratio,
    segmentation_arguments,
    split_and_merge,
    write,
)
from scipy import ndimage

import blockseg
from blockseg import storage
from blockseg.kernels.fragments import watershed
from blockseg.kernels.fragments.mutex_watershed import mutex_watershed
from blockseg.storage import Location

SLAB, SLAB_BLOCKS = data("medulla_slab.h5"), (40, 128, 128)
LARGE, LARGE_BLOCKS = data("medulla_520.n5"), (130, 260, 260)
PATIENCE = 3.5  # cluster_tools is stopped once it has taken this many times as long, but for the mutex watershed
IN_3D = {"apply_dt_2d": False, "apply_ws_2d": False}


def slab_offsets():
    return np.array(storage.open_array(Location(str(SLAB), "affinities")).attrs["offsets"]).tolist()


def markers_of(labels):
    """One voxel per object: the one that is deepest inside it."""
    markers = np.zeros(labels.shape, np.uint32)
    for label, box in enumerate(ndimage.find_objects(labels.astype(np.int32)), 1):
        if box:
            depth = ndimage.distance_transform_cdt(np.pad(labels[box] == label, 1))[1:-1, 1:-1, 1:-1]
            markers[box][np.unravel_index(depth.argmax(), depth.shape)] = label
    return markers


def accuracy(folder):
    truth, offsets = read(SLAB, "groundtruth"), slab_offsets()

    def score(title, labels):
        split, merge = split_and_merge(labels, truth)
        seams = seam_ratio(labels, SLAB_BLOCKS)
        print(f"{title:44}{split:.3f} + {merge:.3f} = {split + merge:.3f}, cuts on faces {seams:.2f}x", flush=True)
        return split, merge

    def run(title, kind, arguments, shared=None, **more):
        overrides = {"global": {"block_shape": SLAB_BLOCKS} | (shared or {})}
        common = {"tmp_folder": folder / "tmp", "config_dir": "", "max_jobs": 2, "overrides": overrides}
        blockseg.run(kind(**common | arguments | more), progress=False)
        return score(title, read(arguments["output_path"], arguments["output_key"]))

    print("Variation of information in bits, split + merge")
    values = 1 - read(SLAB, "affinities").astype(np.float32) / 255
    heights, filtering = values[:3].mean(axis=0), watershed.Recipe(1, 0, 0, 1, 25, False, False)
    labels = mutex_watershed(values, offsets, None, (1, 1, 1))
    score("mutex watershed, whole array", labels)
    whole = score("  with the size filter", watershed.split_after_crop(labels, heights, filtering)[0])
    volumes = {"input_path": SLAB, "input_key": "affinities", "output_path": folder / "out.n5", "output_key": "mws"}
    mutex = (blockseg.MwsWorkflow, volumes | {"offsets": offsets}, {"invert_inputs": True})
    run("  in blocks, not stitched", *mutex, stitch_via_mc=False)
    stitched = run("  in blocks, stitched", *mutex)
    run("  with a halo of 8, 16, 16", *mutex, halo=(8, 16, 16))

    places = segmentation_arguments(folder, SLAB, "boundaries")
    markers, sizes = markers_of(truth), np.bincount(truth.reshape(-1).astype(np.int64))
    write(folder / "markers.n5", "markers", markers, SLAB_BLOCKS)
    write(folder / "markers.n5", "large", markers * (sizes[markers] >= 5000), SLAB_BLOCKS)
    marked = places | {"lifted_labels_path": folder / "markers.n5", "lifted_labels_key": "markers"}
    plain = run("multicut", blockseg.MulticutSegmentationWorkflow, places)
    lifting = (blockseg.LiftedMulticutSegmentationWorkflow, marked | {"label_ignore_label": 0})
    lifted = run("lifted multicut, a marker per object", *lifting)
    run("  with one scale", *lifting, n_scales=1)
    run("  only objects of 5,000 voxels or more", *lifting, lifted_labels_key="large")
    run("clustering, threshold 0.5", blockseg.AgglomerativeClusteringWorkflow, places, threshold=0.5)
    run("  with one scale", blockseg.AgglomerativeClusteringWorkflow, places, threshold=0.5, n_scales=1)
    run("multicut with agglomerate_ws", blockseg.MulticutSegmentationWorkflow, places, agglomerate_ws=True)
    coarse = {"global": {"block_shape": SLAB_BLOCKS}, "agglomerate": {"threshold": 0.9}}
    run("  with threshold 0.9", blockseg.MulticutSegmentationWorkflow, places, agglomerate_ws=True, overrides=coarse)
    if sum(stitched) > 1.1 * sum(whole) or lifted[1] >= plain[1]:
        sys.exit("The stitched score must be within 10% of the whole array's, and markers must lower the merge error.")


def timed_case(case, folder):
    """Write the case's input. Return cluster_tools' module, the class, its arguments in a run folder, and configs."""
    configs = {"global": {"block_shape": LARGE_BLOCKS}, "watershed": IN_3D}

    def volumes(run):
        return {"input_path": LARGE, "input_key": "boundaries", "output_path": run / "out.n5", "output_key": "labels"}

    if case == "mws":
        source = {"input_path": folder / "in.n5", "input_key": "affinities", "offsets": slab_offsets()}
        slab = 255 - read(SLAB, "affinities")
        tiled = storage.create_array(
            Location(str(folder / "in.n5"), "affinities"), (6, 400, 500, 500), "u1", (1, 80, 125, 125)
        )
        for z, y, x in np.ndindex(5, 2, 2):
            tiled[0:6, 80 * z : 80 * z + 80, 250 * y : 250 * y + 250, 250 * x : 250 * x + 250] = slab
        configs = {"global": {"block_shape": SLAB_BLOCKS}, "mws_blocks": {"strides": (2, 2, 2)}}
        return "mutex_watershed", "MwsWorkflow", lambda run: volumes(run) | source, configs
    if case == "two-pass":
        configs["two_pass_watershed"] = IN_3D | {"halo": (8, 8, 8)}
        return "watershed", "WatershedWorkflow", lambda run: volumes(run) | {"two_pass": True}, configs
    if case == "agglomerate":
        configs["agglomerate"] = {"threshold": 0.25}
        return "watershed", "WatershedWorkflow", lambda run: volumes(run) | {"agglomeration": True}, configs
    if case == "slices":
        configs["watershed"] = {"apply_dt_2d": True, "apply_ws_2d": True}
        options = {"slice_agglomeration": True, "max_jobs_slice_agglomeration": 2}
        return "watershed", "WatershedWorkflow", lambda run: volumes(run) | options, configs
    name, more = "AgglomerativeClusteringWorkflow", {"threshold": 0.5}
    if case == "lifted":
        boundaries = read(LARGE, "boundaries")
        markers, lattice = np.zeros(boundaries.shape, np.uint64), (slice(20, None, 40),) * 3
        inside = boundaries[lattice] < 25
        markers[lattice] = np.cumsum(inside).reshape(inside.shape) * inside
        write(folder / "in.n5", "markers", markers, (65, 130, 130))
        storage.open_array(Location(str(folder / "in.n5"), "markers"), writable=True).update_attrs(
            {"maxId": int(inside.sum())}
        )
        name, more = "LiftedMulticutSegmentationWorkflow", {"lifted_prefix": "markers", "label_ignore_label": 0}
        more |= {"lifted_labels_path": folder / "in.n5", "lifted_labels_key": "markers", "n_scales": 1}
    return "workflows", name, lambda run: segmentation_arguments(run, LARGE, "boundaries") | more, configs


def timing(folder, case):
    module, name, arguments, configs = timed_case(case, folder)
    fixed = configs | {"global": configs["global"] | {"automatic": False}}
    ours = run_workflow("blockseg", name, folder / "ours", arguments(folder / "ours"), fixed)
    print(f"{case}, blockseg: {ours}", flush=True)
    print_stages(folder / "ours")
    run, limit = folder / "theirs", None if case == "mws" else PATIENCE * ours.seconds
    theirs = run_workflow(f"cluster_tools.{module}", name, run, arguments(run), configs, limit)
    print(f"{case}, cluster_tools: {theirs}; {theirs.seconds / ours.seconds:.1f} times as long")
    print("    its stages so far:", *sorted(path.stem for path in run.glob("tmp/*.log")))


if __name__ == "__main__":
    with scratch() as temporary:
        match sys.argv[1:]:
            case ["accuracy"]:
                accuracy(temporary)
            case ["time", "mws" | "lifted" | "clustering" | "two-pass" | "agglomerate" | "slices" as chosen]:
                timing(temporary, chosen)
            case _:
                sys.exit(__doc__)
