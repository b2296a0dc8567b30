"""HDF5 files, which one process writes whole."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from blockseg.errors import DataError
from blockseg.storage.files import rewriting
from blockseg.storage.formats.base import Array, Format, check_key, chunks_in
from blockseg.storage.formats.codecs import Deflate
from blockseg.storage.formats.hdf5.reading import datasets, exists, find, group_attrs, opened
from blockseg.storage.formats.nodes import check_file_writable
from blockseg.storage.location import Location
from blockseg.storage.space import METRES, Geometry


def _set_attrs(dataset: h5py.Dataset, attrs: dict[str, Any]) -> None:
    """Numbers, text and lists of numbers are stored as such, and the rest as JSON text."""
    for name, value in attrs.items():
        is_numbers = isinstance(value, list | tuple) and all(isinstance(item, int | float) for item in value)
        dataset.attrs[name] = value if is_numbers or isinstance(value, str | int | float) else json.dumps(value)


def check_destination(location: Location, shape: Sequence[int], dtype: np.dtype) -> None:
    check_key(location)
    check_place(location)
    check_file_writable(location)


def check_place(location: Location) -> None:
    """Refuse a key that is inside a dataset, or that names a group with content."""
    if not Path(location.path).exists():
        return
    with opened(location) as file:
        above = location
        while (above := above.parent).key:
            if isinstance(file.get(above.key), h5py.Dataset):
                raise DataError(f"Cannot write {location} inside the dataset {above}. Choose another key.")
        node = file.get(location.key)
        if isinstance(node, h5py.Group) and len(node):
            raise DataError(f"{location} is a group that holds {next(iter(node))!r}. Choose another key.")


def remove(location: Location) -> None:
    with rewriting(Path(location.path), keep_content=True) as draft, opened(location, draft) as file:
        del file[location.key]


def publish(staged: Array, destination: Location, attrs: dict[str, Any], geometry: Geometry | None) -> None:
    deflate, chunks = Deflate(gzip=False), staged.inner_chunks
    layout = {} if 0 in staged.shape else {"chunks": chunks, "compression": "gzip", "compression_opts": 1}
    with rewriting(Path(destination.path), keep_content=True) as draft, opened(destination, draft) as file:
        check_place(destination)
        if destination.key in file:
            del file[destination.key]
        dataset = file.create_dataset(destination.key, staged.shape, staged.dtype, **layout)
        for box in map(staged.chunk_box, staged.stored_chunks()):
            values = staged[box]
            for index, in_chunk, in_box in chunks_in(box, chunks):
                padded = np.zeros(chunks, staged.dtype)
                padded[in_chunk] = values[in_box]
                dataset.id.write_direct_chunk(np.multiply(index, chunks).tolist(), deflate.encode(padded))
        _set_attrs(dataset, attrs | (_geometry_attrs(geometry) if geometry else {}))


def _geometry_attrs(geometry: Geometry) -> dict[str, Any]:
    attrs = geometry.attrs() | {"axes": geometry.axes}
    if attrs.pop("units", None) and geometry.unit in METRES:
        attrs["element_size_um"] = geometry.in_unit("um").voxel_size
    return attrs


FORMAT = Format(
    exists, find, datasets, group_attrs, check_destination=check_destination, publish=publish, remove=remove
)
