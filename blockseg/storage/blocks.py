"""The grid of blocks over a volume. Block ids count in C order, as in cluster_tools."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Box = tuple[slice, ...]


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def box_within(box: Box, outer: Box) -> Box:
    """Return `box` in the coordinates of an array that holds `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))


@dataclass(frozen=True)
class Block:
    id: int
    box: Box
    volume_shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return box_shape(self.box)

    @property
    def begin(self) -> tuple[int, ...]:
        return tuple(side.start for side in self.box)

    def padded(self, before: Sequence[int], after: Sequence[int] | None = None) -> Box:
        """Return the box with a halo, cut off at the volume's faces."""
        sides = zip(self.box, before, before if after is None else after, self.volume_shape, strict=True)
        return tuple(slice(max(side.start - low, 0), min(side.stop + high, size)) for side, low, high, size in sides)


class Grid:
    def __init__(self, shape: Sequence[int], block_shape: Sequence[int]) -> None:
        self.shape = tuple(map(int, shape))
        self.block_shape = tuple(map(int, block_shape))
        self.counts = tuple(-(-size // side) for size, side in zip(self.shape, self.block_shape, strict=True))

    def __len__(self) -> int:
        return math.prod(self.counts)

    @property
    def block_voxels(self) -> int:
        return math.prod(map(min, self.shape, self.block_shape))

    def block(self, block_id: int) -> Block:
        sides = zip(map(int, np.unravel_index(block_id, self.counts)), self.block_shape, self.shape, strict=True)
        box = tuple(slice(index * side, min((index + 1) * side, size)) for index, side, size in sides)
        return Block(int(block_id), box, self.shape)

    def overlapping(self, box: Box) -> list[range]:
        """Return, per axis, the indices of the blocks that touch the box."""
        return [range(s.start // side, -(-s.stop // side)) for s, side in zip(box, self.block_shape, strict=True)]

    def ids(self, ranges: Sequence[range]) -> np.ndarray:
        return np.ravel_multi_index(np.ix_(*ranges), self.counts).reshape(-1)

    def coarser(self, factors: Sequence[int] = (2, 2, 2)) -> "Grid":
        return Grid(self.shape, np.multiply(self.block_shape, factors).tolist())

    def parents(self, block_ids: np.ndarray, factors: Sequence[int] = (2, 2, 2)) -> np.ndarray:
        """Return the ids in `coarser(factors)` of the blocks that hold these."""
        indices = [
            index // factor for index, factor in zip(np.unravel_index(block_ids, self.counts), factors, strict=True)
        ]
        return np.ravel_multi_index(indices, self.coarser(factors).counts)
