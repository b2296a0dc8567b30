"""Writes a solution out: as a table from fragment to segment, and as a volume."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from blockseg import storage
from blockseg.engine.block_stage import VolumeStage
from blockseg.engine.parameters import KeyParameter, PathParameter
from blockseg.engine.products import Dataset, Layout, Product, fit
from blockseg.stages.configs import WriteConfig
from blockseg.stages.maps import MaskedStage
from blockseg.stages.solver_configs import AssignmentsConfig
from blockseg.stages.solving import ProblemStage
from blockseg.storage import Location
from blockseg.storage.blocks import Block
from blockseg.storage.labels import read_labels
from blockseg.storage.node_index import NodeIndex
from blockseg.storage.problem import Solution
from blockseg.storage.store import Store

ROWS_PER_CHUNK = 2**19
_ROWS_PER_UNIT = 4 * ROWS_PER_CHUNK


def is_dense(largest_id: int, count: int) -> bool:
    """Say whether a table per id is stored with the id as its row, or as sorted rows that start with the id."""
    return largest_id < 4 * count + 2**20


class WriteAssignments(ProblemStage):
    name = "write_assignments"
    unit_name = "range"
    config_classes = (AssignmentsConfig,)

    assignment_path = PathParameter()
    assignment_key = KeyParameter()

    def inputs(self) -> Sequence[Location | Store]:
        return [self.problem.nodes, self.problem.solution]

    def products(self) -> Sequence[Product]:
        return [self.result]

    def memory(self) -> float:
        return 1.0

    @cached_property
    def result(self) -> Dataset:
        return Dataset(self.location("assignment"), self._layout, self.run_folder)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        largest, count = self.problem.graph.attrs["maxId"], self.problem.graph.attrs["numberOfNodes"]
        return (largest + 1,) if is_dense(largest, count) else (count, 2)

    def _layout(self) -> Layout | None:
        if (solver := self.maker_of(self.problem.solution.location)) and not solver.complete():
            return None
        return Layout(self.shape, np.uint64, (ROWS_PER_CHUNK, *self.shape[1:]), (_ROWS_PER_UNIT, *self.shape[1:]))

    def units(self) -> np.ndarray:
        return np.arange(-(-self.shape[0] // _ROWS_PER_UNIT))

    def process(self, unit: int) -> None:
        index, solution = NodeIndex(self.problem.nodes), Solution(self.problem)
        rows = slice(unit * _ROWS_PER_UNIT, min((unit + 1) * _ROWS_PER_UNIT, self.shape[0]))
        if len(self.shape) == 1:
            table = np.zeros(rows.stop - rows.start, np.uint64)
            for ids, nodes in index.between(rows.start, rows.stop - 1):
                table[ids - np.uint64(rows.start)] = solution.of_nodes(nodes)
        else:
            ids = index.ids_at(rows.start, rows.stop)
            table = np.column_stack([ids, solution.of_fragments(ids)])
        array = storage.open_array(self.result.working, writable=True)
        array[(rows, *(slice(0, size) for size in self.shape[1:]))] = fit(table, array.dtype, self.result.location)

    def finish(self, results: dict[int, Any]) -> None:
        layout = "dense" if len(self.shape) == 1 else "sparse"
        self.result.update_attrs({"maxId": self.problem.solution.attrs["segments"], "layout": layout})


class Relabelling(MaskedStage, VolumeStage):
    """A stage that replaces each id of a label volume."""

    config_classes: ClassVar[Sequence[Any]] = (WriteConfig,)
    kernels = ("regions",)
    bytes_per_voxel = 24

    def new_ids(self, ids: np.ndarray) -> np.ndarray:
        """Return the uint64 that replaces each of these sorted ids."""
        raise NotImplementedError

    def chunks(self) -> Sequence[int] | None:
        return self.load(WriteConfig).chunks

    def process_block(self, block: Block) -> int:
        from blockseg.kernels.regions import compact

        ids, ranks = compact(read_labels(self.source, block.box))
        if (mask := self.inside(block.box)) is not None:
            ranks *= mask
        table = fit(np.r_[np.uint64(0), self.new_ids(ids)], self.sink.dtype, self.result.location)
        self.sink.write(block.box, table[ranks])
        return int(table.max())

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        self.result.update_attrs({"maxId": max(results.values())})
        return {"maxId": max(results.values())}


class WriteSegmentation(ProblemStage, Relabelling):
    """Replaces each fragment by its segment, which it finds in the problem's shards."""

    name = "write"
    unit_name = "block"

    @property
    def label(self) -> str:
        return "write_multicut"

    def inputs(self) -> Sequence[Location | Store]:
        return [*super().inputs(), self.problem.nodes, self.problem.solution]

    @cached_property
    def _solution(self) -> Solution:
        return Solution(self.problem)

    def new_ids(self, ids: np.ndarray) -> np.ndarray:
        return self._solution.of_fragments(ids)
