"""Volumes and sharded graphs. Nothing here knows of jobs."""

from blockseg.storage.formats.base import Array
from blockseg.storage.location import Location
from blockseg.storage.volumes.datasets import (
    create_array,
    exists,
    has_one_writer,
    holds_one_volume,
    open_array,
    pyramid_format,
    remove,
    stray_file,
)
from blockseg.storage.volumes.destinations import check_destination, check_not_a_slice, check_sharding, publish
from blockseg.storage.volumes.volume import Form, Volume, create_volume, open_volume

__all__ = [
    "Array",
    "Form",
    "Location",
    "Volume",
    "check_destination",
    "check_not_a_slice",
    "check_sharding",
    "create_array",
    "create_volume",
    "exists",
    "has_one_writer",
    "holds_one_volume",
    "open_array",
    "open_volume",
    "publish",
    "pyramid_format",
    "remove",
    "stray_file",
]
