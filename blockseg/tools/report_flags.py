"""What looks wrong in a run, in plain words, with the setting to change."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from blockseg.engine.progress import duration
from blockseg.stages.clustering import ClusteringCosts
from blockseg.stages.mutex_watershed import MwsBlocks
from blockseg.stages.solving import SolveGlobal
from blockseg.tools.finished_run import FinishedRun

_GIANT_SHARE, _GIANT_LEAD = 0.5, 3  # of the voxels, and times the next segment
_SEAM_FACTOR, _SEAM_EXCESS = 2, 0.05
_SPARE_MEMORY_FACTOR, _SPARE_GIGABYTES = 4, 4
_SPARE_TIME_FACTOR, _SPARE_MINUTES = 10, 120


class Flag(NamedTuple):
    title: str
    finding: str
    advice: str


def giant_segment(run: FinishedRun, sizes: dict[str, Any] | None) -> Iterator[Flag]:
    if not sizes:
        return
    first, *others = sizes["largest"]
    if first["share"] < _GIANT_SHARE or (others and first["share"] < _GIANT_LEAD * others[0]["share"]):
        return
    if clustering := run.last(ClusteringCosts):
        change = f"Lower threshold (--threshold) from {clustering.threshold:g}."
    elif run.last(MwsBlocks):
        change = 'Check "offsets" and "invert_inputs" in global.config.'
    else:
        change = 'Raise "beta" in probs_to_costs.config (--beta); `blockseg sweep` compares values.'
    yield Flag(
        "One giant segment",
        f"Segment {first['id']} holds {first['share']:.0%} of the {'sampled ' * bool(sizes['sample'])}voxels. "
        "Unless it is background or a cell body, it joins many objects.",
        f"{change} If the boundaries below are not bright, the map is read upside down (--invert). "
        "Background is best left out with a mask (--mask).",
    )


def block_seams(run: FinishedRun, axes: list[dict[str, Any]]) -> Iterator[Flag]:
    seams = [axis for axis in axes if axis["on_faces"] > _SEAM_FACTOR * axis["elsewhere"] + _SEAM_EXCESS]
    if not seams:
        return
    if not run.last(MwsBlocks):
        change = (
            'Lower "beta" in probs_to_costs.config (--beta), so that the pieces join again, '
            'or give the watershed a larger "halo" in watershed.config.'
        )
    elif run.last(SolveGlobal):
        change = "Give the workflow a larger halo."
    else:
        change = "Set stitch_via_mc=True, so that the blocks are joined."
    shares = "; ".join(
        f"along {axis['axis']}, {axis['on_faces']:.0%} against {axis['elsewhere']:.1%}" for axis in seams
    )
    yield Flag("Block seams", f"Objects are cut more often on block faces than on other planes: {shares}.", change)


def cut_short(run: FinishedRun) -> Iterator[Flag]:
    for step in run.steps:
        if (seconds := step.receipt["summary"].get("cut_short_at")) is not None:
            yield Flag(
                "A solve was cut short",
                f"{step.stage.label} stopped at its limit of {seconds:g} s. The result is valid but could be better.",
                f'Raise "time_limit_solver" or "time_limit" in {step.stage.config.file}.config and run again.',
            )


def wasteful_requests(run: FinishedRun, stages: list[dict[str, Any]]) -> Iterator[Flag]:
    """`stages` are the rows of the timeline. Those with retries are left out: their jobs did only part of the work."""
    own = {step.receipt["key"]: step.stage for step in run.steps}
    findings: list[str] = []
    enough: dict[tuple[str, str], int] = {}
    for row in stages:
        if row["key"] not in own or row["retried"] or not row["peak_memory"]:
            continue
        gigabytes, minutes, needs = row["peak_memory"], row["longest"] / 60, {}
        if row["mem_limit"] >= max(_SPARE_MEMORY_FACTOR * gigabytes, gigabytes + _SPARE_GIGABYTES):
            findings.append(f"{row['name']} used {gigabytes:.2f} of {row['mem_limit']:g} GB")
            needs["mem_limit"] = math.ceil(2 * gigabytes)
        if row["target"] != "local" and row["time_limit"] >= max(_SPARE_TIME_FACTOR * minutes, _SPARE_MINUTES):
            findings.append(f"{row['name']} took {duration(row['longest'])} of {row['time_limit']:g} min")
            needs["time_limit"] = max(10, math.ceil(3 * minutes))
        for key, value in needs.items():
            place = key, own[row["key"]].job_resources().files[key]
            enough[place] = max(value, enough.get(place, 0))
    if findings:
        changes = ", ".join(f'"{key}": {value} in {file}.config' for (key, file), value in enough.items())
        yield Flag(
            "Wasteful requests",
            f"Jobs asked for far more than they used, so they wait longer to start: {'; '.join(findings)}.",
            f"For these stages and data like this, set {changes}. A job that runs out is retried with more.",
        )


def unfinished(run: FinishedRun, stages: list[dict[str, Any]]) -> Iterator[Flag]:
    advice = "Run the same command again; finished work is kept."
    if stopped := [f"{row['name']} ({row['state']})" for row in stages if row["state"] != "done"]:
        finding = f"It got as far as {', '.join(stopped)}."
        yield Flag("The run has not finished", finding, f"`blockseg status` says more. {advice}")
    elif not run.output and not run.problem:
        yield Flag("The run has not finished", f"Its last stage was {run.steps[-1].stage.label}.", advice)
    if run.outdated:
        finding = f"What {', '.join(run.outdated)} read or wrote has changed or gone since."
        yield Flag("The result is out of date", finding, advice)
