"""Counts and measures the labels of one block, and joins such rows from many. Voxels are taken a run at a time."""

from collections.abc import Sequence

import numpy as np

Columns = dict[str, np.ndarray]


def first_rows(*columns: np.ndarray) -> np.ndarray:
    """Return the rows at which any of these columns changes, starting with row 0."""
    changes = np.ones(len(columns[0]), bool)
    np.not_equal(columns[0][1:], columns[0][:-1], out=changes[1:])
    for column in columns[1:]:
        changes[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(changes)


def count_overlaps(first: np.ndarray, second: np.ndarray) -> Columns:
    """Return each pair of an id in `first` and a label in `second`, sorted, with its number of voxels."""
    from blockseg.kernels.grouping import combine, group_pairs
    from blockseg.kernels.regions import compact

    first, second = first.reshape(-1), second.reshape(-1)
    if not len(first):
        return {"ids": first, "labels": second, "counts": np.empty(0, np.int64)}
    starts = first_rows(first, second)
    (ids, id_ranks), (labels, label_ranks) = compact(first[starts]), compact(second[starts])
    pairs, pair_starts, order = group_pairs(id_ranks - 1, label_ranks - 1 + len(ids))
    counts = combine(np.diff(starts, append=len(first)), pair_starts, order)
    return {"ids": ids[pairs[:, 0]], "labels": labels[pairs[:, 1] - len(ids)], "counts": counts}


def count_voxels(labels: np.ndarray) -> Columns:
    """Return the sorted ids and their sizes."""
    from blockseg.kernels.regions import compact, moments

    ids, ranks = compact(labels)
    sizes = moments(ranks, len(ids), np.zeros(3, np.int64), np.array(labels.shape, np.int64))[1:, 0]
    return {"ids": ids, "sizes": sizes.astype(np.int64)}


def measure(labels: np.ndarray, origin: Sequence[int]) -> Columns:
    """Return the sorted ids with their sizes, the sums of their coordinates, and their lowest and highest ones."""
    from blockseg.kernels.regions import compact, moments

    ids, ranks = compact(labels)
    sums = moments(ranks, len(ids), np.zeros(3, np.int64), np.array(labels.shape, np.int64))[1:]
    lows, highs = np.full((3, len(ids) + 1), max(labels.shape)), np.zeros((3, len(ids) + 1), np.int64)
    for z, plane in enumerate(ranks):
        changes = np.ones(plane.shape, bool)
        np.not_equal(plane[:, 1:], plane[:, :-1], out=changes[:, 1:])
        starts = np.flatnonzero(changes)
        owners = plane.reshape(-1)[starts].astype(np.intp)
        y, x = np.divmod(starts, plane.shape[1])
        last_x = x + np.diff(starts, append=plane.size) - 1
        slices = np.full(len(starts), z)
        for axis, (low, high) in enumerate([(slices, slices), (y, y), (x, last_x)]):
            np.minimum.at(lows[axis], owners, low)
            np.maximum.at(highs[axis], owners, high)
    return {
        "ids": ids,
        "sizes": sums[:, 0].astype(np.int64),
        "sums": sums[:, 1:] + sums[:, :1] * origin,
        "lows": lows.T[1:] + origin,
        "highs": highs.T[1:] + origin,
    }


def join(rows: Columns, *keys: str, **methods: np.ufunc) -> Columns:
    """Sort rows by the `keys` and make one of those that agree in them. A column without a method is summed."""
    order = np.lexsort([rows[key] for key in reversed(keys)])
    starts = first_rows(*(rows[key][order] for key in keys))
    return {
        name: column[order[starts]] if name in keys else methods.get(name, np.add).reduceat(column[order], starts)
        for name, column in rows.items()
    }


def links_to_first(pairs: np.ndarray) -> np.ndarray:
    """Return a row of (first, id), sorted by id, for each id that a chain of pairs connects to a lower one."""
    from bioimage_cpp.utils import UnionFind

    ids, ends = np.unique(pairs, return_inverse=True)
    sets = UnionFind(len(ids))
    sets.merge(ends.reshape(-1, 2).astype(np.uint64))
    _, firsts, groups = np.unique(sets.element_labeling(), return_index=True, return_inverse=True)
    links = np.column_stack([ids[firsts[groups]], ids])
    return links[links[:, 0] != ids]


def majorities(overlaps: Columns, ignore_label: int | None) -> Columns:
    """Return for each id of sorted overlaps its size, and the label that covers most of it with that overlap.

    The lowest label wins a tie, and `ignore_label` wins only where it is alone.
    """
    ids, labels, counts = overlaps["ids"], overlaps["labels"], overlaps["counts"]
    votes = counts if ignore_label is None else np.where(labels == ignore_label, 0, counts)
    starts = first_rows(ids)
    best = np.lexsort((-votes, ids))[starts]
    return {"ids": ids[best], "labels": labels[best], "counts": counts[best], "sizes": np.add.reduceat(counts, starts)}
