"""Tables with rows per id, made without any job holding all ids.

Each unit tallies its own ids. A sample of those splits all ids into ranges with about equally many rows, and each
range then gathers and merges its rows from the units.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from blockseg.storage.tables.store import Store, runs
from blockseg.storage.tables.table import Table, write_table

SAMPLES_PER_RANGE = 100
BUNDLED = "bundled"  # the attribute of bundles, and of a table that was merged from them
SENDERS = "senders"  # the column of a bundle that says which unit a row is from
_MOST_GAPS, _LEAST_GAP = 15, 1 / 4096  # of a unit's span of ids
_READS_PER_UNIT = 8  # up to which bundles cost more than they save

Columns = dict[str, np.ndarray]


def needs_bundles(reads: int, units: int, ranges: int) -> bool:
    """Say whether so many ranges read from each unit that they had better read from bundles as large as a range."""
    return reads > _READS_PER_UNIT * units + ranges**2


class Tallies(Store):
    """The rows that many units wrote, each sorted by the column `ids`."""

    units_column, rows_per_sample = "units", 10_000

    def write(self, unit: int, rows: Columns) -> list[Any]:
        """Return what `finish` needs of the unit: the lowest and highest id of each cluster of ids, and a sample.

        The background and the ids of neighbouring blocks lie far from a block's own, with whole ranges in between.
        """
        write_table(self.file(unit), **rows)
        if not len(ids := rows["ids"]):
            return []
        gaps, least = np.diff(ids), max(_LEAST_GAP * int(ids[-1] - ids[(ids != 0).argmax()]), 1)
        wide = np.flatnonzero((gaps > least) | ((ids[:-1] == 0) & (gaps > 0)))
        cuts = np.sort(wide[np.argsort(gaps[wide])[-_MOST_GAPS:]])
        sample = ids[unit * 7919 % self.rows_per_sample :: self.rows_per_sample]
        return [ids[np.r_[0, cuts + 1]].tolist(), ids[np.r_[cuts, -1]].tolist(), *sample]

    def finish(self, sketches: Mapping[int, Sequence[Any]], first_ids: np.ndarray | None = None) -> None:
        filled = {unit: _clustered(sketch) for unit, sketch in sorted(sketches.items()) if sketch}
        if not filled and self.file(unit := min(sketches, default=0)).exists():  # it tells the types of the columns
            filled = {unit: [[0], [0]]}
        samples = np.sort(np.fromiter((sample for sketch in filled.values() for sample in sketch[2:]), np.uint64))
        if first_ids is None:
            first_ids = np.unique(np.r_[np.zeros(1, np.uint64), samples[SAMPLES_PER_RANGE::SAMPLES_PER_RANGE]])
        members, sizes = np.fromiter(filled, np.int64), np.array([len(each) - 2 for each in filled.values()], np.int64)
        lowest, highest = (np.fromiter((x for each in filled.values() for x in each[i]), np.uint64) for i in (0, 1))
        write_table(
            self.file("index"),
            **{self.units_column: np.repeat(members, [len(sketch[0]) for sketch in filled.values()])},
            lowest=lowest,
            highest=highest,
            first_ids=first_ids,
            first_units=members[np.unique((np.cumsum(sizes) - sizes) // SAMPLES_PER_RANGE, return_index=True)[1]],
        )

    @property
    def first_ids(self) -> np.ndarray:
        """The lowest id that each range could hold."""
        return self["index"]["first_ids"]

    @property
    def first_units(self) -> np.ndarray:
        """The unit with which each bundle begins. An index of the first release has none."""
        return index["first_units"] if "first_units" in (index := self["index"]) else np.empty(0, np.int64)

    @property
    def is_scattered(self) -> bool:
        index, first_ids = self["index"], self.first_ids
        first, last = (np.searchsorted(first_ids, index[name], "right") for name in ("lowest", "highest"))
        is_same = np.diff(index[self.units_column]) == 0
        reads = np.sum(last - first + 1) - np.sum(is_same & (first[1:] == last[:-1]))
        return len(self.first_units) > 0 and needs_bundles(int(reads), int(1 + np.sum(~is_same)), len(first_ids))

    @property
    def bundles(self) -> Self:
        """The same rows with a bundle as the unit, which are made only if they are scattered."""
        return self.sibling("bundles", type(self))

    @property
    def origin(self) -> dict[str, Any]:
        """The attributes to pass on to a table that is merged from these."""
        return {BUNDLED: True} if self.attrs.get(BUNDLED) else {}

    def bundle(self, number: int) -> list[int]:
        """Return the units of one bundle."""
        units = np.unique(self["index"][self.units_column])
        return units[np.searchsorted(self.first_units, units, "right") - 1 == number].tolist()

    def stretches(self, number: int) -> Iterator[tuple[int, Table, int, int]]:
        """Yield the unit, its table, and the first and end row of each part of one range."""
        low, *end = self.first_ids[number : number + 2]
        return self.between(low, end[0] - np.uint64(1) if end else np.uint64(2**64 - 1))

    def between(self, low: np.uint64, high: np.uint64) -> Iterator[tuple[int, Table, int, int]]:
        """The same for any ids, up to and with `high`."""
        index = self["index"]
        hides_zero = low == 0 and "first_units" not in index
        meets = (index["highest"] >= low) & ((index["lowest"] <= high) | hides_zero)
        for unit in np.unique(index[self.units_column][meets]).tolist():
            table = self[unit]
            yield unit, table, int(table.search("ids", low)), int(table.search("ids", high, "right"))

    def gather(self, number: int, names: Sequence[str]) -> Columns:
        """Return all rows of one range."""
        return next(self.batches(number, names, math.inf))

    def batches(self, number: int, names: Sequence[str], size: float) -> Iterator[Columns]:
        """Yield the rows of one range, each time those of as many units as give `size` rows."""
        first = self[self["index"][self.units_column][0]]
        parts, count = [[first.rows(name, 0, 0) for name in names]], 0
        for _, table, start, stop in self.stretches(number):
            if count >= size:
                yield dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))
                parts, count = [], 0
            parts.append([table.rows(name, start, stop) for name in names])
            count += stop - start
        yield dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))


def _clustered(sketch: Sequence[Any]) -> Sequence[Any]:
    """A run that the first release began has sketches with one cluster, which leaves out 0."""
    return sketch if isinstance(sketch[0], Sequence) else [[0, sketch[0]], [0, sketch[1]], *sketch[2:]]


class IdTable(Store):
    """Rows sorted by the column `ids`, in one file per range."""

    totals_column = "rows_before"

    def __len__(self) -> int:
        return int(self._rows_before[-1])

    @property
    def tallies(self) -> Tallies:
        """What it is merged from."""
        return self.sibling("blocks", Tallies)

    @property
    def sightings(self) -> Store:
        """What it says of the ids that each unit saw, in a parcel per unit. Only scattered ids need that."""
        return self.sibling("sightings", Store)

    @cached_property
    def _first_units(self) -> np.ndarray | None:
        return self.sightings["index"]["first_units"] if self.attrs.get(BUNDLED) else None

    @cached_property
    def _first_ids(self) -> np.ndarray:
        return self["index"]["first_ids"]

    @cached_property
    def _rows_before(self) -> np.ndarray:
        return self["index"][self.totals_column]

    def locate(self, ids: np.ndarray) -> Iterator[tuple[int, Table, np.ndarray, np.ndarray]]:
        """Yield each range that has any of these uint64 ids, its table, their places in `ids`, and their rows in it."""
        for number, places in runs(np.searchsorted(self._first_ids, ids, "right") - 1):
            table = self[number]
            if known := table.length("ids"):
                rows = np.minimum(table.search("ids", ids[places]), known - 1)
                found = table.take("ids", rows) == ids[places]
                yield number, table, np.arange(len(ids))[places][found], rows[found]

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Return the row of each id, or -1 if it has none."""
        found = np.full(len(ids), -1, np.int64)
        for number, _, places, rows in self.locate(ids):
            found[places] = self._rows_before[number] + rows
        return found

    def columns(self, ids: np.ndarray, *names: str) -> list[np.ndarray]:
        """Return these columns' values for each id; 0 for one that it lacks."""
        empty = [self[0].rows(name, 0, 0) for name in names]
        columns = [np.zeros((len(ids), *each.shape[1:]), each.dtype) for each in empty]
        for _, table, places, rows in self.locate(ids):
            for name, column in zip(names, columns, strict=True):
                column[places] = table.take(name, rows)
        return columns

    def look_up(self, ids: np.ndarray, *names: str, near: int | None = None) -> list[np.ndarray]:
        """As `columns`; "rows" alone is what `find` gives. `near` names a unit that saw most of these ids.

        If ids are scattered, that spares reading from every range. The `sightings` must then have been made.
        """
        if near is None or self._first_units is None:
            return self._from_ranges(ids, *names)
        bundle = max(int(np.searchsorted(self._first_units, near, "right")) - 1, 0)
        seen, *stored = self.sightings[bundle].parcel(near, "ids", *names)
        rows = np.searchsorted(seen, ids)
        is_other = rows == np.searchsorted(seen, ids, "right")
        rows[is_other] = len(seen) + np.arange(is_other.sum())
        others = self.look_up(ids[is_other], *names) if is_other.any() else [column[:0] for column in stored]
        return [np.concatenate(pair)[rows] for pair in zip(stored, others, strict=True)]

    def _from_ranges(self, ids: np.ndarray, *names: str) -> list[np.ndarray]:
        return [self.find(ids)] if names == ("rows",) else self.columns(ids, *names)

    def rows_below(self, limit: int) -> int:
        """Return how many rows have an id below `limit`."""
        number = int(np.searchsorted(self._first_ids, np.uint64(limit), "right")) - 1
        return int(self._rows_before[number] + self[number].search("ids", np.uint64(limit)))

    def rows(self, name: str, start: int, stop: int) -> np.ndarray:
        totals, parts = self._rows_before, [self[0].rows(name, 0, 0)]
        for number in range(np.searchsorted(totals, start, "right") - 1, np.searchsorted(totals, stop)):
            low, high = np.clip([start, stop], totals[number], totals[number + 1]) - totals[number]
            parts.append(self[number].rows(name, low, high))
        return np.concatenate(parts)
