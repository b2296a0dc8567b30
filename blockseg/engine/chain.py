"""Takes a workflow's stages from their checks to their receipts, and runs only what is due."""

import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from blockseg import storage
from blockseg.engine.block_stage import BlockStage
from blockseg.engine.context import Context
from blockseg.engine.data.claims import Claimed, passing_claim
from blockseg.engine.data.marks import MARK, REPLACE, is_disposable, mark_of
from blockseg.engine.data.record import Record
from blockseg.engine.data.run_folder import digest
from blockseg.engine.driver import manifest, preflight
from blockseg.engine.driver.execution import Todo, assess, execute, fingerprint, salt_file
from blockseg.engine.driver.inspection import Inspection, wanted_by
from blockseg.engine.driver.launch import prepare_workers
from blockseg.engine.driver.outputs import outputs_of, with_copies
from blockseg.engine.driver.outputs.arrays import check_removable, foreign_in_array
from blockseg.engine.driver.outputs.kinds import Output
from blockseg.engine.jobs.compiling import compile_kernels
from blockseg.engine.jobs.status import log
from blockseg.engine.stage import Repeat, Stage, Step, unrolled
from blockseg.engine.upgrade.adoption import adopt
from blockseg.engine.upgrade.receipts import is_finished
from blockseg.engine.values import forget
from blockseg.errors import BlocksegError, ConfigError, Damaged, DataError, StageError
from blockseg.storage import Location
from blockseg.storage.blocks import Grid
from blockseg.storage.data import Data, Dataset, Rows
from blockseg.storage.files import is_transient, write_json
from blockseg.storage.folder import Folder
from blockseg.storage.tables.store import Store
from blockseg.storage.volumes.labels import blocks_with_data

_MENDINGS = 3
_SECONDS_OF_TRUST = 60  # after which an output is looked at again before it is replaced


class Chain:
    def __init__(self, context: Context, steps: Iterable[Step], retired: Sequence[Rows] = ()) -> None:
        """`retired` arrays belong to an earlier result and would pass for part of this one, so they go."""
        self.context, self.folder = context, context.folder
        self.steps = [each for step in steps for each in (self._steps_of(step) if isinstance(step, Stage) else [step])]
        self.stages = list(unrolled(self.steps))
        self.makers = {output.data.location: stage for stage in self.stages for output in outputs_of(stage)}
        self.retired = [data for data in (*retired, *self._former()) if data.location not in self.makers]
        self.inspection = Inspection(context)
        self._inspected = 0.0  # when
        self._checked: set[tuple[str, Location]] = set()

    def check(self) -> None:
        """Raise for all that the configs and the descriptions of the data show to be wrong."""
        preflight.check_configs(self.context)
        self.folder.check_place()
        preflight.check_places(self.stages)
        with self.foreseeing(self.stages):
            for stage in self.stages:
                stage.check()
                preflight.check_resources(stage)

    @contextmanager
    def foreseeing(self, stages: Sequence[Stage]) -> Iterator[None]:
        """Let each of these stages know what the ones before it will write."""
        self.context.coming.update(data.location for stage in stages for data in stage.outputs())
        try:
            for output in (output for stage in stages for output in outputs_of(stage)):
                self._describe(output)
            yield
        finally:
            self.context.coming.clear()

    def check_ahead(self, stages: Sequence[Stage]) -> None:
        """Raise for what would stop these stages, as far as that can be told before the first of them runs."""
        with self.foreseeing(stages):
            for stage in stages:
                self._check_values(stage)
                for output in outputs_of(stage):
                    output.check()
            self._check_ownership([output for stage in stages for output in outputs_of(stage)], self.retired)

    def count_finished(self) -> int:
        """Return how many of `stages` a run would skip if all data is as it was. It looks at none."""
        with suppress(BlocksegError):
            for stage in unrolled(self.steps, self._goes_on):
                if not (self._has_finished(stage) or is_finished(stage)):
                    return self._position(stage)
            return len(self.stages)
        return 0

    def is_complete(self) -> bool:
        if not any(self.folder.receipt(stage.key).exists() for stage in self.stages[-2:]):
            return False
        with self.folder.driving():
            self._inspect()
            return not any(self._assess(stage).is_due for stage in unrolled(self.steps, self._goes_on))

    def run(self, rerun_from: str | None = None) -> None:
        forced = self.stages[position_of(rerun_from, self.stages) :] if rerun_from else []
        with self.folder.driving():
            self.inspection.restore_metadata(stage.key for stage in self.stages)
            self.check()
            if not self.folder.manifest.get("results"):  # a wrong map should not cost a pass over all of it
                prepare_workers(self.stages)
                self.check_ahead(self.stages)
            self._inspect()
            for stage in forced:
                write_json(salt_file(stage), uuid.uuid4().hex)
            for attempts_left in reversed(range(_MENDINGS)):
                try:
                    self._run_due()
                    break
                except Damaged as error:
                    if not (attempts_left and self._find_damage(str(error))):
                        raise

    def clean(self) -> None:
        for data in (data for stage in self.stages for data in stage.outputs()):
            if isinstance(data, Store) and data.scratch:
                data.empty()

    def _steps_of(self, stage: Stage) -> Iterable[Step]:
        return (each.as_step() for each in with_copies(stage))

    def _former(self) -> Iterator[Rows]:
        """Yield the volumes that these stages kept in the run folder before "sharded" was turned on or off."""
        read = {data.location for stage in self.stages for data in stage.inputs()}
        for place, stage in self.makers.items():
            if self.folder.holds(place) and (suffix := {".n5": ".zarr", ".zarr": ".n5"}.get(place.suffix)):
                former = Dataset(Location(str(Path(place.path).with_suffix(suffix)), place.key))
                if former.location not in read and former.path.is_dir() and is_disposable(former, self.folder):
                    yield from [former] * mark_of(former, self.folder)["stage"].startswith(f"{stage.label}-")

    def _inspect(self) -> None:
        self.inspection.restore_metadata(stage.key for stage in self.stages)
        with self.foreseeing(self.stages):
            written = [*(output.data for stage in self.stages for output in outputs_of(stage)), *self.retired]
        adopt(self.steps, self.inspection)
        forget(*self.stages)
        keys = [*(stage.key for stage in self.stages), *self._writers_of(written)]
        read = ((stage, data) for stage in self.stages for data in stage.watched() if not self._made_here(stage, data))
        # With other cells all of an input would count as changed, also for a stage that global.config's blocks spare.
        own = (
            stage.grid.block_shape for stage in self.stages if isinstance(stage, BlockStage) and stage.has_own_blocks
        )
        block_shape = next(own, None)
        self.inspection.look(keys, [wanted_by(*pair, block_shape) for pair in read])
        self._inspected = time.monotonic()

    def _run_due(self) -> None:
        done: list[Stage] = []
        with ExitStack() as stack:
            is_ready = False
            for stage in unrolled(self.steps, self._goes_on):
                if (todo := self._assess(stage)).is_due:
                    if todo.has_work and not is_ready:
                        is_ready = self._get_ready([stage, *self.stages[self._position(stage) + 1 :]], stack)
                    self._enter(done, stage)
                    self._make(stage, done)
                done.append(stage)
            self._enter(done, None)

    def _get_ready(self, stages: list[Stage], stack: ExitStack) -> bool:
        stages = [*dict.fromkeys(maker for stage in stages for maker in self._lost_makers(stage)), *stages]
        for data in (data for stage in stages for data in stage.outputs()):
            if not (isinstance(data, Store) or data.location.is_remote or self.folder.holds(data.location)):
                _reserve(data, self.folder.path, stack)
        self.check_ahead(stages)
        with self.foreseeing(stages):
            preflight.check_site(stages)
        compile_kernels(list(dict.fromkeys(module for stage in stages for module in stage.kernels)))
        return True

    def _make(self, stage: Stage, done: list[Stage]) -> None:
        for maker in self._lost_makers(stage)[-1:]:
            place = [each.key for each in done].index(maker.key)
            self._make(done[place], done[:place])
        outputs, is_last = outputs_of(stage), stage.key == self.stages[-1].key
        if time.monotonic() > self._inspected + _SECONDS_OF_TRUST:
            self.inspection.look(self._writers_of([each.data for each in outputs if isinstance(each.data, Rows)]))
        if (todo := self._assess(stage)).has_work:
            self._check_values(stage)
        self._check_ownership(outputs, self.retired * is_last)
        for output in outputs if todo.anew else ():
            output.check()
        faults = (fault for fault in self.inspection.faults[stage.key] if not fault.data.scratch)
        if lost := [name for fault in faults for name in fault.lost]:
            log.warning("%s: making again what is missing or damaged: %s", stage.label, some_of(lost))
        for data in (each.data for each in outputs if _is_taken_as_it_is(each) and self.inspection.edits_in(each.data)):
            data.update_attrs({MARK: mark_of(data, self.folder) | {"edited": True}})  # its record is about to lapse
        for data in self.retired * is_last:
            storage.remove(data.location)
        try:
            self.inspection.replace(execute(stage, todo, self._made_with(done, stage)))
        except Damaged:
            self.inspection.replace(Record.load(self.folder, stage.key))
            raise
        forget(*self.stages)
        self.inspection.renew([output.data.location for output in outputs])

    def _made_with(self, done: Sequence[Stage], stage: Stage) -> dict[str, Any]:
        return manifest.made_with(self.folder, done, stage)

    def _assess(self, stage: Stage) -> Todo:
        for output in outputs_of(stage):
            if self.context.described.get(output.data.location) is None:  # it depends on what has run since
                self._describe(output)
        makers = [self.makers[data.location].key * self._is_before(data, stage) if data.location in self.makers else ""
                  for data in stage.watched()]  # fmt: skip
        surveys = list(map(self.inspection.survey_of, stage.watched(), makers))
        changed_in_place = (data for data in stage.outputs() if getattr(data, "in_place", False))
        keys = {stage.key, *self._writers_of(changed_in_place)}  # the latest change has the prints
        faults = [fault for key in keys for fault in self.inspection.faults[key]]
        return assess(stage, self._fingerprint(stage), self.inspection.record(stage.key), faults, surveys)

    def _fingerprint(self, stage: Stage) -> str:
        return fingerprint(stage)

    def _describe(self, output: Output) -> None:
        description = output.describe()
        for data in (output.data, getattr(output, "final", output.data)):
            self.context.described[data.location] = description

    def _goes_on(self, repeat: Repeat, count: int) -> bool:
        """Work that is there decides, so that other resources undo none of it."""
        if self._has_finished(repeat.then(count)):
            return False
        first = repeat.round(count)[0]
        return self.inspection.record(first.key).fingerprint == fingerprint(first) or repeat.is_needed(count)

    def _has_finished(self, stage: Stage) -> bool:
        record = self.inspection.record(stage.key)
        has_outputs = all(output.data.scratch or output.own_mark().get("finished") for output in outputs_of(stage))
        return bool(record.receipt()) and has_outputs and record.fingerprint == fingerprint(stage)

    def _position(self, stage: Stage) -> int:
        return next(position for position, each in enumerate(self.stages) if each.key == stage.key)

    def _is_before(self, data: Data, stage: Stage) -> bool:
        return data.location in self.makers and self._position(self.makers[data.location]) < self._position(stage)

    def _made_here(self, stage: Stage, data: Data) -> bool:
        """Say whether an earlier stage answers for an input. It does not once that has been changed in place."""
        return self._is_before(data, stage) and "before" not in mark_of(data, self.folder)

    def _lost_makers(self, stage: Stage) -> list[Stage]:
        """Return the stages that have to make lost scratch again before this one can run, in order."""
        makers = (self.makers[data.location] for data in stage.inputs() if self._is_before(data, stage))
        lost = [maker for maker in makers if any(fault.data.scratch for fault in self.inspection.faults[maker.key])]
        return [each for maker in lost for each in (*self._lost_makers(maker), maker)]

    def _writers_of(self, written: Iterable[Data]) -> list[str]:
        marks = (mark_of(data, self.folder) for data in written)
        return [mark["stage"] for mark in marks if self.folder.owns(mark) and "stage" in mark]

    def _find_damage(self, message: str) -> bool:
        """Read all of the outputs that an error names, and say whether a stage can mend any."""
        named = [stage.key for location, stage in self.makers.items() if str(location) in message]
        self.inspection.restore_metadata(named)
        self.inspection.look(named, deep=True)
        return any(self.inspection.faults[key] for key in named)

    def _check_values(self, stage: Stage) -> None:
        for data in stage.inputs():
            is_there = not (self.context.is_coming(data) and self._is_before(data, stage))
            if is_there and (stage.key, data.location) not in self._checked:
                stage.check_values(data)
                self._checked.add((stage.key, data.location))

    def _check_ownership(self, outputs: Sequence[Output], retired: Sequence[Rows]) -> None:
        """Unasked, a run replaces only what it wrote itself and nobody has changed since."""
        leaving = [Output(self.stages[-1], data) for data in retired if storage.exists(data.location)]
        for output in leaving:
            check_removable(output.data)  # type: ignore[arg-type]
        if self.context.overwrite:
            return
        found = {str(output.data): output.at_stake() or self._changes_in(output) for output in outputs}
        found |= {str(output.data): foreign_in_array(output) or self._changes_in(output) for output in leaving}
        lines = [f"{place} {problem}." for place, problem in found.items() if problem]
        if len(lines) == 1:
            raise DataError(f"{lines[0]} {REPLACE}")
        if lines:
            advice = "Choose other names, or replace all of these with overwrite=True (--overwrite)."
            raise DataError(
                "\n".join(["This run would replace what is not its own:", *(f"  {x}" for x in lines), advice])
            )

    def _changes_in(self, output: Output) -> str:
        data, mark = output.data, output.mark()
        record = self.inspection.record(mark.get("stage", output.stage.key))
        if record.is_originals(data):
            return f"belongs to the run in {record.at}, of which this one is a copy"
        if not isinstance(data, Rows | Folder) or data.scratch or _is_taken_as_it_is(output):
            return ""
        if edits := self.inspection.edits_in(data):
            choice = ". Another tmp_folder works on it as it is now; overwriting starts from the copy of its original"
            choice *= getattr(data, "in_place", False)
            return f"has been changed since blockseg wrote it, perhaps on purpose: {some_of(edits)}{choice}"
        if not mark.get("finished") or not self._inspected or self.folder.holds(data.location):
            return ""
        if data.location not in self.inspection.vouched:
            cause = "it had another name then" if record.fingerprint else f"{record.path} is missing or damaged"
            return f"may have been changed since blockseg wrote it, which cannot be told: {cause}"
        if mark.get("region") and not mark.get("users_data_around") and isinstance(data, Dataset):
            volume, has_all = data.open(), storage.has_one_writer(data.location)  # then its print covers all of it
            blocks = () if has_all else blocks_with_data(volume, Grid(volume.shape, record.outputs[0].cell))
            if not set(blocks) <= set(record.units.tolist()):
                return "has been given data outside the region that blockseg wrote"
        return ""

    def _enter(self, done: Sequence[Stage], current: Stage | None) -> None:
        if is_transient(self.folder.path):  # no tool will look at it
            return
        ends = [data for stage in self.stages for data in stage.outputs() if not isinstance(data, Store)]
        manifest.enter(self.context, self.stages[-1], done, current, ends)


def _is_taken_as_it_is(output: Output) -> bool:
    """Say whether it is about to be changed in place for the first time."""
    return getattr(output.data, "in_place", False) and not output.own_mark()


def position_of(name: str, stages: Sequence[Stage]) -> int:
    """Return where the first stage of this name or label is."""
    for position, stage in enumerate(stages):
        if name in (stage.name, stage.label):
            return position
    names = dict.fromkeys(stage.name for stage in stages)
    raise ConfigError(f"There is no stage {name!r}. Choose one of: {', '.join(names)}.")


def some_of(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if names[3:] else "")


def _reserve(data: Data, run: Path, stack: ExitStack) -> None:
    """Keep other runs from an output that this one will write, also before it exists."""
    container = Path(data.location.path).resolve()
    try:
        container.parent.mkdir(parents=True, exist_ok=True)
        path = container.with_name(f".{container.name}.{digest(data.location.key)[:8]}.claim")
        stack.enter_context(passing_claim(path, run=str(run)))
    except Claimed as taken:
        first = taken.holder
        raise StageError(
            f"{data} is in use: the run in {first.get('run')} is to write it (process {first.get('pid')} on "
            f"{first.get('host')}). Wait for it, or choose another output."
        ) from None
    except (OSError, StageError):  # the folder takes no files or no locks, and the marks still keep two writers apart
        pass
