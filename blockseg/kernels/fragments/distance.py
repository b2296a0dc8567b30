"""Distance to the nearest boundary voxel, and its peaks."""

import numpy as np

from blockseg.kernels.jit import helper, kernel
from blockseg.kernels.lanes import WIDTH, load, lowest, store

REACH = 48.0  # in units of the finest voxel side; larger distances count as this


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
def _spread(squares: np.ndarray, stride: int, pitch: float, out: np.ndarray) -> None:
    """Take squared distances along one more axis.

    Looking further until nothing there can be nearer uses vector instructions, and beats the lower envelope.
    """
    for at in range(0, squares.size, WIDTH):
        best = load(squares, at, 0)
        for step in range(1, int(REACH) + 1):
            extra = (np.float32(step) * pitch) ** 2
            if not best > extra:
                break
            beside = min(load(squares, at - step * stride, np.inf), load(squares, at + step * stride, np.inf))
            best = min(best, beside + extra)
        store(out, at, best)


@kernel("f4[:, :, ::1](f4[:, :, ::1], f4, f4[::1], b1)")
def distance_to_boundary(boundaries: np.ndarray, threshold: float, pitch: np.ndarray, in_2d: bool) -> np.ndarray:
    """Return the exact Euclidean distance, up to `REACH`, to the nearest voxel above the threshold."""
    depth, height, width = boundaries.shape
    result, plane = np.empty(boundaries.shape, np.float32), np.empty((height, width), np.float32)
    if not in_2d:
        _scan(boundaries.reshape(depth, -1), threshold, pitch[0], result.reshape(depth, -1))
    for z in range(depth):
        if in_2d:
            _scan(boundaries[z], threshold, pitch[1], plane)
        else:
            _spread(result[z], width, pitch[1], plane)
        for y in range(height):
            _spread(plane[y], 1, pitch[2], result[z, y])
        flat = result[z].reshape(-1)
        for i in range(len(flat)):
            flat[i] = np.sqrt(flat[i])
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
