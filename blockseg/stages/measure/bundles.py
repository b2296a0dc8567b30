"""Stages that run only where ids are scattered, so that each block has some of every range.

Rows then go between blocks and ranges by way of bundles: runs of blocks with as many rows as a range. The reads are
bundles times ranges, where they would be blocks times ranges.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from blockseg.engine.config.model import Config
from blockseg.engine.stage import Repeat, Settings, Stage, reads, writes
from blockseg.kernels.measure.tallies import stacked
from blockseg.storage.data import Rows
from blockseg.storage.graph.problem import Solution
from blockseg.storage.graph.shards import Numbering
from blockseg.storage.tables.id_tables import BUNDLED, SENDERS, Columns, IdTable, Tallies
from blockseg.storage.tables.store import Routes, Store
from blockseg.storage.tables.table import write_parcels, write_table


class Detour(Stage):
    """Prepares an input for the stage `of`, with the resources of that."""

    of: Stage

    unit_name = "bundle"
    purpose: ClassVar[str]

    @property
    def name(self) -> str:
        return f"{self.of.title}_{self.purpose}"

    @property
    def config_classes(self) -> Sequence[type[Config]]:
        return self.of.config_classes

    def settings(self) -> Settings:
        return {}


def _if(is_needed: Callable[[], bool], detour: Sequence[Detour], **inputs: Any) -> Repeat:
    """Return the step that takes a detour where it is needed, and then gives its stage these inputs."""
    ends = detour[0].of, replace(detour[0].of, **inputs)
    return Repeat(lambda _: detour, lambda _: is_needed(), ends.__getitem__, 1)


def _by_id(rows: Columns) -> Columns:
    order = np.argsort(rows["ids"], kind="stable")
    return {name: column[order] for name, column in rows.items()}


class BundleTallies(Detour):
    tallies: Tallies = reads()
    output: Tallies = writes()
    columns: Sequence[str]  # all, if there are none

    purpose = "bundles"

    def units(self) -> np.ndarray:
        return np.arange(len(self.tallies.first_units))

    def _rows_of(self, unit: int) -> Columns:
        table = self.tallies[unit]
        return {name: table[name] for name in self.columns or table} | {SENDERS: np.full(table.length("ids"), unit)}

    def process(self, unit: int) -> list[Any]:
        return self.output.write(unit, _by_id(stacked(list(map(self._rows_of, self.tallies.bundle(unit))))))

    def finish(self, results: dict[int, Any]) -> None:
        self.output.finish(results, self.tallies.first_ids)
        self.output.update_attrs({BUNDLED: True})


def through_bundles(stage: Stage, field: str, columns: Sequence[str]) -> Repeat:
    """Return the step of a stage that gathers these columns, by range, from the tallies in one of its fields."""
    tallies: Tallies = getattr(stage, field)
    stores: dict[str, Any] = {"tallies": tallies, "output": tallies.bundles}
    bundling = BundleTallies(stage.context, of=stage, **stores, columns=columns)
    return _if(lambda: tallies.is_scattered, [bundling], **{field: bundling.output})


class LookUp(Detour):
    """Answers for the ids of one range, in a parcel for each bundle that saw any."""

    tallies: Tallies = reads()
    table: IdTable = reads()
    output: Store = writes()
    columns: Sequence[str]

    unit_name, purpose = "range", "look_up"

    def units(self) -> np.ndarray:
        return np.arange(len(self.tallies.first_ids))

    def process(self, unit: int) -> list[int]:
        rows = self.tallies.bundles.gather(unit, ("ids", SENDERS))
        rows |= zip(self.columns, self.table.look_up(rows["ids"], *self.columns), strict=True)
        bundles = np.searchsorted(self.tallies.first_units, rows[SENDERS], "right") - 1
        return write_parcels(self.output.file(unit), bundles, **rows)

    def finish(self, results: dict[int, Any]) -> None:
        write_table(self.output.file("index"), **Routes.from_senders(results))


class SortSightings(Detour):
    """Sorts the answers for one bundle by block."""

    tallies: Tallies = reads()
    answers: Store = reads()
    output: Store = writes()
    columns: Sequence[str]

    purpose = "sightings"

    def units(self) -> np.ndarray:
        return np.arange(len(self.tallies.first_units))

    def process(self, unit: int) -> None:
        names, ranges = ("ids", *self.columns), Routes(self.answers["index"]).senders(unit)
        parcels = (self.answers[number].parcel(unit, SENDERS, *names) for number in ranges)
        blocks, *columns = map(np.concatenate, zip(*parcels, strict=True))
        write_parcels(self.output.file(unit), blocks, **dict(zip(names, columns, strict=True)))

    def finish(self, results: dict[int, Any]) -> None:
        write_table(self.output.file("index"), first_units=self.tallies.first_units)


def with_sightings(stage: Stage, tallies: Tallies, table: IdTable, columns: Sequence[str]) -> Repeat:
    """Return the step of a stage that looks up these columns for each block, in the table merged from `tallies`."""
    common: dict[str, Any] = {"of": stage, "tallies": tallies, "columns": columns}
    looking = LookUp(stage.context, **common, table=table, output=table.sibling("answers", Store))
    sorting = SortSightings(stage.context, **common, answers=looking.output, output=table.sightings)
    return _if(lambda: BUNDLED in table.attrs, [looking, sorting], sightings=sorting.output)


class SolvedNodes(Tallies):
    def from_to(self, low: np.uint64, high: np.uint64) -> tuple[np.ndarray, np.ndarray]:
        """Return the dense ids and the segments of the nodes with these fragment ids, in the order of those."""
        parts = [{name: table.rows(name, *span) for name in table} for _, table, *span in self.between(low, high)]
        rows = _by_id(stacked(parts))
        return rows["dense"], rows["segments"]


class BundleSolution(Detour):
    """Sorts the nodes of a bundle of shards by fragment id, each with its segment."""

    solution: Solution = reads()
    output: SolvedNodes = writes()

    purpose = "bundles"

    def _bundles(self) -> Numbering:
        index = self.solution.nodes.index
        offsets, count = index["offsets"], index.length("first_ids")
        starts = np.unique(
            np.r_[offsets[np.searchsorted(offsets, np.arange(count) * offsets[-1] // count)], offsets[-1]]
        )
        return Numbering(np.arange(len(starts) - 1), starts)

    def units(self) -> np.ndarray:
        return self._bundles().blocks

    def process(self, unit: int) -> list[Any]:
        span = self._bundles().span(unit)
        nodes = np.arange(span.start, span.stop)
        ids, segments = self.solution.problem.graph.of_nodes("ids", nodes, np.uint64), self.solution.of_nodes(nodes)
        return self.output.write(unit, _by_id({"ids": ids, "dense": nodes, "segments": segments}))

    def finish(self, results: dict[int, Any]) -> None:
        self.output.finish(results)


def with_solved_nodes(stage: Stage, solution: Solution, output: Rows) -> Repeat:
    """Return the step of a stage that needs the segments of one range of fragments at a time."""
    folder = stage.context.folder
    solved = SolvedNodes(folder.scratch_for("solved", folder.at_home(output.location)))
    bundling = BundleSolution(stage.context, of=stage, solution=solution, output=solved)
    return _if(lambda: solution.nodes.is_scattered, [bundling], solved=solved)
