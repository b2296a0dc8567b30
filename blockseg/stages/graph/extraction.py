"""The one pass over the fragments that finds each block's nodes and edges, and with a map their features too."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from pydantic import Field, PositiveFloat

from blockseg.engine.block_stage import BlockStage, Masking
from blockseg.engine.config.model import Config, Halo, Offsets
from blockseg.engine.stage import Settings, Worker, reads, writes
from blockseg.errors import ConfigError
from blockseg.kernels.edges.filter_bank import FILTERS, SIGMA_RANGE, FilterBank
from blockseg.stages.maps import Aggregation, Bridges, MapStage, Offset, bridged
from blockseg.storage.blocks import Block, Box, box_within
from blockseg.storage.data import Data, Labels, Overlay
from blockseg.storage.graph.node_index import BlockGraphs
from blockseg.storage.tables.table import packed
from blockseg.storage.volumes.labels import read_labels

if TYPE_CHECKING:
    from blockseg.kernels.edges.regions import Contacts

FACES: list[Offset] = [(-1, 0, 0), (0, -1, 0), (0, 0, -1)]
_USUAL_Z_WEIGHT = 0.1  # fragments are made within slices for serial sections, which are some 10 pixels thick


class SubGraphsConfig(Config, file="initial_sub_graphs"):
    """Finding the nodes and edges of each block."""

    ignore_label: bool = Field(True, description="Fragment 0 is background: it gets no edges, and stays 0.")


class FeaturesConfig(Config, file="block_edge_features"):
    """Describing each edge by the map's values along it."""

    not_in_fingerprint = ("offsets",)

    offsets: Offsets | None = Field(None, description="One (z, y, x) per affinity channel. Automatic: global.config's.")
    filters: list[str] | None = Field(None, description="Filters whose responses are described too, for learned costs.")
    sigmas: list[PositiveFloat] | None = Field(None, description="Voxels; each filter is applied at each of these.")
    halo: Halo = Field((0, 0, 0), description="Least context for the filters, in voxels.")
    apply_in_2d: bool = Field(False, description="Filter within slices.")
    channel_agglomeration: Aggregation = Field("mean", description="How several channels without offsets become one.")


class View(NamedTuple):
    """A block's fragments, as ranks from 1, in the box that the offsets reach."""

    block: Block
    box: Box
    ranks: np.ndarray
    mask: np.ndarray | None


def backwards(offset: Offset) -> Offset:
    """Return the one of `offset` and its opposite that points to an earlier voxel. Both link the same pairs."""
    return min(offset, (-offset[0], -offset[1], -offset[2]))


Describer = Callable[["Contacts", View], dict[str, np.ndarray]]  # gives the columns of a block's edges


class ExtractGraph(BlockStage):
    """Writes a table per block: the ids that it saw, their sizes, and the edges between them."""

    fragments: Labels = reads()
    mask: Overlay | None = reads(default=None)
    output: BlockGraphs = writes()

    config_classes = (SubGraphsConfig,)
    kernels = ("edges.regions", "labels.runs")
    bytes_per_voxel = 24
    halo = (1, 1, 1)

    def worker(self) -> Worker:
        return _extractor(self, FACES, FACES, lambda contacts, _: _faces_of(contacts))

    def finish(self, results: dict[int, Any]) -> None:
        _finish(self, results)


class ExtractFeatures(MapStage):
    """As `ExtractGraph`, with statistics of the map along each edge."""

    fragments: Labels = reads()
    output: BlockGraphs = writes()
    within_slices: bool = False  # leave out the edges between slices
    costs_config: type[Config]  # it may still invert what the features say

    config_classes, repeats_arrays = (FeaturesConfig, SubGraphsConfig), True
    kernels = ("edges.regions", "labels.runs")

    @property
    def _faces(self) -> list[Offset]:
        return FACES[self.within_slices :]

    @property
    def _offsets(self) -> list[Offset]:
        """Those of all voxel pairs that are looked at."""
        return [*self._faces, *map(backwards, self.map.offsets or [])]

    @property
    def _bank(self) -> FilterBank:
        return FilterBank(self.config.filters or [], self.config.sigmas or [], self.config.apply_in_2d)

    @property
    def halo(self) -> Sequence[int]:
        """Filters get the one voxel more at which a face's other side lies."""
        if self._bank:
            return np.maximum(self.config.halo, np.add(self._bank.reach, 1)).tolist()
        return np.abs(self._offsets).max(axis=0).tolist()

    @property
    def bytes_per_voxel(self) -> float:
        if self.map.offsets:
            return 48 + 8 * len(self.map.offsets)
        return 100 + len(self._bank) / 2 if self._bank else 32

    def roles(self) -> dict[str, Any]:
        return super().roles() | {"fragments": self.fragments}

    def describe(self, output: Data) -> dict[str, Any]:
        """The `recipe` has the config values that decide what the columns mean."""
        recipe = {
            "offsets": sorted(list(backwards(offset)) for offset in self.map.offsets or []) or None,
            "filters": self.config.filters or None,
            "sigmas": self.config.sigmas or None,
            "apply_in_2d": bool(self._bank) and self._bank.in_2d,
        }
        return {
            "features": {"inverted": self.reading.invert, "columns": 9 * (1 + len(self._bank)) + 1, "recipe": recipe}
        }

    def settings(self) -> Settings:
        pitch = not self.form.voxel_size and self.surveyed.get("pitch")
        return super().settings() | ({"slices": {"pitch": pitch}} if pitch else {})

    def is_polarity_stated(self) -> bool:
        return super().is_polarity_stated() or bool(self.context.load(self.costs_config).model_dump()["invert_inputs"])

    def check(self) -> None:
        filters, sigmas, (low, high) = self._bank.filters, self._bank.sigmas, SIGMA_RANGE
        unknown = [name for name in filters if name not in FILTERS]
        problems = {
            f"there are no filters {unknown}. Choose from: {', '.join(FILTERS)}": unknown,
            '"filters" and "sigmas" go together. Give both or neither': bool(filters) != bool(sigmas),
            f'"sigmas" must lie from {low:g} to {high:g} voxels': not all(low <= sigma <= high for sigma in sigmas),
            'filters apply to boundary maps, not to affinities. Remove "filters" or "offsets"': filters
            and self.map.offsets,
        }
        for problem in (problem for problem, found in problems.items() if found):
            raise ConfigError(f"{self.context.place(self.config)}: {problem}.")
        super().check()

    def worker(self) -> Worker:
        from blockseg.kernels.edges.affinities import affinity_statistics

        reader, inside, offsets = self.reader(), self.masking(self.mask), self.map.offsets
        n_along_z, aggregation = int(not self.within_slices), self.config.channel_agglomeration
        turned = [offset != backwards(offset) for offset in offsets or ()]
        backward = self._offsets[len(self._faces) :]

        def channels(view: View) -> Iterator[tuple[Offset, bool, np.ndarray]]:
            """Where all offsets point backwards, a pair's value lies in the block, which spares reading the halo."""
            box, padded = view.box if any(turned) else view.block.box, np.empty(view.ranks.shape, np.float32)
            part = box_within(box, view.box)
            mask = None if view.mask is None else view.mask[part]
            for channel, values in reader.channels(box, range(len(turned)), mask):
                padded[part] = values
                yield backward[channel], turned[channel], padded

        def describe(contacts: "Contacts", view: View) -> dict[str, np.ndarray]:
            z_faces = np.add.reduceat(contacts.kinds < n_along_z, contacts.starts[:-1], dtype=np.uint32)
            columns = _faces_of(contacts) | {"z_faces": z_faces}
            if offsets:
                return affinity_statistics(columns, view.ranks, box_within(view.block.box, view.box), channels(view))
            if self._bank:
                outer = view.block.padded(self.halo)
                values = reader.boundaries(outer, aggregation, inside(outer))
                return columns | {"features": self._filter_statistics(contacts, values, box_within(view.box, outer))}
            values = reader.boundaries(view.box, aggregation, view.mask)
            return columns | {"features": contacts.boundary_statistics(values)}

        counts = self.across_gaps() if self.gaps or self.specimen else None
        return _extractor(self, self._faces, self._offsets, describe, self.gaps, counts)

    def _filter_statistics(self, contacts: "Contacts", values: np.ndarray, seen: Box) -> np.ndarray:
        """Return nine columns for the map, nine for each response, and the count."""
        from blockseg.kernels.edges.regions import statistics

        places = np.arange(values.size, dtype=np.int32).reshape(values.shape)[seen].reshape(-1)
        places = places[np.column_stack([contacts.voxels, contacts.voxels + contacts.strides[contacts.kinds]])].ravel()
        features = np.empty((len(contacts.edges), 9 * (1 + len(self._bank)) + 1), np.float32)
        for number, response in enumerate(itertools.chain([values], self._bank.responses(values))):
            # Each response's count is overwritten by the next one's mean.
            features[:, 9 * number : 9 * number + 10] = statistics(response.reshape(-1)[places], 2 * contacts.starts)
        return features

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        z_weight: float = _USUAL_Z_WEIGHT if _finish(self, results) else 1
        if spacing := self.form.voxel_size or self.surveyed.get("pitch"):
            z_weight = math.sqrt(spacing[1] * spacing[2]) / spacing[0]
        found = {"z_weight": z_weight, "inside": self.surveyed.get("inside", 0)}
        self.output.update_attrs({"features": self.describe(self.output)["features"] | found})
        return {"z_weight": z_weight}


def _faces_of(contacts: "Contacts") -> dict[str, np.ndarray]:
    return {"edges": contacts.edges, "faces": np.diff(contacts.starts).astype(np.uint32)}


def _extractor(
    stage: ExtractGraph | ExtractFeatures,
    faces: list[Offset],
    offsets: list[Offset],
    describe: Describer,
    bridges: Bridges = (),
    counts: Masking | None = None,
) -> Worker:
    """Fragments touch across `faces`, and across masked slices with `bridges`, in the mask or where it `counts`.

    A block is padded as far as the `offsets` reach, towards selected blocks.
    """
    from blockseg.kernels.edges import grouping, regions
    from blockseg.kernels.labels.runs import compact

    fragments, grid, selected = stage.fragments.open(), stage.grid, stage.block_ids
    in_mask, ignores_zero = stage.masking(stage.mask), stage.context.load(SubGraphsConfig).ignore_label

    def labels_in(box: Box) -> np.ndarray:
        return read_labels(fragments, box)

    def reach(unit: int, sign: int) -> list[int]:
        neighbours = unit + sign * np.array(grid.strides)
        is_selected = selected[np.minimum(np.searchsorted(selected, neighbours), len(selected) - 1)] == neighbours
        return (np.maximum(0, sign * np.array(offsets)).max(axis=0) * is_selected).tolist()

    def process(unit: int) -> list[Any]:
        block = grid.block(unit)
        box = block.padded(reach(unit, -1), reach(unit, 1))
        core, real = box_within(block.box, box), in_mask(box)
        ids, ranks = compact(bridged(labels_in(box), box, bridges, labels_in))
        if ids[0] == 0 and ignores_zero:
            ids = ids[1:]
            ranks -= 1
        mask = counts(box) if counts else real
        own = ranks if real is None else ranks * real
        ranks = own if mask is real else ranks if mask is None else ranks * mask
        if not len(ids) or (real is not None and not (own[core].any() or ranks[core].any())):
            return []
        corners = np.array([(side.start, side.stop) for side in core]).T.copy()
        moments = regions.moments(own, len(ids), *corners)[1:]
        moments[:, 1:] += moments[:, :1] * [side.start for side in box]
        columns = describe(regions.contacts(ranks, faces, core), View(block, box, ranks, mask))
        is_flat = not any(lower[lower == upper].any() for lower, upper in itertools.pairwise(own))
        columns |= {"edges": columns["edges"] - 1, "moments": moments}
        columns |= {"features": grouping.shortened(columns["features"])} if "features" in columns else {}
        return [is_flat, *stage.output.write(unit, {"ids": ids} | {name: packed(columns[name]) for name in columns})]

    return process


def _finish(stage: ExtractGraph | ExtractFeatures, results: dict[int, Any]) -> bool:
    """Say whether no fragment goes on in the next slice."""
    stage.output.finish({block: result[1:] for block, result in results.items() if result})
    stage.output.update_attrs({"shape": stage.grid.shape, "block_shape": stage.grid.block_shape})
    return all(result[0] for result in results.values() if result)
