"""The bases of the two stages that make a table with rows per id: one tallies each block, and one merges by range."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from blockseg.engine.block_stage import BlockStage
from blockseg.engine.stage import Stage, Step, Worker, reads, writes
from blockseg.stages.measure.bundles import through_bundles
from blockseg.storage.blocks import Block
from blockseg.storage.data import Labels
from blockseg.storage.tables.id_tables import Columns, IdTable, Tallies
from blockseg.storage.tables.table import write_table


class TallyBlocks(BlockStage):
    ids: Labels = reads()
    output: Tallies = writes()

    @property
    def bytes_per_voxel(self) -> float:
        return 32

    def tallier(self) -> Callable[[Block], Columns]:
        """Open what a job needs, and return the function that gives a block's rows, sorted by `ids`."""
        raise NotImplementedError

    def worker(self) -> Worker:
        tally = self.tallier()
        return lambda unit: self.output.write(unit, tally(self.grid.block(unit)))

    def finish(self, results: dict[int, Any]) -> dict[str, Any] | None:
        return self.output.finish(results)  # type: ignore[func-returns-value]


class MergeRanges(Stage):
    tallies: Tallies = reads()
    output: IdTable = writes()

    unit_name = "range"
    gathered: ClassVar[Sequence[str]] = ()  # the columns that it reads, if not all

    def as_step(self) -> Step:
        return through_bundles(self, "tallies", self.gathered)

    def rows_of(self, number: int) -> Columns:
        """Return the table's rows for one range, sorted by `ids`."""
        raise NotImplementedError

    def units(self) -> np.ndarray:
        return np.arange(len(self.tallies.first_ids))

    def process(self, unit: int) -> list[Any]:
        rows = self.rows_of(unit)
        write_table(self.output.file(unit), **rows)
        return [len(rows["ids"]), *(rows[name].max(initial=0) if name in rows else 0 for name in ("ids", "labels"))]

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        counts, largest_ids, largest_labels = zip(*results.values(), strict=True)
        write_table(self.output.file("index"), first_ids=self.tallies.first_ids, rows_before=np.cumsum([0, *counts]))
        largest = {"maxId": max(largest_ids), "largest_label": max(largest_labels)}
        self.output.update_attrs(largest | self.tallies.origin)
        return {"rows": sum(counts)}
