"""From two label volumes to the label of each id."""

from collections.abc import Iterator

import luigi

from blockseg.engine.parameters import JsonParameter, KeyParameter, PathParameter
from blockseg.engine.workflow import Step, Workflow
from blockseg.stages.overlaps import BlockOverlaps, MergeOverlaps


class OverlapWorkflow(Workflow):
    """Fills the store `table_path/table_key`, in which `majority_labels` finds the label of any id of the input."""

    parts = (BlockOverlaps, MergeOverlaps)

    input_path = PathParameter()
    input_key = KeyParameter()
    labels_path = PathParameter()
    labels_key = KeyParameter()
    table_path = PathParameter()
    table_key = KeyParameter()
    mask_path = PathParameter(default="")
    mask_key = KeyParameter(default="")
    prefix = KeyParameter(default="")
    max_overlap = luigi.BoolParameter(default=True)
    ignore_label = JsonParameter(default=None)

    def steps(self) -> Iterator[Step]:
        table = self.pair("table") | ({"log_suffix": self.prefix} if self.prefix else {})
        yield BlockOverlaps, table | self.pair("input") | self.pair("labels") | self.pair("mask")
        yield MergeOverlaps, table | self.given("max_overlap", "ignore_label")
