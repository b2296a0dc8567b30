"""What the functions on arrays share: they run the usual stages, in a temporary folder unless there is an output."""

import math
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from blockseg import storage
from blockseg.engine.data.run_folder import RunFolder
from blockseg.engine.run import run
from blockseg.engine.upgrade.manifest import opened
from blockseg.engine.workflow import Workflow
from blockseg.errors import BlocksegError, ConfigError, DataError
from blockseg.storage import Location
from blockseg.storage.files import transient_folder
from blockseg.storage.volumes.conventions import claims_of
from blockseg.storage.volumes.geometry import read_geometry
from blockseg.tools.segment.arrays import named_axes, place_of, saved, voxel_size_of
from blockseg.tools.segment.options import at_time, given_axes, job_arguments

_NEED_AN_OUTPUT = ("tmp_folder", "overwrite", "pyramid", "sharded", "rerun_from", "clean")
_BYTES_PER_VOXEL = 16  # of all temporary files


def call(build: Callable[[dict[str, Any]], Workflow], options: dict[str, Any], volumes: Sequence[str]) -> Any:
    """Run the workflow. Return it if the options have an `output`, and else its result as an array.

    `volumes` are the options that may be arrays. The first is the `source`, whose axes the others follow.
    """
    with ExitStack() as stack:
        names = stack.enter_context(_in_words_of_python(options))
        if is_kept := options["output"] is not None:
            options = options | {"output": Location.parse(options["output"])}
            options["tmp_folder"] = job_arguments(options, options["output"])["tmp_folder"]
        else:
            _check_in_memory(options, shape := _shape_of(options["source"]))
            folder = stack.enter_context(transient_folder(_BYTES_PER_VOXEL * math.prod(shape)))
            options = options | {"output": Location(str(folder / "out.zarr"), "result"), "target": "inline"}
            options["tmp_folder"], names[str(options["output"])] = folder / "run", "the result"
        axes = given_axes(options) or named_axes(options["source"])
        copies = stack.enter_context(_folder_for_arrays(opened(RunFolder(options["tmp_folder"]))))
        names |= {str(copies / f"{name}.npy"): f"The {name} array" for name in ("input", *volumes[1:])}
        options = at_time(_with_files(options, volumes, axes, copies), volumes, options["time"])
        source = storage.open_volume(options["source"], axes=given_axes(options), voxel_size=(1, 1, 1))
        progress = is_kept if options["progress"] is None else options["progress"]
        workflow = build(options)
        run(workflow, progress=progress, rerun_from=options.get("rerun_from"), clean=options.get("clean", False))
        return workflow if is_kept else _read(options["output"], axes or source.axes)


@contextmanager
def _folder_for_arrays(folder: RunFolder) -> Iterator[Path]:
    """The run folder is claimed first, as another run may be reading the last copies. A refused run leaves none."""
    path = folder.path / "arrays"
    is_new = not path.exists()
    with folder.driving():
        try:
            yield path
        except Exception:
            if is_new and not folder.status.exists():
                shutil.rmtree(path, ignore_errors=True)
            raise


def _with_files(options: dict[str, Any], volumes: Sequence[str], axes: str | None, folder: Path) -> dict[str, Any]:
    placed, source = dict(options), options["source"]
    if place := place_of(source):
        placed["source"], axes = place, read_geometry(storage.open_array(place), axes, (1, 1, 1)).axes
    else:
        placed["source"] = saved(source, "input", folder, axes)
        placed["axes"] = axes and _in_usual_order(axes)
        placed["voxel_size"] = options["voxel_size"] or voxel_size_of(source)
    spatial = "".join(axis for axis in axes or "" if axis in "zyx")
    for name, volume in ((name, options[name]) for name in volumes[1:] if options[name] is not None):
        own = named_axes(volume) or (spatial if len(spatial) == len(getattr(volume, "shape", ())) else "")
        if (place := place_of(volume)) and (own == _in_usual_order(own) or _describes_itself(place)):
            placed[name] = place
        else:
            placed[name] = saved(volume, name, folder, own)
    return placed


def _describes_itself(place: Location) -> bool:
    return any(claim.axes or claim.sizes or claim.origin for claim in claims_of(storage.open_array(place)))


def _in_usual_order(axes: str) -> str:
    return "".join(sorted(axes, key="tczyx".index))


def _shape_of(volume: Any) -> Sequence[int]:
    return getattr(storage.open_array(place) if (place := place_of(volume)) else volume, "shape", ())


def _read(location: Location, like: str) -> np.ndarray:
    """Return it with its spatial axes in the order of `like`. Channels come first."""
    volume = storage.open_volume(location)
    order = sorted(range(len(volume.axes)), key=lambda axis: f"c{like}".find(volume.axes[axis]))
    return volume.array[tuple(slice(0, side) for side in volume.array.shape)].transpose(order)


def _check_in_memory(options: dict[str, Any], shape: Sequence[int]) -> None:
    given = [name for name in _NEED_AN_OUTPUT if options.get(name)]
    for name in given + ["target"] * (options["target"].lower() not in ("local", "inline")):
        raise ConfigError(f'{name}={options[name]!r} needs a place for the result, such as output="out.zarr/cells".')
    if (size := 8 * math.prod(sorted(shape)[-3:])) > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise DataError(
            f"The result for a volume of shape {shape} takes up to {size / 2**30:,.0f} GB, which is more than "
            "this machine's memory. "
            'Give it a place on disk, such as output="out.zarr/cells".'
        )


@contextmanager
def _in_words_of_python(options: dict[str, Any]) -> Iterator[dict[str, str]]:
    """Messages name flags and files, but this caller knows keywords and arrays. Yield what to call each file."""
    names: dict[str, str] = {}

    def keyword(flag: re.Match[str]) -> str:
        name, value = flag["name"].replace("-", "_"), flag["value"]
        if name not in options:
            return flag[0]
        if value:
            return f"{name}=({value})" if "," in value else f"{name}={value}"
        is_switch = flag["no"] or name in ("invert", "allow_code") or isinstance(options[name], bool)
        return f"{name}={not flag['no']}" if is_switch else f"`{name}`"

    try:
        yield names
    except BlocksegError as error:
        message = str(error)
        for path, words in names.items():
            message = message.replace(path, words)
        message = re.sub(r"(?<=[^.] )The (?=\w+ array)", "the ", message).replace(" (--overwrite)", "")
        if "sbatch" not in message and "Command:" not in message:
            flags = r"(?<![\w-])--(?P<no>no-)?(?P<name>[a-z][a-z-]*)(?: (?P<value>N\b|\d+(?:[.,]\d+)*))?"
            message = re.sub(flags, keyword, message)
        error.args = (message,)
        raise
