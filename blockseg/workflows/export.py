"""From a label volume to meshes, skeletons, and the formats of neuroglancer, BigDataViewer and Paintera."""

import itertools
import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import luigi
import numpy as np

from blockseg import storage
from blockseg.engine.block_stage import bad_setting, has_region
from blockseg.engine.context import Context
from blockseg.engine.data.marks import token_of
from blockseg.engine.stage import Step, Steps
from blockseg.engine.workflow import (
    CountParameter,
    JsonParameter,
    KeyParameter,
    PathParameter,
    Workflow,
    dataset_parameters,
)
from blockseg.errors import ConfigError, DataError, warn
from blockseg.kernels.measure.downscale import pyramid_factors
from blockseg.stages.convert import bdv
from blockseg.stages.convert.copy import Convert, ConvertConfig
from blockseg.stages.convert.downscale import DownscaleConfig
from blockseg.stages.export import paintera, precomputed
from blockseg.stages.export.meshes import MESH_FORMATS, CutMeshes, MeshConfig, WriteMeshFiles, cell_of
from blockseg.stages.export.mobie import WriteMobieTable
from blockseg.stages.export.pieces import CutPieces, ExportConfig, IndexConfig, IndexPieces
from blockseg.stages.export.skeletons import CutSkeletons, SkeletonConfig, WriteSkeletonChunks, WriteSwc
from blockseg.stages.labels.assignments import IndexAssignments, ReadAssignments
from blockseg.stages.measure.frame import Frame
from blockseg.storage import Form, Location
from blockseg.storage.blocks import Grid
from blockseg.storage.data import Dataset, File, Group, Labels, Rows
from blockseg.storage.folder import Folder
from blockseg.storage.tables.id_tables import IdTable
from blockseg.storage.volumes.labels import require_same_place
from blockseg.storage.volumes.pyramids import factors_between, level_at
from blockseg.workflows.conversion import bdv_pyramid, downscaling, levels_from, pyramid
from blockseg.workflows.measurements import declared_labels, in_cubic_blocks, measurements
from blockseg.workflows.problem import overlaps

_CHOICE = ("ids", "min_size")
OPTIONS = {  # what each format takes
    "neuroglancer": (*_CHOICE, "image_path", "skeletons"),
    **dict.fromkeys([*MESH_FORMATS, "swc"], _CHOICE),
    "paintera": ("fragments_path",),
    "bdv": (),
}


class _Export:
    """The parts that exports are put together from."""

    def __init__(self, context: Context, labels: Labels, frame: Frame, output: Location) -> None:
        if has_region(context):
            problem = "An export covers the whole volume, so it takes no region or list of blocks"
            raise bad_setting(context, problem, "roi_begin")
        self.labels, self.frame, self.output, self.form = labels, frame, output, context.form(labels)
        self.context = in_cubic_blocks(context, self.form, frame)

    @property
    def factors(self) -> list[list[int]]:
        return pyramid_factors(self.form.shape, self.frame.voxel_size)

    def scratch(self, name: str) -> Location:
        return self.context.folder.scratch_for(name, self.context.folder.at_home(self.output))

    def merging(self, method: str) -> Context:
        return self.context.overridden(downscaling={"method": method, "library_kwargs": None})

    def pieces(
        self, kind: type[CutPieces], name: str, shape: Sequence[int] = (), **fields: Any
    ) -> Generator[Step, None, dict[str, Any]]:
        """Cut and index, and return the fields of the stage that joins them."""
        context, index = self.context.named(name), IdTable(self.scratch(name))
        bits = (len(Grid(shape or self.form.shape, context.shared.block_shape)) // 4).bit_length()
        yield kind(self.context, **dict[str, Any](ids=self.labels) | fields, shard_bits=bits, output=index.tallies)
        yield IndexPieces(context, tallies=index.tallies, output=index, chosen=fields.get("chosen", ()))
        return {"index": index, "shard_bits": bits}

    def meshes(self, chosen: Sequence[int], *, is_simplified: bool) -> Generator[Step, None, dict[str, Any]]:
        joining = yield from self.pieces(CutMeshes, "meshes", chosen=chosen, is_simplified=is_simplified)
        return joining | {"cell": cell_of(self.context.shared.block_shape)}

    def skeletons(self, chosen: Sequence[int] = ()) -> Generator[Step, None, dict[str, Any]]:
        tracing = self.context.load(SkeletonConfig).tracing(self.frame)
        joining = yield from self.pieces(CutSkeletons, "skeletons", chosen=chosen, tracing=tracing)
        return joining | {"tracing": tracing}

    def files(self, suffix: str, chosen: Sequence[int], min_size: int) -> Steps:
        output = {"output": Folder.at(self.output, suffix), "frame": self.frame.to("um"), "suffix": suffix}
        fields: dict[str, Any] = output | {"chosen": chosen, "min_size": min_size}
        if suffix == "swc":
            yield WriteSwc(self.context, **(yield from self.skeletons(chosen)), **fields)
        else:
            yield WriteMeshFiles(self.context, **(yield from self.meshes(chosen, is_simplified=True)), **fields)

    def neuroglancer(self, chosen: Sequence[int], min_size: int, image: Dataset | None, *, skeletons: bool) -> Steps:
        def to(name: str) -> dict[str, Any]:
            return {
                "output": Folder.at(self.output.child(name), "files"),
                "frame": self.frame.to("nm"),
                "min_size": min_size,
            }

        links = {"mesh": "mesh", "segment_properties": "properties"} | ({"skeletons": "skeletons"} if skeletons else {})
        if image:
            require_same_place(image, self.context.form(image), self.labels, self.form)
        meshes = yield from self.meshes(chosen, is_simplified=False)
        yield precomputed.WriteMeshShards(self.context, **meshes, **to("mesh"))
        yield precomputed.WriteProperties(self.context, index=meshes["index"], **to("properties"))
        if skeletons:
            joining = yield from self.skeletons(chosen)
            yield precomputed.WriteSkeletonShards(self.context, **joining, **to("skeletons"))
        if image:
            yield from self._precomputed(self.merging("mean").named("image"), image, self.output.child("image"), {})
        yield from self._precomputed(self.merging("majority"), self.labels, self.output, links)

    def _precomputed(self, context: Context, finest: Dataset, place: Location, links: dict[str, str]) -> Steps:
        name, container = self.scratch(f"levels{context.suffix}"), f"levels{context.shared.own_suffix}"
        coarser = (Location(f"{name.path}/{container}", f"{name.key}/s{n + 1}") for n in range(len(self.factors)))
        levels, frame = [finest, *map(type(finest), coarser)], self.frame.to("nm")
        scales = yield from downscaling(context, levels, self.factors)
        writers = tuple(
            precomputed.WriteVolumeShards(
                context, level=level, frame=frame, scale=scale, output=Folder.at(level_at(place, n), "files")
            )
            for n, (level, scale) in enumerate(zip(levels, scales, strict=True))
        )
        yield from writers
        yield precomputed.WriteInfo(context, levels=writers, links=links, output=Folder.at(place, "files"))

    def bdv(self) -> Steps:
        is_narrow = bdv.is_hdf5(self.output)  # BigDataViewer reads 16 bits from HDF5
        dtype = "int16" if is_narrow else _unsigned(self.form)
        if self.output.key:
            raise ConfigError(f"BigDataViewer's layout fills a container, so give {self.output.path} without a key.")
        if is_narrow and (largest := self.labels.attrs.get("maxId", 0)) >= 2**15:
            raise DataError(f"{self.labels} has ids up to {largest}, but in HDF5 they end at 32767. Export to .n5.")
        context, table = self.merging("majority"), IdTable(self.scratch("table"))
        yield from bdv_pyramid(context, self.labels, self.output.path, self.factors, self.frame, output_dtype=dtype)
        yield from measurements(context, self.labels, self.frame, table)
        output = File(Location(str(Path(self.output.path).with_suffix(".tsv"))))
        yield WriteMobieTable(context, table=table, frame=self.frame, output=output)

    def paintera(self, factors: Sequence[Any], assignments: IdTable | None, source: str = "") -> Steps:
        context, group, frame = self.merging("majority"), self.output, self.frame
        if "z" not in self.form.axes:
            raise DataError(f"{self.labels} is a 2-D image, but Paintera needs a volume.")
        if storage.exists(level_at(group, 0)):
            raise DataError(f"{group} is a pyramid already. Choose another key.")
        yield Convert(
            context, input=self.labels, output=Dataset(level_at(group.child("data"), 0)), output_dtype="uint64"
        )
        metadata = {"resolution": frame.voxel_size, "offsets": frame.origin, "unit": frame.unit}
        yield from pyramid(context, group.child("data"), factors, metadata=metadata)
        indices = []
        for number, scale in enumerate(np.cumprod([[1, 1, 1], *factors], axis=0).tolist()):
            level, unique, lookup = (level_at(group.child(name), number) for name in paintera.PYRAMIDS)
            fields = {"ids": Labels(level), "unique": Folder.at(unique, "files"), "scale": scale, "level": number}
            joining = yield from self.pieces(
                paintera.ListChunks, f"s{number}", self.form.coarser(scale).shape, **fields
            )
            output = Folder.at(lookup, "files")
            yield paintera.WriteBlockLookup(context.named(f"s{number}"), **joining, level=Labels(level), output=output)
            indices.append(joining["index"])
        if assignments:
            table = Rows(group.child(paintera.ASSIGNMENT))
            yield paintera.WriteAssignment(context, fragments=indices[0], table=assignments, output=table)
        yield paintera.DescribePaintera(
            context, fragments=indices[0], assignments=assignments, output=Group(group), source=source
        )


def _unsigned(form: Form) -> str:
    return f"uint{8 * form.dtype.itemsize}" if form.dtype.kind in "bui" else "uint64"


def _require_n5_group(output: Location) -> None:
    if storage.pyramid_format(output) != "paintera" or not output.key:
        raise ConfigError(f"{output} must be a key in an N5 container, such as out.n5/cells.")


def _retired_by_paintera(group: Location, n_levels: int, *, has_assignment: bool) -> list[Rows]:
    table = Rows(group.child(paintera.ASSIGNMENT))
    return [*levels_from(group.child("data"), n_levels), *[table] * (not has_assignment)]


class ExportWorkflow(Workflow):
    """Writes a label volume as meshes or skeletons, or for neuroglancer, BigDataViewer or Paintera."""

    config_classes = (MeshConfig, SkeletonConfig, IndexConfig, ExportConfig, ConvertConfig, DownscaleConfig)

    input_path, input_key = dataset_parameters()
    output_path, output_key = PathParameter(), KeyParameter(default="")
    format = luigi.Parameter()
    ids = JsonParameter(default=(), description="The segments that get a mesh or skeleton. Empty: all.")
    min_size = CountParameter(default=0, description="The fewest voxels with which a segment gets one.")
    skeletons = luigi.BoolParameter(default=False)
    image_path, image_key = dataset_parameters(default="")
    fragments_path, fragments_key = dataset_parameters(default="")
    unit = luigi.Parameter(default="", description="That of the voxel size, if the metadata lacks it.")

    def _export(self, context: Context) -> _Export:
        labels = declared_labels(context, self.location("input"))
        frame, fragments = Frame.of(context.form(labels), self.unit), self.optional("fragments")
        return _Export(context, replace(labels, location=fragments or labels.location), frame, self.location("output"))

    def steps(self, context: Context) -> Steps:
        self._check_options()
        export, chosen = self._export(context), sorted(set(self.ids or ()))
        if self.format == "neuroglancer":
            image = Dataset(location) if (location := self.optional("image")) else None
            yield from export.neuroglancer(chosen, self.min_size, image, skeletons=self.skeletons)
        elif self.format == "bdv":
            yield from export.bdv()
        elif self.format == "paintera":
            _require_n5_group(export.output)
            table = IdTable(export.scratch("assignments")) if self.fragments_path else None
            if table:
                yield from overlaps(export.context, self.location("fragments"), self.location("input"), table)
            yield from export.paintera(export.factors, table, token_of(Labels(self.location("input"))) if table else "")
        else:
            yield from export.files(self.format, chosen, self.min_size)

    def retired(self, context: Context) -> Sequence[Rows]:
        if self.format != "paintera":
            return ()
        self._check_options()
        n_levels = len(self._export(context).factors) + 1
        return _retired_by_paintera(self.location("output"), n_levels, has_assignment=bool(self.fragments_path))

    def _check_options(self) -> None:
        if self.format not in OPTIONS:
            raise ConfigError(f"There is no format {self.format!r}. Choose one of: {', '.join(OPTIONS)}.")
        for name in dict.fromkeys(itertools.chain(*OPTIONS.values())):
            if getattr(self, name) and name not in OPTIONS[self.format]:
                takers = ", ".join(each for each in OPTIONS if name in OPTIONS[each])
                raise ConfigError(
                    f"The format {self.format} takes no {name.removesuffix('_path')}. These do: {takers}."
                )
        ids = self.ids or ()
        if not isinstance(ids, tuple) or not all(type(each) is int and 0 < each < 2**64 for each in ids):
            raise ConfigError(f"ids must be a list of whole numbers from 1 up, not {self.ids!r}.")
        _check_size("min_size", self.min_size)


def _check_size(name: str, value: Any) -> None:
    if not isinstance(value, Integral) or int(value) < 0:
        raise ConfigError(f"{name} must be a number of voxels, not {value!r}.")


def _triple(name: str, value: Any, lowest: float) -> tuple[float, float, float]:
    try:
        z, y, x = map(float, value)
    except (TypeError, ValueError):
        z = y = x = math.nan
    if not all(lowest < each < math.inf for each in (z, y, x)):
        raise ConfigError(f"{name} must be three {'positive ' * (lowest == 0)}numbers (z, y, x), not {value!r}.")
    return z, y, x


class SkeletonWorkflow(Workflow):
    """Writes each segment's skeleton, in voxels, to the chunk of its id in an N5 dataset, as cluster_tools does."""

    config_classes = (SkeletonConfig, IndexConfig, ExportConfig)

    input_path, input_key = dataset_parameters()
    output_path, output_key = dataset_parameters()
    resolution = JsonParameter(default=None, description="The voxel size (z, y, x). Automatic: from the metadata.")
    size_threshold = JsonParameter(default=None, description="The fewest voxels with which a segment gets a skeleton.")
    method = luigi.Parameter(default="teasar")
    max_id = JsonParameter(default=None, description="Not needed: the ids are found in the volume.")

    def steps(self, context: Context) -> Steps:
        if self.method not in ("teasar", "thinning"):
            raise ConfigError(f"There is no method {self.method!r}. Leave it out: skeletons are traced with 'teasar'.")
        if self.method == "thinning":
            warn("method='thinning' has no effect: skeletons are traced with 'teasar'.")
        _check_size("size_threshold", min_size := self.size_threshold or 0)
        _require_n5_group(output := self.location("output"))
        labels = declared_labels(context, self.location("input"))
        labels = replace(labels, voxel_size=_triple("resolution", self.resolution, 0)) if self.resolution else labels
        export = _Export(context, labels, Frame.of(context.form(labels)), output)
        joining = yield from export.skeletons()
        yield WriteSkeletonChunks(export.context, **joining, min_size=min_size, output=Folder.at(output, "files"))


class PainteraConversionWorkflow(Workflow):
    """cluster_tools' conversion: makes `label_out_key` a Paintera dataset with the levels of the pyramid `raw_key`."""

    config_classes = (ConvertConfig, DownscaleConfig, IndexConfig, ExportConfig)

    path = PathParameter()
    raw_key, label_in_key, label_out_key = KeyParameter(), KeyParameter(), KeyParameter()
    label_scale = CountParameter(description="The level of the raw data that the labels are as fine as.")
    assignment_path, assignment_key = dataset_parameters(default="")
    offset = JsonParameter(default=None, description="z, y, x. Automatic: that of the raw data.")
    resolution = JsonParameter(default=None, description="Of the raw data's s0 (z, y, x). Automatic: its own.")
    use_label_multiset = luigi.BoolParameter(default=False, description="Not needed: Paintera opens plain labels.")
    copy_labels = luigi.BoolParameter(default=False, description="Not needed: the labels are never linked.")
    restrict_sets = JsonParameter(default=(), description="Not needed: it concerns label multisets.")
    restrict_scales = JsonParameter(default=None, description="The most levels to make after the first.")

    def _raw_levels(self) -> list[Form]:
        places = (level_at(Location(self.path, self.raw_key), number) for number in itertools.count())
        levels = [storage.open_volume(place).form for place in itertools.takewhile(storage.exists, places)]
        if self.label_scale not in range(len(levels)):
            raise DataError(
                f"{self.path}/{self.raw_key} has no level s{self.label_scale}. Check raw_key and label_scale."
            )
        _check_size("restrict_scales", self.restrict_scales or 0)
        return levels if self.restrict_scales is None else levels[: self.label_scale + 1 + self.restrict_scales]

    def steps(self, context: Context) -> Steps:
        _require_n5_group(output := Location(self.path, self.label_out_key))
        if self.use_label_multiset:
            warn("use_label_multiset has no effect: the labels are written as plain integers, which Paintera opens.")
        raw, labels = self._raw_levels(), Labels(Location(self.path, self.label_in_key))
        factors, geometry = factors_between(raw), raw[0].geometry
        if (shape := context.form(labels).shape) != (level := raw[self.label_scale].shape):
            raise DataError(f"{labels} has shape {shape}, but that level of the raw data {level}. Check label_scale.")
        if self.resolution:
            geometry = geometry.resized(_triple("resolution", self.resolution, 0))
        geometry = geometry.coarser(np.prod([[1, 1, 1], *factors[: self.label_scale]], axis=0).tolist())
        origin = _triple("offset", self.offset, -math.inf) if self.offset else geometry.origin
        export = _Export(context, labels, Frame(geometry.steps, origin, geometry.unit), output)
        table = IdTable(export.scratch("assignments")) if self.assignment_key else None
        if table:
            source = Location(self.assignment_path or self.path, self.assignment_key)
            yield ReadAssignments(context, table=Rows(source), output=table.tallies)
            yield IndexAssignments(context, tallies=table.tallies, output=table, source=source)
        yield from export.paintera(factors[self.label_scale :], table)

    def retired(self, context: Context) -> Sequence[Rows]:
        group, n_levels = Location(self.path, self.label_out_key), len(self._raw_levels()) - self.label_scale
        return _retired_by_paintera(group, n_levels, has_assignment=bool(self.assignment_key))
