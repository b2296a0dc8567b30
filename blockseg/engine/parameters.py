"""Luigi parameters that mean the same in the driver, in a job and after a restart from another folder."""

import json
import numbers
import os
from typing import Any

import luigi
from luigi.freezing import recursively_freeze, recursively_unfreeze

from blockseg.errors import ConfigError
from blockseg.storage import Location

_POSITIONAL = ("tmp_folder", "max_jobs", "config_dir", "target")


class DummyTask(luigi.Task):
    """The dependency of a task that has none."""

    def complete(self) -> bool:
        return True


class PathParameter(luigi.Parameter):
    """A path or URL, made absolute. Empty means not given."""

    def normalize(self, x: Any) -> str:
        return Location(os.fspath(x)).absolute().path if x else ""


class KeyParameter(luigi.Parameter):
    """The name of a dataset in its container."""

    def normalize(self, x: Any) -> str:
        key = str(x or "").strip("/")
        if ".." in key.split("/"):
            raise ConfigError(f"The key {key!r} leads out of its container; give a name inside it.")
        return key


class CountParameter(luigi.IntParameter):
    """A whole number, also from NumPy. Anything else is left for the checks before a run."""

    def normalize(self, x: Any) -> Any:
        return int(x) if isinstance(x, numbers.Integral) else x


class JsonParameter(luigi.Parameter[Any]):
    """None, or any value that JSON can hold. NumPy values and paths are converted."""

    def normalize(self, x: Any) -> Any:
        return recursively_freeze(json.loads(self.serialize(x)))

    def serialize(self, x: Any) -> str:
        return json.dumps(recursively_unfreeze(x), default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))

    def parse(self, x: str) -> Any:
        return json.loads(x)


class TaskInstanceParameter(luigi.Parameter[Any]):
    """Another task. Luigi's own `TaskParameter` would give tasks with different dependencies the same id."""

    def serialize(self, x: Any) -> str:
        return "" if x is None else x.task_id


class BlocksegTask(luigi.Task):
    """The parameters that every stage and workflow takes."""

    tmp_folder = PathParameter()
    max_jobs = CountParameter()
    config_dir = PathParameter()
    target = luigi.Parameter(default="local")
    # `luigi.util.requires` copies parameters to plain tasks, where only `positional` keeps these out of the way.
    dependency = TaskInstanceParameter(default=DummyTask(), positional=False)
    overwrite = luigi.BoolParameter(default=False, positional=False)
    overrides = JsonParameter(default={}, positional=False, description="{config file: {key: value}}; beats the files.")

    @classmethod
    def get_param_values(cls, params: Any, args: Any, kwargs: Any) -> Any:
        # Luigi orders parameters as they were created, which for two base classes depends on the order of imports.
        if len(args) > len(_POSITIONAL):
            raise ConfigError(
                f"{cls.__name__} takes only {', '.join(_POSITIONAL)} by position. "
                f"Give {args[len(_POSITIONAL)]!r} and all after it by name, as in input_path=..."
            )
        named = dict(zip(_POSITIONAL, args, strict=False))
        if twice := named.keys() & kwargs.keys():
            raise ConfigError(f"{cls.__name__} got {min(twice)} both by position and by name. Give it once.")
        return super().get_param_values(params, (), named | kwargs)

    def common(self) -> dict[str, Any]:
        """Return what a workflow hands on to its stages."""
        return {name: getattr(self, name) for name in BlocksegTask.get_param_names() if name != "dependency"}

    def location(self, prefix: str) -> Location:
        """Return the dataset named by the parameters `<prefix>_path` and `<prefix>_key`."""
        return Location(getattr(self, f"{prefix}_path"), getattr(self, f"{prefix}_key"))

    def pair(self, prefix: str, *, to: str | None = None) -> dict[str, str]:
        """Return `<prefix>_path` and `<prefix>_key` as arguments for another task, optionally under another prefix."""
        path, key = self.location(prefix)
        return {f"{to or prefix}_path": path, f"{to or prefix}_key": key}

    def given(self, *names: str) -> dict[str, Any]:
        """Return these parameters as arguments for another task."""
        return {name: getattr(self, name) for name in names}
