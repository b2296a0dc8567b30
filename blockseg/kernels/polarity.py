"""Tells membranes from cells in a map without being told which is high."""

from collections.abc import Iterable

import numpy as np


def looks_inverted(samples: Iterable[np.ndarray]) -> bool:
    """Say whether the low values form the membranes.

    Membranes are a net and cells are its holes. So in a slice, the membranes' Euler number, pieces less holes, is
    well below that of the cells, however thick either is. Smoothing first keeps specks of noise from counting.
    """
    balance, total = 0.0, 0
    for sample in samples:
        if min(sample.shape[1:]) < 8:
            continue
        for _ in range(2):
            sample = sample[:, :-2] + sample[:, 1:-1] + sample[:, 2:]
            sample = (sample[:, :, :-2] + sample[:, :, 1:-1] + sample[:, :, 2:]) / 9
        for level in (0.3, 0.5, 0.7):
            high = (sample > level).astype(np.int8)
            corners = high[:, 1:, 1:] + high[:, 1:, :-1] + high[:, :-1, 1:] + high[:, :-1, :-1]
            convex, concave = np.count_nonzero(corners == 1), np.count_nonzero(corners == 3)
            balance, total = balance + (convex - concave) / 4, total + convex + concave
    return bool(balance > max(8.0, total / 1000))
