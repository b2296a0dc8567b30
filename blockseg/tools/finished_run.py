"""The latest segmentation in a run folder, rebuilt from its receipts.

A folder also keeps receipts of earlier settings and of other workflows. Those that belong together are found by
following each stage's inputs back to the stage that wrote them.
"""

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from blockseg.engine.run_folder import FORMAT, RunFolder
from blockseg.engine.stage import Stage
from blockseg.errors import BlocksegError, DataError
from blockseg.stages.costs import Costs
from blockseg.stages.extraction import ExtractFeatures
from blockseg.stages.lower_bound import LowerBound
from blockseg.stages.maps import MapStage
from blockseg.stages.method_configs import SliceAgglomerationConfig
from blockseg.stages.mutex_watershed import MwsBlocks
from blockseg.stages.solving import ProblemStage, SolveGlobal
from blockseg.stages.watershed import WriteFragments
from blockseg.stages.write import WriteAssignments, WriteSegmentation
from blockseg.storage import Location
from blockseg.storage.files import require_format
from blockseg.storage.problem import Problem
from blockseg.storage.store import Store

S = TypeVar("S", bound=Stage)

_SEGMENTING = (MapStage, WriteFragments, Costs, ProblemStage)


@dataclass(frozen=True, eq=False)
class FinishedStage:
    stage: Stage  # sees the configs that it ran with, whatever the files say today
    receipt: dict[str, Any]

    @cached_property
    def is_current(self) -> bool:
        """Whether its inputs are those that it ran with, and its products are still its own."""
        try:
            same_work = self.stage.fingerprint == self.receipt["fingerprint"]
            return same_work and all(product.holds(self.receipt["token"]) for product in self.stage.products())
        except BlocksegError:
            return False


@dataclass(frozen=True)
class FinishedRun:
    """As much of a run as has finished. What it has not made yet, or never makes, is None."""

    folder: RunFolder
    steps: list[FinishedStage]  # each after those that it reads from

    def last(self, kind: type[S]) -> S | None:
        return next((step.stage for step in reversed(self.steps) if isinstance(step.stage, kind)), None)

    def summary(self, kind: type[Stage]) -> dict[str, Any]:
        """Return what the last stage of this kind found; empty if there is none."""
        return next((step.receipt["summary"] for step in reversed(self.steps) if isinstance(step.stage, kind)), {})

    @property
    def map_stage(self) -> MapStage:
        """The first stage that read the map. Its `read_boundaries`, `inside` and `grid` are the run's."""
        return next(step.stage for step in self.steps if isinstance(step.stage, MapStage))

    @property
    def map(self) -> Location:
        return self.map_stage.location("input")

    @property
    def mask(self) -> Location | None:
        return self.map_stage.location("mask") if self.map_stage.mask_path else None

    @property
    def fragments(self) -> Location | None:
        if features := self.last(ExtractFeatures):
            return features.fragments_location
        writer = self.last(WriteFragments)
        return writer.location("output") if writer and not self.output else None

    @property
    def problem(self) -> Problem | None:
        """The problem, once it has been solved."""
        solver = self.last(SolveGlobal)
        return solver.problem if solver and not _makes_fragments(solver) else None

    @property
    def output(self) -> Location | None:
        stages = [step.stage for step in self.steps]
        return stages[-1].location("output") if _writes_segments(stages[-1]) else None

    @property
    def configs(self) -> dict[str, dict[str, Any]]:
        """The values that were not at their defaults, in the form of a workflow's `overrides`."""
        configs: dict[str, dict[str, Any]] = {}
        for step in self.steps:
            for file, values in step.receipt["configs"].items():
                configs[file] = configs.get(file, {}) | values
        return {file: values for file, values in configs.items() if values}

    @property
    def outdated(self) -> list[str]:
        """The labels of the stages whose inputs or products have changed or gone since they ran."""
        return [step.stage.label for step in self.steps if not step.is_current]


def finished_run(tmp_folder: str | Path, output: Location | None = None) -> FinishedRun:
    """Return the latest run that is whole and current, or else the latest of all. `output` picks among several."""
    folder = RunFolder(Path(tmp_folder).expanduser().absolute())
    if not (folder.path / "run.json").is_file():
        raise DataError(f"{folder.path} is not a run folder. Give the tmp_folder of a run; `blockseg run` names it.")
    steps = [_rebuilt(receipt, folder) for receipt in folder.receipts() if receipt["module"].startswith("blockseg.")]
    makers = {product.location: step for step in steps for product in step.stage.products()}
    ends = [step for step in reversed(steps) if _writes_segments(step.stage)]
    ends = [step for step in ends if output in (made := step.stage.location("output"), made.parent)] or ends  # pyramid
    for end in ends:
        if (run := _leading_to(end, makers, folder)) and not run.outdated:
            return run
    for end in reversed(steps):
        if isinstance(end.stage, _SEGMENTING) and (run := _leading_to(end, makers, folder)):
            return run
    raise DataError(
        f"{folder.path} holds no segmentation: no stage that reads a boundary map has finished there, or a run with "
        f"other settings is replacing it. `blockseg status {folder.path}` shows what has run."
    )


def _leading_to(end: FinishedStage, makers: dict[Location, FinishedStage], folder: RunFolder) -> FinishedRun | None:
    steps: list[FinishedStage] = []
    seen = {end}

    def visit(step: FinishedStage) -> None:
        for maker in map(makers.get, _sources(step.stage)):
            if maker and maker not in seen:
                seen.add(maker)
                visit(maker)
        steps.append(step)
        if isinstance(step.stage, SolveGlobal):  # nothing reads what these two make of its solution
            for other in makers.values():
                beside = isinstance(other.stage, LowerBound | WriteAssignments) and other not in seen
                if beside and step.stage.problem.solution.location in _sources(other.stage) and other.is_current:
                    seen.add(other)
                    steps.append(other)

    visit(end)
    return FinishedRun(folder, steps) if any(isinstance(step.stage, MapStage) for step in steps) else None


def _sources(stage: Stage) -> list[Location]:
    return [source.location if isinstance(source, Store) else source for source in stage.inputs()]


def _writes_segments(stage: Stage) -> bool:
    if isinstance(stage, WriteFragments):  # the mutex watershed, unless its blocks wait in scratch to be stitched
        return stage.step == MwsBlocks.name and not Path(stage.output_path).is_relative_to(stage.run_folder.scratch)
    return isinstance(stage, WriteSegmentation) and not _makes_fragments(stage)


def _makes_fragments(stage: SolveGlobal | WriteSegmentation) -> bool:
    return stage.variant == SliceAgglomerationConfig.file


def _rebuilt(receipt: dict[str, Any], folder: RunFolder) -> FinishedStage:
    require_format(receipt["format"], FORMAT, folder.path)
    kind = getattr(import_module(receipt["module"]), receipt["class"])
    return FinishedStage(kind.from_description(receipt), receipt)
