"""Checking that a result can be written, and moving a staged one into a single-file format."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from blockseg.errors import DataError
from blockseg.storage import folders
from blockseg.storage.array import check_shape
from blockseg.storage.datasets import check_key, format_of, handler, open_array
from blockseg.storage.geometry import BARE_AXES, geometry_attrs, read_geometry
from blockseg.storage.location import Location
from blockseg.storage.volume import Volume

MAX_TIFF_BYTES = 2**32


def check_destination(location: Location, shape: Sequence[int], dtype: DTypeLike) -> None:
    """Raise DataError if a volume of this shape and type could not be written to `location`."""
    location, dtype = location.absolute(), np.dtype(dtype)
    check_shape(location, shape)
    kind = format_of(location)
    if location.path.startswith(("http://", "https://")):
        raise DataError(f"{location} is on a web server, which can only be read. Write to a path, s3:// or gs://.")
    if kind in ("mrc", "slices") or (kind == "folders" and folders.format_of(location) is None):
        raise DataError(f"Cannot write {location}: the container's name should end in .n5, .zarr, .h5 or .tif.")
    if kind == "tiff":
        _check_tiff(location, math.prod(shape) * dtype.itemsize)
    else:
        check_key(location)
        handler(location).check_place(location)
    if kind == "folders":
        folders.check_dtype(location, dtype)
    if not location.is_remote:
        _check_permission(
            Path(str(location)) if kind == "folders" else Path(location.path).resolve(), kind == "folders"
        )


def _check_tiff(location: Location, size: int) -> None:
    if location.key:
        raise DataError(f"A TIFF file takes no key, so {location} cannot be written. Write to {location.path}.")
    if size > MAX_TIFF_BYTES:
        raise DataError(
            f"{location} would hold {size / 2**30:.1f} GiB of voxels; TIFF output is limited to "
            f"{MAX_TIFF_BYTES // 2**30} GiB. Write to .zarr, .n5 or .h5."
        )


def _check_permission(path: Path, is_folder: bool) -> None:
    if not is_folder and os.access(path, os.F_OK) and not os.access(path, os.W_OK):
        raise DataError(f"Cannot write {path}: the file is read-only. Choose another place.")
    folder = next(above for above in [path, *path.parents][0 if is_folder else 1 :] if os.access(above, os.F_OK))
    if not folder.is_dir():
        raise DataError(f"Cannot write {path}: {folder} is a file. Choose another place.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise DataError(f"Cannot write {path}: the folder {folder} is not writable. Choose another place.")


def publish(staged: Location, destination: Location, attrs: dict[str, Any]) -> None:
    """Copy a staged N5 dataset into an HDF5 or TIFF file, which changes all at once or not at all."""
    array, destination = open_array(staged), destination.absolute()
    if format_of(destination) == "tiff":
        handler(destination).publish(Volume(array, read_geometry(array)), destination, attrs)
        return
    carried = array.attrs
    if "axes" in carried and len(array.shape) in BARE_AXES:  # a volume, not a table
        carried.pop("units", None)
        carried |= geometry_attrs(read_geometry(array), "hdf5")
    handler(destination).publish(array, destination, carried | attrs)
