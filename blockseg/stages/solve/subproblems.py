"""Solves each block of a scale, to find what is safe to contract."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from blockseg.engine.block_stage import LIBRARY_GIGABYTES
from blockseg.engine.config.model import Config, GlobalConfig
from blockseg.engine.stage import Worker, writes
from blockseg.errors import warn
from blockseg.stages.solve.method import EdgeList, Solving
from blockseg.storage.data import Data
from blockseg.storage.tables.store import Store
from blockseg.storage.tables.table import write_table

MAX_AUTOMATIC_SCALES = 6
SOLVER_BYTES_PER_EDGE = 130
_MOST_EDGES_FOR_ONE_CORE = 40_000_000  # over a minute; beyond that, blocks in parallel are quicker


class SolveSubproblems(Solving):
    """Solves each block of one scale together with the nodes next to it, and records what may be contracted."""

    output: Store = writes()

    unit_name = "block"

    @property
    def name(self) -> str:
        return self.method.stage_names[0]

    @property
    def title(self) -> str:
        return f"{self.method.prefix}{self.name}_s{self.scale}"

    @property
    def config_classes(self) -> Sequence[type[Config]]:
        return self.method.configs[:1]

    def check_values(self, data: Data) -> None:
        super().check_values(data)
        configured, default = self.context.shared.block_shape, GlobalConfig.model_fields["block_shape"].default
        stored = tuple(data.attrs["block_shape"]) if data is self.graph and not self.scale else configured
        if configured not in (stored, default):
            warn(
                f'"block_shape" in {self.context.place()} is {configured}, but {data.location.path} keeps the blocks '
                f"{stored} that it was written with. To change them, write the problem again."
            )

    def units(self) -> np.ndarray:
        return self.graph.blocks

    def worker(self) -> Worker:
        from blockseg.kernels.solvers import multicut

        def process(unit: int) -> list[Any]:
            deadline, own = time.time() + self.seconds_per_solve(), self.graph.numbering.span(unit)
            lists = [EdgeList(*graph.touching(unit)) for graph in self.lists]
            (edges, costs), (labels, cut_short) = self.method.solve_block(lists, own, self.config, deadline)
            groups = multicut.decide(edges, costs, labels, len(own))
            write_table(self.output.file(unit), groups=groups)
            return [max(groups.max() + 1, 0), max(-groups.min(), 0), cut_short]

        return process

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        kept, settled, cut_short = np.array(list(results.values()), np.int64).reshape(-1, 3).T
        parents = self.graph.grid.parents(self.graph.blocks)
        order = np.argsort(parents, kind="stable")
        firsts = np.empty_like(kept)
        firsts[order] = np.cumsum(kept[order]) - kept[order]
        next_blocks, starts = np.unique(parents[order][kept[order] > 0], return_index=True)
        write_table(
            self.output.file("index"),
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
