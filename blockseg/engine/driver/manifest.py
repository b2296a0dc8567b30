"""Enters a workflow's result in `run.json`: its data by role, and how it was made. Tools read nothing else."""

import copy
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from importlib import metadata
from typing import Any

from blockseg.engine.config.model import without_secrets
from blockseg.engine.context import Context
from blockseg.engine.data.marks import mark_of
from blockseg.engine.data.record import kind_of
from blockseg.engine.data.run_folder import RunFolder, digest
from blockseg.engine.driver.outputs.arrays import Publish
from blockseg.engine.stage import Stage
from blockseg.engine.values import decode, encode
from blockseg.storage import Location
from blockseg.storage.data import Data, Dataset, File
from blockseg.storage.files import read_json
from blockseg.version import __version__

_LIBRARIES = ("numpy", "numba", "scipy", "scikit-learn", "bioimage-cpp", "luigi")


def made_with(folder: RunFolder, done: Sequence[Stage], current: Stage | None = None) -> dict[str, Any]:
    """Return versions, input and resolved settings: of finished stages as their receipts have them."""
    receipts = [read_json(folder.receipt(stage.key)) or {} for stage in done]
    if current:
        receipts.append({"settings": current.settings(), "versions": _versions()})
    stages = [*done, *filter(None, [current])]
    source = next((str(data) for stage in stages for data in stage.inputs() if isinstance(data, Dataset)), None)
    settings = merged(receipt.get("settings", {}) for receipt in receipts)
    used = [receipt.get("versions", {}) for receipt in receipts]
    names = dict.fromkeys(name for each in used for name in each)
    versions = {name: ", ".join(sorted({each[name] for each in used if name in each})) for name in names}
    return {"versions": versions, "input": source, "settings": settings}


@functools.cache
def _versions() -> dict[str, str]:
    return {"blockseg": __version__} | {name: metadata.version(name) for name in _LIBRARIES}


def merged(stages: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join values by config file. The first stage to use a value says what it was."""
    joined: dict[str, Any] = {}
    for file, values in (item for files in stages for item in files.items()):
        joined[file] = {**values, **joined.get(file, {})}
    return {file: values for file, values in joined.items() if values}


def enter(context: Context, last: Stage, done: Sequence[Stage], current: Stage | None, ends: Sequence[Data]) -> None:
    """Replace the entry of the workflow that ends with `last`. It becomes the latest."""
    folder = context.folder
    roles: dict[str, Any] = {}
    seen: dict[Location, list[Any]] = {}
    for stage in done:
        roles |= stage.roles()
        for data in (*stage.inputs(), *stage.outputs()):
            is_tracked = not data.scratch and (not isinstance(data, File) or data in stage.outputs())
            if is_tracked and data.location not in seen:
                token = mark_of(data, folder).get("token")
                seen[data.location] = [kind_of(data), folder.relative(data.location), token, stage.label]
    if current:
        begun = current.roles().items()
        roles = {role: value for role, value in begun if role == "method" or value in current.inputs()} | roles
    stages = [*done, *filter(None, [current])]
    contexts = {id(stage.context): stage.context for stage in stages}.values()
    configs = ({file: config.changed() for file, config in each.loaded.items()} for each in contexts)
    entry = {
        "last": last.key,
        "at": str(folder.path),
        "outputs": [folder.relative(data.location) for data in ends],
        "stages": [stage.key for stage in stages],
        "roles": {role: _stored(folder, value) for role, value in roles.items() if value is not None},
        "data": [row for row in seen.values() if row[2]],
        "target": context.target,
        "max_jobs": context.max_jobs,
        "config_dir": folder.relative(Location(context.config_dir)) if context.config_dir else None,
        "overrides": without_secrets(context.overrides),
        "configs": merged(configs),
        "made_with": made_with(folder, done, current),
    }
    if not current and (kept := list(itertools.dropwhile(lambda stage: not stage.shows_edits, done))):
        entry["kept"] = [encode(stage, folder.relative) for stage in kept if not isinstance(stage, Publish)]
    results = folder.manifest.get("results", [])
    if digest(results[-1:]) != digest([entry]):
        replaced = {last.key, *(stage.key for stage in done)}
        folder.save(results=[*(other for other in results if other["last"] not in replaced), entry])


def kept_stages(context: Context, entry: dict[str, Any]) -> list[Stage]:
    return [decode(each, context, lambda place: context.folder.find(place, entry["at"])) for each in entry["kept"]]


def renew(folder: RunFolder, last: str, stages: Sequence[Stage]) -> None:
    """Note in a workflow's entry what these of its stages have written anew."""
    tokens = {data.location: mark_of(data, folder).get("token") for stage in stages for data in stage.outputs()}
    results = copy.deepcopy(folder.manifest["results"])
    for entry in (entry for entry in results if entry["last"] == last):
        for row in entry["data"]:
            row[2] = tokens.get(folder.find(row[1], entry["at"]), row[2])
    if results != folder.manifest["results"]:
        folder.save(results=results)


def _stored(folder: RunFolder, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _stored(folder, each) for key, each in value.items()}
    if not isinstance(value, Data):
        return value
    plain = {each.name: getattr(value, each.name) for each in fields(value) if each.name != "location"}
    return {"place": folder.relative(value.location)} | {key: each for key, each in plain.items() if each is not None}
