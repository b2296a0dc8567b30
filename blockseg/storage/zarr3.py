"""Zarr 3 arrays, sharded or not, through tensorstore."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from blockseg.errors import DataError
from blockseg.storage.array import Box, Index
from blockseg.storage.chunked import FolderArray
from blockseg.storage.nodes import Node

CONTEXT = {"data_copy_concurrency": {"limit": 1}, "file_io_concurrency": {"limit": 1}, "file_io_sync": False}


class Zarr3Array(FolderArray):
    def __init__(self, node: Node, metadata: dict[str, Any]) -> None:
        import tensorstore

        self.node = node
        self.location = node.location
        self.layout = {key: value for key, value in metadata.items() if key != "attributes"}
        spec = {
            "driver": "zarr3",
            "kvstore": node.tensorstore_spec(),
            "metadata": self.layout | {"codecs": _with_valid_levels(metadata["codecs"])},
            "store_data_equal_to_fill_value": True,
            "context": CONTEXT,
        }
        with self._explained("open"):
            self._array = tensorstore.open(spec, open=True, assume_metadata=True).result()
        chunks = metadata["chunk_grid"]["configuration"]["chunk_shape"]
        super().__init__(node.location, metadata["shape"], chunks, self._array.dtype.numpy_dtype)

    @staticmethod
    def create(node: Node, shape: Index, dtype: np.dtype, chunks: Index, scratch: bool) -> None:
        layout = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": shape,
            "data_type": dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
            "chunk_key_encoding": {"name": "default"},
            "fill_value": dtype.type(0).item(),
            "codecs": [
                {"name": "bytes", "configuration": {"endian": "little"}},
                {"name": "zstd", "configuration": {"level": 1, "checksum": False}}
                if scratch
                else {"name": "gzip", "configuration": {"level": 1}},
            ],
        }
        node.write_json("zarr.json", layout)

    @property
    def attrs(self) -> dict[str, Any]:
        return (self.node.read_json("zarr.json") or {}).get("attributes") or {}

    @property
    def header(self) -> dict[str, Any]:
        return {"axes": self.layout.get("dimension_names")}

    def update_attrs(self, attrs: dict[str, Any]) -> None:
        self.node.write_json("zarr.json", self.layout | {"attributes": self.attrs | attrs})

    def name_axes(self, axes: str) -> None:
        self.layout["dimension_names"] = list(axes)
        self.update_attrs({})

    def chunk_name(self, index: Index) -> str:
        encoding = self.layout["chunk_key_encoding"]
        prefix, default = (["c"], "/") if encoding["name"] == "default" else ([], ".")
        return encoding.get("configuration", {}).get("separator", default).join([*prefix, *map(str, index)])

    def _read(self, box: Box) -> np.ndarray:
        with self._explained("read"):
            return self._array[box].read().result()

    def _write(self, box: Box, data: np.ndarray) -> None:
        with self._explained("write"):
            self._array[box].write(data, can_reference_source_data_indefinitely=True).result()

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                if os.strerror(code) in str(error):
                    raise OSError(code, os.strerror(code), str(self.location)) from error
            raise DataError(f"Cannot {action} {self.location}: {brief(error)}") from error


def brief(error: Exception) -> str:
    """A tensorstore error without its payloads, which hold source lines, the spec and the server's reply."""
    return re.split(r" \[[\w. ]+='", str(error))[0]


def _with_valid_levels(codecs: list[Any]) -> list[Any]:
    """Java writes zlib's default level as -1, which tensorstore rejects although it means nothing to a reader."""
    valid = []
    for codec in codecs:
        settings = codec.get("configuration", {}) if isinstance(codec, dict) else {}
        if "codecs" in settings:
            codec = codec | {"configuration": settings | {"codecs": _with_valid_levels(settings["codecs"])}}
        elif settings.get("level") == -1 and codec["name"] == "gzip":
            codec = codec | {"configuration": {"level": 6}}
        valid.append(codec)
    return valid
