"""`report.html`: one page, with nothing to fetch, that shows whether a run is any good and what to change."""

import json
import time
import warnings
from importlib import metadata, resources
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import numpy as np

from blockseg.errors import BlocksegWarning
from blockseg.stages.lower_bound import LowerBound
from blockseg.stages.maps import MapStage
from blockseg.stages.solving import SolveGlobal
from blockseg.stages.watershed import WriteFragments
from blockseg.storage import Location
from blockseg.storage.files import read_json, replacing
from blockseg.storage.problem import Problem
from blockseg.tools import report_flags as flags
from blockseg.tools.finished_run import FinishedRun, finished_run
from blockseg.tools.report_graph import describe_sizes, edge_probabilities, sample_shards, segment_sizes
from blockseg.tools.report_slices import cuts_by_plane, pictures, read_cut_out

_JOBS_PER_STAGE = 24
_LIBRARIES = ("numpy", "numba", "scipy", "bioimage-cpp", "luigi")


class Report(NamedTuple):
    path: Path
    flags: list[flags.Flag]


def write_report(tmp_folder: str | Path, *, raw: Location | None = None, output: Location | None = None) -> Report:
    """Write the page into the run folder. `output` picks one of several segmentations that were made there."""
    run = finished_run(tmp_folder, output)
    content, path = describe(run, raw), run.folder.path / "report.html"
    with replacing(path) as file:
        file.write(_page(content).encode())
    return Report(path, content["flags"])


def leave_report(tmp_folder: str | Path, output: Location | None = None) -> Report | None:
    """Write the page for a run that has just finished, which stays a success whatever happens here."""
    try:
        return write_report(tmp_folder, output=output)
    except Exception as error:
        message = f"The result is complete, but its report could not be written ({type(error).__name__}: {error})."
        warnings.warn(message, BlocksegWarning, stacklevel=1)
        return None


def describe(run: FinishedRun, raw: Location | None = None) -> dict[str, Any]:
    """Return all that the page shows."""
    problem, stage = _sound_problem(run), run.map_stage
    grid, blocks = (problem.level(0).grid, problem.level(0).blocks) if problem else (stage.grid, stage.block_ids)
    cut_out, sizes, edges = read_cut_out(run, grid, blocks, raw), None, None
    if problem:
        shards = sample_shards(problem.level(0))
        sizes, edges = segment_sizes(problem, shards), edge_probabilities(run, problem, shards)
    elif (labels := cut_out.layers.get("segments")) is not None and labels.any():
        segments, voxels = np.unique(labels[labels != 0], return_counts=True)
        sizes = describe_sizes(segments, voxels, "the cut-out" if labels.shape != grid.shape else "")
    cuts, stages = cuts_by_plane(cut_out), _timeline(run)
    solved = run.summary(SolveGlobal) if run.problem else {}
    found = [*flags.unfinished(run, stages), *flags.giant_segment(run, sizes), *flags.block_seams(run, cuts)]
    places = {"map": run.map, "mask": run.mask, "raw": raw, "fragments": run.fragments, "segments": run.output}
    return {
        "title": str(run.output or run.folder.path),
        "finished": time.strftime("%Y-%m-%d %H:%M", time.localtime(run.steps[-1].receipt["finished"])),
        "shape": grid.shape,
        "block_shape": grid.block_shape,
        "segments": solved.get("segments", run.summary(WriteFragments).get("fragments") if run.output else None),
        "scales": solved.get("sizes", []),
        "energy": run.summary(LowerBound),
        "flags": [*found, *flags.cut_short(run), *flags.wasteful_requests(run, stages)],
        "cut_out": {
            "box": [[side.start, side.stop] for side in cut_out.box],
            "faces": [cut_out.faces(axis) for axis in range(3)],
            "voxel_size": (stage.source.voxel_size if "boundaries" in cut_out.layers else None) or (1, 1, 1),
            "planes": pictures(cut_out),
            "unreadable": cut_out.unreadable,
        },
        "sizes": sizes,
        "edges": edges,
        "cuts": cuts,
        "stages": stages,
        "places": {name: str(place) for name, place in (places | {"run folder": run.folder.path}).items() if place},
        "configs": {f"{file}.config": _without_secrets(values) for file, values in run.configs.items()},
        "versions": {"blockseg": ", ".join(sorted({step.receipt["version"] for step in run.steps}))}
        | {name: metadata.version(name) for name in _LIBRARIES},
    }


def _sound_problem(run: FinishedRun) -> Problem | None:
    """Return the problem if it has nodes, and its graph and solution still belong together. The map may be gone."""
    sound = all(step.is_current or isinstance(step.stage, MapStage) for step in run.steps[:-1])
    sound &= bool(run.output) or run.steps[-1].is_current
    return run.problem if sound and run.problem and len(run.problem.level(0).blocks) else None


def _timeline(run: FinishedRun) -> list[dict[str, Any]]:
    """Return a row for each stage of this run that had jobs, and for any that stopped after them."""
    keys = {step.receipt["key"] + suffix for step in run.steps for suffix in ("", "_copy")}
    ended = max(step.receipt["finished"] for step in run.steps)
    goes_on = not run.output or bool(run.outdated)
    rows = []
    for entry in (read_json(run.folder.status) or {}).get("stages", []):
        if entry["key"] in keys or (goes_on and entry["state"] != "done" and entry["started"] >= ended):
            jobs = [job for job in entry["jobs"] if "ended" in job]
            shown = jobs[:: max(1, -(-len(jobs) // _JOBS_PER_STAGE))]
            row = {key: entry[key] for key in ("key", "name", "state", "target", "seconds", "mem_limit", "time_limit")}
            row |= {
                "n_jobs": len(entry["jobs"]),
                "jobs": [[job["started"] - entry["started"], job["ended"] - entry["started"]] for job in shown],
                "sampled": len(shown) < len(jobs),
                "retried": any("failures" in job for job in entry["jobs"]),
                "peak_memory": max((job["peak_memory"] for job in jobs), default=0),
                "longest": max((job["ended"] - job["started"] for job in jobs), default=0),
            }
            rows.append(row)
    return rows


def _without_secrets(config: dict[str, Any]) -> dict[str, Any]:
    """Reports are passed around, and the jobs' environment may hold credentials."""
    return config | ({"env": dict.fromkeys(config["env"], "(hidden)")} if config.get("env") else {})


def _page(content: dict[str, Any]) -> str:
    folder = resources.files("blockseg.tools") / "report_page"
    page, style, script = ((folder / name).read_text("utf-8") for name in ("page.html", "style.css", "draw.js"))
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")  # no text can end the script element
    return Template(page).substitute(style=style, script=script, data=data)
