"""N5 and Zarr containers: their groups, and finding, creating and removing the datasets in them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from blockseg.errors import Damaged, DataError
from blockseg.storage.files import DRAFT_SUFFIX
from blockseg.storage.formats.base import Format, Index, cannot_write, check_key
from blockseg.storage.formats.folders.chunked import CHUNK_NAME, FolderArray
from blockseg.storage.formats.folders.consolidated import consolidate, write_metadata
from blockseg.storage.formats.folders.n5 import N5Array
from blockseg.storage.formats.folders.zarr2 import Zarr2Array
from blockseg.storage.formats.folders.zarr3 import Zarr3Array, in_shards
from blockseg.storage.formats.nodes import Node, open_node
from blockseg.storage.location import FOLDER_FORMATS, METADATA_FILES, Location

KINDS: tuple[type[FolderArray], ...] = (Zarr3Array, Zarr2Array, N5Array)
DESKTOP_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")
MAX_DEPTH = 8


def _array_metadata(node: Node) -> tuple[Any, dict[str, Any]] | None:
    for kind in KINDS:
        if (metadata := node.read_json(kind.FILE)) is not None and kind.shape_in(metadata) is not None:
            return kind, metadata
    return None


def exists(location: Location) -> bool:
    return _array_metadata(open_node(location)) is not None


def find(location: Location) -> FolderArray | None:
    """A pyramid means its finest level."""
    found = _array_metadata(node := open_node(location))
    if found is None and (level := finest_level(location)):
        found = _array_metadata(node := open_node(level))
    if found is None:
        return None
    kind, metadata = found
    try:
        return kind(node, metadata)
    except DataError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise Damaged(f"{node.location}/{kind.FILE} is damaged ({error!r}). Restore it or write it again.") from error


def datasets(location: Location, depth: int = 0) -> Iterator[tuple[str, int]]:
    """The key and the number of axes of each dataset below `location`. A pyramid counts as one dataset."""
    node = open_node(location)
    if found := _array_metadata(node):
        yield location.key, len(found[0].shape_in(found[1]))
    elif depth and finest_level(location):
        yield location.key, 3
    elif depth < MAX_DEPTH:
        for name in node.folders():
            yield from datasets(location.child(name), depth + 1)


def _kind(location: Location, *, sharded: bool = False) -> type[FolderArray] | None:
    """The format of new nodes in this container: that of its root, else that of its suffix."""
    root, new = open_node(Location(location.path)), {"n5": N5Array, "zarr": Zarr3Array if sharded else Zarr2Array}
    by_suffix = new.get(FOLDER_FORMATS.get(location.suffix, ""))
    return next((kind for kind in KINDS if root.read(kind.GROUP[0]) is not None), by_suffix)


def format_of(location: Location) -> str | None:
    return kind.NAME if (kind := _kind(location)) else None


def pyramid_format(location: Location) -> str | None:
    return kind.PYRAMID if (kind := _kind(location)) else None


def ome_version(location: Location) -> str:
    return (_kind(location) or N5Array).OME_VERSION


def group_attrs(location: Location) -> dict[str, Any]:
    node = open_node(location)
    return next(filter(None, (kind.read_attrs(node) for kind in KINDS)), {})


def update_group_attrs(location: Location, attrs: dict[str, Any]) -> None:
    """Add attributes to a group, which is created if need be."""
    kind = _kind(location) or N5Array
    _require_group(location, kind)
    kind.write_attrs(open_node(location), group_attrs(location) | attrs)


def multiscale(attrs: dict[str, Any]) -> dict[str, Any]:
    """The first OME-Zarr (0.4 or 0.5) pyramid that a group's attributes describe, or nothing."""
    match attrs.get("ome", attrs):
        case {"multiscales": [{"datasets": [{"path": str()}, *_]} as first, *_]}:
            return first
    return {}


def finest_level(location: Location) -> Location | None:
    """The full-resolution dataset, if `location` is an OME-Zarr, Paintera or N5 Viewer pyramid."""
    attrs = group_attrs(location)
    if pyramid := multiscale(attrs):
        return location.child(pyramid["datasets"][0]["path"]).absolute()
    if "painteraData" in attrs and exists(location.child("data/s0")):
        return location.child("data/s0")
    return location.child("s0") if attrs.get("multiScale") or "scales" in attrs else None


def stray_file(location: Location) -> str | None:
    """A file below a dataset that is not a part of it."""
    for name in open_node(location).files():
        leaf = name.rpartition("/")[2]
        is_litter = leaf in DESKTOP_LITTER or leaf.startswith(("._", ".nfs")) or leaf.endswith(DRAFT_SUFFIX)
        if not (is_litter or name in METADATA_FILES or CHUNK_NAME.fullmatch(name)):
            return name
    return None


def check_destination(location: Location, shape: Sequence[int], dtype: np.dtype) -> None:
    if (kind := _kind(location)) is None:
        cannot_write(location)
    check_key(location)
    check_place(location)
    if dtype.name in kind.LACKS_DTYPES:  # fine in what we stage for another format
        raise DataError(f"{kind.NAME.upper()} has no {dtype} type, so {location} cannot be written. Use Zarr or HDF5.")
    open_node(location).check_writable()


def check_sharding(location: Location) -> None:
    if (kind := _kind(location, sharded=True)) is not Zarr3Array:
        raise DataError(
            f"{location} cannot have shards: only Zarr 3 has them, and {location.path} is "
            f"{'Zarr 2' if kind is Zarr2Array else 'N5'}. Write to a new container that ends in .zarr."
        )


def check_place(location: Location) -> None:
    """Refuse a key that is inside a dataset, or that names a group with content."""
    above = location
    while above.key:
        above = above.parent
        if exists(above):
            raise DataError(f"Cannot write {location} inside the dataset {above}. Delete that or choose another key.")
    if not exists(location):
        for name in open_node(location).files():
            if name not in METADATA_FILES and not name.endswith(DRAFT_SUFFIX):
                raise DataError(
                    f"{location} is a group or folder that holds {name!r}. Delete it or choose another key."
                )


def mark_container(path: str, *, sharded: bool = False) -> None:
    """Give a folder that is named as N5 or Zarr the root metadata without which other libraries do not open it."""
    if kind := _kind(Location(path), sharded=sharded):
        _require_group(Location(path), kind)


def mend_groups(location: Location) -> None:
    """Put back what the groups above a dataset have lost, without which other libraries do not open it."""
    if array := find(location):
        _require_group(location.parent, type(array))
        if isinstance(array, N5Array) and "n5" not in group_attrs(root := Location(location.path)):
            update_group_attrs(root, N5Array.GROUP[1])


def _require_group(location: Location, kind: type[FolderArray]) -> None:
    if location.key:
        _require_group(location.parent, kind)
    node, (file, content) = open_node(location), kind.GROUP
    if (kind is not N5Array or not location.key) and node.read(file) is None:  # in N5 any folder is a group
        write_metadata(node, file, content)


def create(location: Location, shape: Index, dtype: np.dtype, chunks: Index, shards: Index | None) -> None:
    kind = _kind(location, sharded=bool(shards)) or N5Array
    if shards:
        check_sharding(location)
    check_place(location)
    _require_group(location.parent, kind)
    node = open_node(location)
    if any(node.files()):  # an empty group
        node.clear()
    layout = kind.new_layout(shape, dtype, chunks)
    write_metadata(node, kind.FILE, in_shards(layout, shards) if shards else layout)


def remove(location: Location) -> None:
    if name := stray_file(location):
        raise DataError(f"{location} also holds {name!r}, so it was not removed. Move that away or choose another key.")
    open_node(location).clear()
    consolidate(location)


FORMAT = Format(
    exists,
    find,
    datasets,
    group_attrs,
    check_destination=check_destination,
    check_sharding=check_sharding,
    create=create,
    remove=remove,
    stray_file=stray_file,
    pyramid_format=pyramid_format,
)
