"""Finds the dense id of a fragment id, without any process holding all ids.

Dense ids count the nodes block by block, each in the first block where it has a voxel, and there by fragment id.
The index is split by fragment id into ranges. A range's table is written before the dense ids are known, so it gives
each node a `slot`, its place when the range is sorted by block; `shifts`, one per range and block, complete them.
"""

from functools import cached_property, reduce

import numpy as np

from blockseg.storage.tables.id_tables import IdTable, Tallies, needs_bundles
from blockseg.storage.tables.store import Store
from blockseg.storage.tables.table import Table


class BlockGraphs(Tallies):
    """The fragments and edges that each block saw."""

    units_column, rows_per_sample = "blocks", 20_000


class NodeIndex(IdTable):
    totals_column = "nodes_before"

    @cached_property
    def index(self) -> Table:
        return self["index"]

    def dense(self, ids: np.ndarray) -> np.ndarray:
        """Return the dense id of each fragment id, or -1 for one that is no node."""
        dense = np.full(len(ids), -1, np.int64)
        for number, table, places, rows in self.locate(ids):
            slots = table.take("slots", rows)
            shifts = self.index.rows("shifts", *self.index.rows("shifts_before", number, number + 2))
            dense[places] = slots + shifts[np.searchsorted(np.cumsum(table["counts"]), slots, "right")]
        return dense

    @property
    def is_scattered(self) -> bool:
        """Whether each range has nodes of very many blocks."""
        return needs_bundles(*map(self.index.length, ("shifts", "blocks", "first_ids")))

    def _from_ranges(self, ids: np.ndarray, *names: str) -> list[np.ndarray]:
        """The first name may also be "dense"."""
        if names[0] != "dense":
            return super()._from_ranges(ids, *names)
        return [self.dense(ids), *(self.columns(ids, *names[1:]) if names[1:] else ())]


def range_arrays(ids: np.ndarray, owners: np.ndarray) -> dict[str, np.ndarray]:
    """Return the arrays of one range's table, from its sorted fragment ids and the block that owns each."""
    slots = np.empty(len(ids), np.uint32)
    slots[np.argsort(owners, kind="stable")] = np.arange(len(ids))
    blocks, counts = np.unique(owners, return_counts=True)
    return {"ids": ids, "slots": slots, "owners": blocks.astype(np.int64), "counts": counts}


def index_arrays(store: Store, first_ids: np.ndarray) -> dict[str, np.ndarray]:
    """Number the nodes of all ranges. Return the arrays of the index, which also list the blocks that own nodes."""
    tables = [store[number] for number in range(len(first_ids))]
    blocks = reduce(np.union1d, (table["owners"] for table in tables))
    shifts_before = np.cumsum([0, *(table.length("owners") for table in tables)])
    shifts, totals = np.empty(shifts_before[-1], np.int64), np.zeros(len(blocks), np.int64)
    for table, own in zip(tables, np.split(shifts, shifts_before[1:-1]), strict=True):
        places, counts = np.searchsorted(blocks, table["owners"]), table["counts"]
        own[:] = totals[places] - (np.cumsum(counts) - counts)
        totals[places] += counts
    offsets = np.r_[0, np.cumsum(totals)]
    for table, own in zip(tables, np.split(shifts, shifts_before[1:-1]), strict=True):
        own += offsets[np.searchsorted(blocks, table["owners"])]
    return {
        "first_ids": first_ids,
        "nodes_before": np.cumsum([0, *(table.length("ids") for table in tables)]),
        "shifts": shifts,
        "shifts_before": shifts_before,
        "blocks": blocks,
        "offsets": offsets,
    }
