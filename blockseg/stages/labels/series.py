"""Joins the label volumes of all time points into one array with a time axis."""

from functools import cached_property
from typing import Any

import numpy as np

from blockseg import storage
from blockseg.engine.context import Layout
from blockseg.engine.stage import Settings, Stage, Worker, reads, writes
from blockseg.stages.labels.writing import WriteConfig
from blockseg.storage import Form
from blockseg.storage.blocks import Grid, box_shape
from blockseg.storage.data import Data, Labels, Rows
from blockseg.storage.volumes.labels import fit


class JoinTimePoints(Stage):
    """A unit is one block of one time point."""

    volumes: tuple[Labels, ...] = reads()
    output: Rows = writes()

    name = "join_time_points"
    unit_name = "block"
    config_classes = (WriteConfig,)
    shows_edits = True

    @property
    def form(self) -> Form:
        return self.context.form(self.volumes[0])

    def _series_of(self, count: int, sides: Any) -> tuple[int, ...]:
        return count, *sides[-len(self.form.axes) :]  # images have no z

    @cached_property
    def grid(self) -> Grid:
        chunks = np.array(self.form.chunks)
        block_shape = chunks * np.maximum(self.context.shared.block_shape // chunks, 1)
        return Grid(self._series_of(len(self.volumes), self.form.shape), self._series_of(1, block_shape.tolist()))

    def describe(self, output: Data) -> Layout:
        chunks = self._series_of(1, self.volumes[0].open().inner_chunks)
        return Layout(self.grid.shape, self.form.dtype, chunks, self.grid.block_shape)

    def settings(self) -> Settings:
        return {"output": self.form.geometry._asdict()}

    def memory(self) -> float:
        return 0.5 + 24 * self.grid.block_voxels / 2**30

    def units(self) -> np.ndarray:
        return np.arange(len(self.grid))

    def worker(self) -> Worker:
        sink = storage.open_array(self.working(self.output), writable=True)

        def process(unit: int) -> int:
            box = self.grid.block(unit).box
            labels = self.volumes[box[0].start].array()[box[1:]].reshape(box_shape(box))
            sink[box] = fit(labels, sink.dtype, self.output.location)
            return int(labels.max())

        return process

    def finish(self, results: dict[int, Any]) -> None:
        geometry = self.form.geometry._replace(axes=f"t{self.form.axes}")
        storage.open_array(self.working(self.output), writable=True).describe(geometry)
        self.annotate(self.output, maxId=max(results.values()))
