"""The metadata that makes a group of levels `s0`, `s1`, ... a pyramid to a viewer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from blockseg.storage import folders
from blockseg.storage.geometry import OME_UNITS, Geometry, geometry_attrs
from blockseg.storage.location import Location


class Pyramid(NamedTuple):
    group: Location
    geometry: Geometry
    """Of the finest level."""
    scales: Sequence[Sequence[int]]
    """For each level, how many of the finest voxels make one of its own (z, y, x)."""
    offset: Sequence[float]
    is_labels: bool

    def per_axis(self, values: Sequence[Any], other: Any) -> list[Any]:
        """Put z, y, x values in the stored order, with `other` for the channel axis."""
        return [dict(zip("zyx", values, strict=True)).get(axis, other) for axis in self.geometry.axes]


def level_at(group: Location, number: int) -> Location:
    return group.child(f"s{number}")


def write_ome_zarr(pyramid: Pyramid) -> None:
    """OME-Zarr 0.4 in a Zarr 2 container, and 0.5 in a Zarr 3 one."""
    group, geometry = pyramid.group, pyramid.geometry
    sizes = geometry.voxel_size or (1.0, 1.0, 1.0)
    space = {"type": "space"} | ({"unit": OME_UNITS[geometry.unit]} if geometry.unit in OME_UNITS else {})
    kinds = {"c": {"type": "channel"}, "t": {"type": "time"}}
    levels = []
    for number, scale in enumerate(pyramid.scales):
        steps = [size * factor for size, factor in zip(sizes, scale, strict=True)]
        centres = [start + (step - size) / 2 for start, step, size in zip(pyramid.offset, steps, sizes, strict=True)]
        transformations = [
            {"type": "scale", "scale": pyramid.per_axis(steps, 1.0)},
            {"type": "translation", "translation": pyramid.per_axis(centres, 0.0)},
        ]
        levels.append({"path": f"s{number}", "coordinateTransformations": transformations})
    name = group.key.rpartition("/")[2] or group.path.rpartition("/")[2].partition(".")[0]
    version = {} if folders.format_of(group) == "zarr3" else {"version": "0.4"}
    axes = [{"name": axis} | kinds.get(axis, space) for axis in geometry.axes]
    attrs: dict[str, Any] = {"multiscales": [version | {"name": name, "axes": axes, "datasets": levels}]}
    _update_ome(group, attrs | ({"image-label": version} if pyramid.is_labels else {}))
    if pyramid.is_labels and group.parent.key.rpartition("/")[2] == "labels":  # the labels of an image are listed
        above = folders.group_attrs(group.parent)
        listed = above.get("ome", above).get("labels", [])
        _update_ome(group.parent, {"labels": list(dict.fromkeys([*listed, name]))})


def _update_ome(group: Location, attrs: dict[str, Any]) -> None:
    if folders.format_of(group) == "zarr3":
        attrs = {"ome": folders.group_attrs(group).get("ome", {}) | {"version": "0.5"} | attrs}
    folders.update_group_attrs(group, attrs)


def write_paintera(pyramid: Pyramid) -> None:
    """The multiscale group of Paintera, N5 Viewer and neuroglancer. Its levels also need `paintera_level_attrs`."""
    attrs = {
        "multiScale": True,
        "scales": [pyramid.per_axis(scale, 1)[::-1] for scale in pyramid.scales],
        "offset": pyramid.per_axis(pyramid.offset, 0)[::-1],
    }
    folders.update_group_attrs(pyramid.group, geometry_attrs(pyramid.geometry, "n5") | attrs)


def paintera_level_attrs(pyramid: Pyramid, number: int) -> dict[str, Any]:
    """Viewers multiply a level's `resolution` by its factors, so it is that of the finest level."""
    factors = pyramid.per_axis(pyramid.scales[number], 1)[::-1]
    return geometry_attrs(pyramid.geometry, "n5") | {"downsamplingFactors": factors}
