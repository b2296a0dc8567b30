"""Reads a boundary or affinity map the same way in every stage: scaled to 0..1, and high on boundaries."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from blockseg.engine.block_stage import BlockStage, Masking, masking
from blockseg.engine.stage import Settings, reads
from blockseg.errors import ConfigError, DataError
from blockseg.kernels.fragments.appearance import looks_inverted
from blockseg.storage import Location
from blockseg.storage.blocks import Box, Boxes, Grid, box_around, box_shape
from blockseg.storage.data import Data, Dataset, Overlay
from blockseg.storage.tables.overview import Specimen
from blockseg.storage.tables.store import Store
from blockseg.storage.volumes.labels import Aligned, first_position

MOST_BRIDGED = 3  # slices in a row
_SLACK = 0.05  # of the range: resampling overshoots a little
_SAMPLES, _SAMPLE_SHAPE = 6, (4, 160, 160)
_BLOCKS_FOR_MORE = 64  # that are searched for more of a mask once some of it is found
_FEWEST_VOXELS = 200  # of a sample that has a say
_LEAST_PEAK = 0.4  # of an integer type's range

Aggregation = Literal["mean", "max", "min"]
Offset = tuple[int, int, int]
Bridges = tuple[tuple[int, int], ...]  # slices, each with the one that is read in its place


@dataclass(frozen=True)
class Map(Dataset):
    invert: bool = False
    value_range: tuple[float, float] | Literal["logits"] | None = None
    channel_begin: int | None = None
    channel_end: int | None = None
    offsets: Sequence[Offset] | None = None
    saturates: bool | None = None  # values beyond the range are no error
    survey: Location | None = None  # of what is chosen for it, which `as_surveyed` fills in
    bridges: Bridges | None = None

    def as_surveyed(self, facts: Mapping[str, Any]) -> "Map":
        chosen = facts.get("chosen", {}).get("global", {})
        scale, bridges = chosen.get("value_range"), tuple(map(tuple, facts.get("bridges", ()))) or None
        ranged: dict[str, Any] = (
            {"value_range": scale if scale == "logits" else tuple(scale), "saturates": True} if scale else {}
        )
        return replace(self, invert=chosen.get("invert_inputs", self.invert), survey=None, bridges=bridges, **ranged)

    @property
    def names_channels(self) -> bool:
        return (self.channel_begin, self.channel_end) != (None, None)

    def boundary_channels(self, count: int, in_slices: bool = False) -> list[int]:
        """Return the channels that make up the boundary map."""
        if not self.offsets or self.names_channels:
            return list(range(count))[self.channel_begin : self.channel_end]
        lengths = np.abs(self.offsets).sum(axis=1)
        shortest = np.flatnonzero(lengths == lengths.min()).tolist()
        return [channel for channel in shortest if in_slices and not self.offsets[channel][0]] or shortest


def bridged(values: np.ndarray, box: Box, bridges: Bridges | None, read: Callable[[Box], np.ndarray]) -> np.ndarray:
    """Replace slices in what `read` gave for the box."""
    for z, source in (pair for pair in bridges or () if box[0].start <= pair[0] < box[0].stop):
        is_there = box[0].start <= source < box[0].stop
        values[z - box[0].start] = (
            values[source - box[0].start] if is_there else read((slice(source, source + 1), *box[1:]))[0]
        )
    return values


class MapReader:
    def __init__(self, source: Map, *, in_slices: bool = False, place: object = "global.config") -> None:
        self.map, self.volume, self.place = source, source.open(), place
        self.boundary_channels = source.boundary_channels(self.volume.n_channels, in_slices)
        dtype = self.volume.dtype
        plain = 0, np.iinfo(dtype).max if dtype.kind in "ui" else 1
        self.value_range = (0, 1) if source.value_range == "logits" else source.value_range or plain

    def unscaled(self, box: Box, mask: np.ndarray | None) -> np.ndarray:
        """Return the mean of the boundary channels as they are stored."""
        total, *others = (values for _, values in self.volume.each_channel(box, self.boundary_channels))
        values: Any = np.mean([total, *others], axis=0, dtype=np.float32) if others else total
        if values.dtype.kind == "f" and not np.isfinite(values).all(where=True if mask is None else mask):
            raise self._not_finite(np.where(True if mask is None else mask, values, 0), box)
        return values

    def boundaries(self, box: Box, aggregation: str = "mean", mask: np.ndarray | None = None) -> np.ndarray:
        channels = (values for _, values in self.channels(box, self.boundary_channels, mask))
        result, combine = next(channels), {"mean": np.add, "max": np.maximum, "min": np.minimum}[aggregation]
        for values in channels:
            combine(result, values, out=result)
        if len(self.boundary_channels) > 1 and aggregation == "mean":
            result /= len(self.boundary_channels)
        return result

    def channels(self, box: Box, wanted: Sequence[int], mask: np.ndarray | None) -> Iterator[tuple[int, np.ndarray]]:
        """Yield float32 in 0..1. What lies outside the mask is not judged, and counts as boundary."""
        kind, (low, high) = self.volume.dtype.kind, self.value_range
        for channel, values in self.volume.each_channel(box, wanted):
            read = functools.partial(self._channel, channel)
            values = bridged(values, box, self.map.bridges, read)
            with np.errstate(over="ignore", invalid="ignore"):
                if self.map.value_range == "logits":
                    values = 1 / (1 + np.exp(-values.astype(np.float32)))
                if self.map.invert:  # before the division, so that it rounds as for the map's upright twin
                    values = np.subtract(high, values, dtype=np.float32)
                elif low:
                    values = np.subtract(values, low, dtype=np.float32)
                out = values if values.dtype == np.float32 else None
                values = np.divide(values, np.float32(high - low), out=out, dtype=np.float32)
            if mask is not None:
                values[~mask] = 1
            if kind in "fi" or self.map.value_range:
                slack = np.finfo(np.float32).max if self.map.saturates else _SLACK
                if not (values.min() >= -slack and values.max() <= 1 + slack):
                    raise self._out_of_range(values, box, channel, (low, high))
                np.clip(values, 0, 1, out=values)
            yield channel, values

    def samples(self, grid: Grid, blocks: np.ndarray, mask: Aligned | None) -> list[np.ndarray]:
        """Return the boundaries in a few small boxes of these blocks, within the mask."""
        samples = []
        for box in _boxes_in_mask(grid, blocks, mask) if mask else _boxes(grid, blocks):
            inside = masking(mask)(box)
            values = self.boundaries(box, mask=inside)
            if inside is None or inside.sum() >= _FEWEST_VOXELS:
                samples.append(values if inside is None else values[inside])
        return samples

    def _channel(self, channel: int, box: Box) -> np.ndarray:
        return self.volume.read_channels(box, slice(channel, channel + 1))[0]

    def _not_finite(self, values: np.ndarray, box: Box) -> DataError:
        position = first_position(~np.isfinite(values), box)[1]
        return DataError(f"{self.volume.location} is NaN or infinite at (z, y, x) = {position}. Repair or mask it.")

    def _out_of_range(self, values: np.ndarray, box: Box, channel: int, expected: tuple[float, float]) -> DataError:
        if not np.isfinite(values).all():
            return self._not_finite(values, box)
        raw = self._channel(channel, box)
        position = first_position(np.abs(values - 0.5) > 0.5 + _SLACK, box)[1]
        return DataError(
            f"{self.volume.location} has values from {np.nanmin(raw):g} to {np.nanmax(raw):g} "
            f"near (z, y, x) = {position}, "
            f'outside {expected[0]:g}..{expected[1]:g}. Declare its range, as in "value_range": [0, 255], in '
            f'{self.place} (--value-range), or give "logits" there.'
        )


def _scattered(count: int) -> np.ndarray:
    """Return positions from 0 to 1 of which any first few are spread evenly."""
    return (np.arange(count) * 0.618 + 0.5) % 1


def _boxes(grid: Grid, blocks: np.ndarray) -> Iterator[Box]:
    for block_id in np.unique(blocks[(_scattered(_SAMPLES) * len(blocks)).astype(int)]):
        sides = zip(grid.block(block_id).box, _SAMPLE_SHAPE, strict=True)
        starts = [(max(side.start, (side.start + side.stop) // 2 - size), size, side.stop) for side, size in sides]
        yield tuple(slice(start, min(start + size, stop)) for start, size, stop in starts)


def _boxes_in_mask(grid: Grid, blocks: np.ndarray, mask: Aligned) -> Iterator[Box]:
    candidates = map(grid.block, np.random.default_rng(0).permutation(blocks))
    first = list(itertools.islice((block for block in candidates if mask.any(block.box)), 1))
    more = (block for block in itertools.islice(candidates, _BLOCKS_FOR_MORE) if mask.any(block.box))
    for block in itertools.islice(itertools.chain(first, more), _SAMPLES):
        inside = mask.inside(block.box)
        z = int(inside.sum(axis=(1, 2)).argmax())
        plane = np.argwhere(inside[z])
        middle = np.add(block.begin, [z, *plane[len(plane) // 2]])
        depth = max(_SAMPLE_SHAPE[0], math.prod(_SAMPLE_SHAPE) // len(plane))
        yield box_around(middle, (depth, *_SAMPLE_SHAPE[1:]), np.array(block.begin), np.add(block.begin, block.shape))


class MapStage(BlockStage):
    map: Map = reads()
    mask: Overlay | None = reads(default=None)

    @property
    def surveyed(self) -> dict[str, Any]:
        """What the survey found. Stages depend on its values and not on its run, so equal choices redo nothing."""
        return self.context.facts(Store(self.map.survey)) if self.map.survey else {}

    @property
    def reading(self) -> Map:
        return self.map.as_surveyed(self.surveyed)

    def reader(self, *, in_slices: bool = False) -> MapReader:
        return MapReader(self.reading, in_slices=in_slices, place=self.context.place())

    @property
    def specimen(self) -> Specimen | None:
        return Specimen.read(Store(self.map.survey)) if self.map.survey and self.surveyed.get("specimen") else None

    def foreground(self) -> Masking:
        """Return the mask, narrowed to the core of the specimen if one was found."""
        in_mask, specimen = self.masking(self.mask), self.specimen

        def inside(box: Box) -> np.ndarray | None:
            mask = in_mask(box)
            return mask if not specimen else (specimen.at(box) == 2) & (True if mask is None else mask)

        return inside

    @property
    def gaps(self) -> Bridges:
        """The bridges over slices that the mask leaves out."""
        return tuple(map(tuple, self.surveyed.get("gaps", ())))

    def across_gaps(self) -> Masking:
        """Return the foreground, which here goes on through those slices."""
        foreground, gaps = self.foreground(), self.gaps

        def filled(box: Box) -> np.ndarray:
            return np.ones(box_shape(box), bool) if (mask := foreground(box)) is None else mask

        return (lambda box: bridged(filled(box), box, gaps, filled)) if gaps else foreground

    def reach(self, data: Dataset, units: np.ndarray, halo: Sequence[int]) -> Boxes:
        further = MOST_BRIDGED * bool(any(halo) and self.surveyed.get("bridges"))
        return super().reach(data, units, (halo[0] + further, *halo[1:]))

    def roles(self) -> dict[str, Any]:
        return {"map": self.reading, "mask": self.mask, "map_reader": self.key}

    def settings(self) -> Settings:
        source, settings = self.reading, super().settings()
        settings |= {"bridges": {"slices": source.bridges}} if source.bridges else {}
        settings |= {"background": {"specimen": name}} if (name := self.surveyed.get("specimen")) else {}
        settings["global"] |= {key: getattr(source, key) for key in ("value_range", "channel_begin", "channel_end")}
        settings["global"] |= {"invert_inputs": source.invert, "offsets": source.offsets}
        settings["global"] |= {"axes": self.form.axes, "voxel_size": self.form.voxel_size}
        return settings

    def check(self) -> None:
        super().check()
        source, form, offsets = self.map, self.form, list(self.map.offsets or ())
        count, begin, end = form.n_channels, source.channel_begin, source.channel_end
        shape = tuple(form.geometry.per_axis(form.shape, count))
        found = f"{source} has {count} channel(s) (axes {form.axes!r}, shape {shape})"
        if offsets and len(offsets) != count:
            raise DataError(f'{found}, but there are {len(offsets)} offsets. Give one per channel, or set "axes".')
        if offsets and not np.any(offsets, axis=1).all():
            raise ConfigError(f"The offsets {offsets} hold (0, 0, 0), which links no two voxels.")
        if len(set(offsets)) < len(offsets):
            raise ConfigError(f"The offsets {offsets} hold {max(offsets, key=offsets.count)} twice. Check their signs.")
        if count > 1 and not offsets and not source.names_channels:
            raise DataError(
                f'{found}. Name the boundary channel with --channel, or "channel_begin" and "channel_end" in '
                'global.config. For affinities, give --offsets, or "offsets" there. '
                "If they are slices, give --axes zyx."
            )
        if (end or 0) > count or not source.boundary_channels(count):
            raise DataError(f"{found}, so it has no channels {begin or 0} to {end or count}, which count from 0.")

    def check_values(self, data: Data) -> None:
        if data is not self.map:
            super().check_values(data)
        elif not self.map.survey:
            self.check_map()

    def check_map(self) -> None:
        """Refuse what fixed settings would misread."""
        samples = self.reader().samples(self.grid, self.block_ids, self.aligned(self.mask) if self.mask else None)
        peak = max((float((1 - each if self.map.invert else each).max()) for each in samples), default=0)
        if self.form.dtype.kind in "ui" and not self.map.value_range and 0 < peak <= _LEAST_PEAK:
            raise DataError(
                f"{self.map} is {self.form.dtype}, but the sampled values reach only {peak:.2%} of that range. Say "
                f'which values mean 0 and 1: "value_range" in {self.context.place()}, or as in --value-range 0,4095.'
            )
        if not self.is_polarity_stated() and looks_inverted(samples):
            raise DataError(
                f"{self.map} looks inverted: boundaries must be high, but most of it is. Give --invert, or "
                f'--no-invert if it is right as it is ("invert_inputs": true or false in {self.context.place()}).'
            )

    def is_polarity_stated(self) -> bool:
        """A false in a stage's own file says nothing, since cluster_tools writes that into each."""
        return self.map.invert or self.context.shared.invert_inputs is not None
