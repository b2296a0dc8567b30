"""`blockseg run` with no flags, beside the routes that hold medulla_520 in memory, and beside its input and output.

    python benchmarks/in_memory.py [ROUTE...]     of: bioimage_cpp, waterz (which needs `pip install waterz` and Boost)

Each route is a process with two threads. It reads and writes with blockseg's chunk code, which is the fastest here.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from blockseg import storage
from blockseg.storage import Location

CHUNKS = (65, 130, 130)


def slabs(work):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(work, ((slice(z, z + 65), slice(0, 520), slice(0, 520)) for z in range(0, 520, 65))))


def load(path, key):
    return np.concatenate(slabs(storage.open_array(Location(path, key)).__getitem__))


def save(path, key, labels):
    array = storage.create_array(Location(path, key), labels.shape, "uint64", CHUNKS)
    slabs(lambda box: array.__setitem__(box, labels[box].astype("uint64", copy=False)))


def bioimage_cpp(boundaries):
    """The usual distance-transform watershed, and the quickest of its multicut solvers."""
    from bioimage_cpp import distance, filters, graph, segmentation
    from scipy.ndimage import maximum_filter

    boundaries = boundaries / np.float32(255)
    depths = filters.gaussian_smoothing(distance.distance_transform(boundaries <= 0.3, number_of_threads=2), 1.0)
    seeds = segmentation.label((depths == maximum_filter(depths, 3)) & (boundaries <= 0.3))
    del depths
    fragments = segmentation.watershed(boundaries, seeds)
    del seeds
    regions = graph.region_adjacency_graph(fragments, number_of_threads=2)
    means, sizes = graph.features.edge_map_features(regions, fragments, boundaries, number_of_threads=2).T
    means = 0.998 * means + 0.001
    objective = graph.multicut.MulticutObjective(regions, np.log((1 - means) / means) * sizes / sizes.max())
    labels = graph.multicut.GreedyAdditiveMulticut().optimize(objective)
    return fragments, graph.project_node_labels_to_pixels(regions, fragments, labels, number_of_threads=2)


def waterz(boundaries):
    """Its own watershed and mean agglomeration. The fragments are those at the threshold 0."""
    import waterz

    walls = (np.maximum(boundaries, np.roll(boundaries, 1, axis)) for axis in range(3))
    affinities = np.stack([1 - wall / np.float32(255) for wall in walls])
    found = waterz.agglomerate(affinities, [0.0, 0.5])
    return next(found).copy(), next(found)


def floor(source, done, output):
    """Return the seconds that reading the map and writing a run's two volumes take."""
    volumes = {key: load(path, key) for path, key in done}
    started = time.perf_counter()
    load(source, "boundaries")
    for key, labels in volumes.items():
        save(output, key, labels)
    return time.perf_counter() - started


def compare(routes):
    from common import data, measure, print_stages, scratch

    command = [Path(sys.executable).with_name("blockseg"), "run"]
    with scratch() as folder:
        source = str(data("medulla_520.n5"))
        measure([*command, f"{data('gala_train.h5')}/boundaries", folder / "first.n5/segments"])  # compiles
        ours = measure([*command, f"{source}/boundaries", folder / "ours.n5/segments"])
        print(f"blockseg: {ours}; {ours.total_megabytes:.0f} MB in all processes", flush=True)
        (run,) = (path.parent for path in folder.glob("ours*/status.json"))
        print_stages(folder, run.name)
        done = (str(run / "fragments.n5"), "fragments"), (str(folder / "ours.n5"), "segments")
        print(f"reading the map and writing both volumes: {floor(source, done, str(folder / 'floor.n5')):.2f} s")
        for route in routes:
            theirs = measure([sys.executable, __file__, "--route", route, source, folder / f"{route}.n5"])
            times, memory = theirs.seconds / ours.seconds, theirs.driver_megabytes / ours.total_megabytes
            print(f"{route}: {theirs}; {times:.1f} times as long, in {memory:.1f} times the memory", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--route"]:
        name, source, output = sys.argv[2:]
        for key, labels in zip(("fragments", "segments"), globals()[name](load(source, "boundaries")), strict=True):
            save(output, key, labels)
    else:
        compare(sys.argv[1:] or ["bioimage_cpp"])
