"""`blockseg.plan`: what a workflow will need, found out before anything is queued."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from blockseg.engine.block_stage import BlockStage
from blockseg.engine.chain import position_of
from blockseg.engine.config.arguments import checked
from blockseg.engine.config.files import config_path
from blockseg.engine.config.model import GlobalConfig
from blockseg.engine.context import Context, Layout
from blockseg.engine.driver.outputs.arrays import Publish
from blockseg.engine.driver.preflight import block_fits, check_block_memory, check_free_disk, disk_needs
from blockseg.engine.jobs.progress import duration
from blockseg.engine.stage import Stage
from blockseg.engine.workflow import Workflow
from blockseg.errors import BlocksegWarning, ConfigError
from blockseg.stages.solve.subproblems import MAX_AUTOMATIC_SCALES
from blockseg.storage.blocks import Grid
from blockseg.storage.data import Rows
from blockseg.targets import find_target
from blockseg.targets.local import usable_cores
from blockseg.tools.plan.advice import recommend_block_shape
from blockseg.tools.plan.estimates import Estimate, Work, job_gigabytes

FORMAT = 1
_TIME_MARGIN = 2
_FILES_PER_STAGE, _FILES_PER_JOB = 9, 5  # receipts, journals and logs


@dataclass(frozen=True)
class StagePlan:
    """What one stage will need. None stands for not known."""

    name: str
    finished: bool
    jobs: int | None
    memory_gigabytes: float  # the peak of one job
    seconds: float | None  # without any wait in a queue
    disk_bytes: int | None
    files: int | None


@dataclass(frozen=True)
class Plan:
    """What `blockseg plan --json` prints. `print(plan)` gives the table."""

    stages: list[StagePlan]
    seconds: float  # the sums over the stages for which they are known
    disk_bytes: int
    files: int
    fragments: int | None
    edges: int | None
    block_shape: tuple[int, ...] | None
    n_scales: int | None
    recommended_block_shape: tuple[int, ...] | None
    recommended_n_scales: int | None
    configs: dict[str, dict[str, Any]]  # by file: the settings in force, with the recommended ones
    choices: list[str]  # what the sample suggests for the settings that are unset
    warnings: list[str]
    format: int = FORMAT

    def __str__(self) -> str:
        rows = [("stage", "jobs", "memory", "time", "disk"), *map(_row, self.stages)]
        rows.append(("total", "", "", duration(self.seconds), _size(self.disk_bytes)))
        width = max(len(row[0]) for row in rows)
        lines = [name.ljust(width) + "".join(cell.rjust(11) for cell in cells) for name, *cells in rows]
        facts = {
            "files": _about(self.files or None),
            "fragments": _about(self.fragments),
            "edges": _about(self.edges),
            "block shape": _choice(self.block_shape, self.recommended_block_shape),
            "scales": _choice(self.n_scales, self.recommended_n_scales),
        }
        lines += ["", *(f"{name:<13}{text}" for name, text in facts.items() if text)]
        lines += (f"{'' if place else 'settings':<13}{line}" for place, line in enumerate(self.choices))
        return "\n".join(lines).rstrip()


@checked
def plan(workflow: Workflow, *, rerun_from: str | None = None) -> Plan:
    """Check a workflow as `run` would, and estimate its needs by rehearsing it on a sample in a temporary folder.

    It raises what `run` would raise before its first job. Warnings are returned in the plan.

    Args:
        workflow: The workflow, as `run` would get it.
        rerun_from: The name of a stage to count even if it is finished, with all that come after it.
    """
    if not isinstance(workflow, Workflow):
        raise ConfigError(f"plan takes a workflow, such as MulticutSegmentationWorkflow(...), not {workflow!r}.")
    with warnings.catch_warnings(record=True) as caught, ExitStack() as stack:
        warnings.simplefilter("always", BlocksegWarning)
        chain = workflow.chain()
        chain.check()
        count = min(chain.count_finished(), position_of(rerun_from, chain.stages) if rerun_from else len(chain.stages))
        chain.check_ahead(chain.stages[count:])
        stack.enter_context(chain.foreseeing(chain.stages))
        estimate = Estimate(workflow, [stage for stage in chain.stages if not isinstance(stage, Publish)])
        for stage in estimate.block_stages:
            check_block_memory(stage)
        pairs = list(zip(estimate.stages, estimate.work, strict=True))
        plans = [_stage_plan(*pair, finished=pair[0] in chain.stages[:count]) for pair in pairs]
        check_free_disk(
            need
            for stage, work in pairs
            for data, size in zip(stage.outputs(), work.disk_bytes or (), strict=False)
            for need in disk_needs(stage, data, size)
        )
        configs = _configs_in_force(chain.context, estimate.stages)
        found = [
            message for pair in zip(estimate.stages, plans, strict=True) for message in _raise_limits(*pair, configs)
        ]
        blocks = estimate.block_stages
        recommended = recommend_block_shape(blocks) if blocks else None
    if failure := estimate.sample.failure or estimate.idle.failure:
        found.append(f"The rehearsal on a sample stopped, so later stages are not measured. {failure}")
    if recommended:
        configs["global"]["block_shape"] = list(recommended)
    summaries = [stage.summary() for stage in chain.stages[:count]]
    summaries += [found.summary for found in estimate.sample.stages[sum(each.finished for each in plans) :]]
    levels = estimate.levels(MAX_AUTOMATIC_SCALES)
    raised = [str(warning.message) for warning in caught if warning.category is BlocksegWarning]
    return Plan(
        stages=[each for each in plans if each.jobs != 0 or each.finished],
        seconds=sum(each.seconds or 0 for each in plans),
        disk_bytes=sum(each.disk_bytes or 0 for each in plans),
        files=sum(each.files or 0 for each in plans),
        fragments=None if estimate.fragments is None else round(estimate.fragments),
        edges=round(estimate.graph.edges) if estimate.graph else None,
        block_shape=blocks[0].grid.block_shape if blocks else None,
        n_scales=estimate.scales,
        recommended_block_shape=recommended,
        recommended_n_scales=len(levels) - 1 if levels else None,
        configs={file: values for file, values in configs.items() if values},
        choices=[line for summary in summaries for line in summary.get("choices", ())],
        warnings=list(dict.fromkeys([*raised, *found])),
    )


def _stage_plan(stage: Stage, work: Work, *, finished: bool) -> StagePlan:
    if work.units == 0 or finished:
        return StagePlan(stage.label, work.units != 0, 0, 0, 0, 0, 0)
    jobs, seconds, disk = min(stage.context.max_jobs, work.units or math.inf), None, None
    staged = [isinstance(data, Rows) and stage.working(data) != data.location for data in stage.outputs()]
    if work.cpu_seconds is not None:
        threads = jobs * stage.resources().request.threads_per_job
        threads = min(threads, usable_cores()) if _is_local(stage) else threads
        share = math.ceil(work.units / threads) / work.units if work.units else 1 / threads
        seconds = work.startup_seconds + work.cpu_seconds * (share + any(staged))  # one job copies into such a file
    if work.disk_bytes is not None:
        disk = round(sum(size * (1 + twice) for size, twice in zip(work.disk_bytes, staged, strict=True)))
    count, files = (int(jobs), _files(stage, work.units, int(jobs))) if work.units else (None, None)
    return StagePlan(stage.label, False, count, job_gigabytes(work, stage), seconds, disk, files)


def _files(stage: Stage, units: int, jobs: int) -> int:
    count = _FILES_PER_STAGE + _FILES_PER_JOB * jobs
    for data in stage.outputs():
        layout = stage.context.described.get(data.location)
        if isinstance(layout, Layout) and not stage.is_sharded:
            cells = Grid(layout.shape, layout.cell)
            lows, highs = cells.boxes(np.arange(len(cells)) if layout.region is None else layout.region)
            count += layout.n_channels * int(np.prod(-((lows - highs) // layout.chunks), axis=1).sum())
        else:
            count += units
    return count


def _is_local(stage: Stage) -> bool:
    return find_target(stage.context.target).shares_host


def _configs_in_force(context: Context, stages: Sequence[Stage]) -> dict[str, dict[str, Any]]:
    """Return the user's settings, without those that a workflow makes for some of its stages."""
    kinds = (type(config) for stage in stages for config in list(stage.context.loaded.values()))
    return {kind.file: context.load(kind).model_dump(mode="json", exclude_defaults=True) for kind in kinds}


def _raise_limits(stage: Stage, planned: StagePlan, configs: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Put the limits that this stage needs into `configs`, and yield a warning for each that it would pass."""
    request, file = stage.resources().request, (stage.config_classes or [GlobalConfig])[0].file
    minutes = 0 if _is_local(stage) else (planned.seconds or 0) / 60  # a local job is never stopped
    gigabytes = planned.memory_gigabytes
    place, wanted = config_path(stage.context.config_dir, file), {}
    if _TIME_MARGIN * minutes > request.time_limit:
        wanted["time_limit"] = float(math.ceil(_TIME_MARGIN * minutes))
    if minutes > request.time_limit:
        yield (
            f"{stage.label}: a job will take about {duration(60 * minutes)}, but has {request.time_limit:g} minutes. "
            f'Use more jobs, or set "time_limit": {wanted["time_limit"]:g} in {place}.'
        )
    has_smaller_blocks = isinstance(stage, BlockStage) and not block_fits(stage)  # the preflight has said so
    if planned.seconds and gigabytes > request.mem_limit and not has_smaller_blocks:
        wanted["mem_limit"] = math.ceil(10 * gigabytes) / 10
        yield (
            f"{stage.label}: a job will need up to {gigabytes:.2f} GB, but has {request.mem_limit:g}. "
            f'Set "mem_limit": {wanted["mem_limit"]:g} in {place}.'
        )
    configs[file] |= {key: max(value, configs[file].get(key, 0)) for key, value in wanted.items()}


def _row(stage: StagePlan) -> tuple[str, ...]:
    if stage.finished:
        return stage.name, "finished"
    time = "?" if stage.seconds is None else duration(stage.seconds)
    return stage.name, str(stage.jobs or "?"), f"{stage.memory_gigabytes:.2f} GB", time, _size(stage.disk_bytes)


def _about(count: int | None) -> str | None:
    return None if count is None else f"about {round(count, 2 - len(str(count))):,}"


def _size(size: int | None) -> str:
    if size is None:
        return "?"
    power = min(max(size.bit_length() - 1, 20) // 10, 4)
    return f"{size / 1024**power:,.1f} {'MGT'[power - 2]}B"


def _choice(used: Any, recommended: Any) -> str | None:
    used, recommended = (",".join(map(str, v)) if isinstance(v, tuple) else v for v in (used, recommended))
    if used is None:
        return None
    return f"{used}, as recommended" if used == recommended else f"{used}; recommended: {recommended}"
