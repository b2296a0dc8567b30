"""Axis order and voxel size, as the tools of the field record them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from blockseg.errors import DataError
from blockseg.storage import folders
from blockseg.storage.array import Array
from blockseg.storage.chunked import FolderArray

BARE_AXES = {2: "yx", 3: "zyx", 4: "czyx", 5: "tczyx"}
AXIS_NAMES = {"channel": "c", "channels": "c", "ch": "c", "time": "t", **{letter: letter for letter in "tczyx"}}
OME_UNITS = {"pm": "picometer", "nm": "nanometer", "um": "micrometer", "mm": "millimeter", "m": "meter"}
UNIT_NAMES = {
    **{name: unit for unit, name in OME_UNITS.items()},
    **dict.fromkeys(["µm", "μm", "\\u00b5m", "micron", "microns", "micrometre"], "um"),
    **dict.fromkeys(["", "pixel", "pixels", "px", "voxel"]),
}
METRES = {"pm": 1e-12, "angstrom": 1e-10, "å": 1e-10, "nm": 1e-9, "um": 1e-6, "mm": 1e-3, "cm": 1e-2, "m": 1.0}

VoxelSize = tuple[float, float, float]


class Geometry(NamedTuple):
    axes: str
    """One letter of `tczyx` for each stored axis."""
    voxel_size: VoxelSize | None = None
    unit: str | None = None


class _Claim(NamedTuple):
    """What one convention says. Lists follow the stored axes, or just the spatial ones."""

    axes: Any = None
    sizes: Any = None
    units: Any = None


def read_geometry(array: Array, axes: str | None = None) -> Geometry:
    """The geometry that the metadata gives, with `axes` in place of its axis order if given."""
    ndim = len(array.shape)
    if ndim not in BARE_AXES:
        raise DataError(f"{array.location} has the shape {array.shape}, but a volume has 2 to 5 axes.")
    if axes is not None and _letters(axes, ndim) is None:
        raise DataError(
            f"The axes {axes!r} do not describe {array.location} of shape {array.shape}. "
            f"Give {ndim} different letters of 'tczyx', with y and x among them."
        )
    try:
        claims = list(_claims(array))
    except DataError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DataError(f"The axes or scales in the metadata of {array.location} are malformed ({error!r}).") from error
    candidates = [axes, *(claim.axes for claim in claims)]
    letters = next(filter(None, (_letters(names, ndim) for names in candidates)), None) or _bare_axes(array, claims)
    return next(filter(None, (_measured(claim, letters) for claim in claims)), Geometry(letters))


def geometry_attrs(geometry: Geometry, kind: str) -> dict[str, Any]:
    """The attributes by which viewers know the geometry of an `n5`, `zarr` or `hdf5` dataset."""
    axes = geometry.axes[::-1] if kind == "n5" else geometry.axes
    attrs: dict[str, Any] = {"axes": axes if kind == "hdf5" else list(axes)}
    if geometry.voxel_size is None:
        return attrs
    sizes = dict(zip("zyx", geometry.voxel_size, strict=True))
    attrs["resolution"] = [sizes.get(axis, 1.0) for axis in axes]
    if geometry.unit and kind == "hdf5":
        attrs["unit"] = geometry.unit
        if geometry.unit in METRES:
            attrs["element_size_um"] = [convert(size, geometry.unit, "um") for size in geometry.voxel_size]
    elif geometry.unit:
        attrs["units"] = [geometry.unit if axis in sizes else "" for axis in axes]
    return attrs


def convert(size: float, unit: str | None, to: str | None) -> float:
    if unit == to or unit not in METRES or to not in METRES:
        return size
    return float(f"{size * METRES[unit] / METRES[to]:.12g}")


def _bare_axes(array: Array, claims: list[_Claim]) -> str:
    """The usual order, unless the shape or names that are only partly understood contradict it."""
    bare = BARE_AXES[len(array.shape)]
    for names in (claim.axes for claim in claims):
        if not isinstance(names, str | list | tuple) or len(names) != len(bare):
            continue
        if any(_letter(name) in {"y", "x"} - {usual} for name, usual in zip(names, bare, strict=True)):
            raise DataError(
                f"{array.location} of shape {array.shape} names its axes {names}, which are not all of t, c, z, "
                'y and x. Say which they are with --axes, or "axes" in global.config, as in "zyxc".'
            )
    if "c" in bare and array.shape[-4] > array.shape[-1]:
        raise DataError(
            f"{array.location} does not name its axes, and its shape {array.shape} looks as if the channels came "
            f'last. Give the order, {bare.replace("c", "")}c or {bare}, with --axes, or "axes" in global.config.'
        )
    return bare


def _claims(array: Array) -> Iterator[_Claim]:
    """From the most explicit convention to the loosest."""
    attrs, header = array.attrs, array.header
    has_group = isinstance(array, FolderArray) and array.location.key
    group = folders.group_attrs(array.location.parent) if has_group else {}
    parts = array.location.key.split("/")
    yield from _ome_claims(group, parts[-1])
    if has_group and len(parts) > 1 and not folders.multiscale(group):  # ngff-zarr names its levels `scale0/image`
        yield from _ome_claims(folders.group_attrs(array.location.parent.parent), "/".join(parts[-2:]))
    yield _Claim(header.get("axes"), header.get("resolution"), header.get("unit"))
    if isinstance(tags := attrs.get("axistags"), dict):
        yield _Claim([tag["key"] for tag in tags["axes"]], [tag.get("resolution") for tag in tags["axes"]])
    if isinstance(transform := attrs.get("transform"), dict):
        yield _Claim(transform.get("axes"), transform.get("scale"), transform.get("units"))
    for name in ("_ARRAY_DIMENSIONS", "DIMENSION_LABELS", "axis_names"):
        yield _Claim(attrs.get(name))

    def stored_order(values: Any) -> Any:
        return values[::-1] if array.lists_x_first and isinstance(values, list) else values

    yield _Claim(stored_order(attrs.get("axes")))
    # A level with factors gives the size at full resolution, or leaves that to its group.
    factors = attrs.get("downsamplingFactors")
    for source in [attrs, group] if factors or group.get("multiScale") else [attrs]:
        sizes, units = source.get("resolution", source.get("voxel_size")), source.get("units", source.get("unit"))
        if pixel := source.get("pixelResolution"):
            sizes, units = (pixel["dimensions"], pixel.get("unit")) if isinstance(pixel, dict) else (pixel, units)
        if factors and isinstance(sizes, list):
            sizes = [size * factor for size, factor in zip(sizes, factors, strict=False)]
        if pixel and isinstance(sizes, list):  # x first in every format
            yield _Claim(None, sizes[::-1], units)
        yield _Claim(None, stored_order(sizes), stored_order(units))
    if isinstance(sizes := attrs.get("element_size_um"), list):
        yield _Claim(None, dict(zip("xyz", sizes[::-1], strict=False)), "um")


def _ome_claims(group: dict[str, Any], name: str) -> Iterator[_Claim]:
    pyramid = folders.multiscale(group)
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in pyramid.get("axes", [])]
    names = [axis["type"] if axis.get("type") in ("channel", "time") else axis["name"] for axis in axes]
    for level in pyramid.get("datasets", []):
        if level["path"] == name:
            steps = level.get("coordinateTransformations", []) + pyramid.get("coordinateTransformations", [])
            sizes = [
                math.prod(each) for each in zip(*(step["scale"] for step in steps if "scale" in step), strict=True)
            ]
            units = [axis.get("unit") for axis in axes]
            # The format demands a scale, so ones without a unit stand for "unknown".
            yield _Claim(names, sizes if any(units) or set(sizes) != {1} else None, units)


def _letter(name: Any) -> str:
    return AXIS_NAMES.get(str(name).lower().rstrip("^'"), "")


def _letters(names: Any, ndim: int) -> str | None:
    if not isinstance(names, str | list | tuple) or len(names) != ndim:
        return None
    letters = "".join(map(_letter, names))
    return letters if len(set(letters)) == ndim and {"y", "x"} <= set(letters) else None


def _per_axis(values: Any, axes: str) -> dict[str, Any]:
    if isinstance(values, dict):
        return values
    if not isinstance(values, list | tuple):
        return dict.fromkeys(axes, values)
    for names in (axes, [axis for axis in axes if axis in "zyx"], "zyx"):
        if len(values) == len(names):
            return dict(zip(names, values, strict=True))
    return {}


def _measured(claim: _Claim, axes: str) -> Geometry | None:
    sizes = _per_axis(claim.sizes, axes)
    spatial = "zyx" if "z" in axes or sizes.get("z") else "yyx"  # an image is as thick as its pixels are high
    if not all(isinstance(sizes.get(axis), int | float) and 0 < sizes[axis] < math.inf for axis in spatial):
        return None
    names = {axis: str(name or "").lower() for axis, name in _per_axis(claim.units, axes).items()}
    units = {axis: UNIT_NAMES.get(name, name) for axis, name in names.items()}
    unit = "nm" if units.get("x") in ("angstrom", "å") else units.get("x")
    z, y, x = (convert(float(sizes[axis]), units.get(axis), unit) for axis in spatial)
    return Geometry(axes, (z, y, x), unit)
