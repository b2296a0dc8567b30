"""The one pass over the pieces of a stitching that finds each block's nodes, and the evidence between them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from blockseg.engine.block_stage import BlockStage
from blockseg.engine.config.model import resources_for
from blockseg.engine.stage import Worker, reads, writes
from blockseg.kernels.edges import pieces
from blockseg.kernels.measure.doubts import chosen
from blockseg.kernels.measure.tallies import Columns, join, stacked
from blockseg.stages.graph.extraction import FACES, View
from blockseg.storage.blocks import box_within
from blockseg.storage.data import Labels
from blockseg.storage.graph.node_index import BlockGraphs
from blockseg.storage.tables.block_labels import BlockLabels
from blockseg.storage.tables.store import runs
from blockseg.storage.volumes.labels import read_labels

LinkConfig = resources_for("link_pieces", "comparing the labels of neighbouring tiles or slices")

_MARGIN = 32  # voxels, so that rivals on both sides of a block's face meet in one block
_LOG_ODDS = 2  # of a join with the score 1
_UNIT_WEIGHT = 100  # costs take a weight below one half for no evidence


class LinkPieces(BlockStage):
    """Writes the tables of `ExtractFeatures`, with two features: the probability of a boundary, and its weight.

    Pieces may be linked without touching, so `faces` is that weight too.
    """

    fragments: Labels = reads()
    tiles: BlockLabels | None = reads(default=None)  # what each saw, if they overlap
    output: BlockGraphs = writes()
    tile_shape: Sequence[int]

    config_classes = (LinkConfig,)
    kernels = ("edges.regions", "labels.runs", "edges.overlaps")
    bytes_per_voxel = 48

    @property
    def _overlap(self) -> Sequence[int]:
        return self.context.facts(self.tiles).get("halo", (0, 0, 0)) if self.tiles else (0, 0, 0)

    @property
    def halo(self) -> Sequence[int]:
        sides = zip(self._overlap, self.tile_shape, self.grid.block_shape, strict=True)
        return [halo or (pieces.REACH if tile == 1 else _MARGIN if block % tile else 1) for halo, tile, block in sides]

    def worker(self) -> Worker:
        from blockseg.kernels.edges import regions
        from blockseg.kernels.labels.runs import compact

        volume, before = self.fragments.open(), self.halo
        after = [halo or pieces.REACH * (tile == 1) for halo, tile in zip(self._overlap, self.tile_shape, strict=True)]

        def process(unit: int) -> list[Any]:
            block = self.grid.block(unit)
            ids, ranks = compact(read_labels(volume, box := block.padded(before, after)))
            if ids[0] == 0:
                ids, ranks = ids[1:], np.subtract(ranks, 1, out=ranks)
            corners = np.array([(side.start, side.stop) for side in box_within(block.box, box)]).T.copy()
            moments = regions.moments(ranks, len(ids), *corners)
            if not (is_here := moments[:, 0] > 0)[1:].any():
                return []
            moments[:, 1:] += moments[:, :1] * [side.start for side in box]
            found = stacked(list(self._evidence(View(block, box, ranks, None), ids, is_here)))
            return self.output.write(unit, {"ids": ids, "moments": moments[1:]} | _edges(found))

        return process

    def _evidence(self, view: View, ids: np.ndarray, is_here: np.ndarray) -> Iterator[Columns]:
        """The next block sees a margin too. All evidence there counts twice, which keeps its balance."""
        from blockseg.kernels.edges import regions

        ranks, starts, sides = view.ranks, np.array([side.start for side in view.box]), np.array(self.tile_shape)
        axes = np.flatnonzero((sides > 1) | np.greater(self._overlap, 0)).tolist() or [0]
        contacts = regions.contacts(ranks, [FACES[axis] for axis in axes], [slice(0, side) for side in ranks.shape])
        voxels, along = contacts.voxels[contacts.starts[:-1]], np.take(axes, contacts.kinds[contacts.starts[:-1]])
        on_face = (np.choose(along, np.unravel_index(voxels, ranks.shape)) + starts[along]) % sides[along] == 0
        moments = regions.moments(ranks, len(ids), np.zeros(3, np.int64), np.array(ranks.shape))
        counts, apart = is_here if self.tiles else np.ones_like(is_here), []
        if sides[0] == 1:
            z = starts[0] + moments[:, 1] // np.maximum(moments[:, 0], 1)
            counts = counts & (z >= view.block.box[0].start) & (z < view.block.box[0].stop)
        for axis in (axis for axis in range(3) if not self._overlap[axis]):
            planes, first_face = np.moveaxis(ranks, axis, 0), sides[axis] - starts[axis] % sides[axis]
            for links, rivals in pieces.across_faces(planes, first_face, sides[axis], len(ids)):
                yield chosen(links, counts[links["second"]])
                apart.append(rivals)
        if self.tiles and any(self._overlap) and self.tiles.span(view.block.id):
            seen, rivals = self._as_seen(self.tiles, view, ids, contacts.edges[on_face])
            yield from (chosen(seen, is_here[seen["second"]]), rivals)
        rivals = pieces.told_apart([pieces.touching(contacts.edges[~on_face], moments[:, 0]), *apart])
        yield chosen(rivals, counts[rivals["first"]] | counts[rivals["second"]])

    def _as_seen(
        self, store: BlockLabels, view: View, ids: np.ndarray, contacts: np.ndarray
    ) -> tuple[Columns, Columns]:
        block, overlap = view.block, self._overlap
        tiles, labels = np.divmod(np.r_[np.uint64(0), ids], np.uint64(1) << pieces.TILE_SHIFT)
        whole, near = np.zeros((2, len(tiles)), bool)
        for tile, rows in (pair for pair in runs(tiles) if store.span(pair[0])):
            whole[rows] = store[tile]["whole"][labels[rows]]
        near[view.ranks[box_within(block.padded(np.minimum(overlap, 1).tolist()), view.box)]] = True
        saw_whole, is_own = store[block.id]["whole"], (tiles == block.id) & (labels != 0)
        own = np.zeros(len(saw_whole), np.int64)
        own[labels[is_own]] = np.flatnonzero(is_own)
        ranks, contacts = view.ranks[box_within(block.padded(overlap), view.box)], np.r_[contacts, contacts[:, ::-1]]
        seen = pieces.as_seen(ranks, store.local(block, overlap), own, saw_whole, near, contacts)
        return seen, pieces.rivals_among(seen, tiles, whole)

    def finish(self, results: dict[int, Any]) -> None:
        self.output.finish(results)
        features = {"inverted": False, "columns": 2, "z_weight": 1}
        self.output.update_attrs({"shape": self.grid.shape, "block_shape": self.grid.block_shape, "features": features})


def _edges(evidence: Columns) -> Columns:
    low, high = np.sort([evidence["first"], evidence["second"]], axis=0)
    weights = np.maximum(evidence["weights"], 1 / _UNIT_WEIGHT)
    sums = join({"low": low, "high": high, "weights": weights, "votes": weights * evidence["scores"]}, "low", "high")
    boundaries = 1 / (1 + np.exp(_LOG_ODDS * sums["votes"] / sums["weights"]))
    return {
        "edges": (np.column_stack([sums["low"], sums["high"]]) - 1).astype(np.uint32),
        "faces": np.ceil(sums["weights"]).astype(np.uint32),
        "z_faces": np.zeros(len(boundaries), np.uint32),
        "features": np.column_stack([boundaries, _UNIT_WEIGHT * sums["weights"]]).astype(np.float32),
    }
