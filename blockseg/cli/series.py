"""`blockseg run` on a time series: one run for each time point, and then one output with a time axis."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from blockseg import storage
from blockseg.cli.options import global_flags, job_arguments
from blockseg.engine.config.files import load_config
from blockseg.engine.config.model import GlobalConfig
from blockseg.engine.data.marks import MARK
from blockseg.engine.run import run
from blockseg.errors import DataError
from blockseg.storage import Location
from blockseg.storage.volumes.volume import time_points
from blockseg.tools.segment.options import given_axes
from blockseg.tools.segment.summary import can_lend_settings
from blockseg.workflows.labels import JoinTimePointsWorkflow

_OTHER_INPUTS = ("fragments", "mask", "foreground", "markers")


def for_each_time_point(command: Callable[..., dict[str, Any]]) -> Callable[..., None]:
    """`command` segments one volume, and returns what `--json` is to print of it."""

    @functools.wraps(command)
    def on_any(**options: Any) -> None:
        summary = on_series(options)
        if options["as_json"]:
            click.echo(json.dumps(summary, indent=1))

    def on_series(options: dict[str, Any]) -> dict[str, Any]:
        source, output = options["source"], options["output"]
        if (count := time_points(source, given_axes(options))) == 1:
            return command(**options)
        series = ["source", *(name for name in _OTHER_INPUTS if options[name] and time_points(options[name]) > 1)]
        overrides = {"global": global_flags(options, "sharded")}
        shared = load_config(GlobalConfig, options["config_dir"] or "", overrides)
        _check(options, series, count, shared)
        arguments, parts, summaries, like = job_arguments(options, output), [], [], options["like"]
        folder = Path(arguments["tmp_folder"]).absolute()
        for time in range(count):
            click.echo(f"Time point {time} ({time + 1} of {count})", err=options["as_json"])
            parts.append(Location(str(folder / f"t{time}/segments{shared.own_suffix}"), "segments"))
            own = {name: options[name].at_time(time) for name in series}
            own |= {"output": parts[-1], "tmp_folder": str(folder / f"t{time}"), "like": like}
            summaries.append(command(**options | own))
            like = like or (own["tmp_folder"] if can_lend_settings(summaries[-1]) else None)
        arguments |= {"tmp_folder": folder / "series", "overwrite": options["overwrite"], "overrides": overrides}
        run(JoinTimePointsWorkflow(**arguments, volumes=parts, output_path=output.path, output_key=output.key))
        ending = f"Finished {output}, with {count} time points. Each numbers its segments by itself."
        click.echo(ending, err=options["as_json"])
        return {"output": str(output), "time_points": summaries}

    return on_any


def _check(options: dict[str, Any], series: list[str], count: int, shared: GlobalConfig) -> None:
    """Refuse now what would otherwise show only after the last time point."""
    source, output = options["source"], options["output"]
    if options["pyramid"]:
        raise click.UsageError(f"--pyramid needs one time point, and {source} has {count}. Pick one with --time.")
    for name in series[1:]:
        if (own := time_points(options[name])) != count:
            raise DataError(f"{options[name]} has {own} time points, but {source} has {count}. Pick one with --time.")
    first = storage.open_volume(source.at_time(0), axes=given_axes(options), voxel_size=(1, 1, 1))
    if "z" not in first.axes and not given_axes(options):  # ImageJ often saves a stack so
        raise DataError(
            f"{source} says that it has {count} time points of one slice each. If they are slices, give --axes "
            f"{first.axes.replace('t', 'z')}; if it is a film, give --axes {first.axes}."
        )
    storage.check_destination(output, (count, *first.shape), "uint64")
    if shared.sharded:
        storage.check_sharding(output)
    if not storage.exists(output):
        return
    if (existing := storage.open_array(output)).location in (
        storage.open_array(options[name]).location for name in series
    ):
        raise DataError(f"{output} is an input, so it cannot be the output. Choose another key.")
    if not options["overwrite"] and MARK not in existing.attrs and existing.holds_data():
        raise DataError(f"{output} holds data that blockseg did not write. Choose another key, or give --overwrite.")
