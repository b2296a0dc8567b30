"""Scales what a rehearsal measured up to the whole run."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from blockseg.engine.block_stage import BlockStage
from blockseg.engine.stage import Stage
from blockseg.engine.workflow import Workflow
from blockseg.stages.costs import rounds
from blockseg.stages.costs.rounds import Calibrate, OnTiles
from blockseg.stages.fragments.survey import Survey
from blockseg.stages.graph.merging import MergeGraph
from blockseg.stages.labels.components import ROWS_PER_RANGE, LinkComponents
from blockseg.stages.measure.bundles import Detour
from blockseg.stages.predict.inference import Inference
from blockseg.stages.solve.lower_bound import EDGES_PER_TILE
from blockseg.stages.solve.reduction import ReduceProblem
from blockseg.stages.solve.subproblems import SOLVER_BYTES_PER_EDGE, SolveSubproblems
from blockseg.stages.solve.whole import SolveGlobal
from blockseg.storage.blocks import Grid
from blockseg.tools.plan.graph import GraphSize, mean_reach, share_at_home, stored_size
from blockseg.tools.plan.rehearsal import Measured, Rehearsal, rehearse
from blockseg.tools.plan.samples import CutOuts, choose_cut_outs, halved

_TINY_VOXELS = 2**15
_MEMORY_MARGIN = 1.2
_UNEVEN = 2  # the fullest shard against the mean one
_NODES_PER_RANGE = 2_000_000
_BYTES_PER_NODE, _BYTES_PER_TILE_EDGE, _BYTES_PER_REDUCED_EDGE = 200, 64, 13
_KEPT_GIGABYTES = 0.08  # decoded chunks and freed arrays
_ROUNDS_TILE = rounds.EDGES_PER_TILE, 300  # with the bytes for each, those in its margin included
_USUAL_ROUNDS, _ROWS_PER_PIECE = 2, 2
_HIERARCHY = (SolveSubproblems, ReduceProblem, SolveGlobal)


@dataclass(frozen=True)
class Work:
    """What a stage has to do. None stands for not known."""

    units: int | None
    cpu_seconds: float | None = None
    startup_seconds: float = 0
    idle_gigabytes: float = 0
    thread_gigabytes: float | None = None
    disk_bytes: Sequence[float] | None = None  # per product


class Estimate:
    """Rehearses twice: on a few voxels for what every job costs, and on the sample for what grows with the data."""

    def __init__(self, workflow: Workflow, stages: Sequence[Stage]) -> None:
        self.stages = stages
        self.block_stages = [
            each for each in stages if isinstance(each, BlockStage) and not isinstance(each, Inference)
        ]
        self.idle = self.sample = self.outside = Rehearsal()
        self.scale = self.outside_scale = 0.0
        self.graph: GraphSize | None = None
        self.fragments: float | None = None
        self.sample_edges = self.sample_voxels = 1
        self.load_per_edge = 1.0
        with tempfile.TemporaryDirectory(prefix="blockseg-plan-") as folder:
            if self.block_stages:
                self._rehearse_volume(workflow, Path(folder))
            elif type(self.stages[0]) in _HIERARCHY and "problem_path" in workflow.param_kwargs:
                self._rehearse_problem(workflow, Path(folder))
        self.work = list(self._all_work())

    def _rehearse_volume(self, workflow: Workflow, folder: Path) -> None:
        has_network = isinstance(self.stages[0], Inference)
        first, (inside, outside) = self.block_stages[0], choose_cut_outs(self.block_stages, small=has_network)
        tiny = Grid(inside.grid.shape, halved(inside.grid.block_shape, _TINY_VOXELS))
        middle = [slice(at := (side.start + side.stop) // 2, at + 1) for side in inside.grid.block(inside.ids[0]).box]
        self.sample, self.scale = rehearse(workflow, folder / "sample", inside), inside.scale
        speck = CutOuts(tiny, tiny.ids(tiny.overlapping(tuple(middle))).tolist(), 0)
        self.idle = rehearse(workflow, folder / "idle", speck, self.sample)
        if outside.ids:
            self.outside = rehearse(workflow, folder / "outside", outside, self.sample)
            self.outside_scale = outside.scale
        for stage, found in zip(self.stages, self.sample.stages, strict=False):
            if isinstance(stage, Survey):  # the watershed's halo, and with it the memory, follow the choices
                stage.context.described[stage.output.location] = {"chosen": found.summary["chosen"]}
        voxels = inside.grid.voxels(inside.ids)
        self.sample_voxels = int(voxels.max())
        counts = [found.summary["fragments"] for found in self.sample.stages if "fragments" in found.summary]
        self.fragments = self.scale * counts[-1] if counts else None
        merges = (found.stage for found in self.sample.stages if isinstance(found.stage, MergeGraph))
        if graph := next((stage.graph or stage.given for stage in merges), None):
            nodes, edges = graph.attrs["numberOfNodes"], graph.attrs["numberOfEdges"]
            if self.fragments is None:
                self.fragments = self.scale * nodes * (share_at_home(graph) if self.scale > 1 else 1)
            filled = min(1, self.scale * voxels.sum() / first.grid.voxels(first.block_ids).sum())
            all_edges = self.fragments * edges / max(nodes, 1)
            self.graph = GraphSize(self.fragments, all_edges, first.grid, first.block_ids, filled, mean_reach(graph))
            self._note_sample_graph(edges)

    def _rehearse_problem(self, workflow: Workflow, folder: Path) -> None:
        first = self.stages[0]
        assert isinstance(first, _HIERARCHY)
        whole = first.graph
        self.fragments, edges = whole.attrs["numberOfNodes"], whole.attrs["numberOfEdges"]
        if not edges:
            return
        self.idle = rehearse(workflow, folder / "idle", whole)
        self.sample = rehearse(workflow, folder / "sample", whole)
        for solver in (found.stage for found in self.sample.stages[:1] if isinstance(found.stage, _HIERARCHY)):
            self._note_sample_graph(solver.graph.n_edges)
            self.scale, self.graph = edges / self.sample_edges, stored_size(whole)

    def _note_sample_graph(self, edges: int) -> None:
        self.sample_edges = max(edges, 1)
        solvers = (found.stage for found in self.sample.stages if isinstance(found.stage, SolveGlobal))
        if solver := next(solvers, None):
            self.load_per_edge = max(1, solver.method.load_in_edges(solver.output.problem, 0) / self.sample_edges)

    def levels(self, most: int) -> list[GraphSize]:
        """Return the graph at each scale, up to the first that fits the global solve."""
        final = next((stage for stage in self.stages if isinstance(stage, SolveGlobal)), None)
        if not (self.graph and final):
            return []
        levels, fitting = [self.graph], final.most_edges()
        while len(levels) <= most and levels[-1].shards > 1 and self.load_per_edge * levels[-1].edges > fitting:
            levels.append(levels[-1].reduced())
        return levels

    def _all_work(self) -> Iterator[Work]:
        solvers = [stage for stage in self.stages if isinstance(stage, SolveSubproblems)]
        levels = self.levels(len(solvers))
        while levels and len(levels) <= sum(not solver.automatic for solver in solvers):
            levels.append(levels[-1].reduced())
        self.scales, peak = len(levels) - 1 if levels else None, 0.0
        for position, stage in enumerate(self.stages):
            if isinstance(stage, Detour):  # no cut-out shows whether ids are scattered
                yield Work(0)
                continue
            if isinstance(stage, Inference):
                seconds, gigabytes, sizes = stage.forecast()
                yield Work(len(stage.units()), seconds, 0, gigabytes, 0, sizes)
                continue
            if position >= min(len(self.idle.stages), len(self.sample.stages)):
                yield Work(len(stage.units()) if isinstance(stage, BlockStage) else None)
                continue
            idle, found = self.idle.stages[position], self.sample.stages[position]
            disk = [self.scale * size for size in found.disk_bytes]
            peak = found.gigabytes or peak  # a stage with nothing to do in the sample has the libraries of the last
            work = Work(1, self.scale * found.job_seconds, idle.seconds, peak, 0, disk)
            if isinstance(stage, BlockStage):
                yield self._on_blocks(stage, work, idle, self.outside.stages[position : position + 1])
            elif levels and isinstance(stage, _HIERARCHY):
                yield self._in_hierarchy(stage, work, levels)
            else:
                yield self._on_graph(stage, work, found)

    def _on_blocks(self, stage: BlockStage, work: Work, idle: Measured, outside: list[Measured]) -> Work:
        growth = max(work.idle_gigabytes - idle.gigabytes, 0) * stage.grid.block_voxels / self.sample_voxels
        seconds = (work.cpu_seconds or 0) + sum(self.outside_scale * found.job_seconds for found in outside)
        kept = _KEPT_GIGABYTES * stage.keeps_memory()
        memory: dict[str, Any] = {"idle_gigabytes": idle.gigabytes + kept, "thread_gigabytes": growth}
        return replace(work, units=len(stage.units()), cpu_seconds=seconds, **memory)

    def _in_hierarchy(
        self, stage: SolveSubproblems | ReduceProblem | SolveGlobal, work: Work, levels: list[GraphSize]
    ) -> Work:
        """Cut-outs do not touch, so they leave nothing for later scales. Only the time per edge carries over."""
        scale = len(levels) - 1 if isinstance(stage, SolveGlobal) else stage.scale
        if not isinstance(stage, SolveGlobal) and scale >= len(levels) - 1:
            return Work(0, 0, work.startup_seconds, 0, 0, [0])
        graph = levels[scale]
        solved = sum(found.job_seconds for found in self.sample.stages if isinstance(found.stage, _HIERARCHY))
        seconds, held = solved * graph.edges / self.sample_edges, _fullest(graph.edges, graph.shards)
        units, size = graph.shards, 4 * graph.nodes
        if isinstance(stage, SolveGlobal):
            units, held = 1, graph.edges
        elif isinstance(stage, ReduceProblem):
            after = levels[scale + 1]
            units, seconds, size = after.shards, seconds / 4, _BYTES_PER_REDUCED_EDGE * after.edges
            held = max(held, _fullest(after.edges, after.shards))
        gigabytes = self.load_per_edge * SOLVER_BYTES_PER_EDGE * held / 2**30
        return replace(work, units=units, cpu_seconds=seconds, thread_gigabytes=gigabytes, disk_bytes=[size])

    def _on_graph(self, stage: Stage, work: Work, found: Measured) -> Work:
        rows = self.graph.nodes if self.graph else self.fragments
        if isinstance(stage, Calibrate):
            return replace(work, units=1, cpu_seconds=found.job_seconds, disk_bytes=found.disk_bytes)
        if isinstance(stage, LinkComponents):  # cut-outs do not touch, so only their number of pieces tells
            pieces = self.scale * sum(each.summary.get("pieces", 0) for each in self.sample.stages)
            is_needed = stage.round < _USUAL_ROUNDS and _ROWS_PER_PIECE * pieces > ROWS_PER_RANGE
            return Work(None if is_needed else 0)
        if stage.unit_name == "range" and rows is not None:
            units, size = math.ceil(max(rows, 1) / _NODES_PER_RANGE), _BYTES_PER_NODE * min(rows, _NODES_PER_RANGE)
        elif not self.graph:
            return replace(work, units=None, thread_gigabytes=None)
        elif stage.unit_name == "tile":
            most, per_edge = _ROUNDS_TILE if isinstance(stage, OnTiles) else (EDGES_PER_TILE, _BYTES_PER_TILE_EDGE)
            units, size = math.ceil(max(self.graph.edges, 1) / most), per_edge * min(self.graph.edges, most)
        elif stage.unit_name in ("shard", "block"):
            units = self.graph.shards
            written = sum(found.disk_bytes) / self.sample_edges
            size = (SOLVER_BYTES_PER_EDGE + 3 * written) * _fullest(self.graph.edges, units)
        else:
            return replace(work, units=found.units, thread_gigabytes=None)
        return replace(work, units=units, thread_gigabytes=size / 2**30)


def _fullest(edges: float, shards: int) -> float:
    return min(edges, _UNEVEN * edges / shards)


def job_gigabytes(work: Work, stage: Stage) -> float:
    """Return a job's peak memory, with a margin. Where nothing was measured, that is the stage's own guess."""
    threads = min(stage.resources().request.threads_per_job, work.units or math.inf)
    if work.thread_gigabytes is None:
        return max(threads * stage.memory(), _MEMORY_MARGIN * work.idle_gigabytes)
    return _MEMORY_MARGIN * (work.idle_gigabytes + threads * work.thread_gigabytes)
