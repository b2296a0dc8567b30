"""Checking that a result can be written, and moving a staged one into a single-file format."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from blockseg.errors import DataError
from blockseg.storage.formats.base import cannot_write, check_shape
from blockseg.storage.formats.registry import format_of
from blockseg.storage.location import Location
from blockseg.storage.volumes.datasets import open_array
from blockseg.storage.volumes.geometry import read_geometry

# Each format states these anew.
GEOMETRY_ATTRS = ("axes", "resolution", "unit", "units", "offset", "element_size_um", "transform")


def check_destination(location: Location, shape: Sequence[int], dtype: DTypeLike) -> None:
    """Raise DataError if a volume of this shape and type could not be written to `location`."""
    location = location.absolute()
    check_shape(location, shape)
    if location.is_on_web_server:
        raise DataError(f"{location} is on a web server, which can only be read. Write to a path, s3:// or gs://.")
    if location.time is not None:
        raise DataError(f"{location} names a time point, which can only be read. Choose another key.")
    format_of(location).check_destination(location, shape, np.dtype(dtype))


def check_sharding(location: Location) -> None:
    """Raise DataError if a new dataset here could not have shards. What is staged first has them while it is."""
    format_of(location).check_sharding(location.absolute())


def check_not_a_slice(destination: Location, source: Location) -> None:
    """Refuse a file in a folder that is read as slices, of which it would replace or become one."""
    if format_of(source).would_take_in(source, destination):
        raise DataError(f"{destination} would be one of the slices of the input {source}. Write it to another folder.")


def publish(staged: Location, destination: Location, attrs: dict[str, Any]) -> None:
    """Copy a staged dataset into a file with one writer, which changes all at once or not at all."""
    array, destination, kind = open_array(staged), destination.absolute(), format_of(destination)
    if not kind.publish:
        cannot_write(destination)
    attrs = array.attrs | attrs
    geometry = read_geometry(array) if "axes" in attrs or kind.holds_one_volume else None
    kind.publish(array, destination, {name: attrs[name] for name in attrs if name not in GEOMETRY_ATTRS}, geometry)
