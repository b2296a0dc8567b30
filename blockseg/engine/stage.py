"""The contract of a stage: a value that says what it reads, what it writes, and how one unit of its work is done."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple, dataclass_transform

import numpy as np

from blockseg import storage
from blockseg.engine.config.model import Config
from blockseg.engine.config.resources import Resources, resolve_resources
from blockseg.engine.context import Context
from blockseg.storage import Location
from blockseg.storage.data import Data, File, Rows
from blockseg.storage.files import read_json
from blockseg.storage.tables.store import Store
from blockseg.targets.base import Request

Worker = Callable[[int], Any]
Settings = dict[str, dict[str, Any]]

_MEMORY_PER_STORED_BYTE = 100  # several times what the solver takes


def reads(*, default: Any = MISSING) -> Any:
    """Declare a field as input: one `Data`, several, or None."""
    return field(default=default, metadata={"role": "input"})


def writes(*, default: Any = MISSING) -> Any:
    return field(default=default, metadata={"role": "output"})


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field, reads, writes))
class _Value:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, eq=False)(cls)


class Stage(_Value):
    """A subclass gives its fields, its config, `units` and `process`. Plain fields are parameters of the result.

    Unit `u` owns the table `u` of each store that the stage writes, and cell `u` of each array.
    """

    context: Context = field(kw_only=False)

    unit_name = "shard"
    gigabytes = 1.0
    gigabytes_if_large = 0.0  # if set, the request grows from `gigabytes` to this with the stores that it reads
    uses_gpus = False  # if not, its jobs ask for none, whatever global.config says

    @property
    def shows_edits(self) -> bool:
        """If it does, the manifest keeps it and the stages after it, so that a tool can bring them up to date."""
        return False

    @property
    def is_sharded(self) -> bool:
        """Whether each cell of the arrays that it writes is one file."""
        return self.context.shared.sharded

    @property
    def name(self) -> str:
        return self.config_classes[0].file

    @property
    def config_classes(self) -> Sequence[type[Config]]:
        """Its own first, then those of the cluster_tools stages whose work it does."""
        return ()

    @property
    def kernels(self) -> Sequence[str]:
        """Modules of `blockseg.kernels` to compile before the first job."""
        return ()

    def as_step(self) -> "Step":
        """Return it, or a `Repeat` that ends with it, if some inputs have to be rearranged for it first."""
        return self

    def describe(self, output: Data) -> Any:
        """Return the `Layout` of an array, or attributes of a store, as far as they are known before it exists."""
        return None

    def settings(self) -> Settings:
        """Return, by config file, the values that the result depends on, with the automatic ones resolved."""
        return {kind.file: values for kind in self.config_classes if (values := self.context.load(kind).settings())}

    def check(self) -> None:
        """Raise for what the descriptions of the inputs show to be wrong. This runs before the first job."""

    def check_values(self, data: Data) -> None:
        """Raise for what is wrong within one input. This runs as soon as that exists, whoever made it."""

    def units(self) -> np.ndarray:
        """Return the ids of the units of work, sorted. The inputs exist by now."""
        return np.zeros(1, np.int64)

    def process(self, unit: int) -> Any:
        """Do one unit, and return a small JSON value. This may run twice for a unit, and in several threads."""
        raise NotImplementedError

    def worker(self) -> Worker:
        """Return the function that does a unit, if a job has to open or prepare something for it first."""
        return self.process

    def units_at_once(self, request: Request) -> int:
        """Return how many units a job works on side by side, each in a thread."""
        return request.threads_per_job

    def finish(self, results: dict[int, Any]) -> dict[str, Any] | None:
        """Take in the results of all units, in the driver, and return a summary for the receipt."""
        return None

    def memory(self) -> float:
        """Return the gigabytes per thread to ask for where no config says."""
        if not self.gigabytes_if_large:
            return self.gigabytes
        stores = [data for data in self.inputs() if isinstance(data, Store)]
        if any(map(self.context.is_coming, stores)):
            return self.gigabytes_if_large
        needed = self.gigabytes
        for table in (table for store in stores for table in store.path.glob("*.table")):
            needed += _MEMORY_PER_STORED_BYTE * table.stat().st_size / 2**30
            if needed >= self.gigabytes_if_large:
                return self.gigabytes_if_large
        return needed

    def roles(self) -> dict[str, Any]:
        """Return what its data is to the tools that look at a run, such as its `map` or its `segments`."""
        return {}

    def can_improve(self, summary: dict[str, Any]) -> bool:
        """Say whether a result that was cut short should be taken up again."""
        return False

    def outdated(self, results: dict[int, Any]) -> Iterable[int]:
        """Return the units to do again, given their results: for a stage that reads only a part of a store in each."""
        return ()

    def inputs(self) -> list[Data]:
        return [part for data in self._declared("input") for part in data.with_parts()]

    def watched(self) -> list[Rows]:
        """Return the arrays of which a change makes units stale."""
        return [data for data in self.inputs() if isinstance(data, Rows)]

    def outputs(self) -> list[Data]:
        return self._declared("output")

    def _declared(self, role: str) -> list[Data]:
        values = (getattr(self, each.name) for each in fields(self) if each.metadata.get("role") == role)
        return [data for value in values for data in (value if isinstance(value, tuple) else [value]) if data]

    @property
    def title(self) -> str:
        """Its name, with what tells it from the same stage at another scale."""
        return self.name

    @property
    def label(self) -> str:
        """The name of its logs and jobs."""
        return "_".join(filter(None, [self.title, re.sub(r"[^\w.+-]", "_", self.context.suffix, flags=re.ASCII)]))

    @cached_property
    def key(self) -> str:
        """The name of its receipt: two uses of one stage in a run folder differ in what they write."""
        return f"{self.label}-{self.context.folder.name_of([data.location for data in self.outputs()])}"

    @property
    def config(self) -> Any:
        return self.context.load(self.config_classes[0])

    def resources(self) -> Resources:
        return self.resources_with(self.memory())

    def resources_with(self, gigabytes_per_thread: float) -> Resources:
        own = [self.context.load(kind) for kind in self.config_classes]
        target = self.context.target.lower()
        return resolve_resources(own, self.context.shared, target, gigabytes_per_thread, uses_gpus=self.uses_gpus)

    def working(self, output: Data) -> Location:
        """Return where to write an output. What only one process can write is copied into place at the end."""
        if isinstance(output, Rows) and storage.has_one_writer(output.location):
            return self.context.folder.staging(output.location, f"staged{self.context.shared.own_suffix}")
        return self.context.folder.staging(output.location) if isinstance(output, File) else output.location

    def annotate(self, output: Rows, **attrs: Any) -> None:
        Rows(self.working(output)).update_attrs(attrs)

    def summary(self) -> dict[str, Any]:
        """Return what `finish` returned when the stage last ran to its end."""
        return (read_json(self.context.folder.receipt(self.key)) or {}).get("summary", {})

    def announce(self, message: str) -> None:
        """Tell the user a result: in the stage's log, and through `blockseg.run` or Luigi, whichever is running."""
        with self.context.folder.log(self.label).open("a", encoding="utf-8") as file:
            file.write(f"{message}\n")
        for name in ("blockseg", "luigi-interface"):
            logging.getLogger(name).info("%s", message)


class Repeat(NamedTuple):
    """Rounds of stages for as long as they are needed, and then a stage that is told how many there were."""

    round: Callable[[int], Sequence[Stage]]
    is_needed: Callable[[int], bool]  # asked once the round before has run
    then: Callable[[int], Stage]
    most: int


Step = Stage | Repeat
Steps = Iterator[Step]


def unrolled(steps: Iterable[Step], goes_on: Callable[[Repeat, int], bool] = lambda *_: True) -> Iterator[Stage]:
    """Yield the stages, by default with all the rounds that there could be."""
    for step in steps:
        if isinstance(step, Stage):
            yield step
            continue
        count = 0
        while count < step.most and goes_on(step, count):
            yield from step.round(count)
            count += 1
        yield step.then(count)
