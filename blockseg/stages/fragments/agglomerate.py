"""Merges the fragments within each block, for a smaller graph."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
from pydantic import Field, NonNegativeFloat

from blockseg.engine.config.model import Config, Offsets
from blockseg.engine.stage import reads
from blockseg.stages.fragments.watershed import (
    WATERSHED_KERNELS,
    Labelled,
    Labelling,
    WatershedConfig,
    watershed_recipe,
    with_faces,
)
from blockseg.stages.graph.extraction import FACES
from blockseg.storage.blocks import Block
from blockseg.storage.tables.block_labels import BlockLabels

_MALA_THRESHOLD, _REMAINING_SHARE = 0.25, 0.9
_INVERT = "Use 1 - map. Automatic: as the watershed does."


class AgglomerateConfig(Config, file="agglomerate"):
    """Merging the fragments within each block, weakest boundary first."""

    not_in_fingerprint = ("invert_inputs",)
    without_effect: ClassVar = {"offsets": "the map is read as by the watershed, so set it in global.config"}

    use_mala_agglomeration: bool = Field(True, description="Merge by the median boundary; false: by the mean and size.")
    threshold: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Boundaries above this stay; automatic: 0.25. Without `use_mala_agglomeration`, the share of the "
        "fragments that remains; automatic: 0.9.",
    )
    size_regularizer: NonNegativeFloat = Field(0.5, description="Without MALA: higher merges small fragments sooner.")
    invert_inputs: bool | None = Field(None, description=_INVERT)
    offsets: Offsets | None = Field(None, description="Accepted for old files; has no effect.")


class Agglomerate(Labelling):
    """It reads the map as the watershed did, whose config is `watershed`."""

    blocks: BlockLabels = reads()
    watershed: type[WatershedConfig] = WatershedConfig

    config_classes = (AgglomerateConfig,)
    kernels = (*WATERSHED_KERNELS, "edges.regions", "edges.grouping")
    bytes_per_voxel = 24

    @property
    def _in_slices(self) -> bool:
        return watershed_recipe(self, self.watershed)["apply_ws_2d"]

    def labeller(self) -> Callable[[Block], Labelled]:
        from blockseg.kernels.fragments import basins, stitching

        reader, inside = self.reader(in_slices=self._in_slices), self.foreground()
        aggregation = self.context.load(self.watershed).agglomerate_channels

        def label(block: Block) -> Labelled:
            if not (count := len(self.blocks.span(block.id))):
                return np.empty(0), 0, {}
            labels, table = self.blocks.local(block), self.blocks[block.id]
            clusters = 1 + self._cluster(labels, count, reader.boundaries(block.box, aggregation, inside(block.box)))
            new_labels = np.r_[0, clusters, clusters.max() + 1 + np.arange(labels.max() - count)].astype(np.uint32)
            basins.relabel_in_place(labels.reshape(-1), new_labels)
            if "fallbacks" not in table:
                return labels, int(clusters.max()), {}
            guests = {name: table[name] for name in stitching.Guests._fields}
            guests["fallbacks"] = new_labels[table["fallbacks"]]
            return labels, int(clusters.max()), with_faces(labels, guests)

        return label

    def _cluster(self, labels: np.ndarray, count: int, boundaries: np.ndarray) -> np.ndarray:
        from blockseg.kernels.edges import regions
        from blockseg.kernels.fragments import basins
        from blockseg.kernels.solvers import clustering

        config, own = self.config, labels * (labels <= count)
        faces = FACES[1:] if self._in_slices else FACES  # 2-D fragments stay so, which the costs rely on
        contacts = regions.contacts(own, faces, tuple(slice(0, side) for side in labels.shape))
        edges, (means, *_, sizes) = contacts.edges - 1, contacts.boundary_statistics(boundaries).T
        if config.use_mala_agglomeration:
            limit = _MALA_THRESHOLD if config.threshold is None else config.threshold
            return clustering.below_median(edges, means, count, limit)
        share = _REMAINING_SHARE if config.threshold is None else config.threshold
        volumes = basins.count_voxels(own.reshape(-1), count)[1:]
        return clustering.down_to_share(edges, means, sizes, volumes, share, config.size_regularizer)
