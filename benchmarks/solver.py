"""The solver: `python benchmarks/solver.py [memory] [hierarchy] [greedy:N] [tiles:N[:SCALES]] [limits] [fragments]`.

To measure version 0.1, put it on PYTHONPATH and set WHOLE_GRAPH=1, since it takes no pieces.

The tiled graphs come from `tile_graph.py`, which lies beside the data folder.
"""

import itertools
import json
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from bioimage_cpp.graph import UndirectedGraph, multicut
from common import data, measure, print_stages, run_workflow, scratch, segmentation_arguments

import blockseg
from blockseg import storage
from blockseg.storage import Location

_NIFTY = """
import sys, time, numpy as np, nifty.graph, nifty.graph.opt.multicut as mc
problem = np.load(sys.argv[1])
started = time.perf_counter()
graph = nifty.graph.undirectedGraph(len(problem["centres"]))
graph.insertEdges(problem["edges"].astype("uint64"))
objective = mc.multicutObjective(graph, problem["costs"].astype("float64"))
labels = objective.kernighanLinFactory(warmStartGreedy=True).create(objective).optimize()
print(f"nifty Kernighan-Lin: energy {objective.evalNodeLabels(labels):,.0f}, {time.perf_counter() - started:.2f} s")
"""


def library(solver, edges, costs):
    started = time.perf_counter()
    graph = UndirectedGraph.from_edges(int(edges.max()) + 1, edges.astype("uint64"))
    labels = solver.optimize(multicut.MulticutObjective(graph, costs.astype("float64")))
    energy = costs[labels[edges[:, 0]] != labels[edges[:, 1]]].sum(dtype="float64")
    print(
        f"bioimage-cpp {type(solver).__name__}: energy {energy:,.0f}, {time.perf_counter() - started:.2f} s", flush=True
    )


def memory():
    problem = dict(np.load(data("medulla_520_graph.npz")))
    blockseg.solve_multicut([[0, 1]], [1.0])
    started = time.perf_counter()
    result = blockseg.solve_multicut(problem["edges"], problem["costs"])
    print(
        f"blockseg: energy {result.energy:,.0f}, bound {result.lower_bound:,.0f}, {time.perf_counter() - started:.2f} s"
    )
    for solver in (multicut.GreedyAdditiveMulticut(), multicut.KernighanLinMulticut()):
        library(solver, problem["edges"], problem["costs"])
    if python := os.environ.get("CLUSTER_TOOLS_PYTHON"):
        subprocess.run([python, "-c", _NIFTY, data("medulla_520_graph.npz")], check=True)


def report(title, folder, measured):
    receipts = (json.loads(path.read_text()) for path in folder.glob("tmp/receipts/*.json"))
    summaries = {receipt["stage"]: receipt["summary"] for receipt in receipts}
    energy, bound, gap = (summaries["lower_bound"][key] for key in ("energy", "lower_bound", "gap"))
    print(f"{title}: {measured}; energy {energy:,.0f}, bound {bound:,.0f}, gap {gap:.2%}")
    print("    by scale:", json.dumps(summaries["solve_global"]["sizes"]))
    files = [path.stat().st_size for path in (folder / "problem.n5").rglob("*") if path.is_file()]
    print(f"    problem: {sum(files) / 1e6:,.0f} MB in {len(files):,} files", flush=True)
    print_stages(folder)


def tiled_in_pieces(copies):
    """Return the edges, costs and centres of `tile_graph.py`, as generators that hold one copy at a time."""
    recipe, base = runpy.run_path(data("../tile_graph.py")), dict(np.load(data("medulla_520_graph.npz")))
    side, strides = recipe["SIDE"], len(base["centres"]) * copies ** np.array([2, 1, 0])
    places, noise = np.argwhere(np.ones((copies,) * 3)), np.random.default_rng(0)

    def linked(place):
        pairs = [base["edges"]]
        for axis in np.flatnonzero(place < copies - 1):
            twins = np.flatnonzero(base["touches"][:, axis, 1 - place[axis] % 2])
            pairs.append(np.column_stack([twins, twins + strides[axis]]))
        pairs = np.concatenate(pairs).astype("int64") + place @ strides
        costs = np.r_[base["costs"], np.full(len(pairs) - len(base["costs"]), recipe["TWIN_COST"])]
        return pairs, costs + noise.normal(0, recipe["NOISE"], len(costs))

    edges, costs = itertools.tee(map(linked, places))
    centres = (np.where(place % 2, side - 1 - base["centres"], base["centres"]) + side * place for place in places)
    return (each[0] for each in edges), (each[1] for each in costs), (each.astype("float32") for each in centres)


def store(path, copies, block_shape):
    """With no copies, it is the graph itself."""
    base = np.load(data("medulla_520_graph.npz"))
    graph = tiled_in_pieces(copies) if copies else (base["edges"], base["costs"], base["centres"])
    if os.environ.get("WHOLE_GRAPH"):
        graph = [np.concatenate(list(pieces)) for pieces in graph]
    blockseg.write_problem(path, *graph, block_shape=block_shape)


def through_workflow(title, copies, block_shape, n_scales):
    with scratch() as folder:
        path = folder / "problem.n5"
        storing = f"import solver; solver.store({str(path)!r}, {copies}, {block_shape})"
        print(f"{title}, write_problem: {measure([sys.executable, '-c', storing], cwd=Path(__file__).parent)}")
        arguments = {"problem_path": path, "assignment_path": folder / "out.n5", "assignment_key": "labels"}
        report(
            title, folder, run_workflow("blockseg", "MulticutWorkflow", folder, arguments | {"n_scales": n_scales}, {})
        )


def hierarchy():
    for n_scales in (1, 2):
        through_workflow(f"{n_scales} scales", 0, (130, 260, 260), n_scales)


def tiles(copies, n_scales=None):
    through_workflow(f"{copies} copies per axis", int(copies), (260, 520, 520), n_scales and int(n_scales))


def greedy(copies):
    problem = runpy.run_path(data("../tile_graph.py"))["tile"](int(copies))
    library(multicut.GreedyAdditiveMulticut(), problem["edges"], problem["costs"])


def limits():
    problem = runpy.run_path(data("../tile_graph.py"))["tile"](3)
    for name in ("auto", "kernighan-lin"):
        started = time.perf_counter()
        result = blockseg.solve_multicut(problem["edges"], problem["costs"], agglomerator=name, time_limit=8)
        seconds = time.perf_counter() - started
        print(f"{name}, limit 8 s: {seconds:.1f} s, energy {result.energy:,.0f}, cut short: {result.cut_short}")


def fragments():
    with scratch() as folder:
        array = storage.create_array(Location(f"{folder}/out.n5", "fragments"), (520,) * 3, "uint32", (65, 130, 130))
        for first in range(0, 520, 65):
            z, y, x = np.ogrid[first : first + 65, :520, :520]
            array[first : first + 65, :, :] = (1 + (z * 260 + y // 2) * 174 + x // 3).astype("uint32")
        arguments = segmentation_arguments(folder, data("medulla_520.n5"), "boundaries") | {"skip_ws": True}
        configs = {"global": {"block_shape": [130, 260, 260]}}
        measured = run_workflow("blockseg", "MulticutSegmentationWorkflow", folder, arguments, configs)
        report("fragments of 1 x 2 x 3 voxels", folder, measured)


if __name__ == "__main__":
    for case in sys.argv[1:] or [
        "memory",
        "hierarchy",
        "greedy:2",
        "tiles:2",
        "greedy:4",
        "tiles:4",
        "tiles:8",
        "limits",
        "fragments",
    ]:
        name, *arguments = case.split(":")
        globals()[name](*arguments)
