"""What the stages that write label volumes share."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import Field

from blockseg.engine.block_stage import BlockStage, VolumeWriter
from blockseg.engine.config.model import Config, Shape, resources_for
from blockseg.engine.context import Layout
from blockseg.engine.stage import Worker, reads, writes
from blockseg.errors import ConfigError, DataError
from blockseg.kernels.measure.tallies import Runs
from blockseg.storage.blocks import Block
from blockseg.storage.data import Data, Dataset, Labels, Overlay
from blockseg.storage.tables.store import Store
from blockseg.storage.volumes.labels import blocks_with_data, read_labels


class WriteConfig(Config, file="write"):
    """Writing label volumes."""

    chunks: Shape | None = Field(None, description="Chunks of new volumes. Automatic: half of each even block side.")
    allow_empty_assignments: bool = Field(False, description="Ids that a table or a solution lacks keep their value.")


FindUniquesConfig = resources_for("find_uniques", "giving the fragments consecutive ids")
FindLabelingConfig = resources_for("find_labeling", "giving the fragments consecutive ids")


class FindLargest(BlockStage):
    """Finds the largest value of a volume: in the selected blocks, or in those `outside` them that hold any."""

    input: Dataset = reads()
    output: Store = writes()
    outside: bool = False

    name = "find_largest"
    config_classes = (FindUniquesConfig,)
    bytes_per_voxel = 16

    @cached_property
    def _units(self) -> np.ndarray:
        if not self.outside:
            return self.block_ids
        return np.setdiff1d(np.fromiter(blocks_with_data(self.input.open(), self.grid), np.int64), self.block_ids)

    def units(self) -> np.ndarray:
        return self._units

    def worker(self) -> Worker:
        volume = self.input.open()

        def process(unit: int) -> int:
            channels = volume.each_channel(self.grid.block(unit).box, range(volume.n_channels))
            return max(int(np.nanmax(values, initial=0)) for _, values in channels)

        return process

    def finish(self, results: dict[int, Any]) -> None:
        self.output.update_attrs({"largest": max(results.values(), default=0)})


def largest_in(found: Store | None) -> int:
    return found.attrs["largest"] if found else 0


def shifted(ids: np.ndarray, around: Store | None) -> np.ndarray:
    """Move new ids past those that lie around the region. 0 stays."""
    if not (largest := largest_in(around)):
        return ids
    if largest + int(ids.max(initial=0)) >= 2**64:
        raise DataError(f"The labels around the region reach {largest}, which leaves no unused ids. Relabel them.")
    return ids + np.uint64(largest) * (ids != 0)


class LabelWriter(VolumeWriter):
    """A subclass gives `labeller`. In a region of a volume that has other labels, new ids are unused ones."""

    around: Store | None = reads(default=None)  # what `FindLargest` found outside the region

    repeats_arrays = True

    @property
    def config_classes(self) -> Sequence[type[Config]]:
        return (WriteConfig,)

    @property
    def has_new_ids(self) -> bool:
        return True

    def labeller(self) -> Callable[[Block], np.ndarray]:
        """Open what a job needs, and return the function that gives a block's uint64 labels."""
        raise NotImplementedError

    def computer(self) -> Callable[[Block], np.ndarray]:
        label = self.labeller()
        return (lambda block: shifted(label(block), self.around)) if self.around and self.has_new_ids else label

    def describe(self, output: Data) -> Layout:
        return self.layout(np.uint64, self.context.load(WriteConfig).chunks)

    def result(self, values: np.ndarray) -> int:
        return int(values.max())

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        largest = max(largest_in(self.around), *results.values())
        self.annotate(self.output, maxId=largest)
        return {"maxId": largest}


class Relabelling(LabelWriter):
    """A stage that replaces each id of a label volume."""

    input: Labels = reads()
    mask: Overlay | None = reads(default=None)

    @property
    def bytes_per_voxel(self) -> float:
        return 24

    def new_ids(self, ids: np.ndarray, block: Block) -> np.ndarray:
        """Return the uint64 that replaces each of these sorted ids."""
        raise NotImplementedError

    def with_missing(self, ids: np.ndarray, new_ids: np.ndarray, missing: np.ndarray, table: object) -> np.ndarray:
        """Let the ids that a table is `missing` keep their value, if they are 0 or the config allows it."""
        if ids[missing].any() and not self.context.load(WriteConfig).allow_empty_assignments:
            raise DataError(
                f"{table} has no new id for {ids[missing].max()} of {self.input}. Check that they belong together, "
                f'or keep such ids with "allow_empty_assignments": true in {self.context.place(WriteConfig)}.'
            )
        return np.where(missing, ids, new_ids)

    def check(self) -> None:
        super().check()
        if self.output.in_place and len(self.block_ids) < len(self.grid):
            raise ConfigError(
                f"{self.context.place()} selects a region, but only the whole of {self.output} can be changed in "
                "place. Give another output_key."
            )

    def labeller(self) -> Callable[[Block], np.ndarray]:
        source, inside = self.input.open(), self.masking(self.mask)

        def label(block: Block) -> np.ndarray:
            labels, mask = read_labels(source, block.box), inside(block.box)
            found = Runs.of(labels if mask is None else labels * mask)
            del labels
            values = found.filled(self.new_ids(found.ids, block), block.shape)
            return values if mask is None else np.multiply(values, mask, out=values)

        return label
