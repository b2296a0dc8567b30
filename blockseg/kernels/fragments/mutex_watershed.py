"""The mutex watershed of one block (Wolf et al., 2018).

Edges are taken strongest first. An attractive one joins two clusters unless they exclude each other, and a repulsive
one makes them do so. A hash set of pairs of roots answers that in one probe. Each root also lists whom it excludes, so
that a join renames only the pairs of the root with the shorter list.
"""

import math
from collections.abc import Sequence

import numpy as np

from blockseg.kernels.jit import helper, kernel

_FIRST_SLOTS = 2**16
_SLOT_BITS, _MOST_STRENGTHS = 15, 2048
_FAR = 3  # voxels
_PARENT, _HEAD, _LENGTH = range(3)


def mutex_watershed(
    boundaries: np.ndarray,
    offsets: Sequence[Sequence[int]],
    mask: np.ndarray | None,
    strides: Sequence[int],
    random: np.random.Generator | None = None,
) -> np.ndarray:
    """Label the voxels from 1. `boundaries` has a channel of values from 0 for each offset, the short ones first.

    Offsets to a face neighbour attract, and the others repel, at every `strides` voxels or as often at `random`. Of
    equally strong edges, those of an earlier channel come first. Links have 32 bits, so there may be 2^30 values.
    """
    shape = boundaries.shape[1:]
    inside = np.ones(shape, bool) if mask is None else np.ascontiguousarray(mask)
    sampled = np.zeros(shape, bool)
    sampled[tuple(slice(None, None, stride) for stride in strides)] = True
    shifts = np.array(offsets, np.int64)
    n_short = int(np.count_nonzero(np.abs(shifts).sum(axis=1) == 1))
    voxel_bits = (inside.size - 1).bit_length()
    edges, ends = np.empty(boundaries.size, np.uint64), [0]  # pages that are never reached cost nothing
    for channel, (values, shift) in enumerate(zip(boundaries, shifts, strict=True)):
        if channel < n_short:
            values, starts = 1 - values, inside
            np.maximum(values, 0, out=values)
        else:
            starts = inside & (random.random(shape, np.float32) * math.prod(strides) < 1 if random else sampled)
        bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
        ends.append(_list_edges(bits, starts, inside, shift, channel << voxel_bits, edges, ends[-1]))
    edges = _numbers_in_order(edges[: ends[-1]])
    steps = shifts @ [shape[1] * shape[2], shape[2], 1]
    labels = _cluster(edges, steps, n_short, inside.size, voxel_bits, ends[-1] - ends[n_short]).reshape(shape)
    labels *= inside
    return labels


def loosen(boundaries: np.ndarray, offsets: Sequence[Sequence[int]], z: int) -> None:
    """Weaken the edges to a slice that is a copy of its neighbour: one false attraction would join two objects.

    They are then taken after the sure ones, those far from any wall first.
    """
    from scipy import ndimage

    in_plane = [channel for channel, (dz, dy, dx) in enumerate(offsets) if not dz and abs(dy) + abs(dx) == 1]
    walls = ndimage.gaussian_filter(boundaries[in_plane, max(z - 1, 0) : z + 2].max(axis=(0, 1), initial=0), _FAR)
    for values, offset in zip(boundaries, offsets, strict=True):
        starts = [start for start in (z, z - offset[0]) if offset[0] and 0 <= start < len(values)]
        values[starts] = (1 + walls) / 2 if sum(map(abs, offset)) == 1 else 0


@kernel("i8(u4[:, :, ::1], b1[:, :, ::1], b1[:, :, ::1], i8[::1], i8, u8[::1], i8)")
def _list_edges(
    bits: np.ndarray, starts: np.ndarray, inside: np.ndarray, shift: np.ndarray, first: int, out: np.ndarray, count: int
) -> int:
    """Append each edge as its strength, reversed, above its number. Floats from 0 sort as their bits do."""
    depth, height, width = bits.shape
    left, right = max(0, -shift[2]), min(width, width - shift[2])
    for z in range(max(0, -shift[0]), min(depth, depth - shift[0]) if left < right else 0):
        for y in range(max(0, -shift[1]), min(height, height - shift[1])):
            row, here = bits[z, y, left:right], starts[z, y, left:right]
            number = first + (z * height + y) * width + left
            there = inside[z + shift[0], y + shift[1], left + shift[2] : right + shift[2]]
            for x in range(len(row)):
                out[np.uint64(count)] = ((0x7FFFFFFF & ~np.int64(row[x])) << 32) | (number + x)
                count += here[x] & there[x]
    return count


def _numbers_in_order(edges: np.ndarray) -> np.ndarray:
    """A map of 8 bits has so few strengths that counting is quicker than sorting."""
    strengths, counts = _count_strengths(edges)
    if counts.sum() < len(edges):
        edges.sort()
        return edges.astype(np.uint32)
    order, places = np.argsort(strengths), np.empty_like(counts)
    places[order] = np.cumsum(counts[order]) - counts[order]
    return _place(edges, strengths, places)


@helper
def _slot_of(strengths: np.ndarray, edge: np.uint64) -> np.uint64:
    key = (edge >> np.uint64(32)) + np.uint64(1)
    slot = (key * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - _SLOT_BITS)
    while strengths[slot] != key:
        if strengths[slot]:
            slot = (slot + np.uint64(1)) & np.uint64(2**_SLOT_BITS - 1)
        else:
            strengths[slot] = key
    return slot


@kernel("Tuple((u4[::1], i8[::1]))(u8[::1])")
def _count_strengths(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a hash set of the strengths, and their counts. It gives up if there are many."""
    strengths, counts, distinct = np.zeros(2**_SLOT_BITS, np.uint32), np.zeros(2**_SLOT_BITS, np.int64), 0
    for row in range(len(edges)):
        slot = _slot_of(strengths, edges[row])
        distinct += counts[slot] == 0
        if distinct > _MOST_STRENGTHS:
            break
        counts[slot] += 1
    return strengths, counts


@kernel("u4[::1](u8[::1], u4[::1], i8[::1])")
def _place(edges: np.ndarray, strengths: np.ndarray, places: np.ndarray) -> np.ndarray:
    numbers = np.empty(len(edges), np.uint32)
    for row in range(len(edges)):
        slot = _slot_of(strengths, edges[row])
        place = places[slot]
        places[slot], numbers[np.uint64(place)] = place + 1, edges[row]
    return numbers


@helper
def _root(nodes: np.ndarray, node: int) -> np.int64:
    here = np.uint32(node)  # unsigned, which spares the test for an index from the end
    while nodes[here, _PARENT] != here:
        nodes[here, _PARENT] = nodes[np.uint32(nodes[here, _PARENT]), _PARENT]
        here = np.uint32(nodes[here, _PARENT])
    return np.int64(here)


@helper
def _pair(one: int, other: int) -> int:
    return (min(one, other) << 32) | max(one, other)


@helper
def _home(pairs: np.ndarray, pair: int) -> int:
    return ((pair * 0x1E3779B97F4A7C15) >> 32) & (len(pairs) - 1)


@helper
def _slot(pairs: np.ndarray, pair: int) -> int:
    """Return where the pair is in the hash set, or the empty slot in which it belongs."""
    slot = _home(pairs, pair)
    while pairs[slot] and pairs[slot] != pair:
        slot = (slot + 1) & (len(pairs) - 1)
    return slot


@helper
def _add(pairs: np.ndarray, pair: int) -> bool:
    """Put the pair into the set, and say whether it is new there."""
    slot = _slot(pairs, pair)
    is_new = pairs[slot] == 0
    pairs[slot] = pair
    return is_new


@helper
def _vacate(pairs: np.ndarray, gap: int) -> None:
    """Empty a slot, and move up the pairs that could then no longer be found."""
    wrap = len(pairs) - 1
    slot = (gap + 1) & wrap
    while pairs[slot]:
        if (slot - _home(pairs, pairs[slot])) & wrap >= (slot - gap) & wrap:
            pairs[gap], gap = pairs[slot], slot
        slot = (slot + 1) & wrap
    pairs[gap] = 0


@helper
def _enlist(nodes: np.ndarray, lists: np.ndarray, root: int, entry: int, excluded: int) -> None:
    lists[entry, 0], lists[entry, 1] = excluded, nodes[root, _HEAD]
    nodes[root, _HEAD] = entry
    nodes[root, _LENGTH] += 1


@helper
def _join(nodes: np.ndarray, lists: np.ndarray, pairs: np.ndarray, kept: int, gone: int) -> int:
    """Make two clusters one, and return the number of pairs that have become doubles."""
    entry, doubles = nodes[gone, _HEAD], 0
    while entry >= 0:
        excluded, following = _root(nodes, lists[entry, 0]), lists[entry, 1]
        slot = _slot(pairs, _pair(gone, excluded))
        if pairs[slot]:
            _vacate(pairs, slot)
            if _add(pairs, _pair(kept, excluded)):
                _enlist(nodes, lists, kept, entry, excluded)
            else:
                doubles += 1
        entry = following
    nodes[gone, _PARENT] = kept
    return doubles


@kernel("u4[::1](u4[::1], i8[::1], i8, i8, i8, i8)")
def _cluster(
    edges: np.ndarray, steps: np.ndarray, n_short: int, n_voxels: int, voxel_bits: int, n_long: int
) -> np.ndarray:
    nodes, lists = np.empty((n_voxels, 3), np.int32), np.empty((2 * n_long, 2), np.int32)
    for node in range(n_voxels):
        nodes[node, _PARENT], nodes[node, _HEAD], nodes[node, _LENGTH] = node, -1, 0
    pairs, n_pairs, n_entries, done = np.zeros(_FIRST_SLOTS, np.int64), 0, 0, 0
    while done < len(edges):
        while done < len(edges) and 2 * n_pairs < len(pairs):
            number = np.int64(edges[np.uint64(done)])
            channel, voxel = number >> voxel_bits, number & ((1 << voxel_bits) - 1)
            one, other = _root(nodes, voxel), _root(nodes, voxel + steps[np.uint64(channel)])
            done += 1
            if one == other:
                continue
            if channel < n_short:
                if (nodes[one, _LENGTH], other) < (nodes[other, _LENGTH], one):
                    one, other = other, one
                if not nodes[other, _LENGTH]:
                    nodes[other, _PARENT] = one
                elif not pairs[_slot(pairs, _pair(one, other))]:
                    n_pairs -= _join(nodes, lists, pairs, one, other)
            elif _add(pairs, _pair(one, other)):
                _enlist(nodes, lists, one, n_entries, other)
                _enlist(nodes, lists, other, n_entries + 1, one)
                n_pairs, n_entries = n_pairs + 1, n_entries + 2
        if done < len(edges):
            crowded, pairs = pairs, np.zeros(2 * len(pairs), np.int64)
            for pair in crowded:
                if pair:
                    _add(pairs, pair)
    labels = np.empty(n_voxels, np.uint32)
    for node in range(n_voxels):
        labels[node] = _root(nodes, node) + 1
    return labels
