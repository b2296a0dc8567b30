"""The nodes and edges of one block of labels, and statistics of the values along the edges."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from blockseg.kernels.edges.grouping import group_pairs
from blockseg.kernels.jit import helper, kernel
from blockseg.kernels.lanes import WIDTH, load, lowest

QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)
N_STATISTICS = 9  # mean, variance, minimum, the quantiles, maximum
_BINS = 64
_SORT_UP_TO = 16


@kernel("f8[:, ::1](u4[:, :, ::1], i8, i8[::1], i8[::1])")
def moments(ranks: np.ndarray, count: int, begin: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return for each rank its voxel count and the sums of its z, y and x, within the box."""
    sums = np.zeros((count + 1, 4))
    ends = np.empty(ranks.shape[2] + 1, np.int64)
    for z in range(begin[0], end[0]):
        for y in range(begin[1], end[1]):
            row, runs = ranks[z, y], 0
            for x in range(begin[2] + 1, end[2]):
                ends[runs] = x
                runs += row[np.uint64(x)] != row[np.uint64(x - 1)]
            ends[runs], start = end[2], begin[2]
            for stop in ends[: runs + 1]:
                rank, length = row[start], stop - start
                sums[rank, 0] += length
                sums[rank, 1] += length * z
                sums[rank, 2] += length * y
                sums[rank, 3] += length * (start + stop - 1) / 2
                start = stop
    return sums


@helper
def _note_contacts(recent, pairs, count, found, filled, here, there, first):  # type: ignore[no-untyped-def]
    """`recent` holds the numbers of pairs that were met lately, so that most get only one."""
    last = np.uint64(len(recent) - 1)
    for at in range(0, len(here), WIDTH):
        one, other = load(here, at, 0), load(there, at, 0)
        bits = (one != other) & (min(one, other) != 0)
        while bits:
            x, bits = np.uint64(at + lowest(bits)), bits & (bits - 1)
            pair = (np.uint64(min(here[x], there[x])) << np.uint64(32)) | np.uint64(max(here[x], there[x]))
            slot = ((pair * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(40)) & last
            if pairs[recent[slot]] != pair:
                pairs[count], recent[slot], count = pair, count, count + 1
            found[np.uint64(filled), 0], found[np.uint64(filled), 1], filled = first + x, recent[slot], filled + 1
    return count, filled


@kernel("Tuple((u4[:, ::1], u8[::1]))(u4[:, :, ::1], i8[::1], i8[::1], i8[::1])")
def _differing(ranks: np.ndarray, offset: np.ndarray, begin: np.ndarray, end: np.ndarray) -> tuple:
    """Find the voxels in the box whose non-zero rank differs from the non-zero one at `offset`.

    Return each with the number of its pair of ranks, from 1, and those pairs. A pair may have several numbers.
    """
    depth, height, width = ranks.shape
    left, right = max(begin[2], -offset[2]), min(end[2], width - offset[2])
    found, pairs = np.empty((ranks.size, 2), np.uint32), np.empty(ranks.size + 1, np.uint64)  # few pages are touched
    recent, pairs[0], count, filled = np.zeros(2**14, np.uint32), 0, 1, 0
    for z in range(max(begin[0], -offset[0]), min(end[0], depth - offset[0]) if left < right else 0):
        for y in range(max(begin[1], -offset[1]), min(end[1], height - offset[1])):
            here = ranks[z, y, left:right]
            there = ranks[z + offset[0], y + offset[1], left + offset[2] : right + offset[2]]
            first = np.uint64((z * height + y) * width + left)
            count, filled = _note_contacts(recent, pairs, count, found, filled, here, there, first)
    return found[:filled].copy(), pairs[1:count].copy()


@kernel("void(u4[:, ::1], u4[::1], i8[::1])")
def _count(found: np.ndarray, edge_of: np.ndarray, counts: np.ndarray) -> None:
    for row in range(len(found)):
        counts[edge_of[found[row, 1] - np.uint32(1)]] += 1


@kernel("void(u4[:, ::1], u4[::1], u1, i8[::1], i4[::1], u1[::1])")
def _deal(
    found: np.ndarray, edge_of: np.ndarray, kind: int, places: np.ndarray, voxels: np.ndarray, kinds: np.ndarray
) -> None:
    for row in range(len(found)):
        edge = edge_of[found[row, 1] - np.uint32(1)]
        voxels[np.uint64(places[edge])], kinds[np.uint64(places[edge])] = found[row, 0], kind
        places[edge] += 1


@kernel("f4[::1](f4[::1], i4[::1], u1[::1], i4[::1])")
def _both_sides(values: np.ndarray, voxels: np.ndarray, kinds: np.ndarray, strides: np.ndarray) -> np.ndarray:
    samples = np.empty(2 * len(voxels), np.float32)
    for i in range(len(voxels)):
        samples[2 * i] = values[np.uint32(voxels[i])]
        samples[2 * i + 1] = values[np.uint32(voxels[i] + strides[kinds[i]])]
    return samples


@dataclass(frozen=True)
class Contacts:
    """Pairs of voxels with different labels, grouped by that pair of labels."""

    edges: np.ndarray  # (E, 2) ranks, the lower first
    starts: np.ndarray  # the pairs of edge `e` are `starts[e]:starts[e + 1]`
    voxels: np.ndarray  # flat index of each pair's first voxel
    kinds: np.ndarray  # which offset leads to its second
    strides: np.ndarray  # of each offset, in flat indices

    def boundary_statistics(self, values: np.ndarray) -> np.ndarray:
        """Describe the values at both voxels of every pair."""
        return statistics(_both_sides(values.ravel(), self.voxels, self.kinds, self.strides), 2 * self.starts)


def contacts(ranks: np.ndarray, offsets: Sequence[Sequence[int]], core: Sequence[slice]) -> Contacts:
    """Find the pairs whose first voxel lies in `core`."""
    begin, end = (np.array([getattr(side, name) for side in core], np.int64) for name in ("start", "stop"))
    shifts = np.array(offsets, np.int64)
    strides = (shifts @ [ranks.shape[1] * ranks.shape[2], ranks.shape[2], 1]).astype(np.int32)
    found, pairs = zip(*(_differing(ranks, shift, begin, end) for shift in shifts), strict=True)
    edges, groups, order = group_pairs(*np.concatenate(pairs).view(np.uint32).reshape(-1, 2).T)
    edge_of, counts = np.empty(len(order), np.uint32), np.zeros(len(edges), np.int64)
    edge_of[order] = np.repeat(np.arange(len(edges), dtype=np.uint32), np.diff(groups))
    by_offset = list(zip(found, np.split(edge_of, np.cumsum([*map(len, pairs[:-1])], dtype=int)), strict=True))
    del pairs, groups, order
    for part in by_offset:
        _count(*part, counts)
    starts = np.r_[0, np.cumsum(counts)]
    places, voxels, kinds = starts.copy(), np.empty(starts[-1], np.int32), np.empty(starts[-1], np.uint8)
    for kind, part in enumerate(by_offset):
        _deal(*part, kind, places, voxels, kinds)
    return Contacts(edges, starts, voxels, kinds, strides)


@helper
def _exact_quantiles(values: np.ndarray, out: np.ndarray) -> None:
    for i in range(1, len(values)):
        value, place = values[i], i
        while place and values[place - 1] > value:
            values[place] = values[place - 1]
            place -= 1
        values[place] = value
    for column, quantile in enumerate(QUANTILES):
        position = quantile * (len(values) - 1)
        below = int(position)
        out[column] = values[below] + (position - below) * (values[min(below + 1, len(values) - 1)] - values[below])


@helper
def _binned_quantiles(values: np.ndarray, low: float, high: float, bins: np.ndarray, out: np.ndarray) -> None:
    for place in range(_BINS):
        bins[place] = 0
    scale = (_BINS - 1) / (high - low) if high > low else 0.0
    for value in values:
        bins[np.uint32((value - low) * scale + 0.5)] += 1
    place, seen = 0, bins[0]
    for column, quantile in enumerate(QUANTILES):
        while seen <= quantile * (len(values) - 1) + 0.5:
            place += 1
            seen += bins[place]
        out[column] = low + place * (high - low) / (_BINS - 1)


@kernel("f4[:, ::1](f4[::1], i8[::1])")
def statistics(samples: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the statistics of each group of samples, which are reordered, and in a last column their number.

    Quantiles of larger groups are exact to within 1/126 of the group's range.
    """
    result, bins = np.empty((len(starts) - 1, N_STATISTICS + 1), np.float32), np.empty(_BINS, np.int64)
    for edge in range(len(result)):
        values, row = samples[starts[edge] : starts[edge + 1]], result[edge]
        total, squares, low, high = 0.0, 0.0, values[0], values[0]
        for value in values:
            total += value
            squares += np.float64(value) ** 2
            low, high = min(low, value), max(high, value)
        mean = total / len(values)
        row[0], row[1], row[2], row[8], row[9] = mean, max(squares / len(values) - mean**2, 0), low, high, len(values)
        if len(values) <= _SORT_UP_TO:
            _exact_quantiles(values, row[3:8])
        else:
            _binned_quantiles(values, np.float64(low), np.float64(high), bins, row[3:8])
    return result
