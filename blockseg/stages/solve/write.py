"""Writes a solution out: as a table from fragment to segment, and as a volume."""

from typing import Any

import numpy as np

from blockseg.engine.config.model import resources_for
from blockseg.engine.stage import Step, Worker, reads
from blockseg.errors import warn
from blockseg.stages.labels.writing import Relabelling, largest_in, shifted
from blockseg.stages.measure.bundles import SolvedNodes, with_solved_nodes
from blockseg.stages.measure.rows import RowsWriter, is_dense
from blockseg.stages.review.edits import COUNT, Edits, behind, noting, plain
from blockseg.stages.solve.whole import check_solution
from blockseg.storage.blocks import Block
from blockseg.storage.data import Data, File, Rows
from blockseg.storage.graph.problem import Solution
from blockseg.storage.tables.store import Store

AssignmentsConfig = resources_for("write_assignments", "writing the table from fragment to segment")


class WriteAssignments(RowsWriter):
    solution: Solution = reads()
    around: Store | None = reads(default=None)
    solved: SolvedNodes | None = reads(default=None)
    edits: Edits | None = None

    config_classes = (AssignmentsConfig,)

    def as_step(self) -> Step:
        return with_solved_nodes(self, self.solution, self.output)

    @property
    def shows_edits(self) -> bool:
        return bool(self.edits)

    @property
    def is_sharded(self) -> bool:
        """Beside a TIFF output the table lies in the problem's container, which is N5."""
        path = self.output.location.path
        return super().is_sharded and not (path == self.solution.location.path and path.endswith(".n5"))

    @property
    def edited(self) -> Solution:
        return self.edits.now if self.edits else self.solution

    def outdated(self, results: dict[int, Any]) -> list[int]:
        return behind(results, self.edits.corrections.ranges if self.edits else {})

    def worker(self) -> Worker:
        return noting(super().worker(), self.edits.corrections.ranges if self.edits else {})

    def check_values(self, data: Data) -> None:
        check_solution(data)

    def shape(self) -> tuple[int, ...]:
        graph = self.solution.problem.graph.attrs
        largest, count = graph["maxId"], graph["numberOfNodes"]
        return (largest + 1,) if is_dense(largest, count) else (count, 2)

    def rows(self, start: int, stop: int) -> np.ndarray:
        nodes, is_sparse = self.solution.nodes, len(self.shape()) == 2
        ids = nodes.rows("ids", *((start, stop) if is_sparse else map(nodes.rows_below, (start, stop))))
        segments = shifted(self._segments_of(ids), self.around)
        if is_sparse:
            return np.column_stack([ids, segments])
        rows = np.zeros(stop - start, np.uint64)
        rows[ids - np.uint64(start)] = segments
        return rows

    def _segments_of(self, ids: np.ndarray) -> np.ndarray:
        if not (self.solved and len(ids)):
            return self.edited.of_fragments(ids)
        nodes, segments = self.solved.from_to(ids[0], ids[-1])
        return self.edits.corrections.of_nodes(nodes, segments) if self.edits else segments

    def attrs(self) -> dict[str, Any]:
        layout = "dense" if len(self.shape()) == 1 else "sparse"
        return {"maxId": largest_in(self.around) + self.edited.largest, "layout": layout}


class WriteSegmentation(Relabelling):
    """Replaces each fragment by its segment, which it finds in the problem's shards."""

    solution: Solution = reads()
    assignments: str = ""  # the key of the table that goes with it
    role: str = "segments"
    edits: Edits | None = None

    name, title = "write", "write_multicut"

    def roles(self) -> dict[str, Any]:
        roles = {self.role: self.output, "edits": self.edits and File(self.edits.log)}
        return roles | ({"first_id": largest_in(self.around)} if self.around else {})

    @property
    def shows_edits(self) -> bool:
        return bool(self.edits)

    def check(self) -> None:
        super().check()
        if self.edits:
            self.edits.check(self.context, self.output)

    def outdated(self, results: dict[int, Any]) -> list[int]:
        return behind(results, self.edits.corrections.blocks if self.edits else {})

    def worker(self) -> Worker:
        return noting(super().worker(), self.edits.corrections.blocks if self.edits else {})

    def check_values(self, data: Data) -> None:
        super().check_values(data)
        check_solution(data)

    def new_ids(self, ids: np.ndarray, block: Block) -> np.ndarray:
        segments = (self.edits.now if self.edits else self.solution).of_fragments(ids, block.id)
        return self.with_missing(ids, segments, segments == 0, f"The solution in {self.solution.location.path}")

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        if self.assignments:
            self.annotate(self.output, assignments=self.assignments)
        if self.edits and not self.outdated(results):
            state = self.edits.corrections
            if state.last_change or COUNT in Rows(self.working(self.output)).attrs:
                self.annotate(self.output, **{COUNT: state.last_change})
            self.edits.note_written(self.context)
            for number, reason in state.lost.items():
                warn(f"Edit {number} cannot hold in {self.output}. {reason}")
        return super().finish(plain(results))
