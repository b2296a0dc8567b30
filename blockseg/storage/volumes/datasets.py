"""Opening, creating and removing datasets in any format."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from blockseg.errors import DataError
from blockseg.storage.formats.base import Array, cannot_change, check_key, check_shape
from blockseg.storage.formats.registry import READABLE, format_of
from blockseg.storage.location import Location

MAX_LISTED = 20


def has_one_writer(location: Location) -> bool:
    """Whether jobs cannot write here in parallel, so that the result has to be staged and then published."""
    return format_of(location).publish is not None


def exists(location: Location) -> bool:
    """Whether exactly this location is a dataset. A group is not."""
    location = location.absolute()
    return format_of(location).exists(location)


def open_array(location: Location, *, writable: bool = False) -> Array:
    """Open a dataset. A pyramid means its finest level, and a container with one volume needs no key."""
    location = location.absolute()
    if location.time is not None and not writable and not exists(location):
        array = open_array(location.parent)
        array.time = location.time
        return array
    if writable and not format_of(location).create:
        cannot_change(location)
    if not location.is_remote and not Path(location.path).exists():
        raise DataError(f"{location.path} does not exist. Check the path.")
    try:
        array = format_of(location).find(location) or _only_volume(location)
    except PermissionError as error:
        raise DataError(f"Cannot read {error.filename}: permission denied.") from error
    array.writable = writable
    return array


def _only_volume(location: Location) -> Array:
    found = dict(itertools.islice(format_of(location).datasets(Location(location.path)), 50 * MAX_LISTED))
    volumes = [key for key, ndim in found.items() if ndim >= 3] or [key for key, ndim in found.items() if ndim == 2]
    is_clear = not location.key and len(volumes) == 1
    if is_clear and (array := format_of(location).find(Location(location.path, volumes[0]))):
        return array
    keys = sorted(found, key=lambda key: not key.startswith(location.key))
    listed = ", ".join(key or "(the root)" for key in keys[:MAX_LISTED]) + (", ..." if len(keys) > MAX_LISTED else "")
    if not found:
        wanted = f"no dataset {location.key!r}" if location.key else "no dataset"
        raise DataError(f"Found {wanted} in {location.path}. Check the path; blockseg reads {READABLE}.")
    if not location.key:
        raise DataError(f"{location.path} needs a key, as in {location.child(keys[0])}. Its datasets: {listed}.")
    raise DataError(f"{location.path} has no dataset {location.key!r}. Its datasets: {listed}.")


def create_array(
    location: Location,
    shape: Sequence[int],
    dtype: DTypeLike,
    chunks: Sequence[int],
    shards: Sequence[int] | None = None,
) -> Array:
    """Create a dataset where there is none. `shards` are cut to the shape, and then rounded up to whole chunks."""
    location, shape = location.absolute(), tuple(map(int, shape))
    if not (create := format_of(location).create):
        cannot_change(location)
    check_key(location)
    check_shape(location, shape)
    if exists(location):
        raise DataError(f"{location} exists already. Remove it or choose another key.")
    chunks = tuple(max(1, min(int(chunk), side)) for chunk, side in zip(chunks, shape, strict=True))
    files = whole_chunks(shards, chunks, shape) if shards else None
    create(location, shape, np.dtype(dtype).newbyteorder("="), chunks, files)
    return open_array(location, writable=True)


def whole_chunks(sides: Sequence[int], chunks: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    axes = zip(sides, chunks, shape, strict=True)
    return tuple(int(chunk * max(1, -(-min(side, size) // chunk))) for side, chunk, size in axes)


def remove(location: Location) -> None:
    """Remove the dataset at exactly this location, if there is one. Groups and other files are never removed."""
    location = location.absolute()
    if exists(location):
        format_of(location).remove(location)


def stray_file(location: Location) -> str | None:
    """A file in a dataset's folder that is not a part of it, and so keeps it from being removed."""
    location = location.absolute()
    return format_of(location).stray_file(location) if exists(location) else None


def holds_one_volume(location: Location) -> bool:
    """Whether what is written here fills the container, which then takes no key."""
    return format_of(location).holds_one_volume


def pyramid_format(location: Location) -> str | None:
    """How this container describes a pyramid: "paintera" or "ome.zarr". None if it cannot hold one."""
    return format_of(location).pyramid_format(location.absolute())
