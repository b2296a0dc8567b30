"""Checks of configs, places and the site, before the first job."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import blockseg
from blockseg import storage
from blockseg.engine.block_stage import LIBRARY_GIGABYTES, BlockStage
from blockseg.engine.config.files import check_config_dir
from blockseg.engine.config.model import CONFIG_FILES
from blockseg.engine.context import Context
from blockseg.engine.data.marks import mark_of, token_of
from blockseg.engine.driver.launch import config_files, for_jobs
from blockseg.engine.driver.outputs.arrays import Publish
from blockseg.engine.jobs.retry import explain_refusal
from blockseg.engine.jobs.status import log
from blockseg.engine.stage import Stage
from blockseg.errors import ConfigError, DataError, warn
from blockseg.storage import Location
from blockseg.storage.data import Data, File, Rows
from blockseg.storage.tables.store import Store
from blockseg.targets import find_target
from blockseg.targets.base import Batch, Busy, Refused

# Low guesses, so that a warning is seldom wrong. `blockseg plan` measures instead.
_DATASET_BYTES_PER_VOXEL, _STORE_BYTES_PER_VOXEL = 0.15, 0.1
_NEGLIGIBLE_GIGABYTES = 0.05


def know_all_configs() -> None:
    """Each stage registers its config files when it is imported."""
    for name in blockseg.__all__:  # type: ignore[attr-defined]
        if name.endswith("Workflow"):
            getattr(blockseg, name)


def check_configs(context: Context) -> None:
    has_users_own = any(not kind.__module__.startswith("blockseg.") for kind in CONFIG_FILES.values())
    if has_users_own or context.overrides.keys() - CONFIG_FILES.keys():
        know_all_configs()
    check_config_dir(context.config_dir, context.overrides)


def check_places(stages: Sequence[Stage]) -> None:
    """Check that the inputs are there, and that no output would replace an input or another output."""
    made: dict[Location, Data] = {}
    read: dict[Location, Location] = {}
    only_volumes: dict[Location, Location] = {}
    arrays: list[Location] = []
    canonical = cache(_canonical)
    for stage in (stage for stage in stages if not isinstance(stage, Publish)):
        for data in (data for data in stage.inputs() if data.location not in made):
            if not getattr(data, "in_place", False) and canonical(found := _checked_input(data)) not in read:
                read[canonical(found)] = found
                arrays += [found] * isinstance(data, Rows)
                if found.key and not data.location.key:
                    only_volumes[canonical(data.location)] = found
        for data in stage.outputs():
            if canonical(data.location) in read or data.location in made:
                raise DataError(f"{data} is both an output and an input, or two outputs. Give each its own name.")
            _check_not_nested(data, read, made.values(), canonical)
            for other in arrays if isinstance(data, Rows) else ():
                storage.check_not_a_slice(data.location, other)
            if found_alone := only_volumes.get(canonical(Location(data.location.path))):
                raise DataError(f"{found_alone.path} is to take an output too, so name the input in it: {found_alone}.")
            made[data.location] = data


def check_site(stages: Sequence[Stage]) -> None:
    """Warn of a lack of memory or disk, and ask the scheduler now about later stages, so that none is refused late."""
    blocks = [stage for stage in stages if isinstance(stage, BlockStage)]
    for each in blocks:
        check_block_memory(each)
    check_free_disk(need for stage in blocks for need in _guess_disk(stage))
    tried = [stages[0].resources().request]  # the first stage's jobs are about to go out anyway
    with tempfile.TemporaryDirectory(prefix="blockseg-") as folder:
        for stage in stages[1:]:
            # Where the request follows data that is yet to be made, only the least is certain.
            resources = stage.resources_with(stage.gigabytes) if stage.gigabytes_if_large else stage.resources()
            if resources.request in tried:
                continue
            tried.append(resources.request)
            target, files = find_target(stage.context.target), config_files(stage, resources)
            try:
                doubt = target.dry_run(Batch("trial", Path(folder), ["true"], resources.request))
            except Refused as refusal:
                raise explain_refusal(refusal, stage.label, files) from None
            except Busy:
                return
            if doubt:
                verdict = "the scheduler would not start its job now"
                log.warning("%s", explain_refusal(doubt, stage.label, files, verdict))


def block_fits(stage: BlockStage) -> bool:
    """Say whether the job's blocks, one per thread, fit a `mem_limit` that a config sets."""
    if not any(config.mem_limit for config in (*map(stage.context.load, stage.config_classes), stage.context.shared)):
        return True
    room = stage.resources().request.mem_limit - LIBRARY_GIGABYTES
    return _block_gigabytes(stage) <= max(room, _NEGLIGIBLE_GIGABYTES)


def disk_needs(stage: Stage, data: Data, size: float) -> Iterator[tuple[Location, float]]:
    """Yield where an output of this many bytes takes room that is not yet taken."""
    if not mark_of(data, stage.context.folder):
        yield data.location, size
    if stage.working(data) != data.location:
        yield stage.working(data), size


def check_free_disk(needs: Iterable[tuple[Location, float]]) -> None:
    """Warn of each file system that has less room than all that is to be written to it."""
    by_device = defaultdict(list)
    for location, size in needs:
        if not location.is_remote:
            folder = next(path for path in (Path(*location), *Path(*location).parents) if path.is_dir())
            by_device[folder.stat().st_dev].append((size, folder))
    for entries in by_device.values():
        total, folder = sum(size for size, _ in entries), max(entries)[1]
        if total > (free := shutil.disk_usage(folder).free):
            warn(
                f"Outputs and scratch need about {total / 2**30:,.1f} GB on the disk of {folder}, which has "
                f"{free / 2**30:,.1f} GB free. Free some space, or put the outputs or tmp_folder on another disk."
            )


def _checked_input(data: Data) -> Location:
    """Return where it really is: a container with one volume needs no key."""
    if isinstance(data, File):
        if not data.path.is_file():
            raise DataError(f"{data} is no file. Check the path.")
        return data.location
    token_of(data)
    if not isinstance(data, Rows):
        return data.location
    (array := data.array()).check()
    token_of(Rows(array.location))
    return array.location


def _canonical(location: Location) -> Location:
    """Return one spelling for the many that links allow."""
    return Location(str(location) if location.is_remote else str(Path(location.path, location.key).resolve()))


def _check_not_nested(
    data: Data, read: dict[Location, Location], made: Iterable[Data], canonical: Callable[[Location], Location]
) -> None:
    """A dataset has no room for anything but its chunks."""
    if not isinstance(data, Rows | Store):
        return
    own = f"{canonical(data.location).path}/"
    kinds = (Rows, Store) if isinstance(data, Rows) else (Rows,)  # stores may lie within each other
    arrays = [other for other in made if isinstance(other, kinds)]
    for place, other in (read | {canonical(other.location): other.location for other in arrays}).items():
        if place.path.startswith(own) or (other.key and own.startswith(f"{place.path}/")):
            raise DataError(
                f"{data} is to be written, but it and {other} lie one inside the other. "
                "Choose another key, or a container of its own."
            )


def check_resources(stage: Stage) -> None:
    context = stage.context
    if not isinstance(context.max_jobs, int) or context.max_jobs < 1:
        raise ConfigError(
            f"{stage.label}: the number of jobs must be a whole number from 1 up, not {context.max_jobs!r}."
        )
    target, resources = find_target(context.target), stage.resources()
    files = config_files(stage, resources)
    if not target.shares_host:
        for_jobs(stage)
    if target.shares_host and not resources.request.modules and not shutil.which(resources.interpreter[0]):
        raise ConfigError(f'There is no program {resources.interpreter[0]}. Change "shebang" in {files["shebang"]}.')
    try:
        ignored = target.check(resources.request)
    except Refused as refusal:
        raise explain_refusal(refusal, stage.label, files) from None
    for config in (
        (*map(context.load, stage.config_classes), context.shared) if target.name not in ("slurm", "inline") else ()
    ):
        for key in (key for key in ("slurm_requirements", "slurm_extras") if getattr(config, key)):
            ignored, files[key] = [*ignored, key], str(context.place(config))
    for config in () if stage.uses_gpus or isinstance(stage, Publish) else map(context.load, stage.config_classes):
        if config.gpus_per_job or config.gpu_type:
            warn(f"{context.place(config)} asks for a GPU, which has no effect: {stage.label} cannot use one.")
    if context.shared.qos not in (None, "normal") and resources.request.qos == "normal":
        warn(
            f'"qos": "normal" in {files["qos"]} overrules that of global.config. cluster_tools wrote it there '
            "but never read it, so it is probably best removed."
        )
    for key in ignored:
        warn(f'"{key}" in {files[key]} has no effect on the target {target.name}.')


def _block_gigabytes(stage: BlockStage) -> float:
    return (stage.memory() - LIBRARY_GIGABYTES) * stage.resources().request.threads_per_job


def check_block_memory(stage: BlockStage) -> None:
    if not block_fits(stage):
        resources = stage.resources()
        warn(
            f"{stage.label}: a job with {resources.request.threads_per_job} thread(s) needs about "
            f"{LIBRARY_GIGABYTES + _block_gigabytes(stage):.2f} GB for blocks of {stage.grid.block_shape}, but "
            f'"mem_limit" in {config_files(stage, resources)["mem_limit"]} is {resources.request.mem_limit:g}. '
            "Raise it, or take the smaller block_shape that `blockseg plan` recommends."
        )


def _guess_disk(stage: BlockStage) -> Iterator[tuple[Location, float]]:
    for data in stage.outputs():
        per_voxel = _DATASET_BYTES_PER_VOXEL if isinstance(data, Rows) else _STORE_BYTES_PER_VOXEL
        yield from disk_needs(stage, data, per_voxel * int(stage.grid.voxels(stage.units()).sum()))
