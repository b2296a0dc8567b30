"""From affinities to segments without a seed or a threshold."""

from collections.abc import Iterator
from typing import Any

import luigi

from blockseg.engine.parameters import JsonParameter
from blockseg.engine.workflow import Step
from blockseg.stages.method_configs import StitchingConfig
from blockseg.stages.mutex_watershed import MwsBlocks
from blockseg.stages.stitching import StitchingCosts
from blockseg.stages.watershed import WriteFragments
from blockseg.workflows.problem import EdgeFeaturesWorkflow
from blockseg.workflows.stitching import BlockLabelsWorkflow, overridden


class MwsWorkflow(BlockLabelsWorkflow):
    """The blockwise mutex watershed, stitched by a multicut. Affinities high inside objects need `invert_inputs`."""

    parts = (MwsBlocks, WriteFragments, EdgeFeaturesWorkflow, StitchingConfig)

    offsets = JsonParameter(default=None, description="One (z, y, x) per channel. None: those of global.config.")
    halo = JsonParameter(default=None, description="Voxels of context around each block (z, y, x).")
    stitch_via_mc = luigi.BoolParameter(default=True, description="False: segments end at block faces.")

    def common(self) -> dict[str, Any]:
        common, given = super().common(), self.given("offsets")
        return common if self.offsets is None else common | overridden(common, block_edge_features=given)

    def steps(self) -> Iterator[Step]:
        volumes = self.pair("input") | (self.unstitched("output") if self.stitch_via_mc else self.pair("output"))
        yield MwsBlocks, volumes | self.pair("mask") | self.given("halo")
        yield WriteFragments, volumes | {"step": MwsBlocks.name}
        if self.stitch_via_mc:
            yield from self.stitching(StitchingConfig.file, (StitchingCosts, {}))
