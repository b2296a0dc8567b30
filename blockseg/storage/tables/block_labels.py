"""Labels that count from 1 in each block, and what turns them into ids for the whole volume.

Labels above a block's own count are guests: pieces of a fragment that another block owns. Such a block's table also
has its guests, and the run-length coded labels of its six faces for its neighbours' guests to look up.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from blockseg.storage.blocks import Block, Grid, box_shape
from blockseg.storage.tables.store import Store, runs
from blockseg.storage.tables.table import write_table

_MAX_HOPS = 5


class BlockLabels(Store):
    def write(self, block_id: int, labels: np.ndarray, **more: np.ndarray) -> None:
        from numcodecs import zstd

        packed = zstd.compress(np.ascontiguousarray(labels, np.uint16 if labels.max() < 2**16 else np.uint32), -1)
        write_table(self.file(block_id), labels=np.frombuffer(packed, np.uint8), **more)

    @staticmethod
    def coded_faces(planes: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        starts = [np.flatnonzero(np.r_[True, face[1:] != face[:-1]]).astype(np.uint32) for face in planes]
        return {f"face_{i}": np.stack([starts[i], face[starts[i]]]) for i, face in enumerate(planes)}

    def finish(self, grid: Grid, counts: dict[int, int]) -> int:
        """Record how many labels each block owns, and return their sum."""
        offsets = np.cumsum([0, *counts.values()], dtype=np.int64)
        write_table(self.file("index"), blocks=np.fromiter(counts, np.int64), offsets=offsets)
        self.update_attrs({"shape": grid.shape, "block_shape": grid.block_shape})
        return int(offsets[-1])

    @cached_property
    def blocks(self) -> np.ndarray:
        return self["index"]["blocks"]

    @cached_property
    def offsets(self) -> np.ndarray:
        return self["index"]["offsets"].astype(np.int64)

    def span(self, block_id: int) -> range:
        """Return the ids that the block owns, counted from 0."""
        place = int(np.searchsorted(self.blocks, block_id))
        if place == len(self.blocks) or self.blocks[place] != block_id:
            return range(0)
        return range(self.offsets[place], self.offsets[place + 1])

    def local(self, block: Block, halo: Sequence[int] = (0, 0, 0)) -> np.ndarray:
        """Return the labels as they were written, which may have been with a halo."""
        shape = box_shape(block.padded(halo))
        return self._stored(block.id, shape).astype(np.uint32) if self.span(block.id) else np.zeros(shape, np.uint32)

    def _stored(self, block_id: int, shape: Sequence[int]) -> np.ndarray:
        from numcodecs import zstd

        raw = zstd.decompress(self[block_id]["labels"])
        return np.frombuffer(raw, f"u{len(raw) // math.prod(shape)}").reshape(shape)

    def read(self, block: Block, grid: Grid) -> np.ndarray:
        """Return the block's labels as uint64 ids that are consecutive over the volume."""
        if not (span := self.span(block.id)):
            return np.zeros(block.shape, np.uint64)
        ids, table = np.r_[0, np.arange(span.start, span.stop) + 1], self[block.id]
        if "fallbacks" in table:
            found = self._follow(grid, block.id, np.arange(table.length("fallbacks")), _MAX_HOPS)
            ids = np.r_[ids, np.where(found > 0, found, ids[table["fallbacks"]])]
        ids, labels = ids.astype(np.uint64), np.empty(block.shape, np.uint64)
        for local, plane in zip(self._stored(block.id, block.shape), labels, strict=True):  # it stays in the cache
            ids.take(local, out=plane)
        return labels

    def _follow(self, grid: Grid, block_id: int, guests: np.ndarray, hops: int) -> np.ndarray:
        """Return the ids of these guests, or 0 where the trail is lost."""
        table, found = self[block_id], np.zeros(len(guests), np.int64)
        for face, rows in runs(table["faces"][guests]):
            neighbour = block_id + (1 if face % 2 else -1) * grid.strides[face // 2]
            if not (span := self.span(neighbour)):
                continue
            starts, values = self[neighbour][f"face_{face ^ 1}"]
            labels = values[np.searchsorted(starts, table["anchors"][guests[rows]], "right") - 1].astype(np.int64)
            ids, onward = np.where(labels > 0, span.start + labels, 0), labels > len(span)
            further = labels[onward] - len(span) - 1
            ids[onward] = self._follow(grid, neighbour, further, hops - 1) if hops and onward.any() else 0
            found[rows] = ids
        return found
