"""Runs a workflow's real stages on a sample, with all that they write moved to a temporary folder."""

import itertools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from blockseg import storage
from blockseg.engine.chain import Chain
from blockseg.engine.config.model import CONFIG_FILES, Config
from blockseg.engine.data.run_folder import digest
from blockseg.engine.driver.manifest import merged
from blockseg.engine.stage import Repeat, Stage, Step, unrolled
from blockseg.engine.workflow import DummyTask, PathParameter, Workflow
from blockseg.errors import BlocksegError, BlocksegWarning
from blockseg.stages.fragments.survey import Unsettled
from blockseg.stages.maps import MapStage
from blockseg.storage import Location
from blockseg.storage.data import Rows
from blockseg.storage.files import read_json, write_json
from blockseg.storage.graph.shards import Graph
from blockseg.storage.tables.store import Store
from blockseg.tools.plan.samples import CutOuts, write_sample_problem

# No site's modules, queues or limits apply to a rehearsal, and a failure is not worth a retry.
_PLAIN_JOBS = {key: entry.default for key, entry in Config.model_fields.items()} | {"max_num_retries": 0}


@dataclass(frozen=True)
class Measured:
    stage: Stage
    seconds: float  # from its start to its receipt
    job_seconds: float
    gigabytes: float  # the peak of its job
    disk_bytes: list[int]  # per product
    units: int
    summary: dict[str, Any]


@dataclass
class Rehearsal:
    stages: list[Measured] = field(default_factory=list)  # the workflow's first ones, as far as they could run
    failure: str = ""

    @property
    def chosen(self) -> dict[str, Any]:
        return merged(found.summary.get("chosen", {}) for found in self.stages)


def rehearse(workflow: Workflow, folder: Path, sample: CutOuts | Graph, like: Rehearsal | None = None) -> Rehearsal:
    """Run the stages one by one, each as one process on this machine. What is to be chosen comes from `like`."""
    folder.mkdir()
    rehearsal = Rehearsal()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", BlocksegWarning)
        try:
            moved = _moved(
                workflow, folder, merged([like.chosen if like else {}, _overrides(workflow, folder, sample)])
            )
            if isinstance(sample, Graph):
                write_sample_problem(sample, Path(moved.problem_path))
            chain = moved.chain()
            for step in itertools.takewhile(lambda step: _is_harmless(step, folder), chain.steps):
                Chain(chain.context, [step]).run()
                rehearsal.stages += map(_measured, _as_run(step))
        except BlocksegError as error:
            if isinstance(error, Unsettled) and not like and getattr(sample, "scale", 0) < 2:  # it saw most of the map
                raise
            rehearsal.failure = str(error).partition("\nLog: ")[0]
    return rehearsal


def _overrides(workflow: Workflow, folder: Path, sample: CutOuts | Graph) -> dict[str, Any]:
    overrides = {file: dict(workflow.overrides.get(file, {})) | _PLAIN_JOBS for file in CONFIG_FILES}
    is_automatic = overrides["global"]["automatic"] = workflow.chain().context.is_automatic
    if isinstance(sample, CutOuts):
        write_json(folder / "blocks.json", sample.ids)
        overrides["global"] |= {"block_shape": sample.grid.block_shape, "block_list_path": str(folder / "blocks.json")}
        overrides["global"] |= {"roi_begin": None, "roi_end": None}
        for file in (file for file, kind in CONFIG_FILES.items() if "chunks" in kind.model_fields):
            overrides[file]["chunks"] = None
        for stage in [stage for stage in workflow.stages if isinstance(stage, MapStage)][: not is_automatic]:
            # The map has passed its checks as a whole. A small cut-out may well look inverted or faint.
            stated = bool(stage.context.shared.invert_inputs)
            overrides["global"] |= {"invert_inputs": stated}
            if storage.exists(stage.map.location) or not stage.context.folder.holds(stage.map.location):
                overrides["global"] |= {"value_range": stage.reader().value_range}
    return overrides


def _moved(workflow: Workflow, folder: Path, overrides: Mapping[str, Any]) -> Any:
    """Return the same workflow on the same inputs, but with its outputs and run folder in `folder`."""
    given: set[Location] = set()
    written: set[Location] = set()
    for stage in workflow.stages:
        given |= {data.location for data in stage.inputs() if isinstance(data, Rows)} - written
        written |= {data.location for data in stage.outputs()}
    arguments, suffix = dict(workflow.param_kwargs), workflow.stages[0].context.shared.own_suffix
    for name, parameter in workflow.get_params():
        value, key_name = arguments[name], f"{name.removesuffix('_path')}_key"
        if isinstance(value, Workflow) and name != "dependency":
            arguments[name] = _moved(value, folder, overrides)
        elif isinstance(parameter, PathParameter) and value in {location.path for location in written}:
            place = Location(value, arguments.get(key_name, ""))
            if place not in given:
                # A file with one writer would be filled to the whole volume's size.
                is_file = storage.has_one_writer(place)
                arguments[name] = str(folder / f"{digest(value)[:8]}{suffix if is_file else place.suffix}")
                if is_file and key_name in arguments:
                    arguments[key_name] = place.key or "volume"
    common = {
        "tmp_folder": str(folder / "run"),
        "target": "local",
        "max_jobs": 1,
        "overrides": overrides,
        "dependency": DummyTask(),
    }
    jobs = {name: None for name in arguments if name.startswith("max_jobs_") and name != "max_jobs_slice_agglomeration"}
    return type(workflow)(**arguments | common | jobs)


def _is_harmless(step: Step, folder: Path) -> bool:
    """Say whether it neither writes outside the folder nor reads a whole stored graph."""
    stages = list(unrolled([step]))
    places = [data for stage in stages for data in stage.outputs()]
    places += [data for stage in stages for data in stage.inputs() if isinstance(data, Store)]
    return all(Path(data.location.path).is_relative_to(folder) for data in places)


def _as_run(step: Step) -> Iterator[Stage]:
    """Yield all the stages that the step could have had, the last of them as it did run."""
    *before, last = unrolled([step])
    yield from before
    if isinstance(step, Repeat):
        firsts = (step.round(number)[0] for number in range(step.most))
        last = step.then(sum(stage.context.folder.receipt(stage.key).exists() for stage in firsts))
    yield last


def _measured(stage: Stage) -> Measured:
    folder = stage.context.folder
    receipt, status = read_json(folder.receipt(stage.key)), read_json(folder.status) or {"stages": []}
    if not receipt:
        return Measured(stage, 0, 0, 0, [0], 0, {})
    jobs = [job for entry in status["stages"] if entry["key"] == stage.key for job in entry["jobs"]]
    return Measured(
        stage,
        receipt["finished"] - receipt["started"],
        sum(job["ended"] - job["started"] for job in jobs),
        max((job["peak_memory"] for job in jobs), default=0),
        [_bytes_in(data.path) for data in stage.outputs()],
        receipt["units"],
        receipt["summary"],
    )


def _bytes_in(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
