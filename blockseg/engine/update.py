"""Brings the last stages of a finished run up to date. It looks only at the files that it is about to replace."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from blockseg.engine.chain import Chain, some_of
from blockseg.engine.context import Context
from blockseg.engine.data.prints import parts_of
from blockseg.engine.driver import manifest
from blockseg.engine.driver.execution import Todo
from blockseg.engine.driver.outputs import with_copies
from blockseg.engine.driver.outputs.arrays import Publish
from blockseg.engine.stage import Stage
from blockseg.errors import DataError
from blockseg.storage.data import Rows
from blockseg.targets.local import usable_cores

_UNITS_HERE = 64  # fewer are done before a queue would have started them


class Update(Chain):
    def __init__(self, context: Context, entry: dict[str, Any]) -> None:
        super().__init__(context, manifest.kept_stages(context, entry))
        self.entry, self._inspected = entry, math.inf

    def apply(self) -> None:
        with self.folder.driving():
            self.inspection.restore_metadata(stage.key for stage in self.stages)
            for place, stage in enumerate(self.stages):
                if not (todo := self._todo(stage)).is_due:
                    continue
                units = set(todo.record.units.tolist()) - todo.record.lines.keys()
                is_staged = any(stage.working(data) != data.location for data in stage.outputs())
                self.inspection.look([stage.key], only=None if is_staged else units)
                if len(todo.record.units if is_staged else units) <= _UNITS_HERE:
                    stage = replace(stage, context=replace(self.context, target="local", max_jobs=usable_cores()))
                self._make(stage, self.stages[:place])
            manifest.renew(self.folder, self.entry["last"], self.stages)

    def check_writable(self, units: set[int]) -> None:
        """Raise if these units of the segments could not be written. Another update may be under way meanwhile."""
        self.inspection.restore_metadata(stage.key for stage in self.stages)
        self._todo(stage := next(stage for stage in self.stages if "segments" in stage.roles()))
        output = stage.outputs()[0]
        record = self.inspection.record(self.makers[output.location].key)
        units = units & record.lines.keys() if record.key == stage.key else set(record.lines)
        parts = parts_of(output, record.outputs[0].cell)
        findings = (parts.examine(unit, record.lines[unit][1][0]) for unit in units)
        if (edited := [name for each in findings if each for name in each.edited]) and record.receipt():
            raise DataError(
                f"{output} has been changed since blockseg wrote it, and this edit would replace that: "
                f"{some_of(edited)}. Keep a copy, and run the command that made it again with --overwrite."
            )

    def _steps_of(self, stage: Stage) -> Iterable[Stage]:
        return with_copies(stage)

    def _todo(self, stage: Stage) -> Todo:
        """Raise if more has changed than an update can mend."""
        known = self.inspection.record(stage.key).inputs
        self.inspection.surveys |= {data.location: each for data, each in zip(stage.watched(), known, strict=False)}
        if len(known) == len(stage.watched()) and not ((todo := self._assess(stage)).anew and _writes_by_unit(stage)):
            return todo
        raise DataError(
            f"{stage.outputs()[0]} is not as the run in {self.folder.path} left it: it was moved, filtered or made "
            "anew since. Run the command that made it again."
        )

    def _fingerprint(self, stage: Stage) -> str:
        """The settings are those of the run, so what it has written stands."""
        return self.inspection.record(stage.key).fingerprint if _writes_by_unit(stage) else super()._fingerprint(stage)

    def _made_with(self, done: Sequence[Stage], stage: Stage) -> dict[str, Any]:
        return self.entry["made_with"]


def _writes_by_unit(stage: Stage) -> bool:
    return any(isinstance(data, Rows) for data in stage.outputs()) and not isinstance(stage, Publish)
