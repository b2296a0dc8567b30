"""The watershed, which labels each block on its own, and the writing that makes those labels consecutive ids."""

import math
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from blockseg.engine.config.choices import Choices
from blockseg.engine.config.model import Config, Halo, Sigmas, Spacing
from blockseg.engine.stage import Settings, Worker, reads, writes
from blockseg.errors import ConfigError, warn
from blockseg.kernels.fragments import appearance
from blockseg.kernels.fragments.background import grow_into
from blockseg.kernels.measure.levels import otsu
from blockseg.stages.labels.writing import FindLabelingConfig, FindUniquesConfig, LabelWriter, WriteConfig, largest_in
from blockseg.stages.maps import Aggregation, MapStage
from blockseg.storage.blocks import Block, Box, box_within
from blockseg.storage.data import Dataset
from blockseg.storage.tables.block_labels import BlockLabels
from blockseg.storage.volumes.volume import Form

CHOICE_KEYS = {"apply_ws_2d", "apply_dt_2d", "pixel_pitch", "engine", "sigma_map", "sigma_weights", "threshold"}
WATERSHED_KERNELS = ("fragments.distance", "fragments.smoothing", "fragments.basins", "labels.runs")
_HALO = 8
_NOT_IN_RECIPE = ("halo", "engine", "agglomerate_channels")
_THICK_SLICES = 3  # from this ratio of slice thickness to pixel size, neighbouring slices overlap too little

Labelled = tuple[np.ndarray, int, dict[str, np.ndarray]]  # uint32 labels, how many the block owns, and its guests


class WatershedConfig(Config, file="watershed"):
    """The distance-transform watershed that makes the fragments."""

    not_in_fingerprint = ("invert_inputs", "channel_begin", "channel_end")  # they enter once resolved
    fixed: ClassVar = {"threshold": 0.3, "sigma_map": 0.0, "sigma_weights": 0.5}

    threshold: float | None = Field(
        None, ge=0, le=1, description="Map values above this are boundary when placing seeds. Automatic: from the map."
    )
    apply_dt_2d: bool | None = Field(None, description="Measure distances within slices. Automatic: as `apply_ws_2d`.")
    apply_ws_2d: bool | None = Field(
        None, description="Make fragments within slices. Automatic: if neighbouring slices are little alike."
    )
    pixel_pitch: Spacing | None = Field(
        None, description="Voxel spacing for 3-D distances. Automatic: the voxel size, or else from the map."
    )
    sigma_map: Sigmas | None = Field(
        None, description="Pixels, or voxels (z, y, x); smooths the map first. Automatic: as its noise needs."
    )
    sigma_seeds: Sigmas = Field(1.0, description="The same for the distances, whose peaks are the seeds. 0 is off.")
    sigma_weights: Sigmas | None = Field(
        None, description="The same for the map when flooding. Automatic: 0.5, or 0 if it is smoothed for its noise."
    )
    apply_filters_2d: bool = Field(False, description="Smooth within slices also in the 3-D watershed.")
    alpha: float = Field(0.8, ge=0, le=1, description="Weight of the map in the height; the rest is for the distance.")
    size_filter: NonNegativeInt = Field(25, description="Voxels; smaller fragments go to their neighbours.")
    halo: Halo | None = Field(
        None, description="Voxels of context (z, y, x), which lets fragments cross block faces. Automatic: 8 pixels."
    )
    channel_begin: NonNegativeInt | None = Field(None, description="First channel to use. Automatic: global.config's.")
    channel_end: PositiveInt | None = Field(None, description="End of the channels to use.")
    agglomerate_channels: Aggregation = Field("mean", description="How several channels become one.")
    invert_inputs: bool | None = Field(None, description="Use 1 - map. Better set in global.config, for all stages.")
    non_maximum_suppression: bool = Field(False, description="Drop seeds that lie close to a deeper one.")
    engine: Literal["blockseg", "vigra"] = Field("blockseg", description="`vigra` gives cluster_tools' fragments.")


class TwoPassConfig(WatershedConfig, file="two_pass_watershed"):
    """The watershed whose fragments go on across block faces. With `two_pass` it replaces watershed.config."""

    engine: Literal["blockseg"] = Field("blockseg", description="Only this engine joins fragments across faces.")

    @field_validator("halo")
    @classmethod
    def _needs_context(cls, halo: Halo | None) -> Halo | None:
        if halo and not any(halo):
            raise ValueError("without a halo no fragment crosses a block face; remove the key for an automatic one")
        return halo


class Labelling(MapStage):
    """A stage that labels each block from 1, with 0 for the background. `WriteFragments` goes on from there."""

    output: BlockLabels = writes()

    def labeller(self) -> Callable[[Block], Labelled]:
        raise NotImplementedError

    def grower(self, in_2d: bool) -> Callable[[np.ndarray, Box], np.ndarray]:
        """Return the function that extends labels from the specimen's core into its rim."""
        in_mask, specimen = self.masking(self.mask), self.specimen

        def grow(labels: np.ndarray, box: Box) -> np.ndarray:
            if specimen:
                grow_into(labels, (specimen.at(box) == 1) & (True if (mask := in_mask(box)) is None else mask), in_2d)
            return labels

        return grow

    def worker(self) -> Worker:
        label, inside, specimen = self.labeller(), self.aligned(self.mask) if self.mask else None, self.specimen

        def process(unit: int) -> int:
            block = self.grid.block(unit)
            if (inside and not inside.any(block.box)) or (specimen and not specimen.at(block.box).any()):
                return 0
            labels, count, guests = label(block)
            if count:
                self.output.write(unit, labels, **guests)
            return count

        return process

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        return {"fragments": self.output.finish(self.grid, results)}


def watershed_recipe(stage: MapStage, kind: type[WatershedConfig]) -> dict[str, Any]:
    """Return the arguments of the kernel's `Recipe`: as stated, as chosen, or else as they are fixed."""
    config = stage.context.load(kind)
    chosen = stage.surveyed.get("chosen", {}).get(kind.file, {})
    config = kind.model_validate(chosen | config.changed_settings())
    spacing, in_2d = config.pixel_pitch or stage.form.voxel_size, config.apply_ws_2d
    if in_2d is None and spacing and config.apply_dt_2d is not True:
        in_2d = spacing[0] >= _THICK_SLICES * min(spacing[1:])
    elif in_2d is None:
        in_2d = config.apply_dt_2d is not False
    distances_in_2d = (in_2d and not config.pixel_pitch) if config.apply_dt_2d is None else config.apply_dt_2d
    given = {key: value for key, value in config.settings().items() if key not in _NOT_IN_RECIPE}
    return given | {"apply_ws_2d": in_2d, "apply_dt_2d": distances_in_2d, "pixel_pitch": list(spacing or (1, 1, 1))}


def choose_watershed(
    choices: Choices, config: WatershedConfig, samples: Sequence[np.ndarray], form: Form
) -> tuple[bool, Sequence[float] | None]:
    """The samples are scaled to 0..1, and high on boundaries. Return whether it may be 2-D, and its voxel spacing."""
    spacing, slices = config.pixel_pitch or form.voxel_size, appearance.slices(samples)
    in_2d = config.apply_ws_2d is not False
    if not slices and form.shape[0] > 1 and not spacing and config.apply_dt_2d is None:
        choices.make(config, "apply_ws_2d", True, "there are too few slices to compare, and the voxel size is unknown")
    if slices and config.apply_dt_2d is None:
        in_2d = slices.thickness > 3.5 and not slices.is_smooth and (not spacing or spacing[0] >= 2 * min(spacing[1:]))
        change = "run smoothly into one another" if slices.is_smooth else "jump from one to the next"
        reason = f"slices differ as pixels do that are {slices.thickness:.1f} apart, and {change}"
        in_2d = choices.make(config, "apply_ws_2d", in_2d, reason)
        if not (in_2d or spacing) and slices.thickness > 1.5:
            spacing = choices.make(config, "pixel_pitch", (round(slices.thickness), 1, 1), "the voxel size is unknown")
    if config.engine != "vigra":  # that stretches each block's values, so the samples say nothing of them
        _choose_levels(choices, config, samples)
    return in_2d, spacing


def _choose_levels(choices: Choices, config: WatershedConfig, samples: Sequence[np.ndarray]) -> None:
    noise = appearance.noise(samples)
    reason = f"noise makes up {noise:.0%} of the way from an object's inside to a boundary"
    sigma = choices.make(config, "sigma_map", 0.0 if noise < 0.2 else 0.7 if noise < 0.45 else 1.2, reason)
    if np.any(sigma):
        from scipy.ndimage import gaussian_filter

        choices.make(config, "sigma_weights", 0.0, "the map is smoothed already")
        smoothed = [gaussian_filter(sample, (0, *[np.max(sigma)] * 2)) for sample in samples]
        samples = smoothed if len(appearance.values_in(smoothed)) else samples
    inside, middle, wall = otsu(appearance.values_in(samples))
    if wall - inside > 0.05:  # else it shows no membranes
        reason = f"the map is near {inside:.2f} within objects and near {wall:.2f} on boundaries"
        # In coarse steps, so that a small change in the map seldom makes all blocks stale.
        step = next(step for step in (0.05, 0.02, 0.01, 0.005) if 8 * step < wall - inside)
        choices.make(config, "threshold", round(step * round((inside + 0.7 * (middle - inside)) / step), 3), reason)


def with_faces(labels: np.ndarray, guests: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    from blockseg.kernels.fragments.stitching import face_of

    return guests | BlockLabels.coded_faces([face_of(labels, face) for face in range(6)])


class Watershed(Labelling):
    """The distance-transform watershed. With `TwoPassConfig`, the second pass, which joins blocks, is the writing."""

    kind: type[WatershedConfig] = WatershedConfig

    kernels = WATERSHED_KERNELS
    bytes_per_voxel, repeats_arrays = 24, True

    @property
    def config_classes(self) -> Sequence[type[Config]]:
        return (self.kind,)

    @property
    def recipe(self) -> dict[str, Any]:
        return watershed_recipe(self, self.kind)

    @property
    def halo(self) -> Sequence[int]:
        if self.config.halo is not None or self.config.engine == "vigra":
            return self.config.halo or (0, 0, 0)
        if self.map.survey and not self.surveyed:
            return _HALO, _HALO, _HALO
        recipe = self.recipe
        z, y, x = (math.ceil(_HALO * min(recipe["pixel_pitch"]) / side) for side in recipe["pixel_pitch"])
        return 0 if recipe["apply_ws_2d"] and recipe["apply_dt_2d"] else z, y, x

    def settings(self) -> Settings:
        return super().settings() | {self.name: self.config.settings() | self.recipe | {"halo": self.halo}}

    def check(self) -> None:
        super().check()
        if self.config.engine == "vigra" and not find_spec("vigra"):
            raise ConfigError(
                f"{self.context.place(self.kind)}: the engine vigra is not installed; get it from conda-forge, as "
                "environment.yml does."
            )
        used, plain = self.config.settings(), self.context.load(WatershedConfig).changed_settings()
        if unused := [key for key, value in plain.items() if used[key] != value]:
            warn(
                f"{', '.join(unused)} in {self.context.place(WatershedConfig)} has no effect on the two-pass "
                f"watershed. Set it in {TwoPassConfig.file}.config."
            )

    def labeller(self) -> Callable[[Block], Labelled]:
        from blockseg.kernels.fragments import stitching, watershed

        inside, recipe, halo = self.foreground(), watershed.Recipe(**self.recipe), self.halo
        reader, grow = self.reader(in_slices=recipe.apply_ws_2d), self.grower(recipe.apply_ws_2d)

        def read(box: Box, mask: np.ndarray | None) -> np.ndarray:
            return watershed.denoised(reader.boundaries(box, self.config.agglomerate_channels, mask), mask, recipe)

        def label(block: Block) -> Labelled:
            box = block.padded(halo)
            core, mask = box_within(block.box, box), inside(box)
            if self.config.engine == "vigra":
                from blockseg.kernels.fragments.vigra_watershed import vigra_watershed

                whole = vigra_watershed(boundaries := read(box, mask), mask, recipe)
                labels, count = (
                    whole if box == block.box else watershed.split_after_crop(whole[0][core], boundaries[core], recipe)
                )
                return grow(labels, block.box), count, {}
            flooded = watershed.flood_from_seeds(stitching.wall_in(read(box, mask), core), mask, recipe)
            if box == block.box:
                return grow(flooded.labels, box), flooded.n_fragments, {}
            labels, count, guests = stitching.crop(flooded, core, recipe.apply_ws_2d)
            return grow(labels, block.box), count, with_faces(labels, guests._asdict())

        return label


class WriteFragments(LabelWriter):
    """Gives block-local labels ids that are consecutive over the volume."""

    like: Dataset
    blocks: BlockLabels = reads()
    role: str = "fragments"

    name = "write_fragments"
    config_classes = (WriteConfig, FindUniquesConfig, FindLabelingConfig)
    bytes_per_voxel = 20

    def roles(self) -> dict[str, Any]:
        return {self.role: self.output}

    def labeller(self) -> Callable[[Block], np.ndarray]:
        return lambda block: self.blocks.read(block, self.grid)

    def result(self, values: np.ndarray) -> int:
        return 0  # the largest id is known

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        count = int(self.blocks.offsets[-1])
        self.annotate(self.output, maxId=largest_in(self.around) + count)
        return {"fragments": count}
