"""Takes in a graph that may be larger than memory: checks it piece by piece, and files the pieces by block."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from blockseg.errors import DataError
from blockseg.kernels.edges import grouping
from blockseg.kernels.edges.edge_lists import MAX_NODES, checked_edges
from blockseg.storage.graph.shards import Numbering
from blockseg.storage.tables.store import Store
from blockseg.storage.tables.table import write_parcels

ROWS = 2**21
_MAX_POSITION = 2**40

Pieces = ArrayLike | Iterable[ArrayLike]


def batches(name: str, given: Any, ndim: int) -> Iterator[np.ndarray]:
    """Cut or join what is given into arrays of `ROWS` rows, and a last one of fewer."""
    held: list[np.ndarray] = []
    count = 0
    for piece in given if _is_in_pieces(given, ndim) else [given]:
        piece, start = piece if hasattr(piece, "shape") else np.asarray(piece), 0
        if len(piece.shape) != ndim and 0 not in piece.shape:
            yield np.asarray(piece)  # for the check that names the shape
        while start < piece.shape[0]:
            held.append(np.array(piece[start : start + ROWS - count]))  # a generator may use its array again
            start, count = start + len(held[-1]), count + len(held[-1])
            if count == ROWS:
                yield _joined(name, held)
                held, count = [], 0
    yield _joined(name, held) if held else np.empty((0,) * ndim)


def _is_in_pieces(given: Any, ndim: int) -> bool:
    if isinstance(given, Sequence):  # of pieces, or else of rows
        return any(len(shape := getattr(first, "shape", ())) == ndim or 0 in shape for first in given[:1])
    return isinstance(given, Iterable) and not hasattr(given, "shape")


def _joined(name: str, pieces: list[np.ndarray]) -> np.ndarray:
    if len(shapes := {piece.shape[1:] for piece in pieces}) > 1:
        raise DataError(f"The pieces of {name} must have rows of one shape, not of {sorted(shapes)}.")
    return np.concatenate(pieces)


def checked_positions(positions: Pieces) -> Iterator[np.ndarray]:
    first = 0
    for points in batches("positions", positions, 2):
        if first and not len(points):
            return
        if points.ndim != 2 or points.shape[1] != 3 or not len(points) or points.dtype.kind not in "uif":
            raise DataError(f"positions must be numbers of shape (N, 3), not {points.dtype} of shape {points.shape}.")
        if (wrong := ~((points >= 0) & (points < np.float64(_MAX_POSITION)))).any():
            row = int(wrong.argmax()) // 3
            place = f"Node {first + row} is at {points[row].tolist()}"
            raise DataError(f"{place}, but positions are voxels from 0 to {_MAX_POSITION:,}.")
        if (first := first + len(points)) > MAX_NODES:
            raise DataError(f"positions has more rows than the limit of {MAX_NODES:,} nodes.")
        yield points


class Parcels:
    """Rows on disk, from which each block's can be fetched in the order of their arrival."""

    def __init__(self, store: Store) -> None:
        self._store, self._count = store, 0
        self._senders: dict[int, list[int]] = {}

    def add(self, blocks: np.ndarray, **columns: np.ndarray) -> None:
        for block in write_parcels(self._store.file(self._count), blocks, **columns):
            self._senders.setdefault(block, []).append(self._count)
        self._count += 1

    def of(self, block: int, *names: str) -> list[np.ndarray]:
        parts = [self._store[sender].parcel(block, *names) for sender in self._senders.get(block, [0])]
        return [np.concatenate(column) for column in zip(*parts, strict=True)]


class EdgeParcels(Parcels):
    def __init__(self, store: Store, edges: Pieces, costs: Pieces, dense: np.ndarray, numbering: Numbering) -> None:
        super().__init__(store)
        content = hashlib.sha256()
        both = itertools.zip_longest(batches("edges", edges, 2), batches("costs", costs, 1), fillvalue=np.empty(0))
        for number, given in enumerate(both):
            pairs, values, _ = checked_edges(*given, len(dense), number * ROWS)
            for array in (pairs, values):
                content.update(array.reshape(-1).data)
            pairs = dense[pairs]
            self.add(numbering.owners(np.maximum(pairs[:, 0], pairs[:, 1])), edges=pairs, costs=values)
        self.digest = content.digest()

    def shard(self, block: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted, distinct edges that the block owns, and their costs."""
        edges, costs = self.of(block, "edges", "costs")
        pairs, starts, order = grouping.group_pairs(*edges.T.astype(np.int64))
        return pairs, grouping.combine(costs, starts, order)
