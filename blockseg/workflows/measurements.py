"""From label volumes to numbers."""

from collections.abc import Iterator

import luigi

from blockseg.engine.parameters import JsonParameter, KeyParameter, PathParameter
from blockseg.engine.workflow import Step, Workflow
from blockseg.stages.evaluation import CompareBlocks, Measures
from blockseg.stages.morphology import BlockMorphology, MergeMorphology, WriteMorphology, WriteMorphologyCsv
from blockseg.stages.overlaps import WriteNodeLabels, WriteOverlaps
from blockseg.workflows.labels import scratch_table
from blockseg.workflows.overlaps import OverlapWorkflow


class NodeLabelWorkflow(Workflow):
    """Gives each id of `ws_path/ws_key` the label of the input that covers most of it, or lists all overlaps."""

    parts = (OverlapWorkflow, WriteNodeLabels, WriteOverlaps)

    ws_path = PathParameter()
    ws_key = KeyParameter()
    input_path = PathParameter()
    input_key = KeyParameter()
    output_path = PathParameter()
    output_key = KeyParameter()
    prefix = KeyParameter(default="")
    max_overlap = luigi.BoolParameter(default=True)
    ignore_label = JsonParameter(default=None, description="A label that wins only where an id overlaps no other.")
    serialize_counts = luigi.BoolParameter(default=False, description="Add a column with the size of the overlap.")

    def steps(self) -> Iterator[Step]:
        table = scratch_table(self, self.location("output"), self.prefix)
        volumes = self.pair("ws", to="input") | self.pair("input", to="labels")
        yield OverlapWorkflow, table | volumes | self.given("max_overlap", "ignore_label")
        if self.max_overlap:
            yield WriteNodeLabels, table | self.pair("output") | self.given("serialize_counts", "ignore_label")
        else:
            yield WriteOverlaps, table | self.pair("output")


class MorphologyWorkflow(Workflow):
    """Writes for each id a row of id, voxel count, centroid, and the first and last voxel of its bounding box."""

    parts = (BlockMorphology, MergeMorphology, WriteMorphology, WriteMorphologyCsv)

    input_path = PathParameter()
    input_key = KeyParameter()
    output_path = PathParameter()
    output_key = KeyParameter(description="Empty, with a csv_path: write only that.")
    max_jobs_merge = JsonParameter(default=None)
    prefix = KeyParameter(default="")
    csv_path = PathParameter(default="", description="Also write the objects to this file, in physical units.")

    def steps(self) -> Iterator[Step]:
        table = scratch_table(self, self.location("input"), self.prefix)
        yield BlockMorphology, table | self.pair("input")
        yield MergeMorphology, table | {"max_jobs": self.max_jobs_merge or self.max_jobs}
        if self.csv_path:
            yield WriteMorphologyCsv, table | self.pair("input") | self.given("csv_path")
        if self.output_key or not self.csv_path:
            yield WriteMorphology, table | self.pair("output")


class EvaluationWorkflow(Workflow):
    """Writes the variation of information, Rand scores and the worst objects to the JSON file `output_path`."""

    parts = (CompareBlocks, Measures)

    seg_path = PathParameter()
    seg_key = KeyParameter()
    gt_path = PathParameter()
    gt_key = KeyParameter()
    output_path = PathParameter()
    ignore_label = luigi.BoolParameter(default=True, description="Leave out the voxels whose true label is 0.")

    def steps(self) -> Iterator[Step]:
        table = scratch_table(self, self.output_path)
        volumes = self.pair("seg", to="input") | self.pair("gt", to="labels")
        yield CompareBlocks, table | volumes | self.given("ignore_label")
        yield Measures, table | self.given("output_path")
