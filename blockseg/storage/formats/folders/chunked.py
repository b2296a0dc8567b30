"""Arrays kept as a file per chunk: what N5 and Zarr have in common."""

import contextvars
import math
import operator
import re
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar

import numpy as np

from blockseg.errors import Damaged, DataError
from blockseg.storage.blocks import Box, box_shape
from blockseg.storage.files import REMAKE
from blockseg.storage.formats.base import MAX_CHUNK_BYTES, Array, Index, chunks_in
from blockseg.storage.formats.folders.kept import decoded
from blockseg.storage.formats.nodes import Node

CHUNK_NAME = re.compile(r"(c[./])?\d+([./]\d+)*")
REQUESTS_IN_FLIGHT = 8
_MOST_WASTE = 2  # voxels decoded for each that is wanted, above which keeping them is worth the memory
T = TypeVar("T")


class FolderArray(Array):
    NAME: ClassVar[str]
    FILE: ClassVar[str]
    """The file that makes a folder an array."""
    GROUP: ClassVar[tuple[str, dict[str, Any]]]
    """The file that makes a folder a group, and its content."""
    PYRAMID = "ome.zarr"
    OME_VERSION = "0.4"
    LACKS_DTYPES: tuple[str, ...] = ()

    node: Node
    layout: dict[str, Any]
    """The format's own metadata, without the user's attributes."""
    fill_value: Any = 0
    is_chunked = True
    _rewrite = threading.Lock()

    @staticmethod
    @abstractmethod
    def shape_in(metadata: dict[str, Any]) -> Any:
        """The shape that the content of FILE gives, in any order. None if it does not describe an array."""

    @staticmethod
    @abstractmethod
    def new_layout(shape: Index, dtype: np.dtype, chunks: Index) -> dict[str, Any]: ...

    @staticmethod
    @abstractmethod
    def read_attrs(node: Node) -> dict[str, Any] | None:
        """Those of an array or a group."""

    @staticmethod
    @abstractmethod
    def write_attrs(node: Node, attrs: dict[str, Any]) -> None: ...

    @property
    def attrs(self) -> dict[str, Any]:
        return self.read_attrs(self.node) or {}

    @property
    def decoding(self) -> Any:
        return self.layout

    def update_attrs(self, attrs: dict[str, Any]) -> None:
        self.write_attrs(self.node, self.attrs | attrs)

    @abstractmethod
    def chunk_name(self, index: Index) -> str: ...

    @abstractmethod
    def _read_chunk(self, index: Index, part: Box, keep: bool = False) -> np.ndarray | None:
        """A part of a chunk, in any byte order. None if the chunk is absent. With `keep`, more may be wanted soon."""

    @abstractmethod
    def _encode(self, chunk: np.ndarray) -> bytes: ...

    def _names_to_try(self, index: Index) -> list[str]:
        """The names under which a chunk may be stored."""
        return [self.chunk_name(index)]

    def chunk_names(self) -> Iterator[str]:
        """The chunks that exist."""
        return filter(CHUNK_NAME.fullmatch, self.node.files())

    def stored_chunks(self) -> Iterator[Index]:
        if self.location.is_on_web_server:  # which lists nothing
            yield from super().stored_chunks()
            return
        if written := self._written():  # lost ones too, so that no copy passes over them
            yield from self._indices(written)
        for name in self.chunk_names():
            index = tuple(map(int, re.findall(r"\d+", name)))[:: -1 if self.lists_x_first else 1]
            fits = len(index) == len(self.grid) and all(map(operator.lt, index, self.grid))  # it may have been shrunk
            if fits and not self._touches(index, written):
                yield index

    def holds_data(self) -> bool:
        return self.location.is_on_web_server or any(self.chunk_names())

    def checksums(self, box: Box) -> list[int]:
        return self._of_each_chunk(self.node.checksum, box)

    def _stamps(self, box: Box) -> list[bytes]:
        return self._of_each_chunk(self.node.stamp, box)

    def name_of(self, piece: Box) -> str:
        return f"{self.location}/{self.chunk_name(next(self._indices(piece)))}"

    def sync(self, box: Box) -> None:
        self.node.sync(name for index in self._indices(box) for name in self._names_to_try(index))

    def _of_each_chunk(self, ask: Callable[[str], T], box: Box) -> list[T]:
        def first_answer(index: Index) -> T:
            *others, last = self._names_to_try(index)
            return next(filter(None, map(ask, others)), None) or ask(last)

        return self._each(first_answer, zip(self._indices(box)))

    def _each(self, work: Callable[..., T], calls: Iterable[tuple]) -> list[T]:
        """Make the calls; several at a time where they mostly wait for the network."""
        if not self.location.is_remote:
            return [work(*arguments) for arguments in calls]
        context = contextvars.copy_context()  # it holds the guard
        with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
            return list(pool.map(lambda arguments: context.copy().run(work, *arguments), calls))

    def _written(self) -> Box | None:
        """The box in which blockseg stored every chunk."""
        match self.attrs.get("blockseg"):
            case {"finished": True, "written": [[*low], [*high]]} if len(low) == len(high) == len(self.shape):
                return tuple(map(slice, low, high))
        return None

    def _touches(self, index: Index, box: Box | None) -> bool:
        sides = zip(self.chunk_box(index), box or (), strict=False)
        return box is not None and all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in sides)

    def _read(self, box: Box) -> np.ndarray:
        data, absent = self._gather(box)
        written = self._written() if absent else None
        for index in absent:
            if self._touches(index, written):
                raise Damaged(
                    f"The chunk {self.name_of(self.chunk_box(index))} is missing. {REMAKE} If it was emptied on "
                    "purpose, remove the dataset's attribute `blockseg` to have it read as 0."
                )
        return data

    def _gather(self, box: Box) -> tuple[np.ndarray, list[Index]]:
        """The voxels, and the chunks for which the fill value stands in."""
        data, absent, pieces = np.empty(box_shape(box), self.dtype), [], list(chunks_in(box, self.chunks))
        is_wasteful = len(pieces) * math.prod(self.chunks) > _MOST_WASTE * data.size

        def read(index: Index, in_chunk: Box, in_box: Box) -> None:
            if (part := self._read_chunk(index, in_chunk, is_wasteful)) is None:
                absent.append(index)
            data[in_box] = self.fill_value if part is None else part

        self._each(read, pieces)
        return data, absent

    def _write(self, box: Box, data: np.ndarray) -> None:
        def write(index: Index, in_chunk: Box, in_box: Box) -> None:
            if box_shape(in_chunk) == box_shape(self.chunk_box(index)):
                self.node.write(self.chunk_name(index), self._encode(data[in_box]))
                return
            with self._rewrite:
                chunk, _ = self._gather(self.chunk_box(index))
                chunk[in_chunk] = data[in_box]
                self.node.write(self.chunk_name(index), self._encode(chunk))

        self._check_chunk_size()
        self._each(write, chunks_in(box, self.chunks))

    def _check_chunk_size(self) -> None:
        if math.prod(self.chunks) * self.dtype.itemsize > MAX_CHUNK_BYTES:
            raise DataError(f"{self.location} has chunks of {self.chunks}, above the limit of 2 GiB. Use smaller ones.")


class CodedArray(FolderArray):
    """A folder array that is coded here. `benchmarks/chunk_code.py` times it beside the libraries."""

    @abstractmethod
    def _decode(self, content: bytes) -> np.ndarray: ...

    def _read_chunk(self, index: Index, part: Box, keep: bool = False) -> np.ndarray | None:
        self._check_chunk_size()
        for name in self._names_to_try(index):
            if (content := self.node.read(name)) is not None:
                break
        else:
            return None
        shape = box_shape(self.chunk_box(index))
        try:
            chunk = decoded((self.location, name), content, self._decode) if keep else self._decode(content)
            chunk = chunk[tuple(map(slice, shape))]
        except (MemoryError, DataError):
            raise
        except Exception as error:  # every codec has an error type of its own
            raise Damaged(
                f"The chunk {self.location}/{name} is damaged ({error}). Restore it or write the dataset again."
            ) from error
        if chunk.shape != shape:  # N5 keeps its short edge chunks when a dataset grows
            chunk = np.pad(chunk, [(0, side - have) for side, have in zip(shape, chunk.shape, strict=True)])
        return chunk[part]
