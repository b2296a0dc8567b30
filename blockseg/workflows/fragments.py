"""From a map to labels that are made block by block: the fragments of a watershed, or a mutex watershed's segments."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

import luigi

from blockseg.engine.context import Context
from blockseg.engine.stage import Step, Steps
from blockseg.engine.workflow import JsonParameter, Workflow, dataset_parameters
from blockseg.errors import ConfigError
from blockseg.stages.fragments.agglomerate import Agglomerate, AgglomerateConfig
from blockseg.stages.fragments.survey import SurveyConfig
from blockseg.stages.fragments.watershed import (
    TwoPassConfig,
    Watershed,
    WatershedConfig,
    WriteFragments,
)
from blockseg.stages.maps import Map
from blockseg.stages.methods.mutex_watershed import MwsBlocks, MwsConfig
from blockseg.stages.methods.stitching import (
    SliceAgglomerationConfig,
    StitchingConfig,
    StitchingCosts,
    stitching_method,
)
from blockseg.stages.review.edits import Edits
from blockseg.stages.solve.method import SolverConfig
from blockseg.stages.solve.write import WriteSegmentation
from blockseg.storage import Location
from blockseg.storage.data import Dataset, Labels, Overlay, Rows
from blockseg.storage.graph.problem import Problem
from blockseg.storage.tables.block_labels import BlockLabels
from blockseg.workflows.hierarchy import Hierarchy
from blockseg.workflows.maps import check_same_polarity, inverts, read_map, surveyed
from blockseg.workflows.outputs import earlier_tables, ids_around
from blockseg.workflows.problem import EdgeFeaturesWorkflow, features


def block_labels(context: Context, step: str, output: Location) -> BlockLabels:
    """Return the scratch in which this step leaves the block-local labels that become `output`."""
    return BlockLabels(context.folder.scratch_for(step, context.folder.at_home(output)), scratch=True)


def written(context: Context, blocks: BlockLabels, like: Location, output: Location, role: str = "fragments") -> Steps:
    around = yield from ids_around(context, output)
    volumes: dict[str, Any] = {"like": context.declared(like), "output": Dataset(output)}
    yield WriteFragments(context, **volumes, blocks=blocks, around=around, role=role)


def watershed(
    context: Context,
    source: Location,
    mask: Overlay | None,
    output: Location,
    two_pass: bool = False,
    agglomerate: bool = False,
    image: Location | None = None,
) -> Generator[Step, None, Map]:
    """Return the map as later stages are to read it."""
    kind = TwoPassConfig if two_pass else WatershedConfig
    own = yield from surveyed(
        context, read_map(context, source, kind), mask, output, kind, image, finds_background=True
    )
    volumes: dict[str, Any] = {"map": own, "mask": mask}
    blocks = block_labels(context, kind.file, output)
    yield Watershed(context, **volumes, output=blocks, kind=kind)
    if agglomerate:
        check_same_polarity(context, kind, AgglomerateConfig, context.load(AgglomerateConfig).invert_inputs)
        earlier, blocks = blocks, block_labels(context, AgglomerateConfig.file, output)
        yield Agglomerate(context, **volumes, blocks=earlier, output=blocks, watershed=kind)
    yield from written(context, blocks, source, output)
    return replace(read_map(context, source), survey=own.survey)


class _BlockwiseWorkflow(Workflow):
    input_path, input_key = dataset_parameters()
    output_path, output_key = dataset_parameters()
    mask_path, mask_key = dataset_parameters(default="")
    foreground_path, foreground_key = dataset_parameters(default="")

    def unstitched(self, context: Context) -> Location:
        """Return where in scratch the labels wait to be stitched."""
        place = context.folder.scratch_for("stitching", context.folder.at_home(self.location("output")))
        return Location(f"{place}{context.shared.own_suffix}", "labels")

    def stitching(self, context: Context, kind: type[SolverConfig], source: Map, role: str) -> Steps:
        labels, output, in_slices = self.unstitched(context), self.location("output"), role == "fragments"
        problem = Problem(labels.path, kind.file)
        plain = context.overridden(
            block_edge_features={"filters": None, "sigmas": None}, initial_sub_graphs={"ignore_label": True}
        )
        yield from features(plain, source, self.mask, labels, problem, within_slices=in_slices)
        stores: dict[str, Any] = {"graph": problem.graph, "features": problem.features, "output": problem.costs}
        yield StitchingCosts(context, **stores, kind=kind, invert=source.invert)
        yield from Hierarchy(context, problem, stitching_method(kind), is_result=not in_slices).steps()
        volumes: dict[str, Any] = {"input": Labels(labels), "output": Dataset(output)}
        around = yield from ids_around(context, output)
        edits = None if in_slices else Edits.of(context, output, problem.solution, Labels(labels))
        yield WriteSegmentation(context, **volumes, solution=problem.solution, around=around, edits=edits, role=role)


class WatershedWorkflow(_BlockwiseWorkflow):
    """Writes fragments with consecutive ids from 1, and 0 outside the mask."""

    _OWN = (WatershedConfig, TwoPassConfig, AgglomerateConfig, SliceAgglomerationConfig)
    config_classes = (*_OWN, SurveyConfig, *WriteFragments.config_classes)

    two_pass = luigi.BoolParameter(default=False)
    agglomeration = luigi.BoolParameter(default=False)
    slice_agglomeration = luigi.BoolParameter(default=False)
    max_jobs_slice_agglomeration = luigi.IntParameter(default=8)

    def steps(self, context: Context) -> Steps:
        source, kind = self.location("input"), TwoPassConfig if self.two_pass else WatershedConfig
        output = self.unstitched(context) if self.slice_agglomeration else self.location("output")
        config, options = context.load(kind), (self.two_pass, self.agglomeration, self.optional("foreground"))
        if self.slice_agglomeration and config.apply_ws_2d is None and config.apply_dt_2d is not False:
            context = context.overridden(**{kind.file: {"apply_ws_2d": True}}) if context.is_automatic else context
        read = yield from watershed(context, source, self.mask, output, *options)
        if not self.slice_agglomeration:
            return
        if not Watershed(context, map=read, output=block_labels(context, "", output), kind=kind).recipe["apply_ws_2d"]:
            raise ConfigError(
                "slice_agglomeration needs fragments that lie within slices. "
                f'Set "apply_ws_2d": true in {context.place(kind)}.'
            )
        later = context.load(SliceAgglomerationConfig)
        check_same_polarity(context, kind, type(later), later.invert_inputs)
        fewer = context.with_jobs(min(self.max_jobs, self.max_jobs_slice_agglomeration))
        yield from self.stitching(
            fewer, SliceAgglomerationConfig, replace(read, invert=inverts(context, kind)), "fragments"
        )


class MwsWorkflow(_BlockwiseWorkflow):
    """The blockwise mutex watershed, stitched by a multicut. Affinities high inside objects need `invert_inputs`."""

    config_classes = (MwsConfig, *WriteFragments.config_classes, *EdgeFeaturesWorkflow.config_classes, StitchingConfig)

    offsets = JsonParameter(default=None, description="One (z, y, x) per channel. None: those of global.config.")
    halo = JsonParameter(default=None, description="Voxels of context around each block (z, y, x).")
    stitch_via_mc = luigi.BoolParameter(default=True, description="False: segments end at block faces.")

    def steps(self, context: Context) -> Steps:
        context = context if self.offsets is None else context.overridden(block_edge_features=self.given("offsets"))
        source, image = read_map(context, self.location("input")), self.optional("foreground")
        if source.offsets and not source.names_channels:  # else the next stage's check has the better advice
            source = yield from surveyed(
                context, source, self.mask, self.location("output"), image=image, finds_background=True
            )
        output = self.unstitched(context) if self.stitch_via_mc else self.location("output")
        blocks = block_labels(context, MwsConfig.file, output)
        yield MwsBlocks(context, map=source, mask=self.mask, output=blocks, given_halo=self.halo)
        yield from written(context, blocks, source.location, output, "fragments" if self.stitch_via_mc else "segments")
        if self.stitch_via_mc:
            yield from self.stitching(context, StitchingConfig, source, "segments")

    def retired(self, context: Context) -> Sequence[Rows]:
        return earlier_tables(context, self.location("output"))
