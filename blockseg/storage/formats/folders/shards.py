"""Zarr 3 shards as blockseg writes them: the gzipped chunks, then the place and size of each, then a checksum of those.

They are coded here because tensorstore takes longer over it, and holds more copies of a block in memory.
"""

import math
import os
from typing import Any, BinaryIO

import google_crc32c
import numpy as np

from blockseg.storage.blocks import Box, box_shape
from blockseg.storage.formats.base import Index, chunks_in
from blockseg.storage.formats.codecs import Codec

SHARDING = "sharding_indexed"
BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
GZIP = {"name": "gzip", "configuration": {"level": 1}}
_ABSENT = 2**64 - 1


def shard_codecs(chunks: Index) -> list[dict[str, Any]]:
    settings = {"chunk_shape": list(chunks), "codecs": [BYTES, GZIP]}
    index = {"index_codecs": [BYTES, {"name": "crc32c"}], "index_location": "end"}
    return [{"name": SHARDING, "configuration": settings | index}]


class ShardCoder:
    """For arrays with `shard_codecs` whose fill value is 0."""

    def __init__(self, shard: Index, chunks: Index, dtype: np.dtype, gzip: Codec) -> None:
        self.chunks, self._dtype, self._gzip = chunks, dtype.newbyteorder("<"), gzip
        self._index_shape = (*(side // chunk for side, chunk in zip(shard, chunks, strict=True)), 2)

    def encode(self, values: np.ndarray) -> bytes:
        """`values` fill the shard as far as it lies within the array."""
        places, parts, size = np.full(self._index_shape, _ABSENT, "<u8"), [], 0
        for index, in_chunk, in_shard in chunks_in(tuple(slice(0, side) for side in values.shape), self.chunks):
            chunk = (np.empty if box_shape(in_chunk) == self.chunks else np.zeros)(self.chunks, self._dtype)
            chunk[in_chunk] = values[in_shard]
            parts.append(self._gzip.encode(chunk.reshape(-1).view(np.uint8)))
            places[index] = size, len(parts[-1])
            size += len(parts[-1])
        return b"".join([*parts, places.tobytes(), _checksum(places.tobytes())])

    def read(self, file: BinaryIO, part: Box) -> np.ndarray:
        """Read the index, and only the chunks that `part` touches."""
        end = file.seek(0, os.SEEK_END) - 8 * math.prod(self._index_shape) - 4
        file.seek(max(end, 0))
        tail = file.read()
        if end < 0 or _checksum(tail[:-4]) != tail[-4:]:
            raise ValueError("its index fails its checksum")
        places = np.frombuffer(tail[:-4], "<u8").reshape(self._index_shape)
        values = np.zeros(box_shape(part), self._dtype)
        for index, in_chunk, in_part in chunks_in(part, self.chunks):
            start, size = places[index].tolist()
            if start != _ABSENT:
                file.seek(start)
                chunk = np.frombuffer(self._gzip.decode(file.read(min(size, end))), self._dtype)
                values[in_part] = chunk.reshape(self.chunks)[in_chunk]
        return values


def _checksum(content: bytes) -> bytes:
    return google_crc32c.value(content).to_bytes(4, "little")
