"""Lets fragments run on across block faces.

A block's watershed also covers its halo, so it knows which of its pieces grew from a seed in another block. Such a
guest piece takes the id that the neighbour gives the voxel across the face. Left on its own it would be a sliver,
mostly membrane, that no cost could tell from a real boundary, and the result would have seams.
"""

from typing import NamedTuple

import numpy as np

from blockseg.kernels.fragments import basins
from blockseg.kernels.fragments.watershed import Flooded
from blockseg.kernels.labels.runs import find_pieces


class Guests(NamedTuple):
    """One row per guest piece. Their labels follow those of the block's own fragments."""

    faces: np.ndarray  # 2 * axis, plus 1 for the upper face
    anchors: np.ndarray  # flat index in that face
    fallbacks: np.ndarray  # the own fragment to join where the neighbour has no answer


def crop(flooded: Flooded, core: tuple[slice, ...], in_2d: bool) -> tuple[np.ndarray, int, Guests]:
    """Return the core's labels, the number of its own fragments, and its guests."""
    pieces, count = find_pieces(flooded.labels[core])
    begin, end = np.array([(side.start, side.stop) for side in core]).T
    seeds = np.column_stack(np.unravel_index(flooded.seeds, flooded.labels.shape))
    inside = np.all((seeds >= begin) & (seeds < end), axis=1)
    deepest = np.tile(begin, (flooded.n_fragments + 1, 1))
    deepest[flooded.labels.reshape(-1)[flooded.seeds]] = seeds

    faces, anchors, best = np.full(count + 1, -1), np.zeros(count + 1, np.int64), np.full(count + 1, np.inf)
    for face in range(6):
        axis, upper = divmod(face, 2)
        beyond = end[axis] if upper else begin[axis] - 1
        if not 0 <= beyond < flooded.labels.shape[axis]:
            continue
        across, within = ((*core[:axis], at, *core[axis + 1 :]) for at in (beyond, beyond + 1 - 2 * upper))
        fragments = flooded.labels[across].reshape(-1)
        places = np.flatnonzero((fragments == flooded.labels[within].reshape(-1)) & (fragments != 0))
        seed_at = deepest[fragments[places], axis]
        # A face towards the seed comes first, so that a chain of guests ends there; then the most interior voxel.
        ranks = flooded.heights[across].reshape(-1)[places] + 2.0 * (seed_at < beyond if upper else seed_at > beyond)
        touching = face_of(pieces, face)[places]
        lowest = np.full(count + 1, np.inf)
        np.minimum.at(lowest, touching, ranks)
        chosen = (ranks == lowest[touching]) & (ranks < best[touching])
        faces[touching[chosen]], anchors[touching[chosen]], best = face, places[chosen], np.minimum(best, lowest)

    is_own = faces < 0
    is_own[pieces[tuple((seeds[inside] - begin).T)]] = True
    hosts = _hosts(pieces, is_own, in_2d)
    is_own[hosts] = True
    order = np.argsort(~is_own, kind="stable")
    labels, n_own = np.argsort(order).astype(np.uint32), int(is_own.sum()) - 1
    basins.relabel_in_place(pieces.reshape(-1), labels)
    guests = order[n_own + 1 :]
    return pieces, n_own, Guests(faces[guests].astype(np.uint8), anchors[guests], labels[hosts[guests]])


def _hosts(pieces: np.ndarray, is_own: np.ndarray, in_2d: bool) -> np.ndarray:
    """Return for each piece an own one that it reaches along the block's faces, or else the first that it reaches."""
    passes = []
    for face in range(2 if in_2d else 0, 6):
        plane = np.ascontiguousarray(np.moveaxis(pieces, face // 2, 0)[-(face % 2)])
        plane = plane[:, None] if in_2d else plane[None]
        passes.append(basins.find_passes(plane, np.zeros(plane.shape, np.float32), True))
    groups = basins.flood(np.concatenate(passes), is_own)
    hosts = np.empty(len(groups), np.int64)
    hosts[groups[::-1]] = np.arange(len(groups))[::-1]
    hosts[groups[is_own]] = np.flatnonzero(is_own)
    return hosts[groups]


def face_of(labels: np.ndarray, face: int) -> np.ndarray:
    """Return the labels in one of a block's six faces, flat."""
    return np.moveaxis(labels, face // 2, 0)[-(face % 2)].reshape(-1)


def wall_in(boundaries: np.ndarray, core: tuple[slice, ...]) -> np.ndarray:
    """Make the halo's outer planes boundary, in place.

    Otherwise distances grow towards what a block cannot see, and two blocks each find a cell's seed in the other.
    """
    for axis, side in enumerate(core):
        planes = np.moveaxis(boundaries, axis, 0)
        planes[: int(side.start > 0)] = 1
        planes[len(planes) - int(len(planes) - side.stop > 0) :] = 1
    return boundaries
