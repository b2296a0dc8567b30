"""Joins the pieces that touch across block faces into connected components, and writes those."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from blockseg import storage
from blockseg.engine.block_stage import VolumeStage
from blockseg.engine.products import Folder, Product
from blockseg.kernels.tallies import first_rows, join
from blockseg.stages.configs import WriteConfig
from blockseg.stages.id_outputs import WriteRows
from blockseg.stages.id_tables import TableStage
from blockseg.stages.label_configs import MergeAssignmentsConfig, MergeFacesConfig
from blockseg.storage import Location, Volume
from blockseg.storage.blocks import Block, Grid
from blockseg.storage.graph import Numbering
from blockseg.storage.store import Store
from blockseg.storage.tables import write_table

_BYTES_PER_CONTACT = 130


class ComponentStage(TableStage):
    """Pieces are numbered from 1, block by block. The table lists those that are joined to an earlier piece."""

    @property
    def pieces(self) -> Store:
        return self.table.store.sibling("blocks")

    @property
    def contacts(self) -> Store:
        return self.table.store.sibling("contacts")

    @property
    def pieces_location(self) -> Location:
        return Location(str(self.pieces.path / "blocks.n5"), "labels")

    @cached_property
    def numbering(self) -> Numbering:
        return Numbering(self.pieces["index"]["blocks"], self.pieces["index"]["offsets"])

    @property
    def n_components(self) -> int:
        return len(self.numbering) - self.table.store["joined"].length("pieces")

    def components_of(self, start: int, stop: int) -> np.ndarray:
        """Return the components of these pieces. They count from 1 in the order of their first pieces."""
        joined = self.table.store["joined"]
        first, last = np.searchsorted(joined.mapped("pieces"), [start, stop])
        pieces, later = np.arange(start, stop), joined.rows("pieces", first, last)
        components = pieces - first - np.searchsorted(later, pieces)
        components[later - start] = joined.rows("components", first, last)
        return components.astype(np.uint64)


class MergeFaces(ComponentStage):
    """Finds the pairs of pieces that touch across the three lower faces of each block."""

    name = "merge_faces"
    unit_name = "block"
    config_classes = (MergeFacesConfig,)

    def inputs(self) -> Sequence[Location | Store]:
        return [self.pieces]

    def products(self) -> Sequence[Product]:
        return [Folder(self.contacts)]

    def memory(self) -> float:
        return 1.0

    @cached_property
    def _filled(self) -> np.ndarray:
        return self.numbering.blocks[np.diff(self.numbering.offsets) > 0]

    def units(self) -> np.ndarray:
        return self._filled

    def process(self, unit: int) -> int:
        grid, own = Grid(self.pieces.attrs["shape"], self.pieces.attrs["block_shape"]), self.pieces[unit]
        found = [np.empty((0, 2), np.int64)]
        for axis, stride in enumerate((grid.counts[1] * grid.counts[2], grid.counts[2], 1)):
            below = unit - stride
            if not grid.block(unit).begin[axis] or self._filled[np.searchsorted(self._filled, below)] != below:
                continue
            other, values = self.pieces[below], own[f"values_low_{axis}"]
            touching = (values == other[f"values_high_{axis}"]) & (values != 0)
            ends = other[f"pieces_high_{axis}"][touching], own[f"pieces_low_{axis}"][touching]
            rows = first_rows(*ends)
            pairs = join({"first": ends[0][rows], "second": ends[1][rows]}, "first", "second")
            offsets = np.array([self.numbering.span(block).start for block in (below, unit)])
            found.append(np.column_stack(list(pairs.values())) + offsets)
        write_table(self.contacts.file(unit), pairs=np.concatenate(found))
        return sum(map(len, found))

    def finish(self, results: dict[int, Any]) -> None:
        blocks = np.array([block for block, count in results.items() if count], np.int64)
        write_table(self.contacts.file("index"), blocks=blocks)
        self.contacts.update_attrs({"count": sum(results.values())})


class MergeAssignments(ComponentStage):
    """One job, which holds only the pieces that touch another across a block face."""

    name = "merge_assignments"
    config_classes = (MergeAssignmentsConfig,)

    def inputs(self) -> Sequence[Location | Store]:
        return [self.contacts]

    def products(self) -> Sequence[Product]:
        return [Folder(self.table.store)]

    def memory(self) -> float:
        return 1.0 + _BYTES_PER_CONTACT * self.contacts.attrs.get("count", 0) / 2**30

    def process(self, unit: int) -> None:
        from bioimage_cpp.utils import UnionFind

        parts = [self.contacts[block]["pairs"] for block in self.contacts["index"]["blocks"]]
        pieces, ends = np.unique(np.concatenate([np.empty((0, 2), np.int64), *parts]), return_inverse=True)
        sets = UnionFind(len(pieces))
        sets.merge(ends.reshape(-1, 2).astype(np.uint64))
        _, firsts, groups = np.unique(sets.element_labeling(), return_index=True, return_inverse=True)
        later = firsts[groups] != np.arange(len(pieces))
        numbers = pieces[firsts] - np.cumsum(later)[firsts]
        write_table(self.table.store.file("joined"), pieces=pieces[later], components=numbers[groups[later]])


class WriteComponentTable(ComponentStage, WriteRows):
    name = "write_component_table"
    config_classes = (MergeAssignmentsConfig,)

    def inputs(self) -> Sequence[Location | Store]:
        return [self.pieces, self.table.store]

    def shape(self) -> tuple[int, ...]:
        return (len(self.numbering) + 1,)

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self.components_of(start, stop)

    def attrs(self) -> dict[str, Any]:
        return {"layout": "dense", "maxId": self.n_components}


class WriteComponents(ComponentStage, VolumeStage):
    """Its input only lends its form."""

    name = "write_components"
    config_classes = (WriteConfig,)
    bytes_per_voxel = 20

    def inputs(self) -> Sequence[Location | Store]:
        return [self.pieces, self.table.store]

    @cached_property
    def source(self) -> Volume:
        return storage.open_volume(self.location("input"), axes=self.global_config.axes)

    def chunks(self) -> Sequence[int] | None:
        return self.config.chunks

    def compute(self, block: Block) -> np.ndarray:
        if not (span := self.numbering.span(block.id)):
            return np.zeros(block.shape, np.uint64)
        table = np.r_[np.uint64(0), self.components_of(span.start + 1, span.stop + 1)]
        return table[storage.open_volume(self.pieces_location).read(block.box)]

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        self.result.update_attrs({"maxId": self.n_components})
        return {"components": self.n_components}
