"""Zarr 3 arrays, sharded or not, through tensorstore unless they have shards as blockseg writes them."""

import itertools
from functools import cached_property
from typing import Any

import numpy as np

from blockseg.errors import Damaged, DataError
from blockseg.storage.blocks import Box
from blockseg.storage.files import ABSENT
from blockseg.storage.formats.base import Index, chunks_in
from blockseg.storage.formats.codecs import get_codec
from blockseg.storage.formats.folders.chunked import FolderArray
from blockseg.storage.formats.folders.consolidated import write_metadata
from blockseg.storage.formats.folders.shards import BYTES, GZIP, SHARDING, ShardCoder, shard_codecs
from blockseg.storage.formats.nodes import LocalNode, Node, ZipNode, explained
from blockseg.storage.location import Location
from blockseg.storage.space import Geometry

CONTEXT = {"data_copy_concurrency": {"limit": 1}, "file_io_concurrency": {"limit": 1}}
_DTYPES = {np.dtype(code).name for code in "?bBhHiIqQefd"}
# The settings that tensorstore takes, and values for them. A compressed chunk carries its own.
COMPRESSORS: dict[str, dict[str, Any]] = {
    "gzip": {"level": 6},
    "zstd": {"level": 0, "checksum": False},
    "blosc": {"cname": "lz4", "clevel": 5, "shuffle": "noshuffle", "typesize": 1, "blocksize": 0},
}


class Zarr3Array(FolderArray):
    NAME, FILE, GROUP = "zarr3", "zarr.json", ("zarr.json", {"zarr_format": 3, "node_type": "group"})
    OME_VERSION = "0.5"

    def __init__(self, node: Node, metadata: dict[str, Any]) -> None:
        self.node = node
        self.layout = {key: value for key, value in metadata.items() if key != "attributes"}
        self._codecs = _for_tensorstore(metadata["codecs"], node.location)
        self.is_sharded = any(codec["name"] == SHARDING for codec in self._codecs)
        chunks = metadata["chunk_grid"]["configuration"]["chunk_shape"]
        self._coder = _own_coder(self.layout, chunks, node.location)
        dtype = metadata["data_type"] if self._coder else self._array.dtype.numpy_dtype
        super().__init__(node.location, metadata["shape"], chunks, dtype)
        self.fill_value = self.dtype.type(0 if self._coder else self._array.fill_value)

    @property
    def inner_chunks(self) -> Index:
        return self._coder.chunks if self._coder else tuple(self._array.chunk_layout.read_chunk.shape)

    @cached_property
    def _array(self) -> Any:
        with explained("open", self.node.location.child("zarr.json"), decoding=True):
            return self._open(self.node.tensorstore_spec(), self.layout["shape"])

    def _open(self, files: dict[str, Any], shape: Index) -> Any:
        import tensorstore

        metadata = self.layout | {"shape": shape, "codecs": self._codecs}
        spec = {"driver": "zarr3", "kvstore": files, "metadata": metadata, "store_data_equal_to_fill_value": True}
        return tensorstore.open(spec | {"context": CONTEXT}, open=True, assume_metadata=True).result()

    @staticmethod
    def new_layout(shape: Index, dtype: np.dtype, chunks: Index) -> dict[str, Any]:
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": shape,
            "data_type": dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
            "chunk_key_encoding": {"name": "default"},
            "fill_value": dtype.type(0).item(),
            "codecs": [BYTES, GZIP],
        }

    @staticmethod
    def shape_in(metadata: dict[str, Any]) -> Any:
        return metadata.get("shape") or () if metadata.get("node_type") == "array" else None

    @staticmethod
    def read_attrs(node: Node) -> dict[str, Any] | None:
        return (metadata := node.read_json("zarr.json")) and (metadata.get("attributes") or {})

    @staticmethod
    def write_attrs(node: Node, attrs: dict[str, Any]) -> None:
        write_metadata(node, "zarr.json", (node.read_json("zarr.json") or {}) | {"attributes": attrs})

    @property
    def header(self) -> dict[str, Any]:
        return {"axes": self.layout.get("dimension_names")}

    def update_attrs(self, attrs: dict[str, Any]) -> None:
        write_metadata(self.node, "zarr.json", self.layout | {"attributes": self.attrs | attrs})

    def describe(self, geometry: Geometry) -> None:
        self.layout["dimension_names"] = list(geometry.axes)
        self.update_attrs(geometry.attrs() | {"dimension_units": geometry.dimension_units()})

    def chunk_name(self, index: Index) -> str:
        encoding = self.layout["chunk_key_encoding"]
        prefix, default = (["c"], "/") if encoding["name"] == "default" else ([], ".")
        return encoding.get("configuration", {}).get("separator", default).join([*prefix, *map(str, index)])

    def _read(self, box: Box) -> np.ndarray:
        """A block that is one shard is not copied a second time."""
        (index, part, _), *others = itertools.islice(chunks_in(box, self.chunks), 2)
        data = self._read_chunk(index, part) if self.is_sharded and not others else None
        return super()._read(box) if data is None else data

    def _read_chunk(self, index: Index, part: Box, keep: bool = False) -> np.ndarray | None:
        name, corner = self.chunk_name(index), np.multiply(index, self.chunks).tolist()
        if self._coder and isinstance(self.node, LocalNode):
            try:
                with (self.node.folder / name).open("rb") as file:
                    return self._coder.read(file, part)
            except ABSENT:
                return None
            except (MemoryError, OSError):
                raise
            except Exception as error:  # the codec has an error type of its own
                raise Damaged(
                    f"The shard {self.location}/{name} is damaged ({error}). Restore it or write the dataset again."
                ) from error
        if isinstance(self.node, ZipNode):
            return None if (content := self.node.read(name)) is None else self._decode(name, content, part)
        box = tuple(slice(start + side.start, start + side.stop) for start, side in zip(corner, part, strict=True))
        with explained("read", self.location.child(name), decoding=True):
            data = self._array[box].read().result()
        may_be_absent = data.flat[0].tobytes() == self.fill_value.tobytes()
        return None if may_be_absent and not self.node.stamp(name) else data

    def _decode(self, name: str, content: bytes, part: Box) -> np.ndarray:
        with explained("read", self.location.child(name), decoding=True):
            alone = self._open({"driver": "memory"}, self.chunks)
            alone.kvstore[self.chunk_name((0,) * len(self.shape))] = content
            return alone[part].read().result()

    def _encode(self, chunk: np.ndarray) -> bytes:
        if self._coder:
            return self._coder.encode(chunk)
        # Coded in memory: tensorstore's own conditional write of an edge chunk can loop for ever on S3 servers.
        with explained("write", self.location):
            alone = self._open({"driver": "memory"}, chunk.shape)
            alone.write(chunk, can_reference_source_data_indefinitely=True).result()
            return alone.kvstore[self.chunk_name((0,) * chunk.ndim)]


def in_shards(layout: dict[str, Any], shards: Index) -> dict[str, Any]:
    """The metadata of the same array, with its chunks packed into shards of this shape."""
    grid = {"name": "regular", "configuration": {"chunk_shape": shards}}
    return layout | {"chunk_grid": grid, "codecs": shard_codecs(layout["chunk_grid"]["configuration"]["chunk_shape"])}


def _own_coder(layout: dict[str, Any], shard: Index, location: Location) -> ShardCoder | None:
    """Whatever else the metadata may say, sound or not, is for tensorstore to judge."""
    match layout:
        case {"codecs": [{"configuration": {"chunk_shape": [*chunks]}}], "data_type": str(name)} if name in _DTYPES:
            own = in_shards(Zarr3Array.new_layout(layout["shape"], np.dtype(name), tuple(chunks)), shard)
            is_own = own == {key: value for key, value in layout.items() if key != "dimension_names"}
            if is_own and all(chunk > 0 and side % chunk == 0 for side, chunk in zip(shard, chunks, strict=True)):
                return ShardCoder(shard, tuple(chunks), np.dtype(name), get_codec({"id": "gzip"}, location))
    return None


def _for_tensorstore(codecs: list[Any], location: Location) -> list[Any]:
    """The same codecs, without what tensorstore rejects although it means nothing to a reader.

    Java adds the number of its threads, and writes zlib's default level as -1.
    """
    accepted = []
    for codec in codecs:
        codec = codec if isinstance(codec, dict) else {"name": codec}
        name, settings = codec["name"].removeprefix("numcodecs."), dict(codec.get("configuration") or {})
        if name == SHARDING:
            settings["codecs"] = _for_tensorstore(settings["codecs"], location)
        elif name in COMPRESSORS:
            own = settings if name == codec["name"] and settings.get("level") != -1 else {}
            settings = {key: own.get(key, default) for key, default in COMPRESSORS[name].items()}
        elif name not in ("bytes", "transpose", "crc32c") or settings.get("location") == "start":
            raise DataError(
                f"{location} uses the Zarr 3 codec {codec['name']!r}, which blockseg cannot read. "
                "Save it with zstd, gzip or blosc and no filter, or as Zarr 2."
            )
        accepted.append({"name": name, "configuration": {} if name == "crc32c" else settings})
    return accepted
