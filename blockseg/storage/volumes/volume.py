"""Datasets seen as z, y, x volumes with channels, whatever order their axes are stored in."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from blockseg.errors import DataError
from blockseg.storage.blocks import Box
from blockseg.storage.formats.base import Array, check_shape
from blockseg.storage.formats.series import TimePoint
from blockseg.storage.location import Location
from blockseg.storage.space import Geometry, Lengths
from blockseg.storage.volumes.datasets import create_array, open_array
from blockseg.storage.volumes.geometry import read_geometry


class Form(NamedTuple):
    """What can be said of a volume before it exists. `shape` and `chunks` run z, y, x."""

    shape: tuple[int, ...]
    dtype: np.dtype
    geometry: Geometry
    n_channels: int = 1
    chunks: tuple[int, ...] = (1, 1, 1)
    channels_per_chunk: int = 1

    @property
    def axes(self) -> str:
        return self.geometry.axes

    @property
    def voxel_size(self) -> Lengths | None:
        return self.geometry.voxel_size

    def coarser(self, scale: Sequence[int]) -> "Form":
        """After downscaling by these factors."""
        shape = tuple(-(-side // factor) for side, factor in zip(self.shape, scale, strict=True))
        geometry = self.geometry.coarser(scale) if self.voxel_size else Geometry(self.axes)
        return self._replace(shape=shape, geometry=geometry)


class Volume:
    """A view of an array. `shape`, `chunks`, `voxel_size` and boxes run z, y, x; a 2-D image has one slice."""

    def __init__(self, array: Array, geometry: Geometry) -> None:
        self.array = array = _one_time_point(array, geometry.axes)
        self.location = array.location
        self.dtype = array.dtype
        self.geometry = geometry
        sides = dict(zip(self.axes, array.shape, strict=True))
        chunks = dict(zip(self.axes, array.chunks, strict=True))
        self.shape = (sides.get("z", 1), sides["y"], sides["x"])
        self.chunks = (chunks.get("z", 1), chunks["y"], chunks["x"])
        self.n_channels = sides.get("c", 1)
        inner = dict(zip(self.axes, array.inner_chunks, strict=True))
        self.inner_chunks = (inner.get("z", 1), inner["y"], inner["x"])
        together = min(inner.get("c", 1), self.n_channels)
        self.form = Form(self.shape, self.dtype, geometry, self.n_channels, self.chunks, together)
        self._padded_axes = "".join(axis for axis in "tczyx" if axis not in self.axes) + self.axes
        check_shape(self.location, self.shape)
        if self.dtype.kind not in "buif":
            raise DataError(f"{self.location} holds {self.dtype}, but a volume holds real numbers. Check the key.")
        if 0 in array.shape:
            raise DataError(f"{self.location} is empty: its shape is {array.shape}.")

    @property
    def axes(self) -> str:
        return self.geometry.axes

    @property
    def voxel_size(self) -> Lengths | None:
        return self.geometry.voxel_size

    @property
    def unit(self) -> str | None:
        return self.geometry.unit

    def __repr__(self) -> str:
        return f"<Volume {self.location} {self.shape} {self.dtype}>"

    def read(self, box: Box) -> np.ndarray:
        if self.n_channels > 1:
            raise DataError(
                f"{self.location} has {self.n_channels} channels (axes {self.axes!r}, shape {self.array.shape}), "
                "but a volume with one is needed here."
            )
        return self.read_channels(box)[0]

    def read_channels(self, box: Box, channels: slice = slice(None)) -> np.ndarray:
        """The voxels in `box`, as c, z, y, x."""
        parts = self._parts(box, channels)
        data = self.array[tuple(parts[axis] for axis in self.axes)]
        absent = self._padded_axes[: 5 - data.ndim]
        data = data[(None,) * len(absent)][tuple(parts[axis] for axis in absent)]
        return np.ascontiguousarray(data.transpose([self._padded_axes.index(axis) for axis in "tczyx"])[0])

    def each_channel(self, box: Box, channels: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield these channels in ascending order, as z, y, x. Those that share chunks are read together."""
        for _, group in itertools.groupby(sorted(set(channels)), lambda each: each // self.form.channels_per_chunk):
            *others, last = group
            first = min(others, default=last)
            data = self.read_channels(box, slice(first, last + 1))
            for channel in others:
                yield channel, data[channel - first]
            data = data[last - first].copy() if others else data[0]  # a view would keep them all during the next read
            yield last, data
            del data

    def write(self, box: Box, data: np.ndarray) -> None:
        """Write z, y, x data, or c, z, y, x data with all the channels."""
        parts = self._parts(box, slice(None))
        data = data[(None,) * (5 - data.ndim)].transpose(["tczyx".index(axis) for axis in self._padded_axes])
        self.array[tuple(parts[axis] for axis in self.axes)] = data.squeeze(tuple(range(5 - len(self.axes))))

    @staticmethod
    def _parts(box: Box, channels: slice) -> dict[str, slice]:
        return dict(zip("tczyx", (slice(None), channels, *box), strict=True))


def _one_time_point(array: Array, axes: str) -> Array:
    count = array.shape[axes.index("t")] if "t" in axes else 1
    found = f"{array.location} has {count} time point{'s' * (count > 1)} (axes {axes!r}, shape {array.shape})"
    if array.time is not None and array.time >= count:
        raise DataError(f"{found}, so it has no time point {array.time}. They count from 0.")
    if count <= 1:
        return array
    if array.time is None:
        advice = "" if "z" in axes else f" If they are slices, give the axes as {axes.replace('t', 'z')!r}."
        raise DataError(f"{found}. Pick one with --time N, or in its key, as in {array.location.at_time(0)}.{advice}")
    return TimePoint(array, axes.index("t"), array.time)


def time_points(location: Location, axes: str | None = None) -> int:
    """How many there are to pick from."""
    array = open_array(location)
    sides = dict(zip(read_geometry(array, axes, (1, 1, 1)).axes, array.shape, strict=True))
    return sides.get("t", 1) if array.time is None else 1


def open_volume(
    location: Location, *, writable: bool = False, axes: str | None = None, voxel_size: Sequence[Any] | None = None
) -> Volume:
    """Open a dataset as a volume. `axes`, such as "zyxc", and `voxel_size` (z, y, x and perhaps a unit) override it."""
    array = open_array(location, writable=writable)
    return Volume(array, read_geometry(array, axes or None, voxel_size))


def create_volume(
    location: Location,
    shape: Sequence[int],
    dtype: DTypeLike,
    chunks: Sequence[int],
    shards: Sequence[int] | None = None,
    *,
    like: Geometry | None = None,
    n_channels: int = 1,
) -> Volume:
    """Create a (c,) z, y, x dataset. It takes its voxel size, unit, origin and being a 2-D image from `like`."""
    is_image = like is not None and "z" not in like.axes and shape[0] == 1
    axes = ("c" if n_channels > 1 else "") + ("yx" if is_image else "zyx")
    sides = dict(zip("czyx", (n_channels, *shape), strict=True))
    chunk_sides = dict(zip("czyx", (1, *chunks), strict=True))
    shard_sides = shards and [(n_channels, *shards)["czyx".index(a)] for a in axes]
    array = create_array(location, [sides[a] for a in axes], dtype, [chunk_sides[a] for a in axes], shard_sides)
    geometry = like._replace(axes=axes) if like else Geometry(axes)
    array.describe(geometry)
    return Volume(array, geometry)
