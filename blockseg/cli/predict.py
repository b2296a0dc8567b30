"""`blockseg predict`, and the options for a network that `blockseg run` shares."""

import time
from typing import Any

import click

from blockseg import storage
from blockseg.cli.options import (
    DATASET,
    SHAPE,
    bundle,
    global_flags,
    job_arguments,
    job_options,
    offsets_option,
    roi_option,
    sharded_option,
    voxel_size_option,
)
from blockseg.cli.volumes import time_option
from blockseg.engine.jobs.progress import duration
from blockseg.engine.run import run
from blockseg.storage import Location
from blockseg.tools.segment.options import network_overrides
from blockseg.workflows.inference import InferenceWorkflow


def _channels(_ctx: click.Context, _param: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else list(map(int, text.split(",")))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of channels such as 0 or 2,0.") from None


network_options = bundle(
    click.option("--network", metavar="FILE", help="ONNX, TorchScript, a bioimage.io model, or module:function."),
    click.option("--halo", type=SHAPE, help="A model's context around a tile. [default: measured]"),
    click.option("--dtype", type=click.Choice(["uint8", "float32"]), help="Of the network's result. [default: uint8]"),
    click.option("--activation", type=click.Choice(["sigmoid", "softmax"]), help="For a network that gives logits."),
    click.option("--image-channels", callback=_channels, metavar="N,...", help="Those that the model gets, from 0."),
    click.option("--gpus", type=click.IntRange(0), metavar="N", help="GPUs for each job of the model. [default: 0]"),
    click.option("--allow-code", is_flag=True, default=None, help="Load a network whose file can run any code."),
)


@click.command()
@click.argument("image", type=DATASET)
@click.argument("output", type=DATASET)
@network_options
@click.option("--mask", type=DATASET, help="Predict only where this is not 0. It may be coarser.")
@roi_option
@time_option("image", "mask")
@offsets_option
@click.option("--axes", help="The image's axis order, such as zyxc. [default: from its metadata]")
@voxel_size_option
@click.option("--block-shape", type=SHAPE, help="Voxels per block. [default: from the network's halo]")
@sharded_option
@click.option("--overwrite", is_flag=True, help="Replace an OUTPUT that is not this run's own, or was changed.")
@click.option("--rerun-from", metavar="STAGE", help="With `inference`, predict again although nothing has changed.")
@job_options
def command(image: Location, output: Location, **options: Any) -> None:
    """Run a neural network on an image, to get a boundary or affinity map.

    For example: blockseg predict in.h5/raw out.n5/boundaries --network unet.onnx

    Run the same command again to resume. `blockseg run --network` goes on to segments.
    """
    if not options["network"]:
        raise click.UsageError("Give the network, as in --network unet.onnx.")
    started, overrides = time.monotonic(), network_overrides(options)
    overrides["global"] = options["roi"] | global_flags(options, "axes", "voxel_size", "offsets", "sharded")
    if options["block_shape"]:
        overrides["global"]["block_shape"] = overrides["inference"]["block_shape"] = options["block_shape"]
    mask = options["mask"] or Location("")
    workflow = InferenceWorkflow(
        **job_arguments(options, output),
        input_path=image.path,
        input_key=image.key,
        output_path=output.path,
        output_key=output.key,
        mask_path=mask.path,
        mask_key=mask.key,
        network=options["network"],
        overwrite=options["overwrite"],
        overrides=overrides,
    )
    run(workflow, rerun_from=options["rerun_from"])
    result, summary = storage.open_volume(output), workflow.stages[0].summary()
    click.echo(f"Finished {output} in {duration(time.monotonic() - started)}.")
    click.echo(f"  {'result':<11}{' × '.join(map(str, result.array.shape))} ({result.axes}), {result.dtype}")
    click.echo(f"  {'halo':<11}{','.join(map(str, summary['halo']))}, for {summary['overhead']:.2f} times the voxels")
    click.echo(f"  {'run folder':<11}{workflow.tmp_folder}")
