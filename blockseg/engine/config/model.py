"""Typed configs. Each default, unit and description is written once, on its field."""

import types
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from blockseg.engine.config.quantities import Gigabytes, Minutes, Seconds
from blockseg.errors import ConfigError

Shape = tuple[PositiveInt, PositiveInt, PositiveInt]
Halo = tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt]
Spacing = tuple[PositiveFloat, PositiveFloat, PositiveFloat]
Sigma = Annotated[float, Field(ge=0, le=20)]
Sigmas = Sigma | tuple[Sigma, Sigma, Sigma]
Corner = tuple[NonNegativeInt | None, NonNegativeInt | None, NonNegativeInt | None]
Offsets = Annotated[list[tuple[int, int, int]], Field(min_length=1, max_length=250)]
Line = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[^\x00-\x1f]*$")]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]

PRIVATE_KEYS = ("env", "directives", "slurm_extras", "target_options")
WAITING_KEYS = ("grace_period", "max_queue_wait", "max_blocked_wait", "max_outage_wait")
CONFIG_FILES: dict[str, type["Config"]] = {}


class Config(BaseModel):
    """The keys that every config file takes. `class Mine(Config, file="mine")` is read from `mine.config`.

    Here `null` means: take the value from global.config, and else choose it automatically.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )
    file: ClassVar[str] = ""
    not_in_fingerprint: ClassVar[tuple[str, ...]] = ()
    fixed: ClassVar[dict[str, Any]] = {}  # what these keys mean if they are unset and nothing is chosen for them
    without_effect: ClassVar[dict[str, str]] = {}  # keys kept for old files, with what to use instead

    threads_per_job: PositiveInt | None = Field(None, description="Cores per job; each works on its own block.")
    gpus_per_job: NonNegativeInt | None = Field(
        None, description="GPUs per job of a network or of your own stage. Automatic: 1 with a `gpu_type`, else 0."
    )
    gpu_type: Line | None = Field(None, description='The model of GPU in the site\'s words, such as "a100".')
    mem_limit: Gigabytes | None = Field(None, description='Gigabytes per job, or a size such as "1450G".')
    time_limit: Minutes | None = Field(None, description='Minutes per job, or a time such as "48h". Automatic: 60.')
    mem_request: Literal["job", "cpu", "none"] | None = Field(
        None, description='How Slurm is asked for memory: per `"job"`, per `"cpu"`, or `"none"`. Automatic: per job.'
    )
    max_mem_limit: Gigabytes | None = Field(None, description="Most memory that a retry asks for. Automatic: 8 times.")
    max_time_limit: Minutes | None = Field(None, description="Most time that a retry asks for. Automatic: 8 times.")
    max_num_retries: NonNegativeInt | None = Field(None, description="Resubmissions of a failed job. Automatic: 3.")
    partition: Line | None = Field(None, description="Partition or queue.")
    groupname: Line | None = Field(None, description="Account or project to charge.")
    qos: Line | None = Field(None, description="Quality of service.")
    constraints: list[Line] | None = Field(None, description="Node features, all of which are required.")
    directives: list[Line] | None = Field(None, description="Lines put into the job script as they are.")
    slurm_requirements: list[Line] = Field([], description="More `constraints`, for Slurm only.")
    slurm_extras: list[Line] = Field([], description="More `directives`, for Slurm only.")
    modules: list[Line] | None = Field(None, description="Environment modules to load in each job.")
    env: dict[VariableName, str] | None = Field(None, description="Environment variables to set in each job.")
    shebang: Line | None = Field(None, description="The jobs' Python, with or without `#!`. Automatic: the driver's.")
    target_options: dict[str, Any] | None = Field(None, description="Settings particular to one scheduler.")

    def __init_subclass__(cls, file: str = "", **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if file:
            known = CONFIG_FILES.get(file, cls)
            if _origin(known) != _origin(cls):
                raise ConfigError(
                    f"{known.__module__}.{known.__qualname__} and {cls.__module__}.{cls.__qualname__} would both be "
                    f"read from {file}.config. Give yours another name."
                )
            cls.file = file
            CONFIG_FILES[file] = cls

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Return every key with its default, the file's own keys first."""
        values = cls.model_validate({}).model_dump(mode="json")
        return dict(sorted(values.items(), key=lambda item: item[0] in Config.model_fields))

    def settings(self) -> dict[str, Any]:
        """Return the values that affect the result, defaults included."""
        left_out = {*Config.model_fields, *self.not_in_fingerprint, *self.without_effect}
        return self.filled(self.model_dump(mode="json", exclude=left_out))

    @classmethod
    def filled(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: cls.fixed.get(key) if value is None else value for key, value in values.items()}

    def changed(self) -> dict[str, Any]:
        """Return the values that are not at their defaults, without those that may hold a secret."""
        return self.model_dump(mode="json", exclude=set(PRIVATE_KEYS), exclude_defaults=True)

    def changed_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings().items() if key in self.changed()}


def without_secrets(files: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    return {file: {key: values[key] for key in values if key not in PRIVATE_KEYS} for file, values in files.items()}


def resources_for(file: str, work: str) -> type[Config]:
    """Return the config of a stage that has no settings of its own."""
    content = {"__doc__": f"Resources for {work}.", "__module__": __name__}
    return types.new_class(file, (Config,), {"file": file}, lambda namespace: namespace.update(content))


def _origin(kind: type[Config]) -> tuple[bool, str]:
    """A user's class may be defined twice, as when a script is also imported."""
    return kind.__module__.startswith("blockseg."), kind.__qualname__


class GlobalConfig(Config, file="global"):
    """Settings for all stages."""

    without_effect = {"easybuild": 'list what jobs need under "modules"'}

    block_shape: Shape = Field((50, 512, 512), description="Voxels per block (z, y, x); doubles per multicut scale.")
    sharded: bool = Field(False, description="Write Zarr 3 with one file per block, which holds its chunks.")
    roi_begin: Corner | None = Field(None, description="First voxel of the region; whole blocks are selected.")
    roi_end: Corner | None = Field(None, description="End of the region. A `null` entry means the volume's edge.")
    block_list_path: str | None = Field(None, description="JSON list of the ids of the blocks to process.")
    automatic: bool | None = Field(
        None,
        description="Choose unset settings from the data. False gives them fixed values, and turns off rounds, "
        "bridging and finding the background. Automatic: true, but false in a run folder of version 0.1.",
    )
    invert_inputs: bool | None = Field(
        None,
        description="True for a map that is low on membranes, or affinities that are high inside objects. "
        "Automatic: from the map.",
    )
    value_range: tuple[float, float] | Literal["logits"] | None = Field(
        None, description='The map\'s values for 0 and 1, or `"logits"`. Automatic: from the map.'
    )
    clip_values: bool = Field(False, description="Take values beyond `value_range` for its ends, and not for an error.")
    borrowed: list[Literal["invert_inputs", "value_range"]] = Field(
        [], description="The keys for range and polarity that `--like` has set. A map that contradicts them is refused."
    )
    bridge_slices: bool = Field(True, description="Let objects go on across up to three blank or masked slices.")
    find_background: bool = Field(True, description="Label the plain space around a specimen 0, if there is no mask.")
    channel_begin: NonNegativeInt | None = Field(None, description="First channel of the map to use.")
    channel_end: PositiveInt | None = Field(None, description="End of the map's channels to use.")
    offsets: Offsets | None = Field(None, description="For affinities: one (z, y, x) per channel, to the linked voxel.")
    axes: str | None = Field(None, description='Axis order of the map, such as "zyxc". Automatic: from its metadata.')
    voxel_size: Spacing | tuple[PositiveFloat, PositiveFloat, PositiveFloat, str] | None = Field(
        None, description='Voxel size (z, y, x), as in [40, 4, 4] or [40, 4, 4, "nm"]. Automatic: from the metadata.'
    )
    grace_period: Seconds = Field(60, description="Seconds to wait for a finished cluster job's files to show up.")
    max_queue_wait: Minutes = Field(14 * 24 * 60, description="Minutes that a stage may wait with no job at work.")
    max_blocked_wait: Minutes = Field(
        24 * 60, description="The same, if all its jobs wait for a reason that only a person can clear."
    )
    max_outage_wait: Minutes = Field(120, description="The same, if the scheduler does not answer.")
    easybuild: bool = Field(False, description="Accepted for old files; has no effect.")

    @property
    def own_suffix(self) -> str:
        """That of the containers in which a run keeps volumes for itself."""
        return ".zarr" if self.sharded else ".n5"

    @model_validator(mode="after")
    def _check_pairs(self) -> "GlobalConfig":
        if (self.roi_begin is None) != (self.roi_end is None):
            raise ValueError("roi_begin and roi_end go together; give both or neither")
        if isinstance(self.value_range, tuple) and self.value_range[0] >= self.value_range[1]:
            raise ValueError('value_range must be [low, high]; to invert the map set "invert_inputs"')
        return self
