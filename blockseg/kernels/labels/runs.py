"""Work on the runs of equal labels along x, of which there are some ten times fewer than voxels."""

import numpy as np

from blockseg.kernels.jit import helper, kernel
from blockseg.kernels.lanes import WIDTH, load, lowest, store
from blockseg.kernels.measure.tallies import rank


@kernel("u4[::1](u4[:, ::1])", "u4[::1](u8[:, ::1])")
def _find_runs(rows: np.ndarray) -> np.ndarray:
    """Return the flat index at which each run starts, and then the end. Each row starts one."""
    starts, count, width = np.empty(rows.size + 1, np.uint32), 0, rows.shape[1]  # untouched pages cost nothing
    for y in range(len(rows)):
        for x in range(0, width, WIDTH):
            bits = (load(rows, y * width + x, 0) != load(rows, y * width + x - 1, 0)) | (x == 0)
            bits &= (1 << min(width - x, WIDTH)) - 1
            while bits:
                starts[np.uint64(count)], count, bits = y * width + x + lowest(bits), count + 1, bits & (bits - 1)
    starts[count] = rows.size
    return starts[: count + 1]


@kernel("u4[::1](u4[::1], u4[::1])")
def _fill(starts: np.ndarray, values: np.ndarray) -> np.ndarray:
    out = np.empty(starts[-1], np.uint32)
    for run in range(len(values)):
        for at in range(np.int64(starts[run]), np.int64(starts[run + 1]), WIDTH):
            store(out, at, values[run])  # what goes too far is overwritten by the next run
    return out


def compact(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted ids that occur, and for each voxel its id's place among them, counted from 1."""
    rows = np.ascontiguousarray(labels, np.uint64).reshape(-1, labels.shape[-1])
    starts = _find_runs(rows)
    ids, places = rank(rows.reshape(-1).take(starts[:-1]))
    return ids, _fill(starts, np.add(places, 1, dtype=np.uint32, casting="unsafe")).reshape(labels.shape)


@helper
def _root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@helper
def _link_rows(parents, starts, values, run, stop, other, distance):  # type: ignore[no-untyped-def]
    """Join the runs of one row with those of an earlier one that they touch."""
    one = np.uint32(1)
    while run < stop:
        if values[run] == values[other] and parents[run] != parents[other]:
            first, second = _root(parents, run), _root(parents, other)
            parents[max(first, second)] = parents[run] = min(first, second)
        ahead = np.int64(starts[run + one]) - np.int64(starts[other + one]) - distance
        run, other = np.uint32(run + (ahead <= 0)), np.uint32(other + (ahead >= 0))


@kernel("Tuple((u4[::1], i8))(u4[::1], u4[::1], u4[::1], i8, i8)")
def _connect(starts: np.ndarray, values: np.ndarray, firsts: np.ndarray, height: int, width: int) -> tuple:
    parents, count = np.arange(len(values)).astype(np.uint32), 0
    for row in range(len(firsts) - 1):
        if row % height:
            _link_rows(parents, starts, values, firsts[row], firsts[row + 1], firsts[row - 1], width)
        if row >= height:
            _link_rows(parents, starts, values, firsts[row], firsts[row + 1], firsts[row - height], height * width)
    for run in range(len(values)):  # a parent comes before its children, so it already holds its label
        is_new = parents[run] == run and values[run] != 0
        count += is_new
        parents[run] = count if is_new else parents[parents[run]] if values[run] else 0
    return parents, count


def find_pieces(labels: np.ndarray) -> tuple[np.ndarray, int]:
    """Label the face-connected pieces of each label from 1, in the order of their first voxels; 0 stays."""
    rows = np.ascontiguousarray(labels, np.uint32).reshape(-1, labels.shape[2])
    starts = _find_runs(rows)
    firsts = np.searchsorted(starts, np.arange(0, rows.size + 1, rows.shape[1], dtype=np.uint32)).astype(np.uint32)
    pieces, count = _connect(starts, rows.reshape(-1).take(starts[:-1]), firsts, *labels.shape[1:])
    return _fill(starts, pieces).reshape(labels.shape), count
