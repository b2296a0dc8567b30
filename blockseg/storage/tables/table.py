"""A file of named arrays, any rows of which can be read without the rest.

Layout: MAGIC, the length and the checksum of the header, a JSON header {name: [dtype, shape, offset]}, then each raw
array, padded to 8 bytes and followed by the checksums of its pages. A page is as many whole rows as fit in 64 KiB,
or one. A packed array has each page deflated, with the first bytes of all its rows first, and in the header also where
these pages end. Tables of the first release have only the length, the header and the arrays.
"""

import itertools
import json
import math
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from isal import isal_zlib
from numpy.typing import ArrayLike

from blockseg.errors import Damaged
from blockseg.storage.files import ABSENT, REMAKE, checksum, replacing

MAGIC = b"\x89blksg2\n"
PAGE_BYTES, MAX_HEADER_BYTES = 2**16, 2**24
_BARE = -15  # deflate without a frame


class _Packed(np.ndarray):
    pass


def packed(values: np.ndarray) -> np.ndarray:
    """Mark an array to be stored compressed. That suits those that are read in long stretches."""
    return values.view(_Packed)


class _Column:
    def __init__(self, dtype: str, shape: Sequence[int], offset: int, cuts: Sequence[int] = ()) -> None:
        self.dtype, self.shape, self.offset, self.cuts = np.dtype(dtype), tuple(shape), offset, cuts
        self.row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        self.page_rows = max(PAGE_BYTES // max(self.row_bytes, 1), 1)
        self.data_end = offset + (cuts[-1] if cuts else shape[0] * self.row_bytes)
        self.sums_offset = self.data_end + -self.data_end % 8
        self.end = self.sums_offset + 8 * len(self.pages(0, shape[0]))
        self.checked: set[int] = set()

    def pages(self, start: int, stop: int) -> range:
        return range(start // self.page_rows, -(-stop // self.page_rows))

    def span(self, first_page: int, stop_page: int) -> tuple[int, int]:
        return first_page * self.page_rows, min(stop_page * self.page_rows, self.shape[0])

    def split(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the pages, as rows of bytes."""
        rows = values.reshape(-1).view(np.uint8).reshape(len(values), self.row_bytes)
        return (rows[start : start + self.page_rows] for start in range(0, len(rows), self.page_rows))

    def sums(self, values: np.ndarray) -> bytes:
        return b"".join(checksum(page).to_bytes(8, "little") for page in self.split(values))

    def read(self, file: BinaryIO, base: int, start: int, out: np.ndarray) -> bool:
        """Fill `out` from this row on, and say whether all was there."""
        if not self.cuts:
            file.seek(base + self.offset + start * self.row_bytes)
            return file.readinto(out) == out.nbytes  # type: ignore[attr-defined]
        file.seek(base + self.offset + self.cuts[start // self.page_rows])
        for number, page in enumerate(self.split(out), start // self.page_rows):
            try:
                raw = isal_zlib.decompress(file.read(self.cuts[number + 1] - self.cuts[number]), _BARE, page.size + 1)
                page.T[:] = np.frombuffer(raw, np.uint8).reshape(page.shape[::-1])
            except (isal_zlib.error, ValueError):  # type: ignore[misc]
                return False
        return True


def write_table(path: Path, **arrays: np.ndarray) -> None:
    header, contents, offset = {}, [], 0
    for name, array in arrays.items():
        values = np.ascontiguousarray(array)
        entry: list[Any] = [values.dtype.str, values.shape, offset]
        parts: list[Any] = [values.reshape(-1).view(np.uint8).data]
        if isinstance(array, _Packed):
            parts = [isal_zlib.compress(page.T.copy(), 1, _BARE) for page in _Column(*entry).split(values)]
            entry.append([0, *itertools.accumulate(map(len, parts))])
        header[name], column = entry, _Column(*entry)
        contents += [*parts, bytes(column.sums_offset - column.data_end) + column.sums(values)]
        offset = column.end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as file:
        file.write(MAGIC + struct.pack("<QQ", len(text), checksum(text)) + text)
        for content in contents:
            file.write(content)


def write_parcels(path: Path, addresses: np.ndarray, **arrays: np.ndarray) -> list[int]:
    """Write rows grouped by address, so that each reader fetches only its own. Return the addresses in use."""
    if np.any(addresses[1:] < addresses[:-1]):
        order = np.argsort(addresses, kind="stable")
        addresses, arrays = addresses[order], {name: array[order] for name, array in arrays.items()}
    starts = np.flatnonzero(np.r_[len(addresses) > 0, addresses[1:] != addresses[:-1]])
    write_table(path, addresses=addresses[starts], starts=np.r_[starts, len(addresses)], **arrays)
    return addresses[starts].tolist()


class Table:
    """Each page is checked when this object first reads it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            length, expected = file.read(8), None
            self._has_sums = length == MAGIC
            if self._has_sums:
                length, expected = file.read(8), int.from_bytes(file.read(8), "little")
            text = file.read(min(int.from_bytes(length, "little"), MAX_HEADER_BYTES))
            try:
                header = json.loads(text) if expected in (None, checksum(text)) else None
                self._columns = {name: _Column(*entry) for name, entry in header.items()}  # type: ignore[union-attr]
            except (ValueError, TypeError, LookupError, AttributeError, SyntaxError):
                raise self._damaged("has a damaged header") from None
            self._start = file.tell()
            size = max((each.end if self._has_sums else each.data_end for each in self._columns.values()), default=0)
            if os.fstat(file.fileno()).st_size < self._start + size:
                raise self._damaged("is cut short")

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.rows(name, 0, self.length(name))

    def length(self, name: str) -> int:
        return self._columns[name].shape[0]

    def rows(self, name: str, start: int, stop: int) -> np.ndarray:
        column, start, stop = self._columns[name], int(start), int(stop)
        self._require_rows(name, start, stop)
        pages = column.pages(start, stop)
        if start == stop or (self._is_checked(column, pages) and not column.cuts):
            return self._read(column, [(start, stop)])
        first, last = column.span(pages.start, pages.stop)
        values = self._read(column, [(first, last)])[start - first : stop - first]
        return values.copy() if 2 * len(values) < last - first else values  # a view would keep its pages in memory

    def take(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Return the given rows, reading only the pages that hold them."""
        column, rows = self._columns[name], np.asarray(rows, np.int64)
        if not rows.size:
            return self.rows(name, 0, 0)[rows]
        self._require_rows(name, rows.min(), rows.max() + 1)
        pages = rows // column.page_rows
        first = int(pages.min())
        pages -= first
        used = np.zeros(pages.max() + 1, bool)
        used[pages] = True
        runs = np.flatnonzero(np.diff(used, prepend=False, append=False)).reshape(-1, 2) + first
        values = self._read(column, [column.span(*run) for run in runs.tolist()])
        skipped = (np.cumsum(~used) + first) * column.page_rows
        return values.take(rows - (skipped[pages] if len(runs) > 1 else skipped[0]), axis=0)

    def search(self, name: str, values: ArrayLike, side: Literal["left", "right"] = "left") -> Any:
        """`np.searchsorted` in a sorted column. Only the rows on either side of an answer are needed to prove it."""
        column, length = self._columns[name], self.length(name)
        if length <= column.page_rows or column.cuts:
            return _search(self[name], np.asarray(values), side)
        with self._opened() as file:
            try:
                mapped = np.memmap(file, column.dtype, "r", self._start + column.offset, column.shape)
            except ValueError:
                raise self._damaged("is cut short") from None
        rows = _search(mapped, np.asarray(values), side)
        if not self._is_checked(column, column.pages(0, length)):
            beside = np.clip([rows - 1, rows], 0, length - 1) // column.page_rows
            for page in set(np.flatnonzero(np.bincount(beside.ravel())).tolist()) - column.checked:
                self._read(column, [column.span(page, page + 1)])
        return rows

    def check(self) -> None:
        """Read all of it, a piece at a time."""
        for column in self._columns.values():
            column.checked.clear()
            for page in column.pages(0, column.shape[0])[::64]:
                self._read(column, [column.span(page, page + 64)])

    def parcel_rows(self, address: int) -> tuple[int, int]:
        """Return where the rows that `write_parcels` filed under this address start and stop."""
        addresses, starts = self["addresses"], self["starts"]
        return starts[np.searchsorted(addresses, address)], starts[np.searchsorted(addresses, address, "right")]

    def parcel(self, address: int, *names: str) -> list[np.ndarray]:
        start, stop = self.parcel_rows(address)
        return [self.rows(name, start, stop) for name in names]

    def _require_rows(self, name: str, start: int, stop: int) -> None:
        if not 0 <= start <= stop <= self.length(name):
            raise IndexError(f"{self.path} has {self.length(name)} rows of {name!r}, not {start} to {stop}.")

    def _is_checked(self, column: _Column, pages: range) -> bool:
        return not self._has_sums or column.checked.issuperset(pages)

    def _read(self, column: _Column, spans: list[tuple[int, int]]) -> np.ndarray:
        """Join these ranges of rows. Each consists of whole pages, unless it is checked already and not packed."""
        values = rest = np.empty((sum(stop - start for start, stop in spans), *column.shape[1:]), column.dtype)
        if not len(values):
            return values
        with self._opened() as file:
            for start, stop in spans:
                part, rest, pages = rest[: stop - start], rest[stop - start :], column.pages(start, stop)
                if not column.read(file, self._start, start, part):
                    raise self._damaged("cannot be unpacked" if column.cuts else "is cut short")
                if not self._is_checked(column, pages):
                    file.seek(self._start + column.sums_offset + 8 * pages.start)
                    if file.read(8 * len(pages)) != column.sums(part):
                        raise self._damaged("fails its checksum")
                    column.checked.update(pages)
        return values

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                yield file
        except ABSENT:
            raise self._damaged("is missing") from None

    def _damaged(self, fault: str) -> Damaged:
        return Damaged(f"{self.path.absolute()} {fault}. {REMAKE}")


def _search(column: np.ndarray, values: np.ndarray, side: Literal["left", "right"]) -> Any:
    """With integers of two types, NumPy would convert the whole column, and perhaps to floats."""
    if values.dtype == column.dtype or not {values.dtype.kind, column.dtype.kind} <= set("ui"):
        return np.searchsorted(column, values, side)
    rows, limits = np.searchsorted(column, values.astype(column.dtype), side), np.iinfo(column.dtype)
    return np.where(values < limits.min, 0, np.where(values > limits.max, len(column), rows))[()]
