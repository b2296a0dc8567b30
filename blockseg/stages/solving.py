"""The hierarchical multicut: solve each block, contract what is safe, and solve the rest as a whole."""

import math
import time
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import luigi
import numpy as np

from blockseg.engine.block_stage import LIBRARY_GIGABYTES
from blockseg.engine.config import GlobalConfig
from blockseg.engine.config_files import config_path
from blockseg.engine.parameters import JsonParameter, KeyParameter, PathParameter
from blockseg.engine.products import Folder, Product
from blockseg.engine.stage import Stage
from blockseg.errors import BlocksegWarning, DataError
from blockseg.stages.solver_configs import GlobalSolveConfig, ReduceConfig, SubproblemsConfig
from blockseg.storage import Location
from blockseg.storage.graph import Numbering, ShardedGraph, finish_graph, write_shard
from blockseg.storage.problem import Contraction, Problem
from blockseg.storage.store import Store
from blockseg.storage.tables import write_table

if TYPE_CHECKING:
    from blockseg.kernels.multicut import Checkpoint, Partition

MAX_AUTOMATIC_SCALES = 6
SOLVER_BYTES_PER_EDGE = 130
_MOST_EDGES_FOR_ONE_CORE = 40_000_000  # about two minutes; beyond that, blocks in parallel are quicker
_SHARE_OF_JOB_TIME = 0.8
_SECONDS_BETWEEN_CHECKPOINTS = 10


class ProblemStage(Stage):
    problem_path = PathParameter()
    variant = KeyParameter(default="", description="Names one of several sets of costs on the same graph.")

    @cached_property
    def problem(self) -> Problem:
        return Problem(self.problem_path, self.variant)

    def stores_at(self, scale: int) -> list[Store]:
        return [self.problem.reduced(scale)] if scale else [self.problem.graph, self.problem.costs]


class _Solving(ProblemStage):
    kernels: ClassVar[Sequence[str]] = ("moves", "grouping")

    def check(self) -> None:
        seconds, minutes = self.config.time_limit_solver, self.job_resources().request.time_limit
        if seconds is not None and seconds > 60 * minutes:
            message = (
                f'{config_path(self.config_dir, self.config.file)}: "time_limit_solver" is {seconds:g} seconds, but a '
                f'job has {minutes:g} minutes ("time_limit"), so it may be killed first. Lower or remove it.'
            )
            warnings.warn(message, BlocksegWarning, stacklevel=1)

    def prepare(self) -> None:
        if self.problem.graph.attrs["rows"] != self.problem.costs.attrs["rows"]:
            raise DataError(f"The costs {self.problem.costs.path} belong to another graph. Compute them again.")

    def seconds_per_solve(self) -> float:
        request = self.job.request if self.in_job else self.job_resources().request
        given = self.config.time_limit_solver
        return _SHARE_OF_JOB_TIME * 60 * request.time_limit if given is None else given

    def can_improve(self, receipt: dict[str, Any]) -> bool:
        return self.seconds_per_solve() > receipt["summary"].get("cut_short_at", math.inf)

    def report_cut_short(self, cut_short: bool) -> dict[str, float]:
        if not cut_short:
            return {}
        message = (
            f"{self.label} was cut short by its time limit; the result is valid but could be better. To go on, raise "
            f'"time_limit_solver" or "time_limit" in {config_path(self.config_dir, self.config.file)} and run again.'
        )
        warnings.warn(message, BlocksegWarning, stacklevel=1)
        return {"cut_short_at": self.seconds_per_solve()}


class SolveSubproblems(_Solving):
    """Solves each block of one scale together with the nodes next to it, and records what may be contracted.

    With `automatic` it does nothing once the problem fits the global solve, and nor do the scales after it.
    """

    name = "solve_subproblems"
    unit_name = "block"
    config_classes: ClassVar[Sequence[Any]] = (SubproblemsConfig,)

    scale = luigi.IntParameter(default=0)
    automatic = luigi.BoolParameter(default=False)

    @property
    def label(self) -> str:
        return f"{self.name}_s{self.scale}"

    @property
    def store(self) -> Store:
        return self.problem.groups(self.scale)

    @cached_property
    def graph(self) -> ShardedGraph:
        return self.problem.level(self.scale)

    def inputs(self) -> Sequence[Location | Store]:
        return self.stores_at(self.scale)

    def products(self) -> Sequence[Product]:
        return [Folder(self.store)]

    def prepare(self) -> None:
        super().prepare()
        configured, stored = self.global_config.block_shape, self.problem.level(0).grid.block_shape
        if self.scale == 0 and configured not in (stored, GlobalConfig.model_fields["block_shape"].default):
            message = (
                f'"block_shape" in {config_path(self.config_dir, "global")} is {configured}, but {self.problem_path} '
                f"keeps the blocks {stored} that it was written with. To change them, write the problem again."
            )
            warnings.warn(message, BlocksegWarning, stacklevel=1)
        if "skipped" not in self.store.attrs:  # chosen once, so that a later change of mem_limit undoes no work
            self.store.update_attrs({"skipped": self.automatic and self._fits_global_solve()})

    def _fits_global_solve(self) -> bool:
        if self.graph.attrs.get("skipped") or len(self.graph.blocks) <= 1:
            return True
        final = self.final_stage()(**self.common(), **self.given("problem_path", "variant")).fresh()
        gigabytes = final.config.mem_limit or final.global_config.mem_limit or final.memory()
        return self.load_in_edges() <= most_edges_to_solve(gigabytes)

    def final_stage(self) -> type["SolveGlobal"]:
        return SolveGlobal

    def load_in_edges(self) -> float:
        """Return how many edges of a plain multicut would take as much memory as this scale."""
        return self.graph.attrs["numberOfEdges"]

    def units(self) -> np.ndarray:
        return np.empty(0, np.int64) if self.store.attrs["skipped"] else self.graph.blocks

    def process(self, unit: int) -> list[Any]:
        from blockseg.kernels import multicut

        deadline, own = time.time() + self.seconds_per_solve(), self.graph.numbering.span(unit)
        edges, costs, (labels, cut_short) = self.solve_block(unit, own, deadline)
        groups = multicut.decide(edges, costs, labels, len(own))
        write_table(self.store.file(unit), groups=groups)
        return [max(groups.max() + 1, 0), max(-groups.min(), 0), cut_short]

    def solve_block(self, block: int, own: range, deadline: float) -> tuple[np.ndarray, np.ndarray, "Partition"]:
        """Return the edges, numbered by `own_nodes_first`, their costs and the partition."""
        from blockseg.kernels import multicut

        edges, costs = self.graph.touching(block)
        edges, n_nodes = own_nodes_first(edges, own)
        return edges, costs, multicut.solve(edges, costs, n_nodes, self.config.solver(), deadline)

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        if self.store.attrs["skipped"]:
            return {}
        kept, settled, cut_short = np.array(list(results.values()), np.int64).reshape(-1, 3).T
        parents = self.graph.grid.parents(self.graph.blocks)
        order = np.argsort(parents, kind="stable")
        firsts = np.empty_like(kept)
        firsts[order] = np.cumsum(kept[order]) - kept[order]
        next_blocks, starts = np.unique(parents[order][kept[order] > 0], return_index=True)
        write_table(
            self.store.file("index"),
            firsts=firsts,
            counts=kept,
            first_settled=np.cumsum(np.r_[0, settled]),
            next_blocks=next_blocks,
            next_offsets=np.r_[firsts[order][kept[order] > 0][starts], kept.sum()],
        )
        return {"groups": int(kept.sum()), "settled": int(settled.sum())} | self.report_cut_short(any(cut_short))


def most_edges_to_solve(gigabytes: float) -> int:
    """Return how many edges the global solve takes on with this much memory, before scales are added."""
    return min(int(max(gigabytes - LIBRARY_GIGABYTES, 0.05) * 2**30 / SOLVER_BYTES_PER_EDGE), _MOST_EDGES_FOR_ONE_CORE)


def own_nodes_first(edges: np.ndarray, own: range) -> tuple[np.ndarray, int]:
    """Number a block's nodes from 0, and the others after them."""
    from blockseg.kernels.grouping import rank_nodes

    foreign = (edges < own.start) | (edges >= own.stop)
    others, ranks = rank_nodes(edges[foreign])
    local = (edges - own.start).astype(np.uint32)
    local[foreign] = ranks + len(own)
    return local, len(own) + len(others)


class ReduceProblem(ProblemStage):
    """Contracts the groups of one scale, and so makes the graph of the next, whose blocks are twice as long."""

    name = "reduce_problem"
    unit_name = "block"
    config_classes: ClassVar[Sequence[Any]] = (ReduceConfig,)
    kernels = ("grouping",)

    scale = luigi.IntParameter(default=0)

    @property
    def label(self) -> str:
        return f"{self.name}_s{self.scale}"

    @property
    def store(self) -> Store:
        return self.problem.reduced(self.scale + 1)

    @property
    def groups(self) -> Store:
        return self.problem.groups(self.scale)

    @cached_property
    def graph(self) -> ShardedGraph:
        return self.problem.level(self.scale)

    @cached_property
    def numbering(self) -> Numbering:
        return Numbering(self.groups["index"]["next_blocks"], self.groups["index"]["next_offsets"])

    @cached_property
    def _parents(self) -> np.ndarray:
        return self.graph.grid.parents(self.graph.blocks)

    @cached_property
    def _contraction(self) -> Contraction:
        return Contraction(self.groups, self.graph.numbering)

    def inputs(self) -> Sequence[Location | Store]:
        return [*self.stores_at(self.scale), self.groups]

    def products(self) -> Sequence[Product]:
        return [Folder(self.store)]

    def units(self) -> np.ndarray:
        return np.empty(0, np.int64) if self.groups.attrs["skipped"] else self.numbering.blocks

    def process(self, unit: int) -> list[Any]:
        parts = [self._contract(place) for place in np.flatnonzero(self._parents == unit).tolist()]
        edges, costs = (np.concatenate(column) for column in zip(*parts, strict=True))
        order = np.argsort(edges[:, 0], kind="stable")  # each child is sorted, and has higher ids than the one before
        return write_shard(self.store, unit, self.numbering, edges[order], costs=costs[order])

    def _contract(self, place: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the new edges whose higher end is a group of one block."""
        from blockseg.kernels import grouping

        first, count = (self.groups["index"].rows(name, place, place + 1)[0] for name in ("firsts", "counts"))
        edges, costs = self.graph.touching(self.graph.blocks[place])
        nodes, ends = grouping.rank_nodes(edges)
        mapped = self._contraction(nodes)
        one, other = mapped[ends[:, 0]], mapped[ends[:, 1]]
        low, high = np.minimum(one, other), np.maximum(one, other)
        kept = (low >= 0) & (low != high) & (high >= first) & (high < first + count)
        edges, starts, order = grouping.group_pairs(low[kept], high[kept])
        method = self.config.accumulation_method
        combined = grouping.combine(costs[kept].astype(np.float64), starts, order, _COMBINERS[method])
        return edges, (combined / np.diff(starts) if method == "mean" else combined).astype(np.float32)

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        if self.groups.attrs["skipped"]:
            self.store.update_attrs({"skipped": True})
            return {}
        return finish_graph(self.store, self.graph.grid.coarser(), self.numbering, results)


_COMBINERS = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}


class SolveGlobal(_Solving):
    """Solves what the scales left undecided. It is the only job that holds a whole graph."""

    name = "solve_global"
    unit_name = "problem"
    config_classes: ClassVar[Sequence[Any]] = (GlobalSolveConfig,)

    n_scales = JsonParameter(default=0, description="How many scales came before, skipped ones included.")

    def inputs(self) -> Sequence[Location | Store]:
        return self.stores_at(self.n_scales)

    def products(self) -> Sequence[Product]:
        return [Folder(self.problem.solution)]

    @cached_property
    def scales(self) -> int:
        return sum(not self.problem.groups(scale).attrs["skipped"] for scale in range(self.n_scales))

    def process(self, unit: int) -> dict[str, Any]:
        deadline, graph = self.job.started + self.seconds_per_solve(), self.problem.level(self.scales)
        if self.config.time_limit_solver is not None:
            deadline = time.time() + self.config.time_limit_solver
        latest, saved_at = self._saved_checkpoint(), time.monotonic()

        def remember(checkpoint: "Checkpoint") -> None:
            nonlocal latest, saved_at
            latest = checkpoint
            if time.monotonic() > saved_at + _SECONDS_BETWEEN_CHECKPOINTS:
                self._save(checkpoint)
                saved_at = time.monotonic()

        (labels, cut_short), energy = self.solve_whole(graph, deadline, latest, remember)
        if cut_short and latest:
            self._save(latest)
        write_table(self.problem.solution.file("labels"), labels=labels)
        return {"segments": int(labels.max()) + 1 if len(labels) else 0, "energy": energy, "cut_short": cut_short}

    def solve_whole(self, graph: ShardedGraph, deadline: float, *checkpointing: Any) -> tuple["Partition", float]:
        """Return the partition and its energy."""
        from blockseg.kernels import multicut

        edges, costs = graph.owned(graph.blocks)
        edges = edges.astype(np.uint32)
        partition = multicut.solve(edges, costs, len(graph.numbering), self.config.solver(), deadline, *checkpointing)
        return partition, multicut.energy(edges, costs, partition.labels)

    def _save(self, checkpoint: "Checkpoint") -> None:
        write_table(
            self.problem.solution.file("checkpoint"), cycles=np.array([checkpoint.cycles]), labels=checkpoint.labels
        )

    def _saved_checkpoint(self) -> "Checkpoint | None":
        from blockseg.kernels.multicut import Checkpoint

        if not self.problem.solution.file("checkpoint").exists():
            return None
        table = self.problem.solution["checkpoint"]
        return Checkpoint(int(table["cycles"][0]), table["labels"])

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        settled = sum(int(self.problem.groups(scale)["index"]["first_settled"][-1]) for scale in range(self.scales))
        levels = [self.problem.level(scale).attrs for scale in range(self.scales + 1)]
        summary = {
            "scales": self.scales,
            "segments": settled + results[0]["segments"],
            "sizes": [{"nodes": level["numberOfNodes"], "edges": level["numberOfEdges"]} for level in levels],
            "reduced_energy": results[0]["energy"],
        } | self.report_cut_short(results[0]["cut_short"])
        self.problem.solution.update_attrs(summary)
        return summary
