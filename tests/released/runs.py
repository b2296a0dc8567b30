"""The calls that made the stored runs, each in a folder of its own. The tests repeat them there.

Each release imports this file too, so it uses only names that were public in the first.
"""

import json
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import z5py
import zarr
from click.testing import CliRunner

import blockseg
from blockseg.cli import main

ARCHIVE = Path(__file__).absolute().with_name("fda0856.tar.xz")
ARCHIVE_2 = ARCHIVE.with_name("format_2.tar.xz")
INPUTS = ("in.n5", "in.h5", "configs", "membranes.py")  # what the user brought
OFFSETS = [[-1, 0, 0], [0, -1, 0], [0, 0, -1], [-4, 0, 0], [0, -4, 0], [0, 0, -4]]
BLOCKS = 4  # of 16³ voxels
NEW_BETA = 0.9
LIFTED = {"lifted_edges": [[0, 2], [5, 63]], "lifted_costs": [-20.0, 4.0]}

SHOWN = ("status", "report", "view")
ALL_TOOLS = (*SHOWN, "doubts", "sweep")
TOOL_ARGUMENTS = {"status": "--json", "report": "", "doubts": "--top 1000", "sweep": "--beta 0.3 0.9"}


class Run(NamedTuple):
    call: Callable[..., object]  # takes `beta` and `overwrite`, where the tests change them
    results: tuple[str, ...] = ("out.n5/segments", "out.n5/segments_assignments")
    folder: str = "run"
    tools: tuple[str, ...] = ("status",)  # those that the release served it with
    takes_beta: bool = False


def command(line):
    """Return what the command prints, or raise its message."""
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    if result.exit_code:
        raise blockseg.BlocksegError(result.output)
    return result.stdout


def read(result):
    """Return a dataset, by a library other than blockseg, or the lines of a file."""
    path, _, key = result.partition("/")
    if not key:
        return np.array(Path(path).read_text().splitlines())
    if Path(path, "zarr.json").exists():
        return zarr.open_array(result, mode="r")[:]
    with (h5py if path.endswith(".h5") else z5py).File(path, "r") as file:
        return file[key][:]


def use(tool, folder):
    """Return the part of a tool's answer that has to stay the same."""
    answer = command(f"{tool} {folder} {TOOL_ARGUMENTS[tool]}")
    if tool == "status":
        stages = json.loads(answer)["stages"]
        return [[stage["name"], stage["state"], stage["done"], stage["total"]] for stage in stages]
    if tool == "doubts":
        return Path(folder, "doubts.csv").read_text().splitlines()
    if tool == "sweep":
        return [line.split() for line in answer.partition("\n\n")[0].splitlines()]
    return [line.partition(".")[0] for line in answer.splitlines() if line[:1].isupper() and "Report:" not in line]


def replace_the_map():
    boundaries = z5py.File("in.n5", "a")["boundaries"]
    boundaries[:] = boundaries[:][:, ::-1].copy()


def typed(flags="", source="in.n5/boundaries", output="out.n5/segments"):
    def call(beta=None, overwrite=False):
        command(call.line + f" --beta {beta}" * bool(beta) + " --overwrite" * overwrite)

    call.line = f"run {source} {output} --block-shape 16,16,16 --max-jobs 1 {flags}"
    return call


def at(**places):
    """at(input="in.n5/raw") gives input_path and input_key."""
    return {
        f"{prefix}_{part}": value
        for prefix, place in places.items()
        for part, value in zip(("path", "key"), place.split("/", 1), strict=True)
    }


def task(kind, beta=None, settings=None, **arguments):
    overrides = {"global": {"block_shape": [16, 16, 16]} | (settings or {})}
    overrides |= {"probs_to_costs": {"beta": beta}} if beta else {}
    return kind(**{"tmp_folder": "run", "max_jobs": 2, "config_dir": "", "overrides": overrides} | arguments)


def scripted(kind, **arguments):
    return lambda **changes: blockseg.run(task(kind, **arguments | changes), progress=False)


SEGMENTING = at(input="in.n5/boundaries", ws="out.n5/fragments", output="out.n5/segments")
SEGMENTING |= {"problem_path": "problem.n5", "node_labels_key": "segments_assignments"}
AFFINITIES = "--invert --offsets '" + ";".join(",".join(map(str, offset)) for offset in OFFSETS) + "'"
BESIDE = "out_segments_run"


def trained_by_command(**changes):
    command("train in.n5/boundaries in.n5/cells model.npz --block-shape 16,16,16 --max-jobs 1 --config-dir configs")
    typed("--model model.npz")(**changes)


def trained_by_script(**changes):
    volumes = {"input_dict": {"a": ("in.n5", "boundaries")}, "groundtruth_dict": {"a": ("in.n5", "cells")}}
    scripted(
        blockseg.LearningWorkflow, **volumes, output_path="model.npz", tmp_folder="training", config_dir="configs"
    )()
    costs = {"rf_path": "model.npz", "node_label_dict": {"ignore": ("in.n5", "spot")}}
    scripted(blockseg.MulticutSegmentationWorkflow, **SEGMENTING, **costs)(**changes)


def in_parts():
    """The workflows that a segmentation is made of."""
    boundaries, fragments, problem = "in.n5/boundaries", "out.n5/fragments", "problem.n5"
    steps = {
        blockseg.WatershedWorkflow: at(input=boundaries, output=fragments),
        blockseg.GraphWorkflow: at(input=fragments) | {"graph_path": "parts.n5", "output_key": "graph"},
        blockseg.EdgeFeaturesWorkflow: at(
            input=boundaries, labels=fragments, graph="parts.n5/graph", output="parts.n5/features"
        ),
        blockseg.EdgeCostsWorkflow: at(features="parts.n5/features", output="parts.n5/costs"),
        blockseg.ProblemWorkflow: at(input=boundaries, ws=fragments) | {"problem_path": problem},
        blockseg.MulticutWorkflow: at(assignment="out.n5/labels") | {"problem_path": problem, "n_scales": 0},
    }
    last = blockseg.DummyTask()
    for kind, arguments in steps.items():
        last = task(kind, **arguments, dependency=last)
    blockseg.run(last, progress=False)


def relabelled_in_place():
    segmentation = task(blockseg.MulticutSegmentationWorkflow, **SEGMENTING)
    places = at(input="out.n5/segments", assignment="out.n5/new_ids")
    scripted(blockseg.RelabelWorkflow, **places, dependency=segmentation)()


def filtered_in_place():
    scripted(blockseg.MulticutSegmentationWorkflow, **SEGMENTING, beta=0.8)()
    scripted(blockseg.SizeFilterWorkflow, **at(input="out.n5/segments", output="out.n5/segments"), size_threshold=200)()


def own_labels_relabelled_in_place():
    if not Path("out.n5").exists():
        z5py.File("out.n5", "a").create_dataset("labels", data=read("in.n5/cells") * 1000, chunks=(16, 16, 16))
    scripted(blockseg.RelabelWorkflow, **at(input="out.n5/labels", assignment="out.n5/new_ids"))()


def stored_problem(**changes):
    if not Path("problem.n5").exists():
        graph = {name: read(f"in.n5/graph/{name}") for name in ("edges", "costs", "positions")}
        blockseg.write_problem("problem.n5", **graph, **LIFTED, block_shape=(2, 4, 4))
    problem = {"problem_path": "problem.n5", "n_scales": 1, "settings": {"block_shape": [2, 4, 4]}} | changes
    scripted(blockseg.MulticutWorkflow, **problem, **at(assignment="out.n5/labels"))()
    scripted(blockseg.LiftedMulticutWorkflow, **problem, **at(assignment="out.n5/lifted"), tmp_folder="lifted_run")()


def edited(**changes):
    is_new = not Path(BESIDE).exists()
    typed()(**changes)
    for edit in ("merge 2,2,2 13,29,29", "merge 2,29,2 13,2,29", "undo") if is_new else ():
        command(f"edit {BESIDE} {edit}")


def own_stage():
    subprocess.run([sys.executable, "membranes.py"], check=True)


def multicut(call, **more):
    return Run(call, **{"folder": BESIDE, "tools": ALL_TOOLS, "takes_beta": True} | more)


FINISHED = {
    "multicut": multicut(typed()),
    "masked": multicut(
        scripted(blockseg.MulticutSegmentationWorkflow, **SEGMENTING, **at(mask="in.n5/mask"), n_scales=1), folder="run"
    ),
    "given_fragments": multicut(typed("--fragments in.n5/pieces")),
    "region": multicut(typed("--roi :,0:16,:")),
    "hdf5": multicut(
        typed(source="in.h5/boundaries", output="out.h5/segments"),
        results=("out.h5/segments", "out.h5/segments_assignments"),
    ),
    "pyramid": multicut(typed("--pyramid", output="out.zarr/segments"), results=("out.zarr/segments/s0",)),
    "cleaned": multicut(typed("--clean")),
    "reviewed": multicut(typed()),  # has been through `sweep` and `doubts`
    "configured": multicut(typed("--config-dir configs")),  # by the files of `blockseg config`
    "trained_by_command": multicut(trained_by_command),
    "trained_by_script": multicut(trained_by_script, folder="run"),
    "two_pass": multicut(
        scripted(blockseg.MulticutSegmentationWorkflow, **SEGMENTING, two_pass_ws=True, agglomerate_ws=True),
        folder="run",
    ),
    "lifted": multicut(typed("--method lifted --markers in.n5/nuclei"), tools=SHOWN),
    "lifted_by_script": multicut(
        scripted(
            blockseg.LiftedMulticutSegmentationWorkflow,
            **SEGMENTING,
            **at(lifted_labels="in.n5/nuclei"),
            label_ignore_label=0,
            lifted_prefix="nuclei",
            n_scales=1,
        ),
        folder="run",
        tools=SHOWN,
    ),
    "agglomerative": Run(typed("--method agglomerative --threshold 0.3"), folder=BESIDE, tools=SHOWN),
    "agglomerative_by_script": Run(
        scripted(blockseg.AgglomerativeClusteringWorkflow, **SEGMENTING, threshold=0.3), tools=SHOWN
    ),
    "mws": Run(typed(f"--method mws {AFFINITIES}", "in.n5/affinities"), ("out.n5/segments",), BESIDE, SHOWN),
    "mws_by_script": Run(
        scripted(
            blockseg.MwsWorkflow,
            **at(input="in.n5/affinities", output="out.n5/segments"),
            settings={"offsets": OFFSETS, "invert_inputs": True},
            stitch_via_mc=False,
        ),
        ("out.n5/segments",),
        tools=SHOWN,
    ),
    "slice_agglomeration": Run(
        scripted(
            blockseg.WatershedWorkflow,
            **at(input="in.n5/boundaries", output="out.n5/fragments"),
            slice_agglomeration=True,
        ),
        ("out.n5/fragments",),
        tools=SHOWN,
    ),
    "parts": Run(in_parts, ("out.n5/fragments", "out.n5/labels"), tools=SHOWN),
    "stored_problem": Run(stored_problem, ("out.n5/labels", "out.n5/lifted"), tools=("status", "report")),
    "components": Run(
        scripted(
            blockseg.ConnectedComponentsWorkflow,
            **at(input="in.n5/boundaries", output="out.n5/components"),
            assignment_key="pieces",
            threshold=0.2,
            threshold_mode="less",
        ),
        ("out.n5/components", "out.n5/pieces"),
    ),
    "relabelled": Run(relabelled_in_place, ("out.n5/segments", "out.n5/new_ids")),
    "filtered": Run(filtered_in_place),
    "own_labels_relabelled": Run(own_labels_relabelled_in_place, ("out.n5/labels", "out.n5/new_ids")),
    "size_filter": Run(
        scripted(blockseg.SizeFilterWorkflow, **at(input="in.n5/pieces", output="out.n5/large"), size_threshold=200),
        ("out.n5/large",),
    ),
    "write": Run(
        scripted(
            blockseg.Write,
            **at(input="in.n5/cells", output="out.n5/named", assignment="in.n5/names"),
            identifier="names",
        ),
        ("out.n5/named",),
    ),
    "node_labels": Run(
        scripted(blockseg.NodeLabelWorkflow, **at(ws="in.n5/pieces", input="in.n5/cells", output="out.n5/labels")),
        ("out.n5/labels",),
    ),
    "morphology": Run(
        scripted(
            blockseg.MorphologyWorkflow,
            **at(input="in.n5/cells", output="out.n5/table"),
            csv_path="cells.csv",
            settings={"voxel_size": [40, 4, 4]},
        ),
        ("out.n5/table", "cells.csv"),
    ),
    "evaluation": Run(
        scripted(blockseg.EvaluationWorkflow, **at(seg="in.n5/pieces", gt="in.n5/cells"), output_path="scores.json"),
        ("scores.json",),
    ),
    "conversion": Run(
        lambda: command(
            "convert in.h5/boundaries out.zarr/raw --block-shape 16,16,16 --voxel-size 40,4,4 --max-jobs 1"
        ),
        ("out.zarr/raw",),
        "out_raw_run",
    ),
    "conversion_by_script": Run(
        scripted(blockseg.ConversionWorkflow, **at(input="in.n5/cells", output="out.h5/cells"), dtype="uint16"),
        ("out.h5/cells",),
    ),
    "downscaling": Run(
        scripted(
            blockseg.DownscalingWorkflow,
            **at(input="in.n5/boundaries"),
            output_path="out.n5",
            output_key_prefix="raw",
            metadata_format="paintera",
            scale_factors=[[1, 2, 2], 2],
        ),
        ("out.n5/raw/s0", "out.n5/raw/s1", "out.n5/raw/s2"),
    ),
    "own_stage": Run(own_stage, ("out.n5/membranes",)),
}
# Driver and job were killed as the job began to write the third block of this stage.
STOPPED_IN = {"stopped_in_watershed": "watershed", "stopped_in_write": "write_multicut"}
RUNS_1 = FINISHED | {name: Run(typed(), folder=BESIDE, tools=SHOWN) for name in STOPPED_IN}
RUNS_2 = {
    "scales_2": FINISHED["masked"]._replace(tools=("status", "doubts")),
    "edited_2": Run(edited, folder=BESIDE),
    "sharded_2": Run(typed("--sharded", output="out.zarr/segments"), ("out.zarr/segments",), BESIDE),
    "trained_2": multicut(trained_by_command, tools=()),
    "stored_problem_2": FINISHED["stored_problem"]._replace(tools=()),
    "components_2": FINISHED["components"],
}
RUNS = RUNS_1 | RUNS_2
