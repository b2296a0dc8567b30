"""`blockseg.segment` and `blockseg.map_blocks`."""

from __future__ import annotations  # so that help() shows short types

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from blockseg.engine.config.arguments import checked
from blockseg.engine.config.model import Halo, Offsets, Shape, Spacing
from blockseg.errors import ConfigError
from blockseg.storage import Location
from blockseg.tools.report.report import leave_report
from blockseg.tools.result import Result
from blockseg.tools.runs.run import Run
from blockseg.tools.segment.call import call
from blockseg.tools.segment.options import global_flags, job_arguments
from blockseg.tools.segment.workflow import VOLUMES, build_workflow
from blockseg.workflows.map_blocks import MapBlocksWorkflow

ArrayOrPath = Any
Share = Annotated[float, Field(gt=0, lt=1)]
VoxelSize = Spacing | tuple[float, float, float, str]


@checked
def segment(
    source: ArrayOrPath,
    output: str | Path | None = None,
    *,
    beta: Share | None = None,
    mask: ArrayOrPath = None,
    foreground: ArrayOrPath = None,
    fragments: ArrayOrPath = None,
    voxel_size: VoxelSize | None = None,
    axes: str | None = None,
    channel: NonNegativeInt | None = None,
    time: NonNegativeInt | None = None,
    invert: bool | None = None,
    value_range: tuple[float, float] | Literal["logits"] | None = None,
    offsets: Offsets | None = None,
    watershed: Literal["2d", "3d"] | None = None,
    like: str | Path | None = None,
    method: Literal["multicut", "lifted", "agglomerative", "mws"] = "multicut",
    markers: ArrayOrPath = None,
    threshold: Share | None = None,
    model: str | Path | None = None,
    n_scales: NonNegativeInt | None = None,
    network: Any = None,
    instances: Any = None,
    halo: Halo | None = None,
    dtype: Literal["uint8", "float32"] | None = None,
    activation: Literal["sigmoid", "softmax"] | None = None,
    image_channels: list[NonNegativeInt] | None = None,
    gpus: NonNegativeInt | None = None,
    allow_code: bool | None = None,
    roi: tuple[slice, slice, slice] | None = None,
    block_shape: Shape | None = None,
    config_dir: str | Path | None = None,
    overrides: dict[str, dict[str, Any]] | None = None,
    max_jobs: PositiveInt | None = None,
    progress: bool | None = None,
    target: str = "local",
    tmp_folder: str | Path | None = None,
    pyramid: bool = False,
    sharded: bool | None = None,
    overwrite: bool = False,
    rerun_from: str | None = None,
    clean: bool = False,
) -> Any:
    """Segment a boundary map in 2-D or 3-D, as `blockseg run` does. What you leave out is chosen from the data.

    >>> labels = blockseg.segment(boundaries)
    >>> result = blockseg.segment("in.h5/boundaries", "out.zarr/cells", target="slurm")

    Args:
        source: A NumPy, dask, Zarr or xarray array, or a path such as "in.h5/boundaries". It holds a boundary map,
            or with `offsets` affinities, or with `network` or `instances` the microscope's image.
        output: Where to write the segments, such as "out.zarr/cells" or "cells.tif". Without it they are returned
            as an array, and no file is left.
        beta: From 0 to 1. Higher values give more and smaller segments.
        mask: An array or path. Only voxels at which it is not 0 are segmented. It may be coarser than the map.
        foreground: The microscope's image, as an array or path. The empty space that it shows gets the label 0.
        fragments: An array or path of labels, to be used in place of the watershed's fragments.
        voxel_size: The size of a voxel (z, y, x) and perhaps a unit, as in (0.235, 0.15, 0.15, "um").
        axes: The order of the axes, such as "zyxc", if it is not (c,) z, y, x and no metadata say so.
        channel: The channel that holds the boundaries, counted from 0.
        time: The time point to take from a series, counted from 0.
        invert: True if the map is low on membranes, and False if it is high.
        value_range: The map's values for 0 and 1, or "logits".
        offsets: For affinities, one (z, y, x) for each channel.
        watershed: "2d" makes fragments within slices, and "3d" in the volume.
        like: A run folder. What that run chose from its data is used here too.
        method: "multicut", "lifted" (which needs `markers`), "agglomerative", or "mws" for the mutex watershed.
        markers: For "lifted", an array or path of labels such as nuclei.
        threshold: For "agglomerative", the strength below which a boundary is merged. The default is 0.5.
        model: A file from `blockseg train`, which then makes the costs.
        n_scales: How often blocks are solved before the whole. By default, as often as memory needs.
        network: What makes the map from the image: a file, a folder, or a Python function.
        instances: In place of a map, a function or class that takes a tile of the image and returns its labels.
        halo: The context (z, y, x) that either needs around a tile. By default it is measured.
        dtype: The type in which the network's map is stored. The default is "uint8".
        activation: For a network that gives logits, how they become probabilities.
        image_channels: The channels of the image that the network gets, counted from 0.
        gpus: The GPUs for each job of the network.
        allow_code: Load a network whose file can run any code.
        roi: Segment only the blocks that touch this region, as in np.s_[0:100, 512:1024, :].
        block_shape: The voxels of a block (z, y, x). The default is (50, 512, 512).
        config_dir: A folder of config files.
        overrides: Any other settings, by config file, as in {"watershed": {"threshold": 0.3}}.
        max_jobs: The most jobs for each stage. The default is the number of cores, or 100 on a cluster.
        progress: Show how far each stage is. By default, only with `output`.
        target: Where jobs run, such as "slurm". This and all that follow need `output`.
        tmp_folder: The run folder. By default it lies beside the output.
        pyramid: Make the output a multiscale pyramid.
        sharded: Write Zarr 3 with one file per block, in place of one per chunk.
        overwrite: Replace an output that is not this run's own, or was changed.
        rerun_from: The name of a stage to run again, with all that come after it.
        clean: Remove the scratch volumes at the end.

    Returns:
        Without `output`, the labels as a uint64 array with the spatial axes of `source`. They count from 1.
        With it, the `Result` that `open_run` gives.
    """
    options = locals() | {"roi": _corners(roi), "config_dir": config_dir and str(config_dir)}
    done = call(build_workflow, options, VOLUMES)
    if output is None:
        return done
    leave_report(run := Run.with_segments(done.tmp_folder, Location.parse(output)), overwrite=overwrite)
    return Result(run)


@checked
def map_blocks(
    function: Callable[[np.ndarray], Any],
    source: ArrayOrPath,
    output: str | Path | None = None,
    *,
    halo: NonNegativeInt | Halo = 0,
    dtype: Any = None,
    voxel_size: VoxelSize | None = None,
    axes: str | None = None,
    time: NonNegativeInt | None = None,
    block_shape: Shape | None = None,
    config_dir: str | Path | None = None,
    max_jobs: PositiveInt | None = None,
    progress: bool | None = None,
    target: str = "local",
    tmp_folder: str | Path | None = None,
    sharded: bool | None = None,
    overwrite: bool = False,
    rerun_from: str | None = None,
) -> np.ndarray | None:
    """Apply a function to a volume of any size, block by block.

    >>> smooth = blockseg.map_blocks(lambda block: gaussian_filter(block, 2), "in.h5/raw", halo=8)

    Args:
        function: It gets a block with its halo, as an array with the axes (c,) (z,) y, x. It returns an array of the
            same spatial shape, from which the halo is then cut off. It may be called in several threads at once.
        source: A NumPy, dask, Zarr or xarray array, or a path such as "in.h5/raw".
        output: Where to write the result, such as "out.zarr/smooth". Without it the result is returned.
        halo: The voxels of context around each block, as one number or as (z, y, x).
        dtype: The type of the result. By default, what the function returns for a small sample, and uint8 for bool.
        voxel_size: The size of a voxel (z, y, x) and perhaps a unit, as in (0.235, 0.15, 0.15, "um").
        axes: The order of the axes, such as "zyxc", if it is not (c,) z, y, x and no metadata say so.
        time: The time point to take from a series, counted from 0.
        block_shape: The voxels of a block (z, y, x). The default is (50, 512, 512).
        config_dir: A folder of config files. The jobs' resources are in map_blocks.config.
        max_jobs: The most jobs. The default is the number of cores, or 100 on a cluster.
        progress: Show how far it is. By default, only with `output`.
        target: Where jobs run, such as "slurm". This and all that follow need `output`.
        tmp_folder: The run folder. By default it lies beside the output.
        sharded: Write Zarr 3 with one file per block, in place of one per chunk.
        overwrite: Replace an output that is not this run's own, or was changed.
        rerun_from: "map_blocks" does all blocks again, as is needed after a change in a file that the function reads.

    Returns:
        Without `output`, the result as an array. With it, None.
    """
    options = locals() | {"config_dir": config_dir and str(config_dir)}
    done = call(_mapping, options, ["source"])
    return done if output is None else None


def _mapping(options: dict[str, Any]) -> MapBlocksWorkflow:
    places = zip(
        ("input_path", "input_key", "output_path", "output_key"), (*options["source"], *options["output"]), strict=True
    )
    return MapBlocksWorkflow(
        **job_arguments(options, options["output"]) | dict(places),
        **{name: options[name] for name in ("function", "overwrite")},
        halo=np.broadcast_to(options["halo"], 3),
        dtype=_name_of(options["dtype"]),
        overrides={"global": global_flags(options, "axes", "voxel_size", "block_shape", "sharded")},
    )


def _name_of(dtype: Any) -> str | None:
    try:
        return None if dtype is None else np.dtype(dtype).name
    except TypeError:
        raise ConfigError(f'dtype cannot be {dtype!r}. Give a type of NumPy, such as "float32".') from None


def _corners(roi: tuple[slice, ...] | None) -> dict[str, Any]:
    if roi and any(side.step not in (None, 1) for side in roi):
        raise ConfigError(f"roi cannot have steps, as {roi} has. Give only its ends, as in np.s_[0:100, 512:1024, :].")
    return {"roi_begin": [side.start for side in roi], "roi_end": [side.stop for side in roi]} if roi else {}
