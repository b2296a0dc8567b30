"""Distance to the nearest boundary voxel, and its peaks."""

import numpy as np

from blockseg.kernels.jit import helper, kernel
from blockseg.kernels.lanes import WIDTH, load, lowest, store

REACH = 48.0  # in units of the finest voxel side; larger distances count as this
_MARGIN = int(REACH)
_NONE = 2**14  # a square above any, to which another can be added in 16 bits


@helper
def _scan(values: np.ndarray, threshold: float, pitch: float, out: np.ndarray) -> None:
    """Find the squared distances along the first of two axes."""
    far = np.float32(REACH)
    for x in range(out.shape[1]):
        out[0, x] = 0 if values[0, x] > threshold else far
    for i in range(1, len(out)):
        row, before, source = out[i], out[i - 1], values[i]
        for x in range(len(row)):
            row[x] = np.float32(0) if source[x] > threshold else before[x] + np.float32(1)
    for i in range(len(out) - 1, 0, -1):
        row, before = out[i], out[i - 1]
        for x in range(len(row)):
            before[x] = min(before[x], row[x] + np.float32(1))
            row[x] = min(row[x] * pitch, far) ** 2
    for x in range(out.shape[1]):
        out[0, x] = min(out[0, x] * pitch, far) ** 2


@helper
def _spread(squares: np.ndarray, stride: int, extras: np.ndarray, width: int, out: np.ndarray) -> None:
    """Take squared distances along one more axis, in a slice with margins. `extras` has those of 1, 2, ... steps.

    Looking further until nothing there can be nearer uses vector instructions, and beats the lower envelope.
    """
    for y in range(_MARGIN, len(squares) - _MARGIN):
        for x in range(0, width, WIDTH):
            best, at = load(squares[y, :width], x, 0), y * squares.shape[1] + x
            for first in range(0, _MARGIN, 4):
                if not best > extras[first]:
                    break
                for step in range(first, first + 4):
                    away = (step + 1) * stride
                    best = min(best, min(load(squares, at - away, 0), load(squares, at + away, 0)) + extras[step])
            store(out[y, :width], x, best)


def distance_to_boundary(boundaries: np.ndarray, threshold: float, pitch: np.ndarray, in_2d: bool) -> np.ndarray:
    """Return the exact Euclidean distance, up to `REACH`, to the nearest voxel above the threshold."""
    kind = np.float32 if (pitch % 1).any() else np.uint16  # twice as many whole numbers fit into a register
    squares = np.full((2, boundaries.shape[1] + 2 * _MARGIN, boundaries.shape[2] + _MARGIN), _NONE, kind)
    extras = np.minimum(np.outer(pitch, np.arange(1, _MARGIN + 1)) ** 2, _NONE).astype(kind)
    return _distances(boundaries, threshold, pitch, in_2d, squares, extras)


@kernel(*(f"f4[:, :, ::1](f4[:, :, ::1], f4, f4[::1], b1, {kind}[:, :, ::1], {kind}[:, ::1])" for kind in ("f4", "u2")))
def _distances(
    values: np.ndarray, threshold: float, pitch: np.ndarray, in_2d: bool, squares: np.ndarray, extras: np.ndarray
) -> np.ndarray:
    depth, height, width = values.shape
    result, first, second = np.empty(values.shape, np.float32), squares[0], squares[1]
    if not in_2d:
        _scan(values.reshape(depth, -1), threshold, pitch[0], result.reshape(depth, -1))
    for z in range(depth):
        if in_2d:
            _scan(values[z], threshold, pitch[1], result[z])
        for y in range(height):
            row, scanned = result[z, y], squares[int(in_2d), _MARGIN + y]
            for x in range(width):
                scanned[x] = row[x]
        if not in_2d:
            _spread(first, first.shape[1], extras[1], width, second)
        _spread(second, 1, extras[2], width, first)
        for y in range(height):
            row, done = result[z, y], first[_MARGIN + y]
            for x in range(width):
                row[x] = np.sqrt(np.float32(done[x]))
    return result


@helper
def _is_peak(values: np.ndarray, z: int, y: int, x: int, reach: int) -> bool:
    """Of a level stretch, the first voxel stands for all."""
    depth, height, width = values.shape
    is_peak = x == 0 or values[z, y, x - 1] < values[z, y, x]
    for k in range(max(z - reach, 0), min(z + reach + 1, depth) if is_peak else 0):
        for j in range(max(y - 1, 0), min(y + 2, height)):
            for i in range(max(x - 1, 0), min(x + 2, width)):
                is_peak &= values[k, j, i] <= values[z, y, x]
    return is_peak


@kernel("i8[::1](f4[:, :, ::1], f4[:, :, ::1], b1)")
def peaks(smoothed: np.ndarray, distance: np.ndarray, in_2d: bool) -> np.ndarray:
    """Return the flat indices of the voxels off the boundary that no neighbour, also diagonal, exceeds."""
    depth, height, width = smoothed.shape
    reach, found = 0 if in_2d else 1, [0][:0]
    for z in range(depth):
        plane, front, back = smoothed[z], smoothed[max(z - reach, 0)], smoothed[min(z + reach, depth - 1)]
        for y in range(height):
            row, inside = plane[y], distance[z, y]
            for x in range(0, width, WIDTH):
                at = y * width + x
                beside = max(load(row, x - 1, 0), load(row, x + 1, 0))
                beside = max(beside, max(load(plane, at - width, 0), load(plane, at + width, 0)))
                beside = max(beside, max(load(front, at, 0), load(back, at, 0)))
                bits = (load(inside, x, 0) > 0) & ~(beside > load(row, x, 0))
                while bits:
                    if _is_peak(smoothed, z, y, x + lowest(bits), reach):
                        found.append(z * plane.size + at + lowest(bits))
                    bits &= bits - 1
    return np.array(found, np.int64)
