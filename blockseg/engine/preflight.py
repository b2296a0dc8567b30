"""All that can be checked before the first job."""

import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path

from blockseg import storage
from blockseg.engine.config_files import check_config_dir, config_path
from blockseg.engine.products import identity
from blockseg.engine.resources import Resources
from blockseg.engine.stage import Stage
from blockseg.engine.supervisor import explain_refusal
from blockseg.errors import BlocksegWarning, ConfigError, DataError
from blockseg.storage import Location
from blockseg.storage.store import Store
from blockseg.targets import find_target
from blockseg.targets.base import Refused


def check_stages(stages: Sequence[Stage]) -> None:
    """Check stages that are to run in this order."""
    check_config_dir(stages[0].config_dir, stages[0].overrides)
    written: set[Location] = set()
    read: set[Location] = set()
    only_volumes: dict[Location, Location] = {}
    for stage in map(Stage.fresh, stages):
        for source in stage.inputs():
            location = source.location if isinstance(source, Store) else source
            if location not in written:
                identity(source)
                found = location if isinstance(source, Store) else storage.open_array(source).location
                read.add(_canonical(found))
                if found.key and not location.key:
                    only_volumes[_canonical(location)] = found
        for product in stage.products():
            if _canonical(product.location) in read or product.location in written:
                raise DataError(
                    f"{product.location} is both an output and an input, or two outputs. Give each its own name."
                )
            if found_alone := only_volumes.get(_canonical(Location(product.location.path))):
                raise DataError(f"{found_alone.path} is to take an output too, so name the input in it: {found_alone}.")
            product.check(stage.overwrite)
            written.add(product.location)
        stage.settings()
        stage.check()
        _check_resources(stage)


def config_files(stage: Stage, resources: Resources) -> dict[str, str]:
    return {key: str(config_path(stage.config_dir, file)) for key, file in resources.files.items()}


def _canonical(location: Location) -> Location:
    """Return one spelling for the many that links allow."""
    return Location(str(location) if location.is_remote else str(Path(location.path, location.key).resolve()))


def _check_resources(stage: Stage) -> None:
    if not isinstance(stage.max_jobs, int) or stage.max_jobs < 1:
        raise ConfigError(
            f"{stage.label}: the number of jobs must be a whole number from 1 up, not {stage.max_jobs!r}."
        )
    target, resources = find_target(stage.target), stage.job_resources()
    files = config_files(stage, resources)
    if target.shares_host and not resources.request.modules and not shutil.which(resources.interpreter[0]):
        raise ConfigError(f'There is no program {resources.interpreter[0]}. Change "shebang" in {files["shebang"]}.')
    try:
        ignored = target.check(resources.request)
    except Refused as refusal:
        raise explain_refusal(refusal, stage.label, files) from None
    if target.name != "slurm":
        configs = [stage.load(kind) for kind in stage.config_classes] + [stage.global_config]
        for key in ("slurm_requirements", "slurm_extras"):
            for config in (config for config in configs if getattr(config, key)):
                ignored, files[key] = [*ignored, key], str(config_path(stage.config_dir, config.file))
    for key in ignored:
        warnings.warn(
            f'"{key}" in {files[key]} has no effect on the target {target.name}.', BlocksegWarning, stacklevel=1
        )
