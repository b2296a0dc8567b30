"""Makes ids consecutive, and removes small objects."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from blockseg.engine.config.model import Config, resources_for
from blockseg.engine.stage import Step, reads
from blockseg.errors import DataError
from blockseg.kernels.measure.tallies import Runs, count_voxels, join
from blockseg.stages.labels.writing import FindLabelingConfig, FindUniquesConfig, Relabelling, WriteConfig, shifted
from blockseg.stages.maps import Map
from blockseg.stages.measure.bundles import with_sightings
from blockseg.stages.measure.id_tables import MergeRanges, TallyBlocks
from blockseg.stages.measure.rows import RowsWriter
from blockseg.storage import Volume
from blockseg.storage.blocks import Block, Box
from blockseg.storage.data import Data
from blockseg.storage.tables.id_tables import Columns, IdTable
from blockseg.storage.tables.store import Store
from blockseg.storage.volumes.labels import first_position, read_labels

SizeFilterConfig = resources_for("size_filter_blocks", "finding the objects that are too small")
MergeUniquesConfig = resources_for("merge_uniques", "listing the ids of a volume")


class BackgroundFilterConfig(Config, file="background_size_filter"):
    """Resources for setting small objects to 0."""


class FillingFilterConfig(Config, file="filling_size_filter"):
    """Resources for giving the voxels of small objects to their neighbours."""


def _first_new_id(table: IdTable) -> int:
    """Id 0 stays 0, and no other becomes it."""
    return 1 - table.rows_below(1)


class FindUniques(TallyBlocks):
    config_classes = (FindUniquesConfig,)

    def tallier(self) -> Callable[[Block], Columns]:
        source = self.ids.open()
        return lambda block: count_voxels(read_labels(source, block.box))


class FindLabeling(MergeRanges):
    """Lists the ids, so that an id's row is its new id. With a threshold, it lists those of large objects only."""

    size_threshold: int | None = None

    @property
    def config_classes(self) -> Sequence[type[Config]]:
        return (FindLabelingConfig,) if self.size_threshold is None else (SizeFilterConfig, FindLabelingConfig)

    def rows_of(self, number: int) -> Columns:
        rows = join(self.tallies.gather(number, ("ids", "sizes")), "ids")
        return {"ids": rows["ids"][rows["sizes"] >= (self.size_threshold or 0)]}


class MergeUniques(FindLabeling):
    config_classes = (MergeUniquesConfig,)


class WriteUniques(RowsWriter):
    table: IdTable = reads()

    name = "write_uniques"
    config_classes = (MergeUniquesConfig,)

    def shape(self) -> tuple[int, ...]:
        return (len(self.table),)

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self.table.rows("ids", start, stop)

    def attrs(self) -> dict[str, Any]:
        return {}


class WriteLabeling(RowsWriter):
    """Writes a row of old and new id for each id."""

    table: IdTable = reads()
    around: Store | None = reads(default=None)

    name = "write_labeling"
    config_classes = (FindLabelingConfig,)

    def shape(self) -> tuple[int, ...]:
        return len(self.table), 2

    def rows(self, start: int, stop: int) -> np.ndarray:
        new_ids = np.arange(start, stop, dtype=np.uint64) + _first_new_id(self.table)
        return np.column_stack([self.table.rows("ids", start, stop), shifted(new_ids, self.around)])


class WriteListed(Relabelling):
    """Keeps the ids that the table lists, and sets the others to 0."""

    table: IdTable = reads()
    relabel: bool = True
    kind: type[Config] | None = None  # the config of the size filter that it is
    sightings: Store | None = reads(default=None)  # `table.look_up` reads them

    def as_step(self) -> Step:
        return with_sightings(self, self.table.tallies, self.table, ("rows",))

    @property
    def name(self) -> str:
        return self.kind.file if self.kind else "write_relabel"

    @property
    def config_classes(self) -> Sequence[type[Config]]:
        return (*filter(None, [self.kind]), WriteConfig)

    @property
    def has_new_ids(self) -> bool:
        return self.relabel

    def new_ids(self, ids: np.ndarray, block: Block) -> np.ndarray:
        (rows,) = self.table.look_up(ids, "rows", near=block.id)
        return ((rows + _first_new_id(self.table)).astype(np.uint64) if self.relabel else ids) * (rows >= 0)


class FillSmallObjects(WriteListed):
    """Lets the objects that are kept flood the small ones in each block, over a height map."""

    heights: Map = reads()
    preserve_zeros: bool

    bytes_per_voxel = 48

    def check(self) -> None:
        super().check()
        count, heights = self.context.form(self.heights).n_channels, self.heights
        is_unclear = count > 1 and not heights.names_channels
        if is_unclear or (heights.channel_end or 0) > count or not heights.boundary_channels(count):
            raise DataError(
                f"The height map {heights} has {count} channel(s). Choose those to average with "
                f'"channel_begin" and "channel_end", from 0 to {count}, in {self.context.place()}.'
            )

    def check_values(self, data: Data) -> None:
        self._heights(self.heights.open(), (slice(0, 1),) * 3) if data is self.heights else super().check_values(data)

    def labeller(self) -> Callable[[Block], np.ndarray]:
        from bioimage_cpp.segmentation import watershed

        source, heights = self.input.open(), self.heights.open()

        def label(block: Block) -> np.ndarray:
            found = Runs.of(read_labels(source, block.box))
            table, is_open = self.new_ids(found.ids, block), (found.ids != 0) | (not self.preserve_zeros)
            if not table.any() or table[is_open].all():
                return found.filled(table, block.shape)
            seeds = found.filled(np.arange(1, len(table) + 1, dtype=np.uint32) * (table != 0), block.shape)
            mask = None if is_open.all() else found.filled(is_open, block.shape)
            return np.r_[np.uint64(0), table][watershed(self._heights(heights, block.box), seeds, mask=mask)]

        return label

    def _heights(self, volume: Volume, box: Box) -> np.ndarray:
        channels = volume.each_channel(box, self.heights.boundary_channels(volume.n_channels))
        heights = reduce(np.add, (values.astype(np.float32, copy=False) for _, values in channels))
        if not (finite := np.isfinite(heights)).all():
            position = first_position(~finite, box)[1]
            raise DataError(f"{self.heights} is NaN or infinite at (z, y, x) = {position}. Repair it.")
        return -heights if self.heights.invert else heights
