"""Stages that work through a volume block by block."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from blockseg import storage
from blockseg.engine.context import Context, Layout
from blockseg.engine.stage import Settings, Stage, Worker, writes
from blockseg.errors import ConfigError
from blockseg.storage.blocks import Block, Box, Boxes, Grid
from blockseg.storage.data import Data, Dataset, Labels, Overlay
from blockseg.storage.tables.table import Table
from blockseg.storage.volumes.labels import Aligned, Placement, fit, read_labels, require_same_place
from blockseg.storage.volumes.volume import Form

MAX_BLOCKS, MAX_BLOCKS_PER_VOXEL = 10_000_000, 2000  # the second keeps tiny blocks from making millions of files
MAX_BLOCK_VOXELS = 2**30
LIBRARY_GIGABYTES = 0.35
_MOST_BYTES_TO_KEEP = 300_000_000

Masking = Callable[[Box], np.ndarray | None]  # gives the mask in a box, or None if that is all of it


class BlockStage(Stage):
    """A stage whose units are the blocks that global.config selects, of the first volume among its fields."""

    unit_name = "block"
    has_own_blocks = False  # its `grid` is not that of global.config
    repeats_arrays = False  # each block takes the same few large arrays

    @property
    def bytes_per_voxel(self) -> float:
        """Of job memory."""
        return 40

    @property
    def halo(self) -> Sequence[int]:
        """How far beyond its block a unit reads."""
        return 0, 0, 0

    @property
    def reference(self) -> Dataset:
        values = (getattr(self, each.name) for each in fields(self) if each.metadata.get("role") != "output")
        return next(value for value in values if isinstance(value, Dataset))

    @property
    def form(self) -> Form:
        return self.context.form(self.reference)

    @cached_property
    def grid(self) -> Grid:
        grid = Grid(self.form.shape, self.context.shared.block_shape)
        if grid.block_voxels > MAX_BLOCK_VOXELS:
            problem = f"block_shape {grid.block_shape} is past the limit of {MAX_BLOCK_VOXELS:,} voxels"
            raise bad_setting(self.context, problem)
        return grid

    @cached_property
    def block_ids(self) -> np.ndarray:
        if self.context.job and self.context.shared.block_list_path:  # the node may not see the list
            return Table(self.context.job.inputs)["units"]
        return selected_blocks(self.context, self.grid)

    def units(self) -> np.ndarray:
        return self.block_ids

    def reach(self, data: Dataset, units: np.ndarray, halo: Sequence[int]) -> Boxes:
        """Return the voxels of an input that each of these units reads."""
        lows, highs = self.grid.boxes(units)
        lows, highs = np.maximum(lows - halo, 0), np.minimum(highs + halo, self.grid.shape)
        return self.placement(data).to_own(lows, highs) if isinstance(data, Overlay) else (lows, highs)

    def placement(self, overlay: Overlay) -> Placement:
        return Placement.of(overlay.location, self.context.form(overlay), self.form, overlay.offset)

    def aligned(self, overlay: Overlay) -> Aligned:
        return Aligned(overlay.open(), self.placement(overlay))

    def masking(self, mask: Overlay | None) -> Masking:
        return masking(self.aligned(mask) if mask else None)

    def settings(self) -> Settings:
        blocks = self.context.shared.model_dump(mode="json", include={"block_shape", "roi_begin", "roi_end"})
        places = [self.placement(data)[:2] for data in self.inputs() if isinstance(data, Overlay)]
        placed = {"overlays": {self.name: np.array(places).tolist()}} if places else {}
        return super().settings() | {"global": blocks} | placed

    def check(self) -> None:
        self.units()
        for data in self.inputs():
            if isinstance(data, Overlay):
                self.placement(data)
            elif isinstance(data, Dataset):
                require_same_place(data, self.context.form(data), self.reference, self.form)

    def check_values(self, data: Data) -> None:
        if isinstance(data, Labels | Overlay):
            if (volume := data.open()).dtype.kind in "ub" and volume.n_channels == 1:
                return
            lows, _ = self.reach(data, self.block_ids[len(self.block_ids) // 2 :][:1], (0, 0, 0))
            box = tuple(slice(low, low + 32) for low in np.minimum(lows[0], np.subtract(volume.shape, 1)).tolist())
            read_labels(volume, box) if isinstance(data, Labels) or data.holds_labels else volume.read(box)

    def layout(self, dtype: Any, chunks: Sequence[int] | None = None, n_channels: int = 1) -> Layout:
        """Describe a volume like the input. Its chunks default to half of each even block side."""
        grid, units = self.grid, self.units()
        sides = chunks or [side if side % 2 else side // 2 for side in grid.block_shape]
        region = units if len(units) < len(grid) else None
        axes = "c" * (n_channels > 1) + ("zyx" if "z" in self.form.axes else "yx")
        geometry, chunks = self.form.geometry._replace(axes=axes), list(map(min, sides, grid.shape))
        return Layout(grid.shape, np.dtype(dtype), chunks, grid.block_shape, geometry, n_channels, region)

    def padded_voxels(self) -> int:
        sides = zip(self.grid.block_shape, self.halo, self.grid.shape, strict=True)
        return math.prod(min(side + 2 * extra, size) for side, extra, size in sides)

    def keeps_memory(self) -> bool:
        """Keeping chunks and freed arrays saves time, and takes memory that large blocks can ill afford.

        Listed blocks are seldom neighbours, and a plan measures on such a list what one block needs.
        """
        is_small = self.repeats_arrays and self.bytes_per_voxel * self.padded_voxels() <= _MOST_BYTES_TO_KEEP
        return is_small and not self.context.shared.block_list_path

    def memory(self) -> float:
        if (voxels := self.padded_voxels()) > MAX_BLOCK_VOXELS:
            problem = f"a block with its halo of {tuple(self.halo)} is past the limit of {MAX_BLOCK_VOXELS:,} voxels"
            raise bad_setting(self.context, problem)
        channels_at_once = self.form.dtype.itemsize * (self.form.channels_per_chunk - 1)
        return LIBRARY_GIGABYTES + (self.bytes_per_voxel + 2 * channels_at_once) * voxels / 2**30


class VolumeWriter(BlockStage):
    """A block stage that writes a volume. A subclass gives `computer`."""

    output: Dataset = writes()

    def computer(self) -> Callable[[Block], np.ndarray]:
        """Open what a job needs, and return the function that gives a block's voxels."""
        raise NotImplementedError

    def result(self, values: np.ndarray) -> Any:
        """Return what `finish` needs of a block."""
        return None

    def settings(self) -> Settings:
        return super().settings() | {"output": self.form.geometry._asdict()}

    def worker(self) -> Worker:
        compute, sink = self.computer(), storage.open_volume(self.working(self.output), writable=True)

        def process(unit: int) -> Any:
            block = self.grid.block(unit)
            values = np.asarray(compute(block))
            sink.write(block.box, fit(values, sink.dtype, self.output.location))
            return self.result(values)

        return process


def masking(aligned: Aligned | None) -> Masking:
    def inside(box: Box) -> np.ndarray | None:
        mask = aligned.inside(box) if aligned else None
        return None if mask is None or mask.all() else mask

    return inside


def has_region(context: Context) -> bool:
    return bool(context.shared.roi_begin or context.shared.block_list_path)


def selected_blocks(context: Context, grid: Grid) -> np.ndarray:
    """Return the blocks that the region and the list in global.config select, sorted."""
    ranges = grid.overlapping(_roi(context, grid.shape))
    if context.shared.block_list_path:
        listed = _block_list(context, len(grid))
        indices = np.unravel_index(listed, grid.counts)
        ids = listed[np.all([(i >= r.start) & (i < r.stop) for i, r in zip(indices, ranges, strict=True)], axis=0)]
        if not len(ids):
            raise bad_setting(context, "block_list_path names no block inside the region", "block_list_path")
        return ids
    count, limit = math.prod(map(len, ranges)), min(MAX_BLOCKS, MAX_BLOCKS_PER_VOXEL * grid.block_voxels)
    if count > limit:
        better = ",".join(map(str, np.minimum(np.maximum(grid.block_shape, (50, 512, 512)), grid.shape)))
        problem = f"block_shape {grid.block_shape} gives {count:,} blocks, past the limit of {limit:,} for that size"
        raise bad_setting(context, problem + (f"; try {better}" if limit < MAX_BLOCKS else ""))
    return grid.ids(ranges)


def name_of_region(cell: Sequence[int], region: np.ndarray | None) -> str:
    return "" if region is None else hashlib.sha256(np.r_[cell, region].tobytes()).hexdigest()[:12]


def bad_setting(context: Context, problem: str, key: str = "block_shape") -> ConfigError:
    place = "the flag or override that sets it" if key in context.overrides.get("global", {}) else context.place()
    return ConfigError(f"{problem}. Change it in {place}.")


def _roi(context: Context, shape: Sequence[int]) -> Box:
    config = context.shared
    begin = [value or 0 for value in config.roi_begin or (0, 0, 0)]
    end = [size if at is None else min(at, size) for at, size in zip(config.roi_end or shape, shape, strict=True)]
    if any(low >= high for low, high in zip(begin, end, strict=True)):
        problem = f"The region {tuple(begin)} to {config.roi_end} holds no voxel of the shape {shape}"
        raise bad_setting(context, problem, "roi_begin")
    return tuple(map(slice, begin, end))


def _block_list(context: Context, count: int) -> np.ndarray:
    path = Path(str(context.shared.block_list_path)).expanduser()
    try:
        ids = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        problem = f"block_list_path {path} cannot be read as JSON ({error})"
        raise bad_setting(context, problem, "block_list_path") from None
    if not isinstance(ids, list) or not all(type(i) is int and 0 <= i < count for i in ids):
        problem = f"block_list_path {path} must hold a list of block ids from 0 to {count - 1}"
        raise bad_setting(context, problem, "block_list_path")
    return np.unique(np.array(ids, np.int64))
