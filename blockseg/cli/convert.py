"""`blockseg convert`."""

from typing import Any

import click

from blockseg import storage
from blockseg.cli.options import (
    DATASET,
    SHAPE,
    global_flags,
    job_arguments,
    job_options,
    sharded_option,
    voxel_size_option,
)
from blockseg.cli.volumes import time_option
from blockseg.engine.run import run
from blockseg.stages.convert.copy import DTYPES
from blockseg.storage import Location
from blockseg.workflows.conversion import ConversionWorkflow, with_pyramid

BLOCK_SIDES = (64, 256, 256)  # with --chunks, blocks are the whole chunks that fit into this


@click.command()
@click.argument("source", type=DATASET, metavar="SRC")
@click.argument("destination", type=DATASET, metavar="DST")
@click.option("--axes", help="Axis order of SRC, such as zyxc. [default: from its metadata]")
@voxel_size_option
@time_option("source")
@click.option("--channel", type=click.IntRange(0), help="Copy only this channel, counted from 0.")
@click.option("--dtype", type=click.Choice(DTYPES), metavar="DTYPE", help="Type of DST. Values are not rescaled.")
@click.option("--chunks", type=SHAPE, help="Chunks of DST. [default: half of a block]")
@click.option("--block-shape", type=SHAPE, help="Voxels that a job copies at a time; a multiple of the chunks.")
@click.option("--pyramid", is_flag=True, help="Make DST a multiscale pyramid: OME-Zarr in Zarr, Paintera's in N5.")
@sharded_option
@click.option("--overwrite", is_flag=True, help="Replace a DST that is not this run's own, or was changed.")
@job_options
def command(source: Location, destination: Location, **options: Any) -> None:
    """Copy a volume to N5, Zarr, HDF5 or TIFF, with its axes as (c,) z, y, x.

    For example: blockseg convert slices/ data.zarr/raw
    """
    workflow = ConversionWorkflow(
        **job_arguments(options, destination),
        input_path=source.path,
        input_key=source.key,
        output_path=destination.path,
        output_key=destination.key,
        dtype=options["dtype"],
        overwrite=options["overwrite"],
        overrides=_overrides(options),
    )
    run(with_pyramid(workflow) if options["pyramid"] else workflow)
    copy = storage.open_volume(destination)
    click.echo(f"Wrote {destination}: {' × '.join(map(str, copy.array.shape))} ({copy.axes}), {copy.dtype}.")


def _overrides(options: dict[str, Any]) -> dict[str, Any]:
    settings = global_flags(options, "axes", "voxel_size", "block_shape", "sharded")
    if options["channel"] is not None:
        settings |= {"channel_begin": options["channel"], "channel_end": options["channel"] + 1}
    if not (chunks := options["chunks"]):
        return {"global": settings}
    if min(chunks) < 1:
        raise click.BadParameter("each side must be at least 1.", param_hint="--chunks")
    block_shape = [chunk * max(1, side // chunk) for chunk, side in zip(chunks, BLOCK_SIDES, strict=True)]
    chunked = {"chunks": chunks}
    return {"global": {"block_shape": block_shape} | settings, "copy_volume": chunked, "downscaling": chunked}
