"""From a label volume to a better one."""

from collections.abc import Generator
from numbers import Real
from typing import Any

import luigi

from blockseg.engine.context import Context
from blockseg.engine.stage import Step, Steps
from blockseg.engine.workflow import JsonParameter, KeyParameter, PathParameter, Workflow, dataset_parameters
from blockseg.errors import ConfigError
from blockseg.stages.labels.assignments import IndexAssignments, ReadAssignments, WriteAssigned
from blockseg.stages.labels.centres import BlockCentres, CentresConfig, MergeCentres, WriteCentres
from blockseg.stages.labels.component_blocks import ComponentBlocks, ComponentBlocksConfig
from blockseg.stages.labels.components import (
    Components,
    MergeAssignmentsConfig,
    MergeFaces,
    MergeFacesConfig,
    WriteComponents,
    WriteComponentTable,
    merging,
)
from blockseg.stages.labels.in_place import CopyOriginal
from blockseg.stages.labels.relabel import (
    BackgroundFilterConfig,
    FillingFilterConfig,
    FillSmallObjects,
    FindLabeling,
    FindUniques,
    MergeUniques,
    MergeUniquesConfig,
    SizeFilterConfig,
    WriteLabeling,
    WriteListed,
    WriteUniques,
)
from blockseg.stages.labels.series import JoinTimePoints
from blockseg.stages.labels.thresholding import ThresholdConfig, WriteThresholded, is_fraction
from blockseg.stages.labels.writing import FindLabelingConfig, FindLargest, FindUniquesConfig, WriteConfig
from blockseg.stages.maps import Map
from blockseg.storage import Location
from blockseg.storage.data import Dataset, File, Labels, Rows
from blockseg.storage.tables.block_labels import BlockLabels
from blockseg.storage.tables.id_tables import IdTable
from blockseg.storage.tables.store import Store
from blockseg.workflows.outputs import ids_around

_SAMPLE_SIDE = 64


def scratch_table(workflow: Workflow, context: Context, purpose: Location | str) -> IdTable:
    """Return a table in the run folder. The place that it is for tells it from others there."""
    at_home = context.folder.at_home
    place = at_home(purpose) if isinstance(purpose, Location) else at_home(Location(purpose)).path
    return IdTable(context.folder.scratch_for(workflow.task_family, [place, context.suffix]))


class _Rewriting(Workflow):
    """Writes the input with other ids. If the output is the input, the stages read a copy of it."""

    input_path, input_key = dataset_parameters()
    output_path, output_key = dataset_parameters()

    def rewriting(self, context: Context, table: IdTable, volumes: dict[str, Any]) -> Steps:
        """`volumes` has the `input`, the `output` and what lies `around` the region, for a `Relabelling`."""
        raise NotImplementedError

    def suffix(self) -> str:
        return ""

    def steps(self, context: Context) -> Steps:
        source, output, named = self.location("input"), self.location("output"), context.named(self.suffix())
        output = output if output.path else Location(source.path, output.key or source.key)
        table, labels, around = scratch_table(self, named, output), Labels(source), None
        if in_place := output == source:
            labels = Labels(Location(str(context.folder.scratch / "originals.n5"), table.location.key), scratch=True)
            yield CopyOriginal(context, input=Labels(source, in_place=True), output=labels)
        else:
            around = yield from ids_around(context, output)
        volumes = {"input": labels, "output": Dataset(output, in_place=in_place), "around": around}
        yield from self.rewriting(named, table, volumes)


class RelabelWorkflow(_Rewriting):
    """Makes the ids consecutive from 1 in their order, keeps 0, and writes a table of old and new ids."""

    config_classes = (FindUniquesConfig, FindLabelingConfig, WriteConfig)

    assignment_path, assignment_key = dataset_parameters()
    output_path = PathParameter(default="", description="Empty, with an empty output_key: in place.")
    output_key = KeyParameter(default="")
    prefix = KeyParameter(default="")

    def suffix(self) -> str:
        return self.prefix

    def rewriting(self, context: Context, table: IdTable, volumes: dict[str, Any]) -> Steps:
        yield FindUniques(context, ids=volumes["input"], output=table.tallies)
        yield FindLabeling(context, tallies=table.tallies, output=table)
        yield WriteLabeling(context, table=table, around=volumes["around"], output=Rows(self.location("assignment")))
        yield WriteListed(context, **volumes, table=table)


class SizeFilterWorkflow(_Rewriting):
    """Removes the objects with fewer than `size_threshold` voxels. With a height map, others fill the gaps."""

    config_classes = (*RelabelWorkflow.config_classes, SizeFilterConfig, BackgroundFilterConfig, FillingFilterConfig)

    size_threshold = luigi.IntParameter()
    hmap_path, hmap_key = dataset_parameters(default="")
    relabel = luigi.BoolParameter(default=True)
    preserve_zeros = luigi.BoolParameter(default=True, description="False: with a height map, fill what was 0 too.")

    def rewriting(self, context: Context, table: IdTable, volumes: dict[str, Any]) -> Steps:
        size, shared = self.size_threshold, context.shared
        if not (isinstance(size, Real) and size >= 0 and size % 1 == 0):
            raise ConfigError(f"size_threshold must be a whole number of voxels from 0 up, not {size!r}.")
        yield FindUniques(context, ids=volumes["input"], output=table.tallies)
        yield FindLabeling(context, tallies=table.tallies, output=table, size_threshold=int(size))
        writing = volumes | self.given("relabel") | {"table": table}
        if not (hmap := self.optional("hmap")):
            yield WriteListed(context, **writing, kind=BackgroundFilterConfig)
            return
        channels = shared.model_dump(include={"channel_begin", "channel_end"})
        heights = Map(hmap, shared.axes, invert=bool(shared.invert_inputs), **channels)
        writing |= self.given("preserve_zeros")
        yield FillSmallObjects(context, **writing, kind=FillingFilterConfig, heights=heights)


class Write(_Rewriting):
    """Replaces each id by its new id from a look-up array, a table of pairs or a pickled dict."""

    config_classes = (WriteConfig, FindUniquesConfig, FindLabelingConfig)

    assignment_path = PathParameter()
    assignment_key = KeyParameter(default="")
    identifier = KeyParameter(description="Tells apart several uses in one run folder.")
    offset_path = PathParameter(default="")

    def suffix(self) -> str:
        return self.identifier

    def rewriting(self, context: Context, table: IdTable, volumes: dict[str, Any]) -> Steps:
        source, offsets = self.location("assignment"), File(Location(self.offset_path)) if self.offset_path else None
        is_pickled = not source.key and source.suffix in (".pkl", ".pickle")
        yield ReadAssignments(context, table=File(source) if is_pickled else Rows(source), output=table.tallies)
        yield IndexAssignments(context, tallies=table.tallies, output=table, source=source)
        yield WriteAssigned(context, **volumes, table=table, offsets=offsets, source=source)


class UniqueWorkflow(Workflow):
    """Writes the ids that occur in a label volume, sorted."""

    config_classes = (FindUniquesConfig, MergeUniquesConfig)

    input_path, input_key = dataset_parameters()
    output_path, output_key = dataset_parameters()

    def steps(self, context: Context) -> Steps:
        table = scratch_table(self, context, self.location("output"))
        yield FindUniques(context, ids=Labels(self.location("input")), output=table.tallies)
        yield MergeUniques(context, tallies=table.tallies, output=table)
        yield WriteUniques(context, table=table, output=Rows(self.location("output")))


class RegionCentersWorkflow(Workflow):
    """Writes for each id the z, y and x of the voxel that lies deepest inside its object."""

    config_classes = (CentresConfig,)

    input_path, input_key = dataset_parameters()
    output_path, output_key = dataset_parameters()
    ignore_label = JsonParameter(default=None, description="An id whose row stays 0.")
    resolution = JsonParameter(default=None, description="The voxel size (z, y, x). Automatic: from the metadata.")

    def steps(self, context: Context) -> Steps:
        labels = Labels(self.location("input"), voxel_size=self.resolution or context.shared.voxel_size)
        table = scratch_table(self, context, self.location("output"))
        yield BlockCentres(context, ids=labels, output=table.tallies, ignore_label=self.ignore_label)
        yield MergeCentres(context, tallies=table.tallies, output=table)
        yield WriteCentres(context, table=table, output=Rows(self.location("output")))


class JoinTimePointsWorkflow(Workflow):
    """Writes label volumes of one shape as the time points of one array."""

    config_classes = (WriteConfig,)

    volumes = JsonParameter(description="The path and key of each.")
    output_path, output_key = dataset_parameters()

    def steps(self, context: Context) -> Steps:
        volumes = tuple(Labels(Location(*place)) for place in self.volumes)
        yield JoinTimePoints(context, volumes=volumes, output=Rows(self.location("output")))


class _Thresholded(Workflow):
    input_path, input_key = dataset_parameters()
    output_path, output_key = dataset_parameters()
    threshold = JsonParameter(default=None)
    threshold_mode = JsonParameter(default=None, description="greater (the default), less or equal.")
    mask_path, mask_key = dataset_parameters(default="")
    channel = JsonParameter(default=None, description="A channel, or a list of those to average.")

    def rule(self, context: Context, source: Dataset) -> Generator[Step, None, dict[str, Any]]:
        """Return the arguments of a `Thresholding`, after the stage that it may need."""
        peak = None
        needs_range = is_fraction(self.threshold, self.threshold_mode) and not context.shared.value_range
        if needs_range and _may_be_binary(source):
            peak = scratch_table(self, context, self.location("output")).sibling("largest", Store)
            yield FindLargest(context, input=source, output=peak)
        return self.given("threshold", "threshold_mode", "channel") | {"input": source, "mask": self.mask, "peak": peak}


class ThresholdWorkflow(_Thresholded):
    """Writes a volume of uint8 that is 1 where the input passes the threshold, and else 0."""

    config_classes = (ThresholdConfig, FindUniquesConfig)

    def steps(self, context: Context) -> Steps:
        if self.threshold is None:
            raise ConfigError("Give a threshold, such as threshold=0.5.")
        rule = yield from self.rule(context, context.declared(self.location("input")))
        yield WriteThresholded(context, **rule, output=Dataset(self.location("output")))


class ConnectedComponentsWorkflow(_Thresholded):
    """Labels from 1 the face-connected regions of equal non-zero value, or of the voxels that pass a threshold."""

    config_classes = (ComponentBlocksConfig, MergeFacesConfig, MergeAssignmentsConfig, WriteConfig, FindUniquesConfig)

    assignment_key = KeyParameter(description="In output_path: the component of each block's pieces. Empty: none.")

    def steps(self, context: Context) -> Steps:
        place, output = self.location("input"), self.location("output")
        source = Labels(place) if self.threshold is None else Dataset(place, context.shared.axes)
        table = Components(scratch_table(self, context, output).location)
        pieces, rule = table.sibling("blocks", BlockLabels), (yield from self.rule(context, source))
        yield ComponentBlocks(context, **rule, output=pieces)
        yield MergeFaces(context, pieces=pieces, output=table.contacts)
        yield merging(context, table)
        around = yield from ids_around(context, output)
        if self.assignment_key:
            rows = Rows(Location(output.path, self.assignment_key))
            yield WriteComponentTable(context, components=table, around=around, output=rows)
        segments = Dataset(output)
        yield WriteComponents(context, like=source, pieces=pieces, components=table, around=around, output=segments)


def _may_be_binary(source: Dataset) -> bool:
    """Say whether it takes a pass over all of a volume to know if it holds more than 0 and 1."""
    volume = source.open()
    middle = tuple(slice(max(size - _SAMPLE_SIDE, 0) // 2, (size + _SAMPLE_SIDE) // 2) for size in volume.shape)
    return volume.dtype.kind in "ui" and volume.read_channels(middle).max() <= 1
