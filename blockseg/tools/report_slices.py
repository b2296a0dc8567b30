"""A cut-out of fixed size around a corner where blocks meet: its pictures, and how often each plane is cut."""

import base64
import colorsys
import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from blockseg import storage
from blockseg.errors import BlocksegError, DataError
from blockseg.stages.costs import Costs
from blockseg.stages.maps import inverts
from blockseg.storage import Location
from blockseg.storage.blocks import Box, Grid
from blockseg.storage.labels import read_labels
from blockseg.tools.finished_run import FinishedRun

_SHAPE = (48, 256, 256)
_SLICES = 24  # per plane
_FEWEST_PAIRS = 200  # in a plane, for its share of cuts to mean something
_MOST_BLOCKS = 10_000  # looked at to find the middle


@dataclass
class CutOut:
    box: Box
    grid: Grid
    layers: dict[str, np.ndarray] = field(default_factory=dict)  # pictures as uint8, labels as uint64
    unreadable: list[str] = field(default_factory=list)

    def faces(self, axis: int) -> list[int]:
        """Return the coordinates inside the box at which a block begins."""
        side, step = self.box[axis], self.grid.block_shape[axis]
        return list(range((side.start // step + 1) * step, side.stop, step))


def central_box(grid: Grid, blocks: np.ndarray) -> Box:
    """Return a box around the corner of these blocks that is nearest to their middle."""
    indices = np.column_stack(np.unravel_index(blocks[:: -(-len(blocks) // _MOST_BLOCKS)], grid.counts))
    middle = indices[np.square(indices - indices.mean(axis=0) - 0.5).sum(axis=1).argmin()]
    low = indices.min(axis=0) * grid.block_shape
    high = np.minimum((indices.max(axis=0) + 1) * grid.block_shape, grid.shape)
    corner = middle * grid.block_shape
    corner = np.where(corner > low, corner, (low + high) // 2)
    shape = np.minimum(_SHAPE, high - low)
    starts = np.clip(corner - shape // 2, low, high - shape)
    return tuple(map(slice, starts.tolist(), (starts + shape).tolist()))


def read_boundaries(run: FinishedRun, box: Box) -> np.ndarray:
    """Return the map as the run understood it, as uint8. A boundary in any of its channels counts."""
    stage, costs = run.map_stage, run.last(Costs)
    values = stage.read_boundaries(box, "max", stage.inside(box))
    if costs and inverts(costs, costs.config) and not stage.inverts():
        values = 1 - values
    return np.rint(255 * values).astype(np.uint8)


def open_raw(location: Location, shape: tuple[int, ...]) -> storage.Volume:
    volume = storage.open_volume(location)
    if volume.shape != shape:
        raise DataError(f"The raw data {location} has shape {volume.shape}, but the map has {shape}. Check the key.")
    volume.read((slice(0, 1),) * 3)
    return volume


def grey_range(values: np.ndarray) -> tuple[float, float]:
    """Return the values to show as black and as white."""
    sample = values.ravel()[:: 1 + values.size // 100_000].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    low, high = np.percentile(sample, [0.5, 99.5]).tolist() if sample.size else (0, 1)
    return low, high if high > low else low + 1


def to_grey(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.nan_to_num(np.clip((values.astype(np.float32) - low) * (255 / (high - low)), 0, 255)).astype(np.uint8)


def read_cut_out(run: FinishedRun, grid: Grid, blocks: np.ndarray, raw: Location | None) -> CutOut:
    cut_out = CutOut(central_box(grid, blocks), grid)
    if raw:
        values = open_raw(raw, grid.shape).read(cut_out.box)
        cut_out.layers["raw"] = to_grey(values, *grey_range(values))
    for name, location in {"boundaries": run.map, "fragments": run.fragments, "segments": run.output}.items():
        try:
            if name == "boundaries":
                cut_out.layers[name] = read_boundaries(run, cut_out.box)
            elif location:
                cut_out.layers[name] = read_labels(storage.open_volume(location), cut_out.box)
        except BlocksegError as error:
            cut_out.unreadable.append(f"The {name} are not shown: {error}")
    return cut_out


def cuts_by_plane(cut_out: CutOut) -> list[dict[str, Any]]:
    """Return, per axis and plane, the share of neighbouring voxels that are cut apart with no boundary in the map."""
    if not {"boundaries", "segments"} <= cut_out.layers.keys():
        return []
    segments, axes = cut_out.layers["segments"], []
    interior = (cut_out.layers["boundaries"] < 128) & (segments != 0)
    for axis, name in enumerate("zyx"):
        labels, inside = np.moveaxis(segments, axis, 0), np.moveaxis(interior, axis, 0)
        pairs = inside[1:] & inside[:-1]
        totals, cuts = pairs.sum(axis=(1, 2)), (pairs & (labels[1:] != labels[:-1])).sum(axis=(1, 2))
        known = totals >= _FEWEST_PAIRS
        planes, shares = np.flatnonzero(known) + cut_out.box[axis].start + 1, cuts[known] / totals[known]
        on_face = np.isin(planes, cut_out.faces(axis))
        if on_face.any() and not on_face.all():
            means = {"on_faces": shares[on_face].mean(), "elsewhere": shares[~on_face].mean()}
            columns = {"planes": planes, "shares": shares.round(5), "is_face": on_face}
            axes.append({"axis": name} | {key: value.tolist() for key, value in (means | columns).items()})
    return axes


def pictures(cut_out: CutOut) -> list[dict[str, Any]]:
    """Return, for each axis, some slices across it. A layer's slices are stacked into one tall image."""
    planes = []
    for axis, side in enumerate(cut_out.box):
        if any(other.stop - other.start == 1 for other in (*cut_out.box[:axis], *cut_out.box[axis + 1 :])):
            continue
        chosen = np.unique(np.linspace(0, side.stop - side.start - 1, _SLICES).round().astype(int))
        images = {}
        for name, layer in cut_out.layers.items():
            stack = np.moveaxis(layer, axis, 0)[chosen]
            images[name] = _data_url(stack.reshape(-1, stack.shape[-1]))
        planes.append({"axis": axis, "positions": (chosen + side.start).tolist(), "images": images})
    return planes


def _data_url(pixels: np.ndarray) -> str:
    file = io.BytesIO()
    if pixels.dtype == np.uint8:
        kind = "jpeg"
        Image.fromarray(pixels).save(file, kind, quality=85)
    else:
        kind, scrambled = "png", (pixels * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(56)
        image = Image.fromarray(np.maximum(scrambled.astype(np.uint8), pixels != 0))
        image.putpalette(_palette())
        image.save(file, kind, compress_level=2)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _palette() -> bytes:
    """Black for the background, and 255 light colours."""
    colours = (colorsys.hsv_to_rgb(i * 0.618 % 1, 0.3 + i * 0.29 % 0.45, 1 - i * 0.07 % 0.22) for i in range(255))
    return bytes(3) + bytes(round(255 * part) for colour in colours for part in colour)
