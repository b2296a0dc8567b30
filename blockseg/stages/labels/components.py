"""Joins the pieces that touch across block faces into connected components, and writes those.

Pieces are numbered from 1, block by block. They are merged in ranges that consist of whole blocks.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from blockseg.engine.config.model import resources_for
from blockseg.engine.context import Context
from blockseg.engine.stage import Repeat, Stage, Worker, reads, writes
from blockseg.kernels.measure.tallies import first_rows, join, links_to_first
from blockseg.stages.labels.writing import LabelWriter, largest_in, shifted
from blockseg.stages.measure.rows import RowsWriter
from blockseg.storage.blocks import Block, Grid
from blockseg.storage.data import Dataset
from blockseg.storage.graph.shards import Numbering
from blockseg.storage.tables.block_labels import BlockLabels
from blockseg.storage.tables.id_tables import IdTable
from blockseg.storage.tables.store import Routes, Store, runs
from blockseg.storage.tables.table import write_parcels, write_table

ROWS_PER_RANGE = 2**19  # pieces and contacts
_BYTES_PER_ROW = 200
_MOST_ROUNDS = 6


MergeFacesConfig = resources_for("merge_faces", "finding the components that touch across block faces")
MergeAssignmentsConfig = resources_for("merge_assignments", "joining the components that touch across block faces")


class Contacts(Store):
    """The pairs of pieces that touch, the earlier one first, in a file per block."""

    @cached_property
    def ranges(self) -> Numbering:
        offsets = self["index"]["offsets"]
        return Numbering(np.arange(len(offsets) - 1), offsets)

    def pending(self, number: int) -> list[np.ndarray]:
        index = self["index"]
        rows = index.search("first_pieces", self.ranges.offsets[number : number + 2])
        return [self[block]["pairs"] for block in index.rows("blocks", *rows)]


class Links(IdTable):
    """Pieces, each with an earlier one of its component. A piece without a link is a root."""

    def pending(self, number: int) -> list[np.ndarray]:
        return [self[sender].parcel(number, "pairs")[0] for sender in Routes(self["index"]).senders(number)]

    def roots(self, pieces: np.ndarray) -> np.ndarray:
        roots, places = np.unique(pieces, return_inverse=True)
        rows = np.arange(len(roots))
        while len(rows):
            ids, inverse = np.unique(roots[rows], return_inverse=True)
            firsts = self.columns(ids, "firsts")[0][inverse]
            rows = rows[firsts > 0]
            roots[rows] = firsts[firsts > 0]
        return roots[places]

    def count_below(self, pieces: np.ndarray) -> np.ndarray:
        """Return how many of the pieces before each of these have a link."""
        counts = np.empty(len(pieces), np.int64)
        for number, places in runs(np.searchsorted(self._first_ids, pieces, "right") - 1):
            counts[places] = self._rows_before[number] + self[number].search("ids", pieces[places])
        return counts


class Components(Store):
    """The component of each piece, in a file per range. They count from 1 in the order of their first pieces."""

    @cached_property
    def contacts(self) -> Contacts:
        return self.sibling("contacts", Contacts)

    def of(self, pieces: np.ndarray) -> np.ndarray:
        return self.contacts.ranges.gather(self, "components", pieces, np.uint64)


class MergeFaces(Stage):
    """Finds the pairs of pieces that touch across the three lower faces of each block."""

    pieces: BlockLabels = reads()
    output: Store = writes()

    unit_name = "block"
    config_classes = (MergeFacesConfig,)

    def units(self) -> np.ndarray:
        return self.pieces.blocks[np.diff(self.pieces.offsets) > 0]

    def worker(self) -> Worker:
        pieces, grid = self.pieces, Grid(self.pieces.attrs["shape"], self.pieces.attrs["block_shape"])

        def process(unit: int) -> int:
            own, found = pieces[unit], [np.empty((0, 2), np.int64)]
            for axis, below in enumerate(unit - stride for stride in grid.strides):
                if not grid.block(unit).begin[axis] or not pieces.span(below):
                    continue
                other, values = pieces[below], own[f"values_low_{axis}"]
                touching = (values == other[f"values_high_{axis}"]) & (values != 0)
                ends = other[f"pieces_high_{axis}"][touching], own[f"pieces_low_{axis}"][touching]
                rows = first_rows(*ends)
                pairs = join({"first": ends[0][rows], "second": ends[1][rows]}, "first", "second")
                offsets = np.array([pieces.span(block).start for block in (below, unit)])
                found.append(np.column_stack(list(pairs.values())) + offsets)
            write_table(self.output.file(unit), pairs=np.concatenate(found))
            return sum(map(len, found))

        return process

    def finish(self, results: dict[int, Any]) -> None:
        blocks, totals = self.pieces.blocks, self.pieces.offsets
        contacts = np.array([results.get(block, 0) for block in blocks.tolist()], np.int64)
        rows, first_pieces = contacts + np.diff(totals), totals[:-1] + 1
        ranges = (np.cumsum(rows) - rows) // ROWS_PER_RANGE
        offsets = np.unique(np.r_[0, first_pieces[first_rows(ranges)[1:]], totals[-1] + 1])
        index = {"offsets": offsets, "blocks": blocks[contacts > 0], "first_pieces": first_pieces[contacts > 0]}
        write_table(self.output.file("index"), **index)
        self.output.update_attrs({"most_rows": int(rows.max())})


class _OnRanges(Stage):
    contacts: Contacts = reads()
    links: Links | None = reads(default=None)  # those of the round before

    unit_name = "range"
    config_classes = (MergeAssignmentsConfig,)

    def units(self) -> np.ndarray:
        return self.contacts.ranges.blocks

    def memory(self) -> float:
        return 1.0 + _BYTES_PER_ROW * self.contacts.attrs.get("most_rows", 0) / 2**30

    def pending(self, number: int) -> np.ndarray:
        """Return the connected pairs of pieces that have yet to be linked, of which this range has the later one."""
        return np.concatenate([np.empty((0, 2), np.int64), *(self.links or self.contacts).pending(number)])

    def roots(self, pieces: np.ndarray) -> np.ndarray:
        return self.links.roots(pieces) if self.links else pieces


class LinkComponents(_OnRanges):
    """One round, in which each range links its pieces to the first piece that it knows them to be connected to.

    Where that connects two roots in earlier ranges, it leaves the pair to the range of the later one. So trees grow
    together as in Borůvka's algorithm, and few rounds are needed however far a component winds.
    """

    output: Links = writes()
    round: int

    name = "link_components"

    @property
    def title(self) -> str:
        return f"{self.name}_r{self.round}"

    def process(self, unit: int) -> list[Any]:
        pairs, ranges = self.pending(unit), self.contacts.ranges
        if self.links:
            pairs = np.concatenate([pairs, np.column_stack([self.links[unit]["firsts"], self.links[unit]["ids"]])])
        pairs[:, 0] = self.roots(pairs[:, 0])
        links = links_to_first(pairs)
        left, own = np.split(links, [np.searchsorted(links[:, 1], ranges.span(unit).start)])
        columns = {"pairs": left, "firsts": own[:, 0], "ids": own[:, 1]}
        return [len(own), len(left), write_parcels(self.output.file(unit), ranges.owners(left[:, 1]), **columns)]

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        linked, left, addresses = zip(*results.values(), strict=True)
        index = {"first_ids": self.contacts.ranges.offsets[:-1], "rows_before": np.cumsum([0, *linked])}
        write_table(self.output.file("index"), **index, **Routes.from_senders(dict(enumerate(addresses))))
        self.output.update_attrs({"pending": sum(left)})
        return {"pending": sum(left)}


class MergeAssignments(_OnRanges):
    """Numbers the pieces of each range by their roots. Each job first links the few pairs that the rounds have left."""

    output: Components = writes()

    def memory(self) -> float:
        return super().memory() + _BYTES_PER_ROW * (self.links.attrs.get("pending", 0) if self.links else 0) / 2**30

    def worker(self) -> Worker:
        pairs = np.concatenate([self.pending(number) for number in self.units().tolist()])
        firsts, linked = np.ascontiguousarray(links_to_first(self.roots(pairs.reshape(-1)).reshape(-1, 2)).T)

        def process(unit: int) -> int:
            span = self.contacts.ranges.span(unit)
            roots = np.arange(span.start, span.stop)
            if self.links:
                roots[self.links[unit]["ids"] - span.start] = self.roots(self.links[unit]["firsts"])
            is_linked = np.isin(roots, linked)
            roots[is_linked] = firsts[np.searchsorted(linked, roots[is_linked])]
            components = roots - np.searchsorted(linked, roots) - (self.links.count_below(roots) if self.links else 0)
            write_table(self.output.file(unit), components=components.astype(np.uint64))
            return int(components.max())

        return process

    def finish(self, results: dict[int, Any]) -> None:
        self.output.update_attrs({"maxId": max(results.values())})


def merging(context: Context, output: Components) -> Repeat:
    """Return rounds for as long as more pairs are pending than one range holds, and then the numbering."""

    def links(rounds: int) -> Links | None:
        return output.sibling(f"links_{rounds - 1}", Links) if rounds else None

    def one_round(number: int) -> list[Stage]:
        stores: dict[str, Any] = {"contacts": output.contacts, "links": links(number), "output": links(number + 1)}
        return [LinkComponents(context, **stores, round=number)]

    def is_needed(number: int) -> bool:
        before = links(number)
        return before.attrs["pending"] > ROWS_PER_RANGE if before else len(output.contacts.ranges.blocks) > 1

    def numbering(rounds: int) -> Stage:
        return MergeAssignments(context, contacts=output.contacts, links=links(rounds), output=output)

    return Repeat(one_round, is_needed, numbering, _MOST_ROUNDS)


class WriteComponentTable(RowsWriter):
    components: Components = reads()
    around: Store | None = reads()

    name = "write_component_table"
    config_classes = (MergeAssignmentsConfig,)

    def shape(self) -> tuple[int, ...]:
        return (len(self.components.contacts.ranges),)

    def rows(self, start: int, stop: int) -> np.ndarray:
        return shifted(self.components.of(np.arange(start, stop)), self.around)

    def attrs(self) -> dict[str, Any]:
        return {"layout": "dense", "maxId": largest_in(self.around) + self.components.attrs["maxId"]}


class WriteComponents(LabelWriter):
    like: Dataset
    pieces: BlockLabels = reads()
    components: Components = reads()

    name = "write_components"
    bytes_per_voxel = 20

    def labeller(self) -> Callable[[Block], np.ndarray]:
        def label(block: Block) -> np.ndarray:
            if not (span := self.pieces.span(block.id)):
                return np.zeros(block.shape, np.uint64)
            components = self.components.of(np.arange(span.start, span.stop) + 1)
            return np.r_[np.uint64(0), components][self.pieces.local(block)]

        return label

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        self.annotate(self.output, maxId=largest_in(self.around) + (count := self.components.attrs["maxId"]))
        return {"components": count}
