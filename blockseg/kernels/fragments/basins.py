"""Seeded watershed without a queue: voxels run downhill into basins, which are then joined on their small graph."""

import numpy as np

from blockseg.kernels.jit import helper, kernel
from blockseg.kernels.lanes import WIDTH, load, lowest, store, where

_POINTER = np.uint32(2**31)  # from here up, a voxel's label is still the place of the voxel that it runs to


@helper
def _lower(best, goal, heights, place):  # type: ignore[no-untyped-def]
    return min(heights, best), where(heights < best, place, goal)


@helper
def _point_downhill(heights: np.ndarray, z: int, in_2d: bool, lanes: np.ndarray, out: np.ndarray, count: int) -> int:
    """Give the minima of a slice labels above `count`. Level ground drains to the front, so no path is a circle."""
    (_, height, width), plane = heights.shape, heights[z]
    across = heights.size if in_2d else plane.size
    for y in range(height):
        row, labels = plane[y], out[z, y]
        for x in range(0, width, WIDTH):
            at = z * plane.size + y * width + x
            own, here = load(row, x, np.inf), load(lanes, 0, 0) + at
            best, goal = load(heights, at - across, np.inf), here + -across
            best, goal = _lower(best, goal, load(plane, (y - 1) * width + x, np.inf), here + -width)
            best, goal = _lower(best, goal, load(row, x - 1, np.inf), here + -1)
            best, goal = _lower(best, goal, own, here)
            best, goal = _lower(best, goal, load(row, x + 1, np.inf), here + 1)
            best, goal = _lower(best, goal, load(plane, (y + 1) * width + x, np.inf), here + width)
            best, goal = _lower(best, goal, load(heights, at + across, np.inf), here + across)
            store(labels, x, where(~(own < np.inf), 0, goal))
            minima = (own < np.inf) & ~(goal != here)
            while minima:
                count += 1
                labels[x + lowest(minima)], minima = count, minima & (minima - 1)
    return count


@helper
def _skip(flat: np.ndarray, i: int) -> None:
    is_pointer = np.int64(np.int32(flat[np.uint32(i)])) >> 63  # all bits, or none; a branch would be guessed wrong
    flat[np.uint32(i)] = flat[np.uint32(i + ((flat[np.uint32(i)] - _POINTER - i) & is_pointer))]


@kernel("Tuple((u4[:, :, ::1], i8))(f4[:, :, ::1], b1)")
def find_basins(heights: np.ndarray, in_2d: bool) -> tuple[np.ndarray, int]:
    """Label each voxel, from 1, by the minimum that steepest descent leads it to. Infinite heights get 0."""
    labels, count = np.empty(heights.shape, np.uint32), 0
    flat, lanes = labels.reshape(-1), (np.arange(WIDTH) + _POINTER).astype(np.uint32)
    for z in range(len(heights)):
        count = _point_downhill(heights, z, in_2d, lanes, labels, count)
    # One sweep up the array and one down shorten the paths; few steps are left then.
    for i in range(len(flat)):
        _skip(flat, i)
    for i in range(len(flat) - 1, -1, -1):
        _skip(flat, i)
    for i in range(len(flat)):
        _skip(flat, i)
    for at in range(0, len(flat), WIDTH):
        bits = load(flat, at, 0) > _POINTER - 1
        while bits:
            i, bits = at + lowest(bits), bits & (bits - 1)
            while flat[i] >= _POINTER:
                _skip(flat, i)
    return labels, count


@helper
def _note_passes(recent, found, filled, here, there, heights_here, heights_there):  # type: ignore[no-untyped-def]
    """`recent` holds pairs with their lowest levels so far. A pair that loses its slot goes to `found`."""
    last = np.uint64(len(recent) - 1)
    for at in range(0, len(here), WIDTH):
        first, second = load(here, at, 0), load(there, at, 0)
        bits = (first != second) & (min(first, second) != 0)
        while bits:
            x, bits = np.uint64(at + lowest(bits)), bits & (bits - 1)
            pair = (np.uint64(min(here[x], there[x])) << np.uint64(32)) | np.uint64(max(here[x], there[x]))
            slot = ((pair * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(40)) & last
            low, high = min(heights_here[x], heights_there[x]), max(heights_here[x], heights_there[x])
            level = (np.uint64(high) << np.uint64(33)) | (np.uint64(low) << np.uint64(2))
            if recent[slot, 0] != pair:
                found[np.uint64(filled), 0], found[np.uint64(filled), 1] = recent[slot, 0], recent[slot, 1]
                recent[slot, 0], recent[slot, 1], filled = pair, level, filled + 1
            recent[slot, 1] = min(level, recent[slot, 1])
    return filled


@kernel("u8[:, ::1](u4[:, :, ::1], u4[:, :, ::1], b1, i8)")
def _list_passes(labels: np.ndarray, heights: np.ndarray, in_2d: bool, slots: int) -> np.ndarray:
    depth, height, width = labels.shape
    recent, found, filled = np.zeros((slots, 2), np.uint64), np.empty((labels.size // 8 + slots, 2), np.uint64), 0
    for z in range(depth):
        for y in range(height):
            while filled + 3 * width + slots >= len(found):
                found = np.concatenate((found, found))
            row, level = labels[z, y], heights[z, y]
            filled = _note_passes(recent, found, filled, row[1:], row[:-1], level[1:], level[:-1])
            if y:
                filled = _note_passes(recent, found, filled, row, labels[z, y - 1], level, heights[z, y - 1])
            if z and not in_2d:
                filled = _note_passes(recent, found, filled, row, labels[z - 1, y], level, heights[z - 1, y])
    for slot in range(slots):
        found[filled + slot, 0], found[filled + slot, 1] = recent[slot, 0], recent[slot, 1]
    return found[: filled + slots]


def find_passes(labels: np.ndarray, heights: np.ndarray, in_2d: bool) -> np.ndarray:
    """Return the pairs of touching regions, as `low << 32 | high`, by the height of the lowest way between them.

    Of equally high ways, that with the lower other side is first. A pair may come again later.
    Heights are float32 from 0 up, which sort as their bits do.
    """
    slots = 2 ** min(labels[0].size.bit_length(), 15)
    pairs, levels = _list_passes(labels, heights.view(np.uint32), in_2d, slots).T
    numbers = np.uint64(2 ** len(levels).bit_length() - 1)  # they take the place of the last bits; argsort is slower
    order = levels & ~numbers | np.arange(len(levels), dtype=np.uint64)
    order.sort()
    pairs = pairs[(order & numbers).view(np.int64)]
    return pairs[pairs != 0]


@helper
def _root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel("u4[::1](u8[::1], b1[::1])")
def flood(passes: np.ndarray, seeded: np.ndarray) -> np.ndarray:
    """Join regions over the passes, in the order given, unless both hold a seed. Return labels from 1; 0 stays."""
    parents, seeded = np.arange(len(seeded)), seeded.copy()
    for key in passes:
        first = _root(parents, np.int64(key >> np.uint64(32)))
        second = _root(parents, np.int64(key & np.uint64(0xFFFFFFFF)))
        if not (seeded[first] and seeded[second]):
            parents[max(first, second)] = min(first, second)
            seeded[min(first, second)] = seeded[first] or seeded[second]
    labels, count = np.zeros(len(seeded), np.uint32), 0
    for node in range(1, len(seeded)):
        root = _root(parents, node)
        count += root == node
        labels[node] = count if root == node else labels[root]
    return labels


@kernel("i8[::1](u4[::1], i8)")
def count_voxels(labels: np.ndarray, count: int) -> np.ndarray:
    lanes = np.zeros((count + 1, 2), np.int32)  # two counters, so that equal neighbours do not wait for each other
    for i in range(len(labels)):
        lanes[labels[i], i & 1] += 1
    sizes = np.empty(count + 1, np.int64)
    for label in range(count + 1):
        sizes[label] = lanes[label, 0] + lanes[label, 1]
    return sizes


@kernel("void(u4[::1], u4[::1])")
def relabel_in_place(labels: np.ndarray, mapping: np.ndarray) -> None:
    for i in range(len(labels)):
        labels[i] = mapping[labels[i]]


@kernel("void(f4[::1], f4[::1], f4, f4)")
def mix_in_place(boundaries: np.ndarray, distance: np.ndarray, alpha: float, scale: float) -> None:
    """Turn boundaries into heights, which also fall with the distance from a boundary."""
    for i in range(len(boundaries)):
        boundaries[i] = alpha * boundaries[i] + (np.float32(1) - alpha) * scale / (scale + distance[i])
