"""Results that users read: arrays with a row per id, and text files."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from blockseg import storage
from blockseg.engine.parameters import KeyParameter, PathParameter
from blockseg.engine.products import MARK, Dataset, Layout, Product, fit, new_mark
from blockseg.engine.run_folder import RunFolder
from blockseg.engine.stage import digest
from blockseg.errors import DataError
from blockseg.stages.id_tables import TableStage
from blockseg.stages.write import is_dense
from blockseg.storage import Location
from blockseg.storage.files import read_json, write_json
from blockseg.storage.nodes import open_node
from blockseg.storage.store import Store

ROWS_PER_CHUNK, ROWS_PER_UNIT = 2**17, 2**20


class WriteRows(TableStage):
    """Writes the array `output_path/output_key` from a table, a stretch of rows at a time."""

    unit_name = "range"
    dtype: DTypeLike = "uint64"

    output_path = PathParameter()
    output_key = KeyParameter()

    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def rows(self, start: int, stop: int) -> np.ndarray:
        raise NotImplementedError

    def attrs(self) -> dict[str, Any]:
        return {"layout": "sparse"}

    def inputs(self) -> Sequence[Location | Store]:
        return [self.table.store]

    def products(self) -> Sequence[Product]:
        return [self.result]

    def memory(self) -> float:
        return 1.0

    @cached_property
    def result(self) -> Dataset:
        return Dataset(self.location("output"), self._layout, self.run_folder)

    def _layout(self) -> Layout | None:
        if (maker := self.maker_of(self.table.store.location)) and not maker.complete():
            return None
        shape = self.shape()
        return Layout(shape, self.dtype, (ROWS_PER_CHUNK, *shape[1:]), (ROWS_PER_UNIT, *shape[1:]))

    def units(self) -> np.ndarray:
        return np.arange(-(-self.shape()[0] // ROWS_PER_UNIT))

    def process(self, unit: int) -> None:
        array = storage.open_array(self.result.working, writable=True)
        start, stop = unit * ROWS_PER_UNIT, min((unit + 1) * ROWS_PER_UNIT, array.shape[0])
        box = (slice(start, stop), *(slice(0, size) for size in array.shape[1:]))
        array[box] = fit(self.rows(start, stop), array.dtype, self.result.location)

    def finish(self, results: dict[int, Any]) -> None:
        self.result.update_attrs(self.attrs())


class WritePerId(WriteRows):
    """The id is the row. Where ids are too sparse for that, each that occurs has a row which starts with it."""

    def values(self, start: int, stop: int) -> np.ndarray:
        """Return the 2-D values of these rows of the table, with the id as the first column."""
        raise NotImplementedError

    def dense_rows(self, start: int, stop: int) -> np.ndarray:
        """Return the 2-D rows of these ids if none of them occurs, with the last columns of `values`."""
        raise NotImplementedError

    @property
    def is_dense(self) -> bool:
        return is_dense(self.table.largest_id, len(self.table))

    def shape(self) -> tuple[int, ...]:
        return (self.table.largest_id + 1 if self.is_dense else len(self.table), *self.rows(0, 0).shape[1:])

    def rows(self, start: int, stop: int) -> np.ndarray:
        if not self.is_dense:
            return self.values(start, stop)
        rows = self.dense_rows(start, stop)
        values = self.values(self.table.rows_below(start), self.table.rows_below(stop))
        rows[values[:, 0].astype(np.int64) - start] = values[:, -rows.shape[1] :]
        return rows[:, 0] if rows.shape[1] == 1 else rows

    def attrs(self) -> dict[str, Any]:
        return {"layout": "dense" if self.is_dense else "sparse"}


class TextFile(Product):
    """A file that appears by rename. It has no room for a mark, so that is in the run folder."""

    scratch = False

    def __init__(self, path: str, opening: str, run_folder: RunFolder) -> None:
        """A file that starts with `opening` is an earlier result of the same kind, and may be replaced."""
        self.location, self.path, self._opening = Location(path), Path(path), opening.encode()
        self._mark = run_folder.receipt(digest(path)).with_suffix(".mark")

    def mark(self) -> dict[str, Any]:
        mark = (read_json(self._mark) or {}).get(MARK, {})
        return mark if mark.get("content") == self._content() else {}

    def check(self, overwrite: bool) -> None:
        if not self.location.path or self.location.is_remote or self.path.is_dir():
            raise DataError(
                f"Cannot write the file {self.location.path!r}. Give the path of a file, not a folder or URL."
            )
        open_node(Location(str(self.path.parent))).check_writable()
        if self._head() and not self._head().startswith(self._opening) and not overwrite:
            raise DataError(
                f"{self.path} holds something that blockseg did not write. "
                "Choose another name, or replace it with overwrite=True."
            )

    def begin(self, attempt: str) -> None:
        self._mark.unlink(missing_ok=True)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.unlink(missing_ok=True)

    def seal(self, attempt: str, token: str) -> None:
        write_json(self._mark, new_mark(attempt, token, content=self._content()))

    def _head(self) -> bytes:
        if not self.path.is_file():
            return b""
        with self.path.open("rb") as file:
            return file.read(2**20)

    def _content(self) -> str:
        return f"{self.path.stat().st_size} {hashlib.sha256(self._head()).hexdigest()}" if self.path.is_file() else ""
