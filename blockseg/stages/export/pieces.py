"""The way from blocks to segments, which meshes, skeletons and look-up tables all take.

Each block cuts its segments into pieces. An index lists the pieces by shard, a fixed share of the ids, and each shard
then joins those of one segment at a time. A digest of its pieces tells whether a shard or a segment has changed.
"""

import functools
import importlib.util
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from blockseg.engine.config.model import resources_for
from blockseg.engine.stage import Stage, Worker, writes
from blockseg.errors import ConfigError, DataError
from blockseg.kernels.measure.tallies import count_voxels, first_rows
from blockseg.stages.measure.id_tables import MergeRanges, TallyBlocks
from blockseg.storage import Volume
from blockseg.storage.blocks import Block, Boxes
from blockseg.storage.data import Dataset
from blockseg.storage.files import checksum
from blockseg.storage.folder import Folder, Writer
from blockseg.storage.tables.id_tables import Columns, IdTable
from blockseg.storage.tables.store import runs
from blockseg.storage.tables.table import Table, write_table
from blockseg.storage.volumes.labels import read_labels

MINISHARD_BITS, SPILL_BYTES = 5, 2**25
_COLUMNS = ("ids", "labels", "cells", "sizes", "digests", "places")  # `ids` are the shards, and `labels` the segments

Files = dict[str, tuple[Any, Writer]]

IndexConfig = resources_for("index_pieces", "listing the pieces of each segment for an export")
ExportConfig = resources_for("write_export", "joining the pieces of segments, and writing the files of an export")


def require_extra(*modules: str) -> None:
    if missing := [module for module in modules if not importlib.util.find_spec(module)]:
        raise ConfigError(f"This export needs blockseg's optional extra `export`: pip install {' '.join(missing)}")


def hashes(ids: np.ndarray) -> np.ndarray:
    """Neuroglancer's, which spreads any ids evenly."""
    import mmh3

    found = (mmh3.hash64(each.to_bytes(8, "little"), x64arch=False, signed=False)[0] for each in ids.tolist())
    return np.fromiter(found, np.uint64, len(ids))


class Piece(NamedTuple):
    label: int
    cell: Sequence[int]
    content: bytes = b""


class CutPieces(TallyBlocks):
    """Writes a row for each piece, and one with the `sizes` of each segment that has voxels in the block."""

    shard_bits: int
    chosen: Sequence[int] = ()  # all segments, if there are none

    @property
    def halo(self) -> Sequence[int]:
        """It reads that only before its block."""
        return 1, 1, 1

    def pieces(self, labels: np.ndarray, block: Block) -> Iterable[Piece]:
        """`labels` includes the halo, as far as the volume has it."""
        raise NotImplementedError

    def shards(self, ids: np.ndarray) -> np.ndarray:
        """Any numbers, of which the lowest `shard_bits` count."""
        return hashes(ids) >> np.uint64(MINISHARD_BITS)

    def reach(self, data: Dataset, units: np.ndarray, halo: Sequence[int]) -> Boxes:
        lows, highs = self.grid.boxes(units)
        return np.maximum(lows - halo, 0), highs

    def tallier(self) -> Callable[[Block], Columns]:
        return functools.partial(self._rows, self.ids.open())

    def _rows(self, source: Volume, block: Block) -> Columns:
        labels = read_labels(source, block.padded(self.halo, (0, 0, 0)))
        if self.chosen:
            labels = labels * np.isin(labels, np.array(self.chosen, np.uint64))
        own = count_voxels(labels[tuple(slice(-side, None) for side in block.shape)])
        counted = [
            (Piece(label, (0, 0, 0)), size) for label, size in zip(*(x.tolist() for x in own.values()), strict=True)
        ]
        found = [each for each in (*counted, *((piece, 0) for piece in self.pieces(labels, block))) if each[0].label]
        ids, ends = (
            np.array([x.label for x, _ in found], np.uint64),
            np.cumsum([0, *(len(x.content) for x, _ in found)]),
        )
        rows = {
            "ids": self.shards(ids) % np.uint64(2**self.shard_bits),
            "labels": ids,
            "cells": np.array([piece.cell for piece, _ in found], np.int32).reshape(-1, 3),
            "sizes": np.array([size for _, size in found], np.int64),
            "digests": np.array([checksum(piece.content) for piece, _ in found], np.uint64),
            "places": np.column_stack([np.full(len(ids), block.id), ends[:-1], ends[1:]]),
        }
        order, content = np.argsort(rows["ids"], kind="stable"), b"".join(piece.content for piece, _ in found)
        return {name: column[order] for name, column in rows.items()} | {"content": np.frombuffer(content, np.uint8)}


def _digest(rows: Columns) -> int:
    return checksum(b"".join(rows[name].tobytes() for name in ("labels", "cells", "sizes", "digests")))


def _part(rows: Columns, which: Any) -> Columns:
    return {name: column[which] for name, column in rows.items()}


class IndexPieces(MergeRanges):
    """Sorts the rows by shard, segment and cell. Its table `shards` has their digests."""

    chosen: Sequence[int] = ()

    name, config_classes = "index_pieces", (IndexConfig,)
    gathered = _COLUMNS

    def rows_of(self, number: int) -> Columns:
        rows = self.tallies.gather(number, _COLUMNS)
        return _part(rows, np.lexsort((*rows["cells"].T[::-1], rows["labels"], rows["ids"])))

    def process(self, unit: int) -> list[Any]:
        counts, table = super().process(unit), self.output[unit]
        rows = {name: table[name] for name in _COLUMNS}
        digests = [[shard, _digest(_part(rows, part))] for shard, part in runs(rows["ids"])]
        return [counts, digests, np.unique(rows["labels"]).tolist() if self.chosen else []]

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        if missing := set(self.chosen).difference(*(found for _, _, found in results.values())):
            raise DataError(f"The labels have no segment {', '.join(map(str, sorted(missing)[:10]))}. Check the ids.")
        digests = np.array([pair for _, pairs, _ in results.values() for pair in pairs], np.uint64).reshape(-1, 2)
        write_table(self.output.file("shards"), digests=digests)
        return super().finish({unit: result[0] for unit, result in results.items()})


class Segment(NamedTuple):
    id: int
    digest: int
    cells: np.ndarray  # of its pieces, sorted
    read: Callable[[int], bytes]  # the content of the piece with this number


class JoinPieces(Stage):
    """Writes the files of each shard. A subclass gives `files`, and their names as `describe`."""

    index: IdTable  # no declared input: a change in it makes only some shards outdated
    shard_bits: int
    min_size: int = 0
    output: Folder = writes()

    config_classes = (ExportConfig,)

    def files(self, shard: int, segments: Sequence[Segment]) -> Files:
        raise NotImplementedError

    def spill(self) -> Any:
        """Return a temporary file that stays in memory while it is small."""
        return tempfile.SpooledTemporaryFile(SPILL_BYTES, dir=str(self.context.spill_folder))

    def units(self) -> np.ndarray:
        return np.arange(2**self.shard_bits)

    @functools.cached_property
    def _digests(self) -> dict[int, int]:
        return dict(self.index["shards"]["digests"].tolist())

    def source(self, shard: int) -> Any:
        """Return what changes whenever the shard's files must."""
        return self._digests.get(shard)

    def outdated(self, results: dict[int, Any]) -> Iterable[int]:
        return [shard for shard, (source, _) in results.items() if source != self.source(shard)]

    def worker(self) -> Worker:
        tables = functools.lru_cache(1024)(self.index.tallies.__getitem__)

        def process(unit: int) -> list[Any]:
            segments = list(self._segments(unit, tables))
            self.output.replace(unit, self.files(unit, segments))
            return [self.source(unit), len(segments)]

        return process

    def _segments(self, shard: int, tables: Callable[[int], Table]) -> Iterator[Segment]:
        def read(places: np.ndarray, number: int) -> bytes:
            block, start, stop = places[number].tolist()
            return tables(block).rows("content", start, stop).tobytes()

        span = self.index.rows_below(shard), self.index.rows_below(shard + 1)
        rows = {name: self.index.rows(name, *span) for name in _COLUMNS}
        for start, stop in itertools.pairwise([*first_rows(rows["labels"]).tolist(), len(rows["labels"])]):
            if (own := _part(rows, slice(start, stop)))["sizes"].sum() >= self.min_size:
                cells, places = (own[name][own["sizes"] == 0] for name in ("cells", "places"))
                yield Segment(int(own["labels"][0]), _digest(own), cells, functools.partial(read, places))

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        return {"segments": sum(count for _, count in results.values())}


class FilePerSegment(JoinPieces):
    suffix: str
    chosen: Sequence[int] = ()

    def write(self, segment: Segment, file: Any) -> None:
        raise NotImplementedError

    def describe(self, output: Any) -> str:
        return f"({'|'.join(map(str, self.chosen)) or '[1-9][0-9]*'})[.]{self.suffix}"

    def files(self, shard: int, segments: Sequence[Segment]) -> Files:
        return {f"{each.id}.{self.suffix}": (each.digest, functools.partial(self.write, each)) for each in segments}
