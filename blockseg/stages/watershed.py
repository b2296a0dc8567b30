"""From the map to fragments: each block on its own into scratch, and then with consecutive ids into the output."""

from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np

from blockseg import storage
from blockseg.engine.block_stage import VolumeStage
from blockseg.engine.config_files import config_path
from blockseg.engine.parameters import KeyParameter, PathParameter
from blockseg.engine.products import Folder, Product
from blockseg.engine.stage import Stage, digest
from blockseg.errors import ConfigError
from blockseg.stages.configs import FindLabelingConfig, FindUniquesConfig, WatershedConfig, WriteConfig
from blockseg.stages.maps import MapStage, inverts
from blockseg.storage import Location, Volume
from blockseg.storage.blocks import Block, box_within
from blockseg.storage.store import Store
from blockseg.storage.tables import write_table

_THICK_SLICES = 3  # from this ratio of slice thickness to pixel size, neighbouring slices overlap too little


def block_labels_store(stage: Stage, output: Location, step: str = "watershed") -> Store:
    """Return the scratch folder for the block-local labels that become `output`."""
    return Store(Location(str(stage.run_folder.scratch), f"{step}_{digest(output)[:8]}"))


def _labels_in(store: Store) -> Location:
    return Location(str(store.path / "blocks.n5"), "labels")


class BlockLabelsStage(MapStage):
    """A stage that labels each block from 1. `WriteFragments` then makes `output_path/output_key` of them."""

    output_path = PathParameter()
    output_key = KeyParameter()

    def label_block(self, block: Block) -> tuple[np.ndarray, int]:
        """Return uint32 labels, 0 for background, and the largest one."""
        raise NotImplementedError

    @property
    def scratch(self) -> Store:
        return block_labels_store(self, self.location("output"), self.name)

    def products(self) -> Sequence[Product]:
        return [Folder(self.scratch, scratch=True)]

    def prepare(self) -> None:
        if not storage.exists(_labels_in(self.scratch)):
            grid = self.grid
            storage.create_volume(_labels_in(self.scratch), grid.shape, np.uint32, grid.block_shape, scratch=True)

    @cached_property
    def _sink(self) -> Volume:
        return storage.open_volume(_labels_in(self.scratch), writable=True)

    def process_block(self, block: Block) -> int:
        labels, count = self.label_block(block)
        if count:
            self._sink.write(block.box, labels)
        return count

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        offsets = np.cumsum([0, *results.values()], dtype=np.uint64)
        write_table(self.scratch.file("index"), blocks=np.fromiter(results, np.int64), offsets=offsets)
        return {"fragments": int(offsets[-1])}


class Watershed(BlockLabelsStage):
    """The distance-transform watershed."""

    name = "watershed"
    config_classes = (WatershedConfig,)
    kernels = ("distance", "basins")
    bytes_per_voxel = 24

    def inverts(self) -> bool:
        return inverts(self, self.config)

    @cached_property
    def recipe(self) -> dict[str, Any]:
        """The arguments of the kernel's `Recipe`, with the automatic ones chosen."""
        config = self.config
        spacing = config.pixel_pitch or self.template.voxel_size
        in_2d = config.apply_ws_2d
        if in_2d is None and spacing and config.apply_dt_2d is not True:
            in_2d = spacing[0] >= _THICK_SLICES * min(spacing[1:])
        elif in_2d is None:
            in_2d = config.apply_dt_2d is not False
        distances_in_2d = (in_2d and not config.pixel_pitch) if config.apply_dt_2d is None else config.apply_dt_2d
        keys = {
            "threshold",
            "sigma_seeds",
            "sigma_weights",
            "alpha",
            "size_filter",
            "apply_filters_2d",
            "non_maximum_suppression",
        }
        chosen = {"apply_ws_2d": in_2d, "apply_dt_2d": distances_in_2d, "pixel_pitch": list(spacing or (1, 1, 1))}
        return config.model_dump(include=keys) | chosen

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"recipe": self.recipe}

    def check(self) -> None:
        super().check()
        if self.config.engine == "vigra" and not find_spec("vigra"):
            place = config_path(self.config_dir, "watershed")
            raise ConfigError(
                f"{place}: the engine vigra is not installed; get it from conda-forge, as environment.yml does."
            )

    def boundary_channels(self) -> list[int]:
        channels, offsets = super().boundary_channels(), self.reading.offsets
        if offsets and self.reading.channels == (None, None) and self.recipe["apply_ws_2d"]:
            return [channel for channel in channels if not offsets[channel][0]] or channels
        return channels

    def memory(self) -> float:
        return self.block_memory(self.config.halo)

    def label_block(self, block: Block) -> tuple[np.ndarray, int]:
        from blockseg.kernels import watershed

        box, recipe = block.padded(self.config.halo), watershed.Recipe(**self.recipe)
        inner, mask = box_within(block.box, box), self.inside(box)
        if mask is not None and not mask[inner].any():
            return np.zeros(block.shape, np.uint32), 0
        boundaries = self.read_boundaries(box, self.config.agglomerate_channels, mask)
        if self.config.engine == "vigra":
            from blockseg.kernels.vigra_watershed import vigra_watershed

            labels, count = vigra_watershed(boundaries, mask, recipe)
        else:
            labels, count = watershed.watershed(boundaries, mask, recipe)
        return (
            (labels, count)
            if box == block.box
            else watershed.split_after_crop(labels[inner], boundaries[inner], recipe)
        )


class WriteFragments(VolumeStage):
    """Gives block-local labels ids that are consecutive over the volume. Its input, the map, only lends its form."""

    name = "write_fragments"
    config_classes = (WriteConfig, FindUniquesConfig, FindLabelingConfig)
    bytes_per_voxel = 20

    step = KeyParameter(default="watershed", description="The name of the stage that labelled the blocks.")

    @property
    def scratch(self) -> Store:
        return block_labels_store(self, self.location("output"), self.step)

    def inputs(self) -> Sequence[Location | Store]:
        return [self.scratch]

    @cached_property
    def source(self) -> Volume:
        config = self.global_config
        return storage.open_volume(self.location("input"), axes=config.axes, voxel_size=config.voxel_size)

    def chunks(self) -> Sequence[int] | None:
        return self.config.chunks

    @cached_property
    def _labels(self) -> Volume:
        return storage.open_volume(_labels_in(self.scratch))

    def compute(self, block: Block) -> np.ndarray:
        place = int(np.searchsorted(self.block_ids, block.id))
        offset, end = self.scratch["index"].rows("offsets", place, place + 2)
        if offset == end:
            return np.zeros(block.shape, np.uint64)
        labels = self._labels.read(block.box)
        fragments = np.add(labels, offset, dtype=np.uint64)
        if not labels.all():
            fragments[labels == 0] = 0
        return fragments

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        count = int(self.scratch["index"]["offsets"][-1])
        self.result.update_attrs({"maxId": count})
        return {"fragments": count}
