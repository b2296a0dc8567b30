"""A graph in shards, one per block, with dense node ids that count block by block.

An edge is stored once, as (low, high), in the shard that owns `high`. There the edges are sorted, so those that come
from any other shard are one stretch of rows. Features and costs are stores with the same shards and rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from blockseg.storage.blocks import Grid
from blockseg.storage.tables.store import Routes, Store, runs
from blockseg.storage.tables.table import packed, write_parcels, write_table


class Numbering:
    """Which block owns which stretch of dense ids."""

    def __init__(self, blocks: np.ndarray, offsets: np.ndarray) -> None:
        self.blocks, self.offsets = blocks, offsets

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def span(self, block: int) -> range:
        place = np.searchsorted(self.blocks, block)
        return range(self.offsets[place], self.offsets[place + 1])

    def owners(self, nodes: np.ndarray) -> np.ndarray:
        return self.blocks[np.searchsorted(self.offsets, nodes, "right") - 1]

    def gather(self, store: Store, name: str, nodes: np.ndarray, dtype: Any = np.int64) -> np.ndarray:
        """Return a value per node from the tables of the blocks that own them."""
        values = np.empty(len(nodes), dtype)
        for block, rows in runs(self.owners(nodes)):
            values[rows] = store[block].take(name, nodes[rows] - self.span(block).start)
        return values


@dataclass(frozen=True)
class Graph(Store):
    costs: Store | None = None  # None: they are in the graph's own tables

    @cached_property
    def grid(self) -> Grid:
        return Grid(self.attrs["shape"], self.attrs["block_shape"])

    @cached_property
    def numbering(self) -> Numbering:
        return Numbering(self["index"]["blocks"], self["index"]["offsets"])

    @property
    def blocks(self) -> np.ndarray:
        return self.numbering.blocks

    @property
    def edge_counts(self) -> np.ndarray:
        return self["index"]["edge_counts"]

    @property
    def n_edges(self) -> int:
        return self.attrs["numberOfEdges"]

    def tiles(self, most_edges: int) -> np.ndarray:
        """Return the tile of each shard. What crosses tiles is lost to their work, so they are large and cubic."""
        grid, factors, tiles = self.grid, np.ones(3, np.int64), self.blocks
        while (short := np.flatnonzero(factors < grid.counts)).size:
            factors[short[np.argmin((factors * grid.block_shape)[short])]] *= 2
            larger = grid.parents(self.blocks, factors.tolist())
            if np.bincount(np.unique(larger, return_inverse=True)[1], self.edge_counts).max(initial=0) > most_edges:
                break
            tiles = larger
        return tiles

    def of_nodes(self, name: str, nodes: np.ndarray, dtype: Any = np.int64) -> np.ndarray:
        """Return the `ids` or `sizes` of these nodes."""
        return self.numbering.gather(self, name, nodes, dtype)

    def owned(self, blocks: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the edges and costs in these shards."""
        return self._read([(block, 0, self[block].length("edges")) for block in blocks])

    def touching(self, block: int) -> tuple[np.ndarray, np.ndarray]:
        """Return all edges with an end in this block, and their costs."""
        return self._read(list(self.stretches_touching(block)))

    def stretches_touching(self, block: int) -> Iterator[tuple[int, int, int]]:
        """Yield the shard, first row and end row of each part of `touching(block)`."""
        yield block, 0, self[block].length("edges")
        for sender in Routes(self["index"]).senders(block):
            if sender != block:
                yield sender, *self[sender].parcel_rows(block)

    def _read(self, stretches: list[tuple[int, int, int]]) -> tuple[np.ndarray, np.ndarray]:
        total, filled = sum(stop - start for _, start, stop in stretches), 0
        edges, costs = np.empty((total, 2), np.int64), np.empty(total, np.float32)
        for shard, start, stop in stretches:
            rows = slice(filled, filled := filled + stop - start)
            edges[rows] = self[shard].rows("edges", start, stop)
            costs[rows] = (self.costs or self)[shard].rows("costs", start, stop)
        return edges, costs

    def write(self, block: int, numbering: Numbering, edges: np.ndarray, **more: np.ndarray) -> list[Any]:
        """Write a block's sorted edges, and other arrays. Return what `finish` needs of it."""
        compact = packed(edges.astype(np.uint32 if len(numbering) < 2**32 else np.int64))
        return [len(edges), write_parcels(self.file(block), numbering.owners(edges[:, 0]), edges=compact, **more)]

    def finish(self, grid: Grid, numbering: Numbering, shards: dict[int, Sequence[Any]]) -> dict[str, int]:
        """Write the index, from the values that `write` returned."""
        counts = np.array([shards[block][0] for block in numbering.blocks.tolist()], np.int64)
        routes = Routes.from_senders({block: shard[1] for block, shard in shards.items()})
        index = {"blocks": numbering.blocks, "offsets": numbering.offsets, "edge_counts": counts}
        write_table(self.file("index"), **index, **routes)
        sizes = {"numberOfNodes": len(numbering), "numberOfEdges": int(counts.sum())}
        self.update_attrs({"shape": grid.shape, "block_shape": grid.block_shape} | sizes)
        return {"nodes": sizes["numberOfNodes"], "edges": sizes["numberOfEdges"]}
