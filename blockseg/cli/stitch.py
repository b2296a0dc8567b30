"""`blockseg stitch`."""

from typing import Any

import click

from blockseg.cli.options import (
    DATASET,
    SHAPE,
    global_flags,
    job_arguments,
    job_options,
    roi_option,
    sharded_option,
    voxel_size_option,
)
from blockseg.cli.run import run_and_report
from blockseg.cli.volumes import time_option
from blockseg.storage import Location
from blockseg.workflows.instances import StitchingWorkflow


@click.command()
@click.argument("source", type=DATASET, metavar="LABELS")
@click.argument("output", type=DATASET)
@click.option("--tiles", type=SHAPE, help="The labels were made in tiles of this shape. [default: slice by slice]")
@click.option("--mask", type=DATASET, help="Stitch only where this is not 0. It may be coarser.")
@roi_option
@time_option("source", "mask")
@click.option("--axes", help="The labels' axis order, such as zyx. [default: from their metadata]")
@voxel_size_option
@click.option("--block-shape", type=SHAPE, help="Voxels that a job works on at a time. [default: 50,512,512]")
@click.option(
    "--beta",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="X",
    help="Higher gives more and smaller objects. [default: 0.5]",
)
@sharded_option
@click.option("--overwrite", is_flag=True, help="Replace an OUTPUT that is not this run's own, or was changed.")
@click.option("--rerun-from", metavar="STAGE", help="Run this stage and later ones again.")
@job_options
def command(source: Location, **options: Any) -> None:
    """Link labels that were made slice by slice, or tile by tile, into whole objects.

    For example: blockseg stitch masks.tif out.n5/cells

    Run the same command again to resume.
    """
    output, mask = options["output"], options["mask"] or Location("")
    shared = options["roi"] | global_flags(options, "axes", "voxel_size", "block_shape", "sharded")
    workflow = StitchingWorkflow(
        **job_arguments(options, output),
        input_path=source.path,
        input_key=source.key,
        output_path=output.path,
        output_key=output.key,
        mask_path=mask.path,
        mask_key=mask.key,
        tiles=options["tiles"],
        overwrite=options["overwrite"],
        overrides={"global": shared, "probs_to_costs": {"beta": options["beta"]} if options["beta"] else {}},
    )
    run_and_report(workflow, options | {"clean": False})
