"""Gaussian smoothing. It goes slice by slice in the cache, which makes it several times as fast as bioimage-cpp's."""

import math
from collections.abc import Sequence

import numpy as np

from blockseg.kernels.jit import helper, kernel
from blockseg.kernels.lanes import WIDTH, load, store


def gaussian(values: np.ndarray, sigmas: Sequence[float]) -> np.ndarray:
    """The volume is mirrored at its faces. A sigma of 0 leaves that axis alone."""
    halves = [np.exp(-0.5 * (np.arange(math.ceil(3 * sigma) + 1) / (sigma or 1)) ** 2) for sigma in sigmas]
    weights = ((half / (2 * half.sum() - 1)).astype(np.float32) for half in halves)
    return _separable(np.ascontiguousarray(values, np.float32), *weights)


@kernel("i8[::1](i8, i8, i8)")
def _mirrored(length: int, reach: int, stride: int) -> np.ndarray:
    """Return where each of the rows from `-reach` to `length + reach` starts."""
    period = max(2 * length - 2, 1)
    places = np.arange(-reach, length + reach) % period
    return np.minimum(places, period - places) * stride


@helper
def _convolve(source: np.ndarray, starts: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    reach = len(weights) - 1
    for at in range(0, out.size, WIDTH):
        total = load(source, starts[reach] + at, 0) * weights[0]
        for step in range(1, reach + 1):
            before, after = starts[np.uint64(reach - step)], starts[np.uint64(reach + step)]
            total = total + (load(source, before + at, 0) + load(source, after + at, 0)) * weights[np.uint64(step)]
        store(out, at, total)


@kernel("f4[:, :, ::1](f4[:, :, ::1], f4[::1], f4[::1], f4[::1])")
def _separable(values: np.ndarray, along_z: np.ndarray, along_y: np.ndarray, along_x: np.ndarray) -> np.ndarray:
    (depth, height, width), reach = values.shape, len(along_x) - 1
    planes, rows = _mirrored(depth, len(along_z) - 1, height * width), _mirrored(height, len(along_y) - 1, width)
    columns, shifts = _mirrored(width, reach, 1) + reach, np.arange(2 * reach + 1)
    result, padded = np.empty(values.shape, np.float32), np.zeros((height, width + 2 * reach + WIDTH), np.float32)
    plane = np.empty((height, width), np.float32)
    for z in range(depth):
        _convolve(values, planes[z:], along_z, plane)
        for y in range(height):
            _convolve(plane, rows[y:], along_y, padded[y, reach : reach + width])
        for y in range(height):
            for x in range(reach):
                padded[y, x], padded[y, reach + width + x] = padded[y, columns[x]], padded[y, columns[x - reach]]
        for y in range(height):
            _convolve(padded[y], shifts, along_x, result[z, y])
    return result
