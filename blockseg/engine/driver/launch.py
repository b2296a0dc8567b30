"""Has some units of a stage done by jobs."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from blockseg.engine.block_stage import BlockStage
from blockseg.engine.config.files import config_path
from blockseg.engine.config.model import WAITING_KEYS, Config
from blockseg.engine.config.resources import Resources
from blockseg.engine.data.record import Record
from blockseg.engine.jobs.compiling import is_compiled
from blockseg.engine.jobs.dealing import Work
from blockseg.engine.jobs.inline import work_inline
from blockseg.engine.jobs.supervisor import Supervisor
from blockseg.engine.stage import Stage
from blockseg.engine.values import OnlyHere, encode
from blockseg.targets import find_target
from blockseg.targets.local import Inline, Local, warm_up
from blockseg.version import __version__


def launch(stage: Stage, record: Record, units: np.ndarray, wrapped: Stage | None = None) -> dict[int, Any]:
    """Return the result of each unit. The jobs run `wrapped` if given, with the stage's name and resources."""
    context, resources, value = stage.context, stage.resources(), for_jobs(wrapped or stage)
    common = set(Config.model_fields)  # the resources, and what may be secret
    configs = {file: config.model_dump(mode="json", exclude=common) for file, config in context.loaded.items()}
    spec = {"version": __version__, "label": stage.label, "tmp_folder": str(context.folder.path), "stage": value}
    spec["kernels"] = [] if find_target(context.target).shares_host else list(stage.kernels)
    spec["keeps_memory"] = isinstance(stage, BlockStage) and stage.keeps_memory()
    record.hand_to_jobs()
    spec["context"] = {"config_dir": context.config_dir, "suffix": context.suffix, "pinned": configs}
    spec["context"] |= {"findings": context.findings} if context.findings else {}
    if isinstance(stage, BlockStage):  # else one job may get all the slivers at the edge of the volume
        halvings = np.log2(stage.grid.block_voxels / stage.grid.voxels(units)).round()
        units = units[np.argsort(halvings, kind="stable")]
    work = Work(
        label=stage.label,
        key=record.key,
        folder=record.jobs,
        unit_name=stage.unit_name,
        units=units,
        max_jobs=context.max_jobs,
        spec=spec,
        resources=resources,
        config_files=config_files(stage, resources),
        waits=context.shared.model_dump(include=set(WAITING_KEYS)),
        preloadable=list(resources.interpreter) == [sys.executable],
        isolated='"found_at": ' in json.dumps(value),  # a user's own module may be edited between runs
    )
    if value is None:
        return work_inline(work, wrapped or stage)
    return Supervisor(work, find_target(context.target), context.folder).run()


def prepare_workers(stages: Sequence[Stage]) -> None:
    """Let the local workers start while the driver reads the input, and load numba while it ends the first stage."""
    first, kernels = stages[0], next((stage.kernels for stage in stages if stage.kernels), ())
    if kernels and isinstance(first, BlockStage) and first.context.target.lower() == Local.name:
        own = (type(stage).__module__ for stage in stages[:2])
        now = ["blockseg.engine.jobs.job", *(module for module in own if module.startswith("blockseg."))]
        count, env = min(first.context.max_jobs, len(first.units())), first.resources().request.env
        now += [f"blockseg.kernels.{each}" for each in first.kernels if is_compiled(each)]
        warm_up(count, env, now, [f"blockseg.kernels.{each}" for each in kernels])


def for_jobs(stage: Stage) -> Any:
    """Return the stage as its job file holds it, or None if it is to run in this process."""
    target = stage.context.target.lower()
    try:
        return None if target == Inline.name else encode(stage)
    except OnlyHere:
        if target != Local.name:
            raise
        return None


def config_files(stage: Stage, resources: Resources) -> dict[str, str]:
    return {key: str(config_path(stage.context.config_dir, file)) for key, file in resources.files.items()}
