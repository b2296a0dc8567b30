"""From a map to fragments."""

from collections.abc import Iterator

import luigi

from blockseg.engine.workflow import Step
from blockseg.stages.method_configs import SliceAgglomerationConfig
from blockseg.stages.refining import Agglomerate, TwoPassWatershed
from blockseg.stages.stitching import ExtractWithinSlices, SliceCosts
from blockseg.stages.watershed import Watershed, WriteFragments
from blockseg.workflows.problem import ProblemWorkflow
from blockseg.workflows.stitching import BlockLabelsWorkflow


class _ProblemWithinSlices(ProblemWorkflow):
    extraction = ExtractWithinSlices


class WatershedWorkflow(BlockLabelsWorkflow):
    """Writes fragments with consecutive ids from 1, and 0 outside the mask."""

    parts = (Watershed, TwoPassWatershed, Agglomerate, SliceAgglomerationConfig, WriteFragments)

    two_pass = luigi.BoolParameter(default=False)
    agglomeration = luigi.BoolParameter(default=False)
    slice_agglomeration = luigi.BoolParameter(default=False)
    max_jobs_slice_agglomeration = luigi.IntParameter(default=8)

    def steps(self) -> Iterator[Step]:
        volumes = self.pair("input") | (self.unstitched("output") if self.slice_agglomeration else self.pair("output"))
        masked, first = volumes | self.pair("mask"), TwoPassWatershed if self.two_pass else Watershed
        yield first, masked
        if self.agglomeration:
            yield Agglomerate, masked | self.given("two_pass")
        yield WriteFragments, volumes | {"step": (Agglomerate if self.agglomeration else first).name}
        if self.slice_agglomeration:
            jobs = {"max_jobs": min(self.max_jobs, self.max_jobs_slice_agglomeration)}
            costs = (SliceCosts, self.given("two_pass"))
            for kind, arguments in self.stitching(SliceAgglomerationConfig.file, costs, _ProblemWithinSlices):
                yield kind, arguments | jobs
