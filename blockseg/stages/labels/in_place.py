"""Changes a label volume in place: it is copied into the run folder, and then written anew from that copy.

The volume's mark lists these changes. So a later run knows its own result from a new input, also after a kill, and
never applies a change twice.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from blockseg.engine.block_stage import VolumeWriter
from blockseg.engine.context import Layout
from blockseg.engine.data.marks import layers, mark_of, token_of
from blockseg.engine.stage import Settings, reads
from blockseg.errors import DataError
from blockseg.stages.labels.writing import WriteConfig
from blockseg.storage.blocks import Block, Grid
from blockseg.storage.data import Data, Labels, Rows
from blockseg.storage.volumes.labels import read_labels

_COPY_BLOCK = (64, 256, 256)


class CopyOriginal(VolumeWriter):
    """No config enters its fingerprint: once the original is overwritten, the copy cannot be made again."""

    input: Labels = reads()

    name = "copy_original"
    config_classes = (WriteConfig,)
    bytes_per_voxel = 24
    is_sharded = False  # it has a file for each of the original's

    @cached_property
    def grid(self) -> Grid:
        sides = zip(self.form.chunks, _COPY_BLOCK, strict=True)
        return Grid(self.form.shape, [chunk * max(side // chunk, 1) for chunk, side in sides])

    @cached_property
    def block_ids(self) -> np.ndarray:
        return np.arange(len(self.grid))

    def _is_overwritten(self) -> bool:
        folder = self.context.folder
        marks = layers(mark_of(self.input, folder))
        return any(mark.get("copy") == self.output.location.key and folder.owns(mark) for mark in marks)

    def watched(self) -> list[Rows]:
        return [] if self._is_overwritten() else [self.input]

    def settings(self) -> Settings:
        return {}

    def describe(self, output: Data) -> Layout:
        return self.layout(np.uint64, self.form.chunks)

    def check_values(self, data: Data) -> None:
        if self._is_overwritten():
            raise DataError(
                f"{self.input} has been overwritten in place, so {self.output}, the copy of its original, cannot be "
                "made again. Restore the original, or go on with a new tmp_folder."
            )
        token_of(self.input)
        super().check_values(data)

    def computer(self) -> Callable[[Block], np.ndarray]:
        source = self.input.open()
        return lambda block: read_labels(source, block.box)
