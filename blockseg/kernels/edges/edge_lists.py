"""Checks a graph that a user brings."""

import numpy as np
from numpy.typing import ArrayLike

from blockseg.errors import DataError

MAX_NODES = MAX_EDGES = 2**31 - 1
_LARGEST_COST = 1e30  # sums of them must stay within float32


def checked_edges(
    edges: ArrayLike, costs: ArrayLike, n_nodes: int | None = None, first: int = 0
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return uint32 edges, float32 costs and the number of nodes, or raise for the first thing that is wrong.

    `first` is the number of edges that came before these.
    """
    pairs, values = np.asarray(edges), np.asarray(costs)
    if not pairs.size:
        pairs = np.empty((0, 2), np.uint32)
    if pairs.ndim != 2 or pairs.shape[1] != 2 or pairs.dtype.kind not in "uif":
        raise DataError(f"edges must be node ids of shape (E, 2), not {pairs.dtype} of shape {pairs.shape}.")
    if values.shape != (len(pairs),) or values.dtype.kind not in "uif":
        after = f"After the first {first:,} edges there" if first else "There"
        raise DataError(
            f"{after} are {len(pairs)} edges, but costs is {values.dtype} of shape {values.shape}. Give one each."
        )
    if len(pairs) > MAX_EDGES:
        raise DataError(f"{len(pairs):,} edges are past the limit of {MAX_EDGES:,} for a graph in memory.")
    limit = MAX_NODES if n_nodes is None else n_nodes
    outside = (pairs < 0) | ~(pairs < limit)
    if pairs.dtype.kind == "f":
        outside |= pairs != np.floor(pairs)
    problems = {
        f"nodes are whole numbers from 0 to {limit - 1:,}": outside.any(axis=1) if outside.any() else outside[:0, 0],
        "a self-loop cannot be cut; remove it": pairs[:, 0] == pairs[:, 1],
        f"costs must be finite, and at most {_LARGEST_COST:g} in size": ~(np.abs(values) <= np.float64(_LARGEST_COST)),
    }
    for problem, wrong in problems.items():
        if wrong.any():
            row = int(wrong.argmax())
            raise DataError(f"Edge {first + row} is {pairs[row].tolist()} with the cost {values[row]}, but {problem}.")
    count = int(pairs.max(initial=0)) + bool(len(pairs)) if n_nodes is None else n_nodes
    return np.ascontiguousarray(pairs, np.uint32), np.ascontiguousarray(values, np.float32), count
