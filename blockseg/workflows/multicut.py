"""From a problem to its solution, and from a map to its segmentation."""

import warnings
from collections.abc import Iterator
from typing import Any

import luigi

from blockseg.engine.parameters import JsonParameter, KeyParameter, PathParameter
from blockseg.engine.workflow import Step, Workflow
from blockseg.errors import BlocksegWarning
from blockseg.stages.lower_bound import LowerBound
from blockseg.stages.write import WriteAssignments, WriteSegmentation
from blockseg.storage.location import FILE_FORMATS
from blockseg.workflows.fragments import WatershedWorkflow
from blockseg.workflows.hierarchy import SCALES_HELP, Hierarchy
from blockseg.workflows.problem import ProblemWorkflow


class MulticutWorkflow(Workflow):
    """Solves the problem in `problem_path`, and writes each node's segment to `assignment_path/assignment_key`."""

    parts = (*Hierarchy(), LowerBound, WriteAssignments)

    problem_path = PathParameter()
    assignment_path = PathParameter()
    assignment_key = KeyParameter()
    n_scales = JsonParameter(default=None, description=SCALES_HELP)

    def steps(self) -> Iterator[Step]:
        problem = self.given("problem_path")
        yield from Hierarchy().steps(problem, self.n_scales)
        yield LowerBound, problem
        yield WriteAssignments, problem | self.pair("assignment")


class SegmentationWorkflow(Workflow):
    """What the workflows from a map to segments share. A subclass says in `solving` how the graph is partitioned."""

    input_path = PathParameter()
    input_key = KeyParameter()
    ws_path = PathParameter()
    ws_key = KeyParameter()
    problem_path = PathParameter()
    node_labels_key = KeyParameter()
    output_path = PathParameter()
    output_key = KeyParameter()
    mask_path = PathParameter(default="")
    mask_key = KeyParameter(default="")
    rf_path = PathParameter(default="")
    node_label_dict = JsonParameter(default={})
    max_jobs_merge = JsonParameter(default=None)
    skip_ws = luigi.BoolParameter(default=False)
    agglomerate_ws = luigi.BoolParameter(default=False)
    two_pass_ws = luigi.BoolParameter(default=False)
    sanity_checks = luigi.BoolParameter(default=False)

    def solving(self, assignment: dict[str, Any]) -> Iterator[Step]:
        raise NotImplementedError

    def steps(self) -> Iterator[Step]:
        source = self.pair("input") | self.pair("mask")
        if not self.skip_ws:
            options = {"two_pass": self.two_pass_ws, "agglomeration": self.agglomerate_ws}
            yield WatershedWorkflow, source | self.pair("ws", to="output") | options
        elif self.two_pass_ws or self.agglomerate_ws:
            message = "With skip_ws the fragments stay as they are, so two_pass_ws and agglomerate_ws have no effect."
            warnings.warn(message, BlocksegWarning, stacklevel=1)
        names = ("problem_path", "rf_path", "node_label_dict", "max_jobs_merge", "sanity_checks")
        yield ProblemWorkflow, source | self.pair("ws") | self.given(*names)
        yield from self.solving({"assignment_path": self.assignment_path(), "assignment_key": self.node_labels_key})
        if self.output_key or self._writes_one_volume():
            volumes = self.pair("ws", to="input") | self.pair("output") | self.pair("mask")
            yield WriteSegmentation, volumes | self.given("problem_path")

    def assignment_path(self) -> str:
        return self.problem_path if self._writes_one_volume() else self.output_path

    def _writes_one_volume(self) -> bool:
        """A TIFF file has no keys, and no room for the table of assignments."""
        return FILE_FORMATS.get(self.location("output").suffix) == "tiff"


class MulticutSegmentationWorkflow(SegmentationWorkflow):
    """Segments a boundary or affinity map: watershed, graph, features, costs, hierarchical multicut, write."""

    parts = (WatershedWorkflow, ProblemWorkflow, MulticutWorkflow, WriteSegmentation)

    max_jobs_multicut = JsonParameter(default=None, description="None: max_jobs.")
    n_scales = JsonParameter(default=None, description=SCALES_HELP)

    def solving(self, assignment: dict[str, Any]) -> Iterator[Step]:
        jobs = {"max_jobs": self.max_jobs_multicut or self.max_jobs}
        yield MulticutWorkflow, assignment | self.given("problem_path", "n_scales") | jobs
