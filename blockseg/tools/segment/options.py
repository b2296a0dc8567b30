"""What options mean for a workflow. They are named as on the command line, whoever gives them."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from blockseg.engine.config.files import load_config
from blockseg.engine.config.model import GlobalConfig
from blockseg.engine.data.run_folder import RunFolder, digest, is_run_folder
from blockseg.engine.upgrade.manifest import opened
from blockseg.errors import ConfigError, DataError
from blockseg.storage import Location
from blockseg.storage.volumes.volume import time_points
from blockseg.targets.local import usable_cores

_KEYS = {"image_channels": "input_channels", "gpus": "gpus_per_job"}
_FLAGS = ("halo", "dtype", "activation", "allow_code", *_KEYS)
_FOR_MAPS = ["network", "dtype", "activation", "allow_code", "fragments", "foreground", "watershed", "model"]
_FOR_MAPS += ["invert", "value_range", "channel", "offsets"]


def job_arguments(options: dict[str, Any], place: Location, *, is_output: bool = True) -> dict[str, Any]:
    """Turn the options for jobs into a workflow's arguments."""
    is_here = options["target"].lower() in ("local", "inline")
    return {
        "target": options["target"],
        "max_jobs": options["max_jobs"] or (usable_cores() if is_here else 100),
        "config_dir": options["config_dir"] or "",
        "tmp_folder": options["tmp_folder"] or _folder_beside(place, is_output),
    }


def _folder_beside(place: Location, is_output: bool) -> str:
    """Return the run folder that has this output already, or else the plainest name that is not another output's."""
    container, keys = Path(Path(place.path).name if place.is_remote else place.path), place.key.split("/")
    names = [[container.stem, *keys], [container.name.replace(".", "_"), *keys]]
    names.append([*names[1], digest(place.key)[:6]])
    folders = [opened(RunFolder(container.with_name("_".join(filter(None, [*name, "run"]))))) for name in names]

    def outputs(folder: RunFolder) -> set[Location]:
        entries = folder.manifest.get("results", []) if is_output else []
        found = {folder.find(output, entry["at"]) for entry in entries for output in entry["outputs"]}
        return {each for output in found if not folder.holds(output) for each in (output, output.parent)}

    own = (folder for folder in folders if place in outputs(folder))
    return str(next(itertools.chain(own, (folder for folder in folders if not outputs(folder)), folders[-1:])).path)


def global_flags(options: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Return those of these keys of global.config that an option sets."""
    return {key: options[key] for key in keys if options.get(key) or options.get(key) is False}


def map_overrides(options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Turn the map's options into a workflow's `overrides`. A flag also clears its key in the stages' own files."""
    overrides: dict[str, dict[str, Any]] = defaultdict(dict)
    overrides["global"] = global_flags(options, "value_range", "axes", "voxel_size", "block_shape", "sharded")
    if options["invert"] is not None:
        overrides["global"]["invert_inputs"] = options["invert"]
        overrides["watershed"]["invert_inputs"] = overrides["probs_to_costs"]["invert_inputs"] = None
    if options["watershed"]:
        overrides["watershed"] |= {"apply_ws_2d": options["watershed"] == "2d", "apply_dt_2d": None}
    if options["channel"] is not None:
        overrides["global"] |= {"channel_begin": options["channel"], "channel_end": options["channel"] + 1}
        for file in ("watershed", "two_pass_watershed"):
            overrides[file] |= {"channel_begin": None, "channel_end": None}
    if options["offsets"]:
        overrides["global"]["offsets"], overrides["block_edge_features"]["offsets"] = options["offsets"], None
    return overrides


def network_overrides(options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Turn the options for a network into a workflow's `overrides`."""
    given = {flag: options[flag] for flag in _FLAGS if options[flag] is not None}
    if given and not options["network"]:
        raise ConfigError(f"--{min(given).replace('_', '-')} has no effect without --network.")
    return {"inference": {_KEYS.get(flag, flag): given[flag] for flag in given}} if options["network"] else {}


def instances_overrides(options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    idle = [name for name in _FOR_MAPS if options[name] is not None] + ["method"] * (options["method"] != "multicut")
    if idle:
        raise ConfigError(f"--{idle[0].replace('_', '-')} has no effect with --instances, which needs no map.")
    return {"instances": {_KEYS.get(flag, flag): options[flag] for flag in _FLAGS if options[flag] is not None}}


def given_axes(options: dict[str, Any]) -> str | None:
    overridden = (options.get("overrides") or {}).get("global", {}).get("axes")
    return options["axes"] or overridden or load_config(GlobalConfig, options["config_dir"] or "", {}).axes


def at_time(options: dict[str, Any], inputs: Sequence[str], time: int | None) -> dict[str, Any]:
    """Return the options with this time point in the locations of these inputs. Only series among them change."""
    if time is None:
        return options

    def pick(given: Location | tuple[Location, ...] | None, axes: str | None) -> Any:
        if not isinstance(given, Location):
            return given and tuple(pick(each, axes) for each in given)
        return given.at_time(time) if not is_run_folder(given) and time_points(given, axes) > 1 else given

    axes = given_axes(options) if "axes" in options else None
    picked = {name: pick(options[name], axes if name in ("source", "image") else None) for name in inputs}
    if time and picked.items() <= options.items():
        raise DataError(
            f"No input has more than one time point, so --time {time} picks none. "
            "If one of the axes is time, say which with --axes, as in tzyx."
        )
    return options | picked
