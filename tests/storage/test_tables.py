"""Tables: what is read is what was written, or an error names the file."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from blockseg.errors import Damaged
from blockseg.storage import Location
from blockseg.storage.blocks import Grid
from blockseg.storage.tables.block_labels import BlockLabels
from blockseg.storage.tables.table import PAGE_BYTES, Table, packed, write_parcels, write_table

RNG = np.random.default_rng(0)
ARRAYS = {
    "flags": RNG.random(13) < 0.5,
    "ids": np.sort(RNG.integers(2**63, 2**63 + 10**5, 50_000, dtype="uint64")),
    "features": RNG.random((3, 30_000), "float32").T,
    "wide": RNG.integers(0, 99, (3, 70_001), dtype="uint8"),
    "none": np.zeros((0, 2), "int32"),
    "flat": np.zeros((5, 0)),
}


def write_released(path, **arrays):
    offsets = np.cumsum([0, *(array.nbytes for array in arrays.values())]).tolist()
    header = json.dumps({n: [a.dtype.str, a.shape, at] for (n, a), at in zip(arrays.items(), offsets, strict=False)})
    path.write_bytes(
        len(header).to_bytes(8, "little") + header.encode() + b"".join(map(np.ndarray.tobytes, arrays.values()))
    )


def write_packed(path, **arrays):
    write_table(path, **{name: packed(array) for name, array in arrays.items()})


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 64
    path.write_bytes(content)


@pytest.fixture(params=[write_table, write_packed, write_released])
def path(request, tmp_path):
    request.param(tmp_path / "0.table", **ARRAYS)
    return tmp_path / "0.table"


@pytest.mark.parametrize("name", ARRAYS)
def test_reading_is_indexing(path, name):
    rng, table, array = np.random.default_rng(1), Table(path), ARRAYS[name]
    assert (name in table, "other" in table, table.length(name)) == (True, False, len(array))
    for count in [0, 1, 2, 3, 5, 1000] if len(array) else [0]:
        rows, (start, stop) = rng.integers(0, len(array), count), np.sort(rng.integers(0, len(array) + 1, 2))
        for each in (table, Table(path)):
            for got, index in [(each.rows(name, start, stop), slice(start, stop)), (each.take(name, rows), rows)]:
                assert_array_equal(got, array[index], strict=True)
                assert (got.flags.writeable, got.flags.aligned) == (True, True)
    assert_array_equal(table[name], array, strict=True)
    table.check()
    with pytest.raises(IndexError):
        table.take(name, np.array([len(array)]))


@pytest.mark.parametrize("side", ["left", "right"])
def test_search(path, side):
    ids = ARRAYS["ids"]
    for values in (np.r_[ids[::-997], ids[::991] + 1], ids[:0], ids[-1], int(ids[777])):
        expected = np.searchsorted(ids, np.asarray(values, "uint64"), side)
        assert_array_equal(Table(path).search("ids", values, side), expected, strict=True)
    assert Table(path).search("ids", [-1, 5], side).tolist() == [0, 0]
    write_table(path, small=np.arange(5, dtype="uint8"), none=ids[:0])
    assert (Table(path).search("small", 258, side), Table(path).search("none", 3, side)) == (5, 0)


def test_only_the_pages_that_are_read_are_checked(tmp_path):
    path, ids, page = tmp_path / "0.table", np.arange(0, 100_000, 2), PAGE_BYTES // 8
    write_table(path, ids=ids)
    flip(path, path.read_bytes().index(ids[3 * page :].tobytes()) + 5)
    table = Table(path)
    assert table.take("ids", np.array([4 * page, 3 * page - 1])).tolist() == [8 * page, 6 * page - 2]
    assert table.search("ids", 11) == 6
    for read in (table.check, lambda: table.rows("ids", 4 * page - 1, 4 * page), lambda: table.search("ids", 6 * page)):
        with pytest.raises(Damaged, match=f"{path} fails its checksum.*blockseg verify"):
            read()


def test_a_packed_array_is_small_and_never_read_wrongly(tmp_path):
    path, ids = tmp_path / "0.table", np.arange(0, 20_000, 2)
    write_table(path, ids=packed(ids))
    assert path.stat().st_size < ids.nbytes / 10
    noticed = 0
    for place in range(path.stat().st_size):
        flip(path, place)
        try:
            assert_array_equal(Table(path)["ids"], ids)
        except Damaged:
            noticed += 1
        flip(path, place)
    assert noticed > 0.9 * path.stat().st_size  # the others are padding


def test_every_flipped_byte_is_noticed(tmp_path):
    path = tmp_path / "0.table"
    write_parcels(path, np.array([7, 2, 7]), values=np.arange(3))
    assert Table(path).parcel(7, "values")[0].tolist() == [0, 2]
    for place in range(path.stat().st_size):
        flip(path, place)
        with pytest.raises(Damaged, match=str(path)):
            Table(path).check()
        flip(path, place)


@pytest.mark.parametrize("kept", [None, 0, 5, 20, 100, -1])
def test_missing_or_cut_short(path, kept):
    table = Table(path)
    path.unlink() if kept is None else path.write_bytes(path.read_bytes()[:kept])
    for read in (lambda: Table(path), table.check):
        with pytest.raises(Damaged, match=str(path)):
            read()


@pytest.mark.parametrize("largest", [2**16 - 1, 2**16])
def test_a_blocks_labels_come_back_whatever_their_size(tmp_path, largest):
    store, grid = BlockLabels(Location(str(tmp_path))), Grid((2, 1, 3), (2, 1, 3))
    labels = np.array([0, 1, largest, largest, 7, 0], "uint32").reshape(grid.shape)
    store.write(0, labels)
    store.replace_attrs({})
    store.finish(grid, {0: largest})
    assert_array_equal(store.local(grid.block(0)), labels, strict=True)
    assert_array_equal(store.read(grid.block(0), grid), labels.astype("uint64"), strict=True)
