"""Arguments and options that several commands share."""

import re
from collections.abc import Callable
from functools import reduce
from typing import Any

import click

from blockseg.cli.volumes import VoxelSizeType
from blockseg.storage import Location
from blockseg.tools.segment.options import global_flags as global_flags
from blockseg.tools.segment.options import job_arguments as job_arguments
from blockseg.tools.segment.options import map_overrides as map_overrides

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class _Dataset(click.ParamType):
    name = "container/key"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Location:
        return Location.parse(value).absolute() if isinstance(value, str) else value


class _Triple(click.ParamType):
    name = "z,y,x"

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[Any]:
        try:
            z, y, x = map(self.kind, value.lower().replace("x", " ").replace("×", " ").replace(",", " ").split())
        except ValueError:
            self.fail(f"{value!r} is not three numbers such as 50,512,512.", param, ctx)
        return [z, y, x]


DATASET = _Dataset()
SHAPE = _Triple(int)
SPACING = VoxelSizeType()


def bundle(*options: Decorator) -> Decorator:
    """Return one decorator that adds these options, in this order."""
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


job_options = bundle(
    click.option("--target", default="local", show_default=True, help="Where jobs run: local, slurm, lsf, ..."),
    click.option(
        "--max-jobs", type=click.IntRange(1), metavar="N", help="Jobs per stage. [default: the cores; 100 on a cluster]"
    ),
    click.option("--config-dir", type=click.Path(exists=True, file_okay=False), help="Folder of config files."),
    click.option("--tmp-folder", type=click.Path(file_okay=False), help="Run folder. [default: beside the output]"),
)


def _offsets(_ctx: click.Context, _param: click.Parameter, text: str | None) -> list[list[int]] | None:
    if text is None:
        return None
    groups = filter(None, (group.replace(",", " ").split() for group in re.split(r"[;()\[\]]", text)))
    try:
        offsets = [[int(z), int(y), int(x)] for z, y, x in groups]
    except ValueError:
        offsets = []
    if not offsets:
        raise click.BadParameter(f"{text!r} is not one z,y,x per channel, such as '-1,0,0;0,-1,0;0,0,-1'.")
    return offsets


def _value_range(_ctx: click.Context, _param: click.Parameter, text: str | None) -> list[float] | str | None:
    if text is None or text.lower() == "logits":
        return text and "logits"
    try:
        low, high = map(float, re.split(r"\s*(?:\.\.|[,:\s])\s*", text.strip()))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not two numbers such as 0,255, nor logits.") from None
    return [low, high]


def _region(_ctx: click.Context, _param: click.Parameter, text: str | None) -> dict[str, Any]:
    if text is None:
        return {}
    if not (match := re.fullmatch(r"\[?(\d*):(\d*),(\d*):(\d*),(\d*):(\d*)\]?", text.replace(" ", ""))):
        raise click.BadParameter(f"{text!r} is not three ranges such as 0:100,512:1024,:.")
    corners = [int(number) if number else None for number in match.groups()]
    return {"roi_begin": corners[::2], "roi_end": corners[1::2]}


roi_option = click.option(
    "--roi", callback=_region, metavar="Z0:Z1,Y0:Y1,X0:X1", help="Only the blocks that touch this."
)
voxel_size_option = click.option(
    "--voxel-size", type=SPACING, help="The size of a voxel, as in 0.235,0.15,0.15um. [default: from the metadata]"
)
sharded_option = click.option(
    "--sharded/--no-sharded", default=None, help="Write Zarr 3 with one file per block, in place of one per chunk."
)
offsets_option = click.option(
    "--offsets", callback=_offsets, metavar="Z,Y,X;...", help="The map is affinities at these."
)

map_options = bundle(
    click.option(
        "--invert/--no-invert",
        default=None,
        help="Whether the map is low on membranes, or high inside objects. [default: from the map]",
    ),
    click.option(
        "--value-range",
        callback=_value_range,
        metavar="LOW,HIGH",
        help="The map's values for 0 and 1, or logits. [default: from the map]",
    ),
    click.option("--channel", type=click.IntRange(0), metavar="N", help="The map's boundary channel, counted from 0."),
    offsets_option,
    click.option("--axes", help="The map's axis order, such as zyxc. [default: from its metadata]"),
    voxel_size_option,
    click.option(
        "--watershed",
        type=click.Choice(["2d", "3d"], case_sensitive=False),
        help="Make fragments within slices, or in the volume. [default: from the map]",
    ),
    click.option("--block-shape", type=SHAPE, help="Voxels per block. [default: 50,512,512]"),
)
