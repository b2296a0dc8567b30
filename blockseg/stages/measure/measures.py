"""What `blockseg measure` adds to the morphology: surfaces, inner points, intensities and contacts."""

from collections.abc import Callable, Sequence

import numpy as np

from blockseg.engine.stage import Settings, reads
from blockseg.kernels.measure import shapes
from blockseg.kernels.measure.tallies import first_rows, join, measure
from blockseg.stages.measure.frame import Frame
from blockseg.stages.measure.morphology import BlockMorphology, MergeMorphology, joined_morphology, sizes_of
from blockseg.stages.measure.rows import CsvWriter, Reader
from blockseg.storage import Volume
from blockseg.storage.blocks import Block
from blockseg.storage.data import Dataset
from blockseg.storage.tables.id_tables import SENDERS, Columns
from blockseg.storage.volumes.labels import read_labels


def read_padded(volume: Volume, block: Block, before: int, after: Sequence[int]) -> np.ndarray:
    """Return a block's labels with a halo, which is 0 outside the volume."""
    box = block.padded([before] * 3, after)
    sides = zip(block.box, box, after, strict=True)
    missing = [(before - own.start + read.start, extra - read.stop + own.stop) for own, read, extra in sides]
    return np.pad(read_labels(volume, box), missing)


class BlockMeasures(BlockMorphology):
    image: Dataset | None = reads()
    voxel_size: Sequence[float]

    name, halo, bytes_per_voxel = "block_measures", (1, 1, 1), 48

    def tallier(self) -> Callable[[Block], Columns]:
        source, image = self.ids.open(), self.image and self.image.open()

        def tally(block: Block) -> Columns:
            padded = read_padded(source, block, 1, self.halo)
            labels = np.ascontiguousarray(padded[1:-1, 1:-1, 1:-1])
            rows = measure(labels, block.begin)
            rows["areas"] = shapes.surface_areas(padded, rows["ids"], self.voxel_size)
            del padded
            points, rows["depths"] = shapes.deepest(labels, self.voxel_size)
            rows["points"] = points + block.begin
            if image:
                channels = image.each_channel(block.box, range(image.n_channels))
                rows |= shapes.intensities(labels, (values for _, values in channels))
            return rows

        return tally


class MergeMeasures(MergeMorphology):
    name = "merge_measures"

    def rows_of(self, number: int) -> Columns:
        names = [name for name in self.tallies[self.tallies["index"]["units"][0]] if name != SENDERS]
        parts = self.tallies.gather(number, names)
        order = np.lexsort((-parts.pop("depths"), parts["ids"]))
        points = parts.pop("points")[order[first_rows(parts["ids"][order])]]
        with np.errstate(invalid="ignore"):  # an image may hold NaN
            rows = joined_morphology(parts, darkest=np.minimum, brightest=np.maximum) | {"points": points}
            if "totals" in parts:
                sizes, rows["means"] = parts["sizes"][:, None], rows.pop("totals") / rows["sizes"][:, None]
                shifts = parts["totals"] / sizes - rows["means"][np.searchsorted(rows["ids"], parts["ids"])]
                rows["squares"] += join({"ids": parts["ids"], "between": sizes * shifts**2}, "ids")["between"]
        return rows


class WriteMeasures(CsvWriter):
    like: Dataset
    frame: Frame

    name, config_classes = "write_measures", MergeMorphology.config_classes

    def settings(self) -> Settings:
        return {"output": {"shape": self.context.form(self.like).shape}}

    def columns(self, read: Reader) -> Columns:
        shape, lows, highs = np.array(self.context.form(self.like).shape), read("lows"), read("highs")
        columns = sizes_of(read, self.frame) | {self.frame.named("surface_area", 2): read("areas")}
        columns |= self.frame.columns({"centre": read("centres"), "inside": read("points"), "min": lows, "max": highs})
        columns["touches_edge"] = ((lows == 0) | (highs == shape - 1))[:, shape > 1].any(axis=1)
        if "means" in self.table[0]:
            spread = np.sqrt(read("squares") / read("sizes")[:, None])
            found = {"mean": read("means"), "std": spread, "min": read("darkest"), "max": read("brightest")}
            for channel in range(count := spread.shape[1]):
                suffix = f"_c{channel}" * (count > 1)
                columns |= {f"intensity_{name}{suffix}": values[:, channel] for name, values in found.items()}
        return columns


class BlockContacts(BlockMorphology):
    voxel_size: Sequence[float]

    name, halo = "block_contacts", (1, 1, 1)

    def tallier(self) -> Callable[[Block], Columns]:
        source = self.ids.open()
        return lambda block: shapes.contacts(read_padded(source, block, 1, self.halo), self.voxel_size)


class MergeContacts(MergeMorphology):
    name = "merge_contacts"

    def rows_of(self, number: int) -> Columns:
        return join(self.tallies.gather(number, ("ids", "labels", "faces", "areas")), "ids", "labels")


class WriteContacts(CsvWriter):
    frame: Frame

    name, config_classes = "write_contacts", MergeMorphology.config_classes

    def columns(self, read: Reader) -> Columns:
        pairs = {"id_a": read("ids"), "id_b": read("labels"), "voxel_faces": read("faces")}
        return pairs | {self.frame.named("area", 2): read("areas")}
