"""What a format provides, and the arithmetic that all formats share."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from blockseg.errors import Damaged, DataError
from blockseg.storage.blocks import Box, box_shape
from blockseg.storage.files import checksum, file_stamp, sync_files
from blockseg.storage.location import FILE_FORMATS, Location
from blockseg.storage.space import Geometry

Index = tuple[int, ...]

MAX_SIDE = 2**31 - 1
MAX_VOXELS = 2**56
MAX_CHUNK_BYTES = 2**31


class Array(ABC):
    """An n-D dataset as it is stored. Several threads may read and write it at once."""

    location: Location
    shape: Index
    chunks: Index
    """The unit that a writer must own whole: the shard, if the array is sharded."""
    dtype: np.dtype
    writable = False
    time: int | None = None
    """The time point that its location picks, if it picks one."""
    is_chunked = False
    """Whether each chunk is stored as bytes of its own."""
    is_sharded = False
    lists_x_first = False
    """Whether per-axis attributes run x, y, z, against the order of `shape`."""
    java_lists_x_first = False
    """Whether they do when Fiji writes them."""

    def __init__(self, location: Location, shape: Iterable[int], chunks: Iterable[int], dtype: DTypeLike) -> None:
        self.location = location
        self.shape = tuple(map(int, shape))
        self.chunks = tuple(map(int, chunks))
        self.dtype = np.dtype(dtype).newbyteorder("=")
        check_shape(location, self.shape)
        if len(self.chunks) != len(self.shape) or min(self.chunks, default=1) < 1:
            raise Damaged(f"{location} is damaged: chunks {self.chunks} do not go with the shape {self.shape}.")

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes as they are stored now, as plain JSON values."""
        return {}

    @property
    def header(self) -> dict[str, Any]:
        """What the format itself says of `axes`, `resolution`, `unit` and `origin`."""
        return {}

    @property
    def inner_chunks(self) -> Index:
        """The least that a reader has to decode: the chunks within a shard, if the array is sharded."""
        return self.chunks

    @property
    def decoding(self) -> Any:
        """All but the stored bytes that decides its values, as JSON."""
        return [self.shape, self.dtype.name]

    def update_attrs(self, attrs: dict[str, Any]) -> None:
        raise DataError(f"The attributes of {self.location} cannot be changed in place.")

    def describe(self, geometry: Geometry) -> None:
        self.update_attrs(geometry.attrs(x_first=self.lists_x_first))

    def holds_data(self) -> bool:
        """False for a dataset that was created but never written."""
        return True

    def stored_chunks(self) -> Iterator[Index]:
        """The indices of the chunks that may hold anything but the fill value."""
        return np.ndindex(self.grid)

    def check(self) -> None:  # noqa: B027
        """Raise for faults that show only when every file is opened, which is too slow for each job to do."""

    def pieces(self, box: Box) -> list[Box]:
        """The parts that have a checksum each: the whole chunks that `box` touches, or else the box."""
        return list(map(self.chunk_box, self._indices(box))) if self.is_chunked else [box]

    def checksums(self, box: Box) -> list[int]:
        """One for each piece: of a chunk's stored bytes, 0 if it is absent, or else of the voxels."""
        return [checksum(self[box])]

    def stamp(self, box: Box) -> bytes:
        """A cheap sign that changes whenever a file behind `box` is written."""
        return checksum(b"/".join(self._stamps(box))).to_bytes(8, "little")

    def name_of(self, piece: Box) -> str:
        return f"{self.location}[{', '.join(f'{side.start}:{side.stop}' for side in self._clip(piece))}]"

    def sync(self, box: Box) -> None:
        """Bring what was written in `box` to the disk."""
        sync_files(self._files(box))

    def __getitem__(self, box: Box | slice) -> np.ndarray:
        box = self._clip(box)
        if 0 in box_shape(box):
            return np.empty(box_shape(box), self.dtype)
        return np.require(self._read(box), self.dtype, ["C", "W", "E"])

    def __setitem__(self, box: Box | slice, data: np.ndarray) -> None:
        box = self._clip(box)
        if not self.writable:
            raise DataError(f"{self.location} is open for reading only.")
        if data.dtype != self.dtype or data.shape != box_shape(box):
            raise DataError(
                f"Cannot write {data.dtype} of shape {data.shape} "
                f"into a {self.dtype} region of shape {box_shape(box)} in {self.location}."
            )
        if data.size:
            self._write(box, data)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.location} {self.shape} {self.dtype}>"

    @abstractmethod
    def _read(self, box: Box) -> np.ndarray: ...

    def _write(self, box: Box, data: np.ndarray) -> None:
        raise DataError(f"{self.location} cannot be written in place. Use N5 or Zarr.")

    def _files(self, box: Box) -> Iterable[Path]:
        return [Path(self.location.path)]

    def _stamps(self, box: Box) -> Iterable[bytes]:
        return map(file_stamp, self._files(box))

    def _indices(self, box: Box) -> Iterator[Index]:
        sides = zip(self._clip(box), self.chunks, strict=True)
        return itertools.product(*(range(s.start // n, -(-s.stop // n) if s.stop > s.start else 0) for s, n in sides))

    @property
    def grid(self) -> Index:
        """The number of chunks along each axis."""
        return tuple(-(-side // chunk) for side, chunk in zip(self.shape, self.chunks, strict=True))

    def chunk_box(self, index: Index) -> Box:
        return tuple(
            slice(i * chunk, min((i + 1) * chunk, side))
            for i, chunk, side in zip(index, self.chunks, self.shape, strict=True)
        )

    def _clip(self, box: Box | slice) -> Box:
        box = box if isinstance(box, tuple) else (box,)
        box += (slice(None),) * (len(self.shape) - len(box))
        spans = [range(side)[part] for part, side in zip(box, self.shape, strict=True)]
        if any(span.step != 1 for span in spans):
            raise IndexError("Stored arrays take slices without a step.")
        return tuple(slice(span.start, span.start + len(span)) for span in spans)


def cannot_write(location: Location, *_: object) -> NoReturn:
    raise DataError(f"Cannot write {location}: the container's name should end in .n5, .zarr, .h5 or .tif.")


def cannot_change(location: Location, *_: object) -> NoReturn:
    raise DataError(f"{location} cannot be changed in place. Use N5 or Zarr.")


@dataclass(frozen=True)
class Format:
    """What a format can do. Its module ends with one of these, named FORMAT. By default it can only be read."""

    exists: Callable[[Location], bool]
    find: Callable[[Location], Array | None]
    datasets: Callable[[Location], Iterable[tuple[str, int]]] = lambda location: [("", 3)]
    """The key and the number of axes of each dataset."""
    group_attrs: Callable[[Location], dict[str, Any]] = lambda location: {}
    would_take_in: Callable[[Location, Location], bool] = lambda dataset, file: False
    """Whether a new file would become a part of the dataset."""
    check_destination: Callable[[Location, Sequence[int], np.dtype], None] = cannot_write
    check_sharding: Callable[[Location], None] = lambda location: None
    create: Callable[[Location, Index, np.dtype, Index, Index | None], None] | None = None
    """If many jobs can write it in place: from a shape, a type, chunks and perhaps shards."""
    publish: Callable[[Array, Location, dict[str, Any], Any], None] | None = None
    """If one process writes it whole, from a staged array, its attributes and its Geometry (None for a table)."""
    remove: Callable[[Location], None] = cannot_change
    stray_file: Callable[[Location], str | None] = lambda location: None
    pyramid_format: Callable[[Location], str | None] = lambda location: None
    holds_one_volume: bool = False


def slice_files(folder: Path, kind: str) -> Iterator[Path]:
    return (path for path in folder.glob("[!.]*") if FILE_FORMATS.get(path.suffix.lower()) == kind)


def single_array(open_file: Callable[[Location], Array]) -> Format:
    """The format of a file that holds one array, and so takes no key."""
    return Format(
        exists=lambda location: not location.key and Path(location.path).exists(),
        find=lambda location: None if location.key else open_file(location),
    )


def check_key(location: Location) -> None:
    if not location.key:
        raise DataError(f"{location.path} needs a key for the new dataset, as in {location.child('NAME')}.")
    if ".." in location.key.split("/"):
        raise DataError(f"The key {location.key!r} leads out of {location.path}. Give a key without '..'.")


def check_shape(location: Location, shape: Sequence[int]) -> None:
    """An array with one or two axes may be a table, whose rows have no limit of their own."""
    longest = MAX_SIDE if len(shape) > 2 else MAX_VOXELS
    if any(not 0 <= side <= longest for side in shape) or math.prod(shape) > MAX_VOXELS:
        raise DataError(
            f"{location} has the shape {tuple(shape)}; the limits are {MAX_SIDE:,} voxels a side for a volume, and "
            "2^56 values in all. Check its metadata."
        )


def chunks_in(box: Box, chunks: Index) -> Iterator[tuple[Index, Box, Box]]:
    """For each chunk that `box` touches: its index, and their overlap within the chunk and within the box."""
    per_axis = []
    for part, side in zip(box, chunks, strict=True):
        pieces = []
        for i in range(part.start // side, -(-part.stop // side)):
            low, high = max(part.start, i * side), min(part.stop, (i + 1) * side)
            pieces.append((i, slice(low - i * side, high - i * side), slice(low - part.start, high - part.start)))
        per_axis.append(pieces)
    for combination in itertools.product(*per_axis):
        index, in_chunk, in_box = zip(*combination, strict=True)
        yield index, in_chunk, in_box
