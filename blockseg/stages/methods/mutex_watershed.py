"""The mutex watershed, block by block."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeInt, TypeAdapter, ValidationError

from blockseg.engine.block_stage import bad_setting
from blockseg.engine.config.model import Config, Halo, Shape
from blockseg.errors import ConfigError
from blockseg.stages.fragments.watershed import WATERSHED_KERNELS, Labelled, Labelling
from blockseg.stages.maps import Offset
from blockseg.storage.blocks import Block, box_shape, box_within

_BYTES_PER_VOXEL, _BYTES_PER_VALUE, _BYTES_PER_LONG_EDGE = 40, 12, 56  # in an empty block every long edge repels
_MAX_VALUES = 2**30


class MwsConfig(Config, file="mws_blocks"):
    """The mutex watershed of each block."""

    strides: Shape = Field((1, 1, 1), description="Use the long offsets at every n-th voxel only (z, y, x).")
    randomize_strides: bool = Field(False, description="Use as many of them, but at random voxels.")
    size_filter: NonNegativeInt = Field(25, description="Voxels; smaller segments go to their neighbours.")
    noise_level: float = Field(0.0, ge=0, le=1, description="Largest random value to add, which breaks ties.")


class MwsBlocks(Labelling):
    given_halo: Sequence[int] | None = None

    config_classes, repeats_arrays = (MwsConfig,), True
    kernels = (*WATERSHED_KERNELS, "fragments.mutex_watershed")

    @property
    def halo(self) -> Sequence[int]:
        return self.given_halo or (0, 0, 0)

    @property
    def _offsets(self) -> list[Offset]:
        return list(self.map.offsets or [])

    @property
    def bytes_per_voxel(self) -> float:
        long_edges = sum(sum(map(abs, offset)) > 1 for offset in self._offsets) / math.prod(self.config.strides)
        return _BYTES_PER_VOXEL + _BYTES_PER_VALUE * len(self._offsets) + _BYTES_PER_LONG_EDGE * long_edges

    def roles(self) -> dict[str, Any]:
        return super().roles() | {"method": "mws"}

    def check(self) -> None:
        try:
            TypeAdapter(Halo | None).validate_python(self.given_halo, strict=True)
        except ValidationError:
            raise ConfigError(f"halo must be None or three voxel counts (z, y, x), not {self.given_halo!r}.") from None
        if self.context.shared.channel_begin or self.context.shared.channel_end:
            raise ConfigError(
                'The mutex watershed uses every channel. Leave out --channel, or "channel_begin" and "channel_end" '
                "in global.config."
            )
        if not self._offsets:
            raise ConfigError(
                'The mutex watershed needs the offsets of the affinities: --offsets, or "offsets" in global.config.'
            )
        super().check()
        lengths = [sum(map(abs, offset)) for offset in self._offsets]
        if 1 not in lengths or max(lengths) == 1:
            raise ConfigError(
                "The mutex watershed needs offsets to face neighbours, which attract, and longer ones, which repel. "
                f"The offsets {self._offsets} lack one kind; without long ones, use the multicut."
            )
        if (values := self.padded_voxels() * len(self._offsets)) > _MAX_VALUES:
            problem = f"A block_shape of {values:,} affinities with its halo is past the limit of {_MAX_VALUES:,}"
            raise bad_setting(self.context, problem)

    def labeller(self) -> Callable[[Block], Labelled]:
        from blockseg.kernels.fragments import watershed
        from blockseg.kernels.fragments.mutex_watershed import loosen, mutex_watershed

        reader, inside, config = self.reader(), self.across_gaps(), self.config
        lengths, grow = np.abs(self._offsets).sum(axis=1), self.grower(in_2d=False)
        gaps = self.gaps
        order = np.lexsort((*np.abs(self._offsets).T, lengths)).tolist()  # so that ties fall alike in any order
        offsets = [self._offsets[channel] for channel in order]
        tidying = watershed.Recipe(1, 0, 0, 1, config.size_filter, apply_dt_2d=False, apply_ws_2d=False)

        def label(block: Block) -> Labelled:
            box, random = block.padded(self.halo), np.random.default_rng(block.id)
            inner, mask = box_within(block.box, box), inside(box)
            values = np.empty((len(order), *box_shape(box)), np.float32)
            for channel, affinities in reader.channels(box, range(len(order)), mask):
                values[order.index(channel)] = affinities
            heights = values[: np.count_nonzero(lengths == 1)].mean(axis=0)[inner]
            for z, _ in (pair for pair in reader.map.bridges or () if box[0].start <= pair[0] < box[0].stop):
                loosen(values, offsets, z - box[0].start)
            for affinities in values if config.noise_level else ():
                affinities += config.noise_level * random.random(affinities.shape, np.float32)
            shuffling = random if config.randomize_strides else None
            labels = mutex_watershed(values, offsets, mask, config.strides, shuffling)
            del values, affinities
            labels, count = watershed.split_after_crop(labels[inner], heights, tidying)
            labels[[z - block.begin[0] for z, _ in gaps if 0 <= z - block.begin[0] < len(labels)]] = 0
            return grow(labels, block.box), count, {}

        return label
