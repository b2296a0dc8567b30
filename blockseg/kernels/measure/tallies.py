"""Counts and measures the labels of one block, and joins such rows from many.

It is all NumPy: on runs of voxels that is as fast as compiled loops, which take each job a second to load.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Columns = dict[str, np.ndarray]


def first_rows(*columns: np.ndarray) -> np.ndarray:
    """Return the rows at which any of these columns changes, starting with row 0."""
    changes = np.empty(len(columns[0]), bool)
    changes[:1] = True
    np.not_equal(columns[0][1:], columns[0][:-1], out=changes[1:])
    for column in columns[1:]:
        changes[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(changes)


class Runs(NamedTuple):
    """An array as runs of equal values, of which labels have far fewer than voxels."""

    ids: np.ndarray  # the values that occur, sorted
    places: np.ndarray  # of each run's value in `ids`
    lengths: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, starts: np.ndarray | None = None) -> "Runs":
        """`starts` may cut the flat array in more places than where it changes."""
        labels = labels.reshape(-1)
        starts = first_rows(labels) if starts is None else starts
        return cls(*rank(labels[starts]), np.diff(starts, append=len(labels)))

    def sums(self, per_run: np.ndarray) -> np.ndarray:
        return np.bincount(self.places, per_run, len(self.ids))

    def sizes(self) -> np.ndarray:
        return self.sums(self.lengths).astype(np.int64)

    def filled(self, per_id: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """Return the array with another value in place of each id."""
        return np.repeat(per_id[self.places], self.lengths).reshape(shape)


def rank(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return what `np.unique` does with `return_inverse`, several times as fast where the values lie close."""
    if not len(values) or values.max() - (low := values.min()) > 4 * len(values):
        ids = np.sort(values)
        ids = ids[first_rows(ids)]
        return ids, np.searchsorted(ids, values)
    above = (values - low).astype(np.intp)
    occurs = np.zeros(above.max() + 1, bool)
    occurs[above] = True
    return np.flatnonzero(occurs).astype(values.dtype) + low, (np.cumsum(occurs) - 1).take(above)


def count_overlaps(first: np.ndarray, second: np.ndarray) -> Columns:
    """Return each pair of an id in `first` and a label in `second`, sorted, with its number of voxels."""
    first, second = first.reshape(-1), second.reshape(-1)
    starts = first_rows(first, second)
    (ids, id_places), (labels, label_places) = rank(first[starts]), rank(second[starts])
    pairs = Runs(*rank(id_places * len(labels) + label_places), np.diff(starts, append=len(first)))
    return {"ids": ids[pairs.ids // len(labels)], "labels": labels[pairs.ids % len(labels)], "counts": pairs.sizes()}


def count_voxels(labels: np.ndarray) -> Columns:
    """Return the sorted ids and their sizes."""
    runs = Runs.of(labels)
    return {"ids": runs.ids, "sizes": runs.sizes()}


def measure(labels: np.ndarray, origin: Sequence[int]) -> Columns:
    """Return the sorted ids with their sizes, the sums of their coordinates, and their lowest and highest ones."""
    changes = np.ones(labels.shape, bool)
    np.not_equal(labels[..., 1:], labels[..., :-1], out=changes[..., 1:])
    starts = np.flatnonzero(changes)
    runs, sums = Runs.of(labels, starts), []
    lows, highs = np.full((3, len(runs.ids)), max(labels.shape)), np.zeros((3, len(runs.ids)), np.int64)
    for axis, first in enumerate(np.unravel_index(starts, labels.shape)):
        last = first + runs.lengths - 1 if axis == 2 else first
        sums.append(runs.sums((first + last + 2 * origin[axis]) * runs.lengths) / 2)
        np.minimum.at(lows[axis], runs.places, first)
        np.maximum.at(highs[axis], runs.places, last)
    boxes = {"lows": lows.T + origin, "highs": highs.T + origin}
    return {"ids": runs.ids, "sizes": runs.sizes(), "sums": np.column_stack(sums)} | boxes


def stacked(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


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

    The lowest label wins a tie, and `ignore_label` wins only where it is alone. The results for parts of the labels
    can be joined and passed in again.
    """
    ids, labels, counts = overlaps["ids"], overlaps["labels"], overlaps["counts"]
    votes = counts if ignore_label is None else np.where(labels == ignore_label, 0, counts)
    starts = first_rows(ids)
    best = np.lexsort((-votes, ids))[starts]
    sizes = np.add.reduceat(overlaps.get("sizes", counts), starts)
    return {"ids": ids[best], "labels": labels[best], "counts": counts[best], "sizes": sizes}
