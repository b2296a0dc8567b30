"""Joins the blocks' graphs into one sharded graph. No job holds more than an id range or a block's neighbourhood."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from blockseg.engine.config.model import Config, resources_for
from blockseg.engine.data.run_folder import digest
from blockseg.engine.stage import Stage, reads, writes
from blockseg.errors import DataError, StageError
from blockseg.storage.blocks import Grid
from blockseg.storage.data import Data
from blockseg.storage.graph.node_index import BlockGraphs, NodeIndex, index_arrays, range_arrays
from blockseg.storage.graph.shards import Graph, Numbering
from blockseg.storage.tables.store import Routes, Store
from blockseg.storage.tables.table import packed, write_table

MergeSubGraphsConfig = resources_for("merge_sub_graphs", "numbering the nodes of all blocks")
MapEdgeIdsConfig = resources_for("map_edge_ids", "joining the edges of all blocks")
MergeFeaturesConfig = resources_for("merge_edge_features", "joining the edges and features of all blocks")


class IndexNodes(Stage):
    """Gives every fragment an owning block and a dense id, one range of fragment ids at a time."""

    blocks: BlockGraphs = reads()
    output: NodeIndex = writes()

    unit_name = "range"
    config_classes = (MergeSubGraphsConfig,)

    def units(self) -> np.ndarray:
        return np.arange(len(self.blocks.first_ids))

    def process(self, unit: int) -> None:
        sightings = [(np.empty(0, np.uint64), np.empty((0, 4)), np.empty(0, np.int64))]
        for block, table, start, stop in self.blocks.stretches(unit):
            rows = table.rows("ids", start, stop), table.rows("moments", start, stop), np.full(stop - start, block)
            sightings.append(rows)
        ids, moments, blocks = map(np.concatenate, zip(*sightings, strict=True))
        del sightings
        ids, nodes = np.unique(ids, return_inverse=True)
        known, blocks = np.unique(blocks, return_inverse=True)  # in a vast grid, pairs of block ids would overflow
        sizes = np.bincount(nodes, moments[:, 0], len(ids))
        owners = np.full(len(ids), len(known))
        np.minimum.at(owners, nodes[moments[:, 0] > 0], blocks[moments[:, 0] > 0])
        real = sizes > 0  # the others lie only outside the mask, or in the context of a block at the region's edge
        sums = np.column_stack([np.bincount(nodes, moments[:, axis], len(ids)) for axis in (1, 2, 3)])
        seen, span = real[nodes], max(len(known), 1)
        addresses, senders = np.divmod(np.unique(owners[nodes[seen]] * span + blocks[seen]), span)
        write_table(
            self.output.file(unit),
            **range_arrays(ids[real], known[owners[real]]),
            sizes=packed(sizes[real].astype(np.int64)),
            centres=packed((sums[real] / sizes[real, None]).astype(np.float32)),
            addresses=known[addresses],
            senders=known[senders],
        )

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        tables = [self.output[unit] for unit in results]
        ends = (np.concatenate([table[name] for table in tables]) for name in ("addresses", "senders"))
        routes = Routes.arrays(*ends)
        index = index_arrays(self.output, self.blocks.first_ids)
        write_table(self.output.file("index"), **index, **routes)
        last_ids = [table.rows("ids", count - 1, count)[0] for table in tables if (count := table.length("ids"))]
        self.output.update_attrs({"maxId": int(max(last_ids, default=0))})
        return {"nodes": int(index["offsets"][-1])}


class MergeGraph(Stage):
    """Writes the shards of the graph, of its features, or of both. Features alone are for the `given` graph."""

    blocks: BlockGraphs = reads()
    nodes: NodeIndex = reads()
    given: Graph | None = reads(default=None)
    features: Store | None = writes(default=None)
    graph: Graph | None = writes(default=None)
    sanity_checks: bool = False

    kernels = ("edges.grouping",)
    gigabytes_if_large = 2.0

    @property
    def config_classes(self) -> Sequence[type[Config]]:
        return (MergeFeaturesConfig, MapEdgeIdsConfig) if self.features else (MapEdgeIdsConfig,)

    @cached_property
    def _numbering(self) -> Numbering:
        return Numbering(self.nodes.index["blocks"], self.nodes.index["offsets"])

    def describe(self, output: Data) -> Any:
        return self.context.facts(self.blocks).get("features") if output is self.features else None

    def units(self) -> np.ndarray:
        return self._numbering.blocks

    def process(self, block: int) -> list[Any]:
        from blockseg.kernels.edges import grouping

        edges, columns = self._merge(block, *(("features", "z_faces") if self.features else ()))
        faces, largest = columns["faces"], 0.0
        if self.features:
            z_share = (columns["z_faces"] / faces).astype("f4")
            features = packed(grouping.shortened(columns["features"]))
            write_table(self.features.file(block), features=features, z_share=packed(z_share))
            largest = float(columns["features"][:, -1].max(initial=0))
        if self.given and not (block in self.given.blocks and np.array_equal(self.given[block]["edges"], edges)):
            raise self._other_graph()
        if not self.graph:
            return [len(edges), [], largest]
        own, ids = self._numbering.span(block), self.blocks[block]["ids"]
        dense = self.nodes.dense(ids)
        ids = ids[(dense >= own.start) & (dense < own.stop)]
        if self.sanity_checks:
            self._check_shard(block, ids, edges)
        sizes, centres = self.nodes.columns(ids, "sizes", "centres")
        more = {"faces": packed(faces), "ids": packed(ids), "sizes": packed(sizes), "centres": packed(centres)}
        return [*self.graph.write(block, self._numbering, edges, **more), largest]

    def _merge(self, block: int, *names: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return a shard's edges, with `faces` and these columns, from every block that has met one of its nodes."""
        from blockseg.kernels.edges import grouping

        own = self._numbering.span(block)
        pairs = []
        parts: dict[str, list[np.ndarray]] = {name: [] for name in ("faces", *names)}
        for table in map(self.blocks.__getitem__, Routes(self.nodes.index).senders(block)):
            dense = self.nodes.dense(table["ids"])
            first, second = (dense[ends] for ends in table["edges"].T)
            high = np.maximum(first, second)
            rows = np.flatnonzero((high >= own.start) & (high < own.stop) & (first >= 0) & (second >= 0))
            pairs.append(np.stack([first[rows], second[rows]]))
            for name, part in parts.items():
                part.append(table.take(name, rows))
        edges, starts, order = grouping.group_pairs(*np.concatenate(pairs, axis=1))
        del pairs
        columns = {}
        for name in list(parts):
            combine = grouping.merge_statistics if name == "features" else grouping.combine
            columns[name] = combine(np.concatenate(parts.pop(name)), starts, order)
        touching = slice(None) if columns["faces"].all() else columns["faces"] > 0  # long offsets link others too
        return edges[touching], {name: column[touching] for name, column in columns.items()}

    def _check_shard(self, block: int, ids: np.ndarray, edges: np.ndarray) -> None:
        """Compare the shard with what its own block saw, by a route that shares no code with the merge."""
        own, table = self._numbering.span(block), self.blocks[block]
        seen = np.sort(self.nodes.dense(table["ids"])[table["edges"][table["faces"] > 0]], axis=1)
        seen = seen[(seen[:, 0] >= 0) & (seen[:, 1] >= own.start) & (seen[:, 1] < own.stop)]
        keys, expected = (pairs[:, 0] * len(own) + pairs[:, 1] - own.start for pairs in (edges, seen))
        problems = {
            "its nodes are not numbered in order": not np.array_equal(self.nodes.dense(ids), own),
            "its edges are not sorted and distinct": np.any(np.diff(keys) <= 0) or np.any(edges[:, 0] >= edges[:, 1]),
            "it lacks edges of its own block": not np.isin(expected, keys).all(),
        }
        for problem in (problem for problem, found in problems.items() if found):
            raise StageError(f"The sanity check of shard {block} of {self.graph} failed: {problem}.")

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        """A graph shares its `rows` with the features and costs whose rows match its own."""
        attrs, rows = self.blocks.attrs, digest([(block, shard[0]) for block, shard in results.items()])
        if self.given and self.given.attrs["rows"] != rows:
            raise self._other_graph()
        if self.features and (graph := self.given or self.graph):
            write_table(self.features.file("index"), blocks=self._numbering.blocks)
            link = [os.path.relpath(graph.location.path, self.features.location.path), graph.location.key]
            largest = max((result[2] for result in results.values()), default=0)
            self.features.update_attrs(attrs["features"] | {"graph": link, "rows": rows, "largest_count": largest})
        if not self.graph:
            return {}
        self.graph.update_attrs({"rows": rows, "maxId": self.nodes.attrs["maxId"]})
        return self.graph.finish(Grid(attrs["shape"], attrs["block_shape"]), self._numbering, results)

    def _other_graph(self) -> DataError:
        return DataError(
            f"The graph {self.given} was made from other fragments, blocks or another region. "
            "Run GraphWorkflow again with the same labels and configs."
        )
