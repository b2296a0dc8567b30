"""The mutex watershed of one block."""

import math
from collections.abc import Sequence

import numpy as np
from bioimage_cpp import segmentation


def mutex_watershed(
    boundaries: np.ndarray,
    offsets: Sequence[Sequence[int]],
    mask: np.ndarray | None,
    strides: Sequence[int],
    random: np.random.Generator | None = None,
) -> np.ndarray:
    """Label the voxels from 1. `boundaries`, which is overwritten, has a channel per offset, the short ones first.

    Offsets to a face neighbour attract, and the others repel, at every `strides` voxels or as often at `random`.
    """
    n_short = np.count_nonzero(np.abs(offsets).sum(axis=1) == 1)
    np.subtract(1, boundaries[:n_short], out=boundaries[:n_short])
    if random:
        # The library's own choice cannot be seeded. An edge that comes after all others decides nothing.
        for channel in boundaries[n_short:]:
            channel[random.random(channel.shape, np.float32) * math.prod(strides) >= 1] = -1
    return segmentation.mutex_watershed(boundaries, offsets, n_short, strides=None if random else strides, mask=mask)
