"""The one pass over the fragments that finds each block's nodes and edges, and with a map their features too."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from blockseg import storage
from blockseg.engine.config_files import config_path
from blockseg.engine.parameters import KeyParameter, PathParameter
from blockseg.engine.products import Folder, Product
from blockseg.errors import ConfigError, DataError
from blockseg.stages.configs import CostsConfig, FeaturesConfig, SubGraphsConfig
from blockseg.stages.maps import MapStage, MaskedStage
from blockseg.storage import Location, Volume
from blockseg.storage.blocks import Block, Box, box_within
from blockseg.storage.labels import read_labels
from blockseg.storage.store import Store
from blockseg.storage.tables import write_table

if TYPE_CHECKING:
    from blockseg.kernels.regions import Contacts

FACES = [(-1, 0, 0), (0, -1, 0), (0, 0, -1)]
IDS_PER_SAMPLE = 20_000
_SAMPLES_PER_RANGE = 100


class ExtractGraph(MaskedStage):
    """Writes one table per block to `output_path/output_key`: ids, their sizes, and the edges between them."""

    name = "initial_sub_graphs"
    config_classes: Sequence[Any] = (SubGraphsConfig,)
    kernels = ("regions",)
    bytes_per_voxel = 24

    output_path = PathParameter()
    output_key = KeyParameter()

    @property
    def store(self) -> Store:
        return Store(self.location("output"))

    @property
    def fragments_location(self) -> Location:
        return self.location("input")

    @cached_property
    def fragments(self) -> Volume:
        return storage.open_volume(self.fragments_location)

    def products(self) -> Sequence[Product]:
        return [Folder(self.store)]

    def check(self) -> None:
        super().check()
        made = self.template_of(self.fragments_location)
        if (shape := (made or self.fragments).shape) != self.grid.shape:
            raise DataError(
                f"The fragments {self.fragments_location} have shape {shape}, but {self.location('input')} has "
                f"{self.grid.shape}. They must be the same."
            )
        if not made:
            box = self.grid.block(self.block_ids[len(self.block_ids) // 2]).box
            read_labels(self.fragments, tuple(slice(side.start, min(side.start + 32, side.stop)) for side in box))

    def offsets(self) -> list[tuple[int, int, int]]:
        """Return the offsets of the voxel pairs to look at. The first three make the edges."""
        return FACES

    def describe(self, contacts: "Contacts", box: Box, mask: np.ndarray | None) -> dict[str, np.ndarray]:
        """Return more columns for the edges."""
        return {}

    def process_block(self, block: Block) -> list[Any]:
        from blockseg.kernels import regions

        box = self._with_context(block)
        core, mask = box_within(block.box, box), self.inside(box)
        ids, ranks = regions.compact(read_labels(self.fragments, box))
        if ids[0] == 0 and self.load(SubGraphsConfig).ignore_label:
            ids = ids[1:]
            ranks -= 1
        if mask is not None:
            ranks *= mask
        if not len(ids) or (mask is not None and not mask[core].any()):
            return []
        corners = np.array([(side.start, side.stop) for side in core]).T.copy()
        moments = regions.moments(ranks, len(ids), *corners)[1:]
        moments[:, 1:] += moments[:, :1] * [side.start for side in box]
        contacts = regions.contacts(ranks, self.offsets(), core)
        del ranks
        faces = contacts.count(np.arange(len(self.offsets())) < len(FACES))
        columns = self.describe(contacts, box, mask)
        write_table(
            self.store.file(block.id), ids=ids, moments=moments, edges=contacts.edges - 1, faces=faces, **columns
        )
        return [ids[0], ids[-1], *ids[block.id * 7919 % IDS_PER_SAMPLE :: IDS_PER_SAMPLE]]

    def _with_context(self, block: Block) -> Box:
        """Pad the block as far as the offsets reach, except towards blocks that are not selected."""
        reach = [np.maximum(0, sign * np.array(self.offsets())).max(axis=0) for sign in (-1, 1)]
        strides = (self.grid.counts[1] * self.grid.counts[2], self.grid.counts[2], 1)
        for sign, sides in zip((-1, 1), reach, strict=True):
            sides *= [self.is_selected(block.id + sign * stride) for stride in strides]
        return block.padded(reach[0].tolist(), reach[1].tolist())

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        filled = {block: result for block, result in results.items() if result}
        samples = np.sort(np.fromiter((sample for result in filled.values() for sample in result[2:]), np.uint64))
        write_table(
            self.store.file("index"),
            blocks=np.fromiter(filled, np.int64),
            lowest=np.array([result[0] for result in filled.values()], np.uint64),
            highest=np.array([result[1] for result in filled.values()], np.uint64),
            first_ids=np.unique(np.r_[np.zeros(1, np.uint64), samples[_SAMPLES_PER_RANGE::_SAMPLES_PER_RANGE]]),
        )
        self.store.update_attrs({"shape": self.grid.shape, "block_shape": self.grid.block_shape})
        return {}


class ExtractFeatures(MapStage, ExtractGraph):
    """`ExtractGraph` for the fragments at `labels_path/labels_key`, with statistics of the map along each edge."""

    name = "block_edge_features"
    config_classes = (FeaturesConfig, SubGraphsConfig)
    bytes_per_voxel = 32

    labels_path = PathParameter()
    labels_key = KeyParameter()

    @property
    def fragments_location(self) -> Location:
        return self.location("labels")

    def inputs(self) -> Sequence[Location | Store]:
        return [*super().inputs(), self.fragments_location]

    def judges_polarity(self) -> bool:
        return self.reading.invert or not self.load(CostsConfig).invert_inputs

    def check(self) -> None:
        super().check()
        if self.config.filters or self.config.sigmas:
            raise ConfigError(f"{config_path(self.config_dir, self.config.file)}: filters are not supported.")

    def describe(self, contacts: "Contacts", box: Box, mask: np.ndarray | None) -> dict[str, np.ndarray]:
        return {
            "features": contacts.boundary_statistics(self.read_boundaries(box, self.config.channel_agglomeration, mask))
        }

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        self.store.update_attrs({"features": {"inverted": self.reading.invert, "columns": 10}})
        return super().finish(results)
