"""Ranks the merges and splits of a solution by doubt, and finds a voxel at each of the most doubtful."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from blockseg.engine.block_stage import LIBRARY_GIGABYTES
from blockseg.engine.stage import Settings, Stage, Worker, reads, writes
from blockseg.errors import DataError
from blockseg.kernels.measure.doubts import chosen, judge, merges, most_doubtful, splits, whole_contacts
from blockseg.stages.costs.costs import CostsConfig, edge_weights
from blockseg.stages.graph.extraction import FACES
from blockseg.stages.maps import Bridges, bridged
from blockseg.stages.measure.segment_sizes import TallyShards
from blockseg.storage.blocks import Block, box_within
from blockseg.storage.data import File, Labels
from blockseg.storage.files import replacing
from blockseg.storage.graph.corrections import Edited
from blockseg.storage.graph.problem import Solution
from blockseg.storage.graph.shards import Graph
from blockseg.storage.tables.id_tables import Columns, IdTable, Tallies
from blockseg.storage.tables.store import Routes, Store, runs
from blockseg.storage.tables.table import Table, write_table
from blockseg.storage.volumes.labels import read_labels

HEADER = "rank,decision,z,y,x,segment_a,segment_b,fragment_a,fragment_b,voxels,margin,score\n"
_COLUMNS = ("ids", "segments", "fragments", "sizes", "widest", "shards", "costs", "weights")
_JUDGED = ("segments", "fragments", "sizes", "shards", "margins", "scores")
_ODDS_PER_PROBABILITY = 4  # the slope of the log odds at one half
_FIRST_SHARD_ID = np.uint64(2**63)  # above every segment


class SortContacts(TallyShards):
    """Files under each segment the edges within it, and its fragments' contacts with other segments.

    No job could hold a segment that spans a large volume, so the rows of such a one stay with their shard.
    """

    features: Store = reads()
    segments: IdTable = reads()
    most_fragments: int = 100_000  # of a segment that is taken as a whole
    is_linear: bool | None = None  # the costs are a clustering's: faces times the distance from its threshold

    name = "sort_contacts"
    kernels = ("edges.grouping",)

    def settings(self) -> Settings:
        return {CostsConfig.file: self.context.load(CostsConfig).settings()}

    def tally(self, shard: int) -> Columns:
        from blockseg.kernels.edges.grouping import rank_nodes

        edges, costs = self.graph.owned([shard])
        nodes, ends = rank_nodes(edges)
        segments = self.solution.of_nodes(nodes)
        inner = segments[ends[:, 0]] == segments[ends[:, 1]]
        seen = np.r_[np.arange(len(ends)), np.flatnonzero(~inner)]  # an edge between segments, from both sides
        ends, inner = np.concatenate([ends, ends[~inner, ::-1]]), inner[seen]
        sizes = self.graph.of_nodes("sizes", nodes)[ends]
        voxels, counts = self.segments.columns(segments, "sizes", "fragments")
        sizes[~inner] = voxels[ends[~inner]]
        table, config = self.features[shard], self.context.load(CostsConfig)
        weights = edge_weights(table["features"][:, -1], table["z_share"], config, self.features.attrs)
        weights = self.graph[shard]["faces"] / _ODDS_PER_PROBABILITY if self.is_linear else weights
        rows = {
            "ids": np.where(counts > self.most_fragments, _FIRST_SHARD_ID + np.uint64(shard), segments)[ends[:, 0]],
            "segments": segments[ends],
            "fragments": self.graph.of_nodes("ids", nodes, np.uint64)[ends],
            "sizes": sizes,
            "widest": self.graph[shard]["faces"].astype(np.int64)[seen],
            "shards": np.full(len(ends), shard),
            "costs": costs.astype(np.float64)[seen],
            "weights": np.maximum(weights, np.finfo(np.float32).tiny)[seen],
        }
        others = np.where(inner, -1 - ends[:, 1].astype(np.int64), rows["segments"][:, 1].astype(np.int64))
        return whole_contacts(rows, others, ends[:, 0], rows["ids"])


class RankDoubts(Stage):
    """Keeps the `top` decisions of each range of segments, and in the table "top" those of all."""

    contacts: Tallies = reads()
    solution: Solution = reads()
    output: Store = writes()
    top: int

    name = "rank_doubts"
    unit_name = "range"
    gigabytes_if_large = 2.0

    def units(self) -> np.ndarray:
        return np.arange(len(self.contacts.first_ids))

    def process(self, unit: int) -> int:
        rows = self.contacts.gather(unit, _COLUMNS)
        inner = rows["segments"][:, 0] == rows["segments"][:, 1]
        within, outer = chosen(rows, inner), chosen(rows, ~inner)
        around, found = dict(runs(outer["ids"])), [judge(splits(outer))]
        for segment, own in runs(within["ids"]):
            found.append(judge(merges(chosen(within, own), chosen(outer, around.get(segment, slice(0))))))
        if isinstance(self.solution, Edited):
            rows = most_doubtful(found, sum(len(part["ids"]) for part in found))
            found = [chosen(rows, ~self.solution.is_decided(rows["fragments"]))]
        write_table(self.output.file(unit), **most_doubtful(found, self.top))
        return sum(len(part["ids"]) for part in found)

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        best: list[Columns] = []
        for table in map(self.output.__getitem__, results):
            best = [most_doubtful([*best, {name: table[name] for name in _JUDGED}], self.top)]
        write_table(self.output.file("top"), **best[0])
        return {"decisions": sum(results.values()), "listed": len(best[0]["scores"])}


class WriteDoubts(Stage):
    """Writes the CSV file. Of the fragments, it reads only blocks with a listed contact."""

    ranked: Store = reads()
    graph: Graph = reads()
    output: File = writes()
    fragments: Labels
    gaps: Bridges | None = None  # masked slices, which contacts cross
    first_id: int  # is added to the solution's segments in the output

    name = "write_doubts"
    kernels = ("edges.regions", "labels.runs")

    def memory(self) -> float:
        return LIBRARY_GIGABYTES + 24 * self.graph.grid.block_voxels / 2**30

    def units(self) -> np.ndarray:
        return np.unique(self.ranked["top"]["shards"])

    def worker(self) -> Worker:
        from blockseg.kernels.edges import regions
        from blockseg.kernels.labels.runs import compact

        shards, fragments, volume = self.ranked["top"]["shards"], self.ranked["top"]["fragments"], self.fragments.open()
        routes, seen = Routes(self.graph.sibling("nodes", Store)["index"]), self.graph.sibling("blocks", Store)

        labels_in, real = partial(read_labels, volume), dict(self.gaps or ())

        def faces_in(table: Table, pairs: np.ndarray) -> np.ndarray:
            return np.r_[table["faces"], 0][_find_pairs(table["ids"], table["edges"], pairs)]

        def voxels(block: Block, pairs: np.ndarray, shard: int) -> Iterator[list[int]]:
            """Yield the voxel of each contact that is nearest to its middle."""
            box = block.padded((1, 1, 1), (0, 0, 0))
            ids, ranks = compact(bridged(labels_in(box), box, self.gaps, labels_in))
            contacts = regions.contacts(ranks, FACES, box_within(block.box, box))
            for edge, pair in zip(_find_pairs(ids, contacts.edges - 1, pairs), pairs, strict=True):
                if edge >= 0:
                    flat = contacts.voxels[contacts.starts[edge] : contacts.starts[edge + 1]]
                elif not len(flat := np.flatnonzero(np.isin(ids, pair)[ranks - 1])):  # stitched pieces need not touch
                    if block.id == shard:
                        raise DataError(f"{self.fragments} has changed since the run. Run the workflow again.")
                    yield from voxels(self.graph.grid.block(shard), pair[None], shard)
                    continue
                found = np.column_stack(np.unravel_index(flat, ranks.shape)) + np.array([side.start for side in box])
                z, y, x = found[np.square(found - found.mean(axis=0)).sum(axis=1).argmin()].tolist()
                yield [real.get(z, z), y, x]

        def process(unit: int) -> list[list[int]]:
            """Return the row, z, y and x of each doubt whose widest edge is in this shard."""
            rows, blocks = np.flatnonzero(shards == unit), np.array(routes.senders(unit))
            pairs = np.sort(fragments[rows], axis=1)
            return [
                [row, *voxel]
                for block, own in runs(blocks[np.argmax([faces_in(seen[block], pairs) for block in blocks], axis=0)])
                for row, voxel in zip(
                    rows[own].tolist(), voxels(self.graph.grid.block(block), pairs[own], unit), strict=True
                )
            ]

        return process

    def finish(self, results: dict[int, Any]) -> None:
        top = self.ranked["top"]
        columns = [top[name].tolist() for name in ("segments", "fragments", "sizes", "margins", "scores")]
        with replacing(Path(*self.working(self.output))) as file:
            file.write(HEADER.encode())
            for row, *voxel in sorted(found for result in results.values() for found in result):
                segments, fragments, sizes, margin, score = (column[row] for column in columns)
                decision = "merge" if segments[0] == segments[1] else "split"
                ids = [self.first_id + segment for segment in segments]
                cells = row + 1, decision, *voxel, *ids, *fragments, min(sizes), f"{margin:z.4g}", f"{score:.4g}"
                file.write(f"{','.join(map(str, cells))}\n".encode())


def _find_pairs(ids: np.ndarray, edges: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the row of each pair of ids among sorted edges, whose ends are places in `ids`; -1 if it has none."""
    if not len(edges):
        return np.full(len(pairs), -1)
    keys, wanted = (ends.astype(np.int64) @ [len(ids), 1] for ends in (edges, np.searchsorted(ids, pairs)))
    rows = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where((ids[edges[rows]] == pairs).all(axis=1), rows, -1)
