"""The arguments that describe a segmentation, which `blockseg run`, `plan` and `batch` share."""

import click

from blockseg.cli.options import DATASET, bundle, job_options, map_options, roi_option, sharded_option
from blockseg.cli.predict import network_options
from blockseg.cli.volumes import time_option
from blockseg.tools.segment.workflow import METHODS, VOLUMES

_SHARE = click.FloatRange(0, 1, min_open=True, max_open=True)

method_options = bundle(
    click.option("--fragments", type=DATASET, help="Use these fragments instead of making a watershed."),
    click.option("--mask", type=DATASET, help="Segment only where this is not 0. It may be coarser."),
    click.option(
        "--foreground", type=DATASET, metavar="IMAGE", help="Leave out the empty space that this image shows."
    ),
    roi_option,
    network_options,
    click.option("--instances", metavar="MODULE:FUNCTION", help="Find the objects in each tile with this function."),
    map_options,
    click.option(
        "--beta", type=_SHARE, metavar="X", help="Higher gives more and smaller segments. [default: from the graph]"
    ),
    click.option(
        "--like",
        type=click.Path(exists=True, file_okay=False),
        metavar="RUN",
        help="Take what that run chose from its data.",
    ),
    click.option(
        "--n-scales", type=click.IntRange(0), metavar="N", help="Rounds of block solves. [default: as memory needs]"
    ),
    click.option("--model", type=click.Path(exists=True, dir_okay=False), help="Costs from `blockseg train`."),
    click.option(
        "--method", type=click.Choice(list(METHODS)), default="multicut", show_default=True, help="How to segment."
    ),
    click.option("--markers", type=DATASET, help="For lifted: a label volume such as nuclei."),
    click.option(
        "--threshold", type=_SHARE, metavar="X", help="For agglomerative: merge boundaries below this. [default: 0.5]"
    ),
    click.option("--pyramid", is_flag=True, help="Make OUTPUT a multiscale pyramid (OME-Zarr labels in Zarr)."),
    sharded_option,
    click.option("--overwrite", is_flag=True, help="Replace an OUTPUT that is not this run's own, or was changed."),
    job_options,
)
segmentation_options = bundle(
    click.argument("source", type=DATASET, metavar="INPUT"),
    click.argument("output", type=DATASET),
    time_option(*VOLUMES),
    method_options,
)
