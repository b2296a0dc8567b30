"""Outputs that are arrays: written in place, or in scratch and then copied into a file that has one writer."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from blockseg import storage
from blockseg.engine.block_stage import bad_setting, name_of_region
from blockseg.engine.context import Layout
from blockseg.engine.data.marks import MARK, Mark, is_disposable, layers, mark_of, token_of
from blockseg.engine.data.run_folder import digest
from blockseg.engine.driver.outputs.kinds import FOREIGN, OTHER_RUN, Output
from blockseg.engine.stage import Settings, Stage, Worker, reads, writes
from blockseg.errors import DataError, warn
from blockseg.storage import Array
from blockseg.storage.blocks import Grid
from blockseg.storage.data import Data, Dataset, Rows
from blockseg.storage.formats.base import MAX_CHUNK_BYTES
from blockseg.storage.volumes.datasets import whole_chunks
from blockseg.storage.volumes.destinations import GEOMETRY_ATTRS
from blockseg.storage.volumes.labels import blocks_with_data

_CONVERSION = "copy_volume"


class ArrayOutput(Output):
    """`data` is what jobs write, which for HDF5 and TIFF is scratch that `Publish` then copies to `final`."""

    has_parts = True
    data: Rows

    def __init__(self, stage: Stage, data: Rows) -> None:
        working = stage.working(data)
        self.final, self.is_staged = data, working != data.location
        super().__init__(stage, replace(data, location=working, scratch=True) if self.is_staged else data)
        self.in_place = isinstance(data, Dataset) and data.in_place

    def describe(self) -> Layout | None:
        layout = self.stage.describe(self.final)
        if not layout or not (kept := self._kept(layout)):
            return layout
        volume = self.final.open() if isinstance(self.final, Dataset) else kept
        if tuple(volume.shape) != tuple(layout.shape):
            raise DataError(
                f"{self.final} has shape {volume.shape}, but the result has {tuple(layout.shape)}. Delete it."
            )
        return layout._replace(dtype=kept.dtype, chunks=layout.chunks if self.is_staged else volume.chunks)

    def cell(self) -> Sequence[int]:
        return self.stage.describe(self.final).cell

    def check(self) -> None:
        layout = self.describe()
        storage.check_destination(self.final.location, *((layout.shape, layout.dtype) if layout else ((1,), np.uint64)))
        if self.in_place and (self.is_staged or not storage.exists(self.final.location)):
            raise DataError(
                f"Only an N5 or Zarr dataset, named by its own key, can be changed in place, and {self.final} is "
                "none. Give another output_path or output_key."
            )
        if not layout and storage.holds_one_volume(self.final.location):
            raise DataError(f"{self.final} is for an image, and cannot hold a table. Write to .zarr, .n5 or .h5.")
        self._check_shards(layout)
        if not layout:
            return
        if self.is_staged and self._has_surroundings(layout):
            raise DataError(f"A region cannot be written into {self.final}. Write to a new dataset, or to N5 or Zarr.")
        sides = zip(layout.cell, layout.chunks, layout.shape, strict=True)
        if any(side % chunk and side < size for side, chunk, size in sides):
            raise DataError(
                f"Blocks of {tuple(layout.cell)} would split the chunks {tuple(layout.chunks)} of {self.final}, "
                "so two jobs would write one file. Make block_shape a multiple of the chunks, or change the chunks."
            )
        if storage.exists(self.data.location) and not self._kept(layout):
            check_removable(self.data)

    def _check_shards(self, layout: Layout | None) -> None:
        kept = self._kept(layout) if layout and not self.is_staged else None
        if not self.stage.is_sharded:
            if kept and kept.is_sharded and not self.in_place and not self._is_made_by_user():
                warn(f'{self.final} keeps its shards without "sharded", since it holds data outside the region.')
            return
        try:
            storage.check_sharding(self.final.location)
            if kept and not kept.is_sharded:
                cause = "was made for the result" if self._is_made_by_user() else "holds data outside the region"
                raise DataError(
                    f"{self.final} has no shards, and keeps its layout since it "
                    f"{'is changed in place' if self.in_place else cause}. Write to a new dataset."
                )
            if layout and not kept and (size := _shard_bytes(layout)) > MAX_CHUNK_BYTES:
                raise DataError(
                    f"A shard of {self.final} would hold {size / 2**30:,.1f} GiB, and the limit is 2. "
                    "Choose a smaller block_shape."
                )
        except DataError as error:
            raise bad_setting(self.stage.context, f'{error} Or turn "sharded" off', "sharded") from None

    def at_stake(self) -> str:
        if self.is_staged or (self.in_place and not self.own_mark()):
            return ""
        if found := foreign_in_array(self):
            return found
        mark, layout = self.mark(), self.stage.describe(self.data)
        if not layout:
            return ""
        had_around = mark.get("users_data_around", False)
        if had_around and mark["region"] == name_of_region(layout.cell, layout.region):
            return ""
        if self._has_surroundings(layout):
            return "also holds data outside this region; that would stay, and only the region be replaced"
        return "holds data that was there before its latest region was written" * had_around

    def begin(self, mark: Mark, *, anew: bool) -> None:
        layout, own, location = self.describe(), self.own_mark(), self.data.location
        assert layout
        if not anew:
            return super().begin(own | mark | {"users_attrs": list(self._users_attrs())}, anew=False)
        around, kept = self._has_surroundings(layout), self._kept(layout)
        mark = mark | {"created": mark["attempt"], "region": name_of_region(layout.cell, layout.region)}
        mark |= {"made_by_user": self._is_made_by_user(), "users_data_around": around}
        if self.in_place:
            mark |= {"before": own["before"] if own else self.mark(), "copy": self.stage.watched()[0].location.key}
        users = self._users_attrs()
        mark |= {"users_attrs": list(users)}
        if self.is_staged or not kept:
            if self.mark():
                super().begin(mark, anew=True)  # a kill while it is removed leaves it known as ours
            storage.remove(location)
            form = layout.shape, layout.dtype, layout.chunks, layout.cell if self.stage.is_sharded else None
            if layout.geometry:
                storage.create_volume(location, *form, like=layout.geometry, n_channels=layout.n_channels)
            else:
                storage.create_array(location, *form)
        return self.data.update_attrs(users | {MARK: mark})

    def _users_attrs(self) -> dict[str, Any]:
        """Return the attributes that somebody has added to our result, or changed. They stay when it is made anew."""
        if not self.folder.owns(mark := mark_of(self.final, self.folder)):
            return {}
        attrs = {key: value for key, value in self.final.attrs.items() if key != MARK}
        if "attrs" not in mark:  # it is unfinished
            return {key: attrs[key] for key in mark.get("users_attrs", ()) if key in attrs}
        derived = GEOMETRY_ATTRS if self.is_staged else ()
        return {
            key: attrs[key] for key in attrs if key not in derived and mark["attrs"].get(key) != digest(attrs[key])[:6]
        }

    def seal(self, more: Mark) -> None:
        """`written` tells any reader where a missing chunk is a lost one."""
        layout, shape = self.stage.describe(self.final), self.data.array().shape
        lows, highs = [0] * len(shape), list(shape)
        if layout.region is not None:
            corners = Grid(layout.shape, layout.cell).boxes(layout.region)
            first, last = corners[0].min(axis=0), corners[1].max(axis=0)
            is_box = np.prod(-(-(last - first) // layout.cell)) == len(layout.region)
            geometry = self.data.open().geometry if isinstance(self.data, Dataset) else layout.geometry
            lows, highs = geometry.per_axis(first.tolist(), 0), geometry.per_axis(last.tolist(), layout.n_channels)
            highs = highs if is_box else lows
        attrs, users = self.data.attrs, self.mark().get("users_attrs", ())
        own = {key: digest(attrs[key])[:6] for key in attrs if key != MARK and key not in users}
        super().seal(more | {"written": [lows, highs], "attrs": own})

    def _is_made_by_user(self) -> bool:
        """Say whether the user made an empty dataset for the result, whose dtype and chunks then hold."""
        if mark := mark_of(self.final, self.folder):
            return mark.get("made_by_user", False)
        return storage.exists(self.final.location) and not self.final.array().holds_data()

    def _has_surroundings(self, layout: Layout) -> bool:
        """Say whether there are voxels outside the region, which stay."""
        if layout.region is None or not isinstance(self.final, Dataset) or not storage.exists(self.final.location):
            return False
        mark = mark_of(self.final, self.folder)
        if self.is_staged and mark.get("region") == name_of_region(layout.cell, layout.region):
            return False
        if is_disposable(self.final, self.folder):
            return False
        volume, region = self.final.open(), set(layout.region.tolist())
        return any(block not in region for block in blocks_with_data(volume, Grid(volume.shape, layout.cell)))

    def _kept(self, layout: Layout) -> Array | None:
        is_kept = self.in_place or self._is_made_by_user() or self._has_surroundings(layout)
        return self.final.array() if is_kept and storage.exists(self.final.location) else None


def _shard_bytes(layout: Layout) -> int:
    sides = whole_chunks(layout.cell, layout.chunks, layout.shape)
    return math.prod(sides) * layout.n_channels * layout.dtype.itemsize


def foreign_in_array(output: Output) -> str:
    data, own = output.data, output.own_mark()
    assert isinstance(data, Rows)
    for mark in layers(output.mark()):
        if not mark:
            return FOREIGN if storage.exists(data.location) and data.array().holds_data() else ""
        if not output.folder.owns(mark):
            return OTHER_RUN
        if mark.get("edited"):
            return "was changed by somebody before it was changed in place"
        if mark == own:
            break
        if mark["stage"].startswith(_CONVERSION):
            return "holds converted data, of which it may be the only copy"
    return ""


def check_removable(data: Rows) -> None:
    if name := storage.stray_file(data.location):
        raise DataError(f"{data} also holds {name!r}, so it cannot be replaced. Move that away or choose another key.")


class Publish(Stage):
    """Copies an array from scratch into a file that has one writer, and that changes all at once or not at all."""

    writer: Stage
    draft: Rows = reads()
    output: Rows = writes()

    unit_name = "file"

    @property
    def name(self) -> str:
        return f"{self.writer.name}_copy"

    @property
    def label(self) -> str:
        return f"{self.writer.label}_copy"

    @property
    def config_classes(self) -> Sequence[Any]:
        return self.writer.config_classes

    def describe(self, output: Data) -> Layout | None:
        return self.context.described.get(output.location) or self.writer.describe(output)

    def settings(self) -> Settings:
        return {self.name: {"of": token_of(self.draft)}}

    def memory(self) -> float:
        return self.writer.memory()

    def worker(self) -> Worker:
        mark = {key: value for key, value in self.draft.attrs[MARK].items() if key != "written"}
        attrs = {MARK: mark | {"stage": self.key}}
        return lambda _: storage.publish(self.draft.location, self.output.location, attrs)


class PublishedOutput(Output):
    has_parts = True
    data: Rows

    def is_begun(self, attempt: str) -> bool:
        return True

    @cached_property
    def _shape(self) -> Sequence[int]:
        return self.stage.writer.describe(self.data).shape  # type: ignore[attr-defined]

    def cell(self) -> Sequence[int]:
        return [max(side, 1) for side in self._shape]

    def at_stake(self) -> str:
        return foreign_in_array(self)

    def begin(self, mark: Mark, *, anew: bool) -> None:
        pass

    def seal(self, more: Mark) -> None:
        pass
