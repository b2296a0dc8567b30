"""From objects that were found tile by tile, or slice by slice, to whole ones."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import TypeAdapter, ValidationError

from blockseg import storage
from blockseg.engine.config.model import Shape
from blockseg.engine.context import Context
from blockseg.engine.stage import Step, Steps
from blockseg.engine.user_function import UserFunction
from blockseg.engine.workflow import JsonParameter, Workflow, dataset_parameters
from blockseg.errors import ConfigError
from blockseg.stages.costs.costs import Costs, CostsConfig
from blockseg.stages.fragments.pieces import CropTiles, NumberPieces
from blockseg.stages.graph.links import LinkConfig, LinkPieces
from blockseg.stages.graph.merging import IndexNodes, MergeFeaturesConfig, MergeGraph, MergeSubGraphsConfig
from blockseg.stages.labels.writing import WriteConfig
from blockseg.stages.predict.instances import FindObjects, InstancesConfig, MeasureObjects
from blockseg.stages.solve.method import MULTICUT
from blockseg.stages.solve.write import AssignmentsConfig
from blockseg.storage import Location
from blockseg.storage.data import Dataset, Labels, Rows
from blockseg.storage.graph.node_index import BlockGraphs
from blockseg.storage.graph.problem import Problem
from blockseg.storage.tables.store import Store
from blockseg.workflows.fragments import block_labels
from blockseg.workflows.hierarchy import SCALES_HELP, Hierarchy
from blockseg.workflows.inference import NetworkParameter
from blockseg.workflows.multicut import written_out
from blockseg.workflows.outputs import earlier_tables

_STITCHING = replace(MULTICUT, name="stitching")
_SLICE = (1, 2**31, 2**31)


class _FromPieces(Workflow):
    """The pieces and their graph are kept in the run folder, as `fragments.n5` and `problem.n5`."""

    _GRAPH = (LinkConfig, MergeSubGraphsConfig, MergeFeaturesConfig, CostsConfig)
    config_classes: ClassVar[Sequence[Any]] = (*_GRAPH, *MULTICUT.configs, AssignmentsConfig, WriteConfig)

    input_path, input_key = dataset_parameters()
    output_path, output_key = dataset_parameters()
    mask_path, mask_key = dataset_parameters(default="")
    n_scales = JsonParameter(default=None, description=SCALES_HELP)

    def pieces(self, context: Context, output: Dataset) -> Generator[Step, None, dict[str, Any]]:
        """Yield the steps that write the pieces, and return what `LinkPieces` is to know of their tiles."""
        raise NotImplementedError

    def steps(self, context: Context) -> Steps:
        folder, output = context.folder.path, self.location("output")
        if not output.key and not storage.holds_one_volume(output):
            raise ConfigError("The output must be a dataset in a container, such as out.n5/segments, or a TIFF file.")
        fragments = Location(f"{folder}/fragments{context.shared.own_suffix}", "fragments")
        problem = Problem(str(folder / "problem.n5"))
        blocks = problem.graph.sibling("blocks", BlockGraphs)
        tiling = yield from self.pieces(context, Dataset(fragments))
        yield LinkPieces(context, fragments=Labels(fragments), output=blocks, **tiling)
        yield IndexNodes(context, blocks=blocks, output=problem.nodes)
        yield MergeGraph(context, blocks=blocks, nodes=problem.nodes, features=problem.features, graph=problem.graph)
        yield Costs(context, features=problem.features, output=problem.costs)
        yield from Hierarchy(context, problem, _STITCHING, self.n_scales).steps()
        table_key = f"{output.key or 'segments'}_assignments"
        yield from written_out(context, problem.solution, fragments, self.mask, output, table_key)

    def retired(self, context: Context) -> Sequence[Rows]:
        return earlier_tables(context, self.location("output"))


class InstanceSegmentationWorkflow(_FromPieces):
    """Runs a function that finds objects on overlapping tiles of an image, and stitches its labels."""

    config_classes = (InstancesConfig, *_FromPieces.config_classes)

    instances = NetworkParameter(description='A function or class from a tile to its labels, or "module:name".')

    def pieces(self, context: Context, output: Dataset) -> Generator[Step, None, dict[str, Any]]:
        if not isinstance(self.instances, UserFunction):
            raise ConfigError(f"instances must be a function, module:name or file.py:name, not {self.instances!r}.")
        image, tiles = context.declared(self.location("input")), block_labels(context, "instances", output.location)
        common: dict[str, Any] = {"image": image, "mask": self.mask, "function": self.instances}
        measured = Location(str(context.folder.path / "surveys"), "objects")
        yield MeasureObjects(context, **common, output=Store(measured))
        yield FindObjects(context, **common, measured=measured, output=tiles)
        yield CropTiles(context, like=image, tiles=tiles, output=output)
        return {"tiles": tiles, "tile_shape": context.shared.block_shape}


class StitchingWorkflow(_FromPieces):
    """Links labels that were made slice by slice, or in tiles that do not overlap, into whole objects."""

    tiles = JsonParameter(default=None, description="The shape of a tile (z, y, x). None: each slice is one.")

    def pieces(self, context: Context, output: Dataset) -> Generator[Step, None, dict[str, Any]]:
        try:
            shape: Shape = TypeAdapter(Shape).validate_python(_SLICE if self.tiles is None else self.tiles, strict=True)
        except ValidationError:
            raise ConfigError(f"tiles must be three voxel counts from 1 (z, y, x), not {self.tiles!r}.") from None
        labels = Labels(self.location("input"), context.shared.axes, context.shared.voxel_size)
        yield NumberPieces(context, labels=labels, mask=self.mask, tile_shape=shape, output=output)
        return {"tile_shape": shape}
