"""Finds the units of one stage that are left to do, and has them done in an order that no kill can fool."""

import hashlib
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockseg import storage
from blockseg.engine.block_stage import BlockStage
from blockseg.engine.data.job_folder import JobFolder
from blockseg.engine.data.marks import MARK, token_of
from blockseg.engine.data.prints import CONTENT, STAMP, Tables
from blockseg.engine.data.record import Record, Survey, Written
from blockseg.engine.data.run_folder import FORMAT, digest
from blockseg.engine.driver.guarded import Guarded, prove_claims
from blockseg.engine.driver.inspection import NO_UNIT, Fault
from blockseg.engine.driver.launch import launch
from blockseg.engine.driver.outputs import outputs_of
from blockseg.engine.driver.outputs.arrays import Publish
from blockseg.engine.driver.outputs.kinds import Output
from blockseg.engine.jobs.dealing import discard_jobs
from blockseg.engine.stage import Stage
from blockseg.engine.values import essence
from blockseg.storage.blocks import Grid
from blockseg.storage.data import Data, Dataset, File, Rows
from blockseg.storage.files import file_checksum, read_json, write_json
from blockseg.storage.tables.store import Store


def fingerprint(stage: Stage) -> str:
    """Return what changes whenever all of a stage's units must run again."""
    layouts = [stage.describe(data) for data in stage.outputs() if isinstance(data, Rows)]
    forms = [[list(each.shape), each.dtype.name, list(each.chunks), each.n_channels] for each in layouts]
    forms = [[*form, "sharded"] if stage.is_sharded else form for form in forms]
    units = hashlib.sha256(np.ascontiguousarray(stage.units(), np.int64).data).hexdigest()
    salt = read_json(salt_file(stage))
    facts = [_facts(stage, data) for data in stage.inputs()]
    return digest([stage.name, essence(stage), essence(stage.settings()), facts, forms, units, salt])


def salt_file(stage: Stage) -> Path:
    """A file whose content enters the stage's fingerprint, to make it run again."""
    return stage.context.folder.receipt(stage.key).with_suffix(".salt")


def _facts(stage: Stage, data: Data) -> Any:
    if isinstance(data, Dataset):
        form = stage.context.form(data)
        decoding = None if data.location in stage.context.described else data.array().decoding
        return [form.shape, form.dtype.name, form.n_channels, form.axes, decoding]
    if isinstance(data, Rows):
        return data.array().decoding
    return file_checksum(data.path) if isinstance(data, File) else token_of(data)


class Todo(NamedTuple):
    """A stage's record as the next attempt would begin with it, beside the one that there is."""

    earlier: Record
    record: Record
    anew: bool  # nothing of its outputs is kept
    is_due: bool
    has_faults: bool  # if it is not due, they are in scratch and can wait for a stage that reads it

    @property
    def has_work(self) -> bool:
        return self.anew or len(self.record.lines) < len(self.record.units)


def assess(stage: Stage, settled: str, earlier: Record, faults: Sequence[Fault], surveys: list[Survey]) -> Todo:
    """`settled` is the stage's fingerprint."""
    outputs, units, receipt = outputs_of(stage), np.asarray(stage.units(), np.int64), earlier.receipt()
    record = Record(earlier.folder, stage.key, settled, units=units)
    record.inputs = surveys
    marks = [output.own_mark() for output in outputs]
    if record.fingerprint != earlier.fingerprint:
        return Todo(earlier, record, True, True, False)
    stale = _stale_units(stage, earlier, record)
    stale |= set(stage.outdated({unit: line[0] for unit, line in earlier.lines.items()}))
    stale |= set(units.tolist()) if receipt and stage.can_improve(receipt["summary"]) else set()
    is_due = bool(stale) or not receipt or not all(mark.get("finished") for mark in marks)
    is_due |= any(not fault.data.scratch for fault in faults)
    anew = not all(output.is_on_top() for output in outputs if output.has_parts)
    stale |= {fault.unit for fault in faults}
    # Files of no unit are written by `finish`, or by a stage's only unit. Only arrays and stores have prints.
    is_whole = len(units) == 1 and (NO_UNIT in stale or not all(output.has_parts for output in outputs))
    if not (anew or is_whole or receipt.get("results_lost")):
        record.lines = {unit: line for unit, line in earlier.lines.items() if unit not in stale}
    return Todo(earlier, record, anew, is_due, bool(faults))


def _stale_units(stage: Stage, earlier: Record, record: Record) -> set[int]:
    stale = np.zeros(len(record.units), bool)
    for data, then, now in zip(stage.watched(), earlier.inputs, record.inputs, strict=False):
        if len(changed := now.changes_since(then)):
            if isinstance(stage, BlockStage) and isinstance(data, Dataset):
                grid = Grid(stage.context.form(data).shape, now.cell)
                stale |= grid.touch(stage.reach(data, record.units, stage.halo), changed)
            else:
                stale[:] = True
    return set(record.units[stale].tolist())


def execute(stage: Stage, todo: Todo, made_with: dict[str, Any]) -> Record:
    """Return the stage's new record. `made_with` is what the marks of its arrays are to say of their making."""
    started, outputs = time.time(), outputs_of(stage)
    record = todo.earlier if _can_resume(todo, outputs) else _begin(stage, todo, outputs)
    record.watch(stage.watched(), todo.record.inputs)
    record.save()
    claims = [output.claim() for output in outputs]
    finished = record.lines.keys() - record.jobs.results().keys()  # the others still count for this attempt's jobs
    units = record.units[~np.isin(record.units, np.fromiter(finished, np.int64))]
    if len(units):
        record.lines = launch(stage, record, units, Guarded(stage.context, stage=stage, claims=claims)) | record.lines
    if not isinstance(stage, Publish):
        prove_claims(stage, outputs, claims)
    record.lines = dict(sorted(record.lines.items()))
    summary = stage.finish({unit: line[0] for unit, line in record.lines.items()}) or {}
    record.outputs = [_seal(record, number, output, made_with) for number, output in enumerate(outputs)]
    record.save()
    write_receipt(stage, record, units=len(units), summary=summary, versions=made_with["versions"], started=started)
    if isinstance(stage, Publish):
        storage.remove(stage.draft.location)
    return record


def write_receipt(stage: Stage, record: Record, **content: Any) -> None:
    receipt = {"format": FORMAT, "stage": stage.name, "label": stage.label, "key": stage.key, "finished": time.time()}
    receipt |= {"attempt": record.attempt, "settings": stage.settings()}
    write_json(record.folder.receipt(stage.key), receipt | content)


def _can_resume(todo: Todo, outputs: Sequence[Output]) -> bool:
    """Say whether the jobs of the earlier attempt may go on: it is unfinished, and all that it did still holds."""
    earlier, record = todo.earlier, todo.record
    has_moved, has_stale_units = earlier.at != str(earlier.folder.path), len(record.lines) < len(earlier.lines)
    if todo.anew or earlier.receipt() or has_moved or has_stale_units:
        return False
    is_same = all(not len(now.changes_since(then)) for then, now in zip(earlier.inputs, record.inputs, strict=False))
    return is_same and not todo.has_faults and all(output.is_begun(earlier.attempt) for output in outputs)


def _begin(stage: Stage, todo: Todo, outputs: Sequence[Output]) -> Record:
    record, folder = todo.record, stage.context.folder
    for path in folder.jobs("").glob(f"{stage.key}*"):
        discard_jobs(JobFolder(path))
    record.attempt, record.at = uuid.uuid4().hex[:8], str(folder.path)
    folder.receipt(stage.key).unlink(missing_ok=True)
    mark = {"format": FORMAT, "run": folder.manifest["id"], "stage": stage.key, "attempt": record.attempt}
    for output in outputs:
        output.begin(mark | {"finished": False, "token": ""}, anew=todo.anew)
    record.outputs = [output.written() for output in outputs]
    for number, (then, now) in enumerate(zip(todo.earlier.outputs, record.outputs, strict=False)):
        if now.mark.get("users_data_around") and then.cell == now.cell:
            prints = then.around | {str(unit): line[1][number] for unit, line in todo.earlier.lines.items()}
            outside = prints.keys() - set(map(str, record.units.tolist()))
            now.around = {part: prints[part] for part in outside if int(prints[part][STAMP], 16)}  # if it is sound
    return record


def _seal(record: Record, number: int, output: Output, made_with: dict[str, Any]) -> Written:
    others = other_files(output.data, record)
    content = [line[1][number][CONTENT] for line in record.lines.values()], [each[CONTENT] for each in others.values()]
    attrs = {key: value for key, value in output.data.attrs.items() if key != MARK and isinstance(output.data, Store)}
    more = {"finished": True, "token": digest([record.fingerprint, content, attrs])}
    output.seal(more | ({} if isinstance(output.data, Store) else {"made_with": made_with}))
    written = output.written()
    written.others, written.around = others, record.outputs[number].around
    return written


def other_files(data: Data, record: Record) -> dict[str, str]:
    """Return the prints of a store's files that belong to no unit, once they are on the disk."""
    if not isinstance(data, Store):
        return {}
    names = sorted({path.name for path in data.path.glob("*.table")} - {f"{unit}.table" for unit in record.lines})
    tables = Tables(data, names)
    for place in range(len(names)):
        tables.sync(-1 - place)
    return {name: tables.print(-1 - place) for place, name in enumerate(names)}
