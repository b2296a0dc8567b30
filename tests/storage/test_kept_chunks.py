"""A job decodes a chunk once for the blocks that share it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from blockseg import storage
from blockseg.storage import Location
from blockseg.storage.formats.folders import kept

VALUES = np.arange(40 * 64, dtype="uint16").reshape(40, 8, 8)


@pytest.fixture(params=["a.n5", "a.zarr"])
def array(request, tmp_path, monkeypatch):
    monkeypatch.setattr(kept, "BUDGET", 20 * VALUES[0].nbytes)
    array = storage.create_array(Location(str(tmp_path / request.param), "x"), VALUES.shape, VALUES.dtype, (1, 8, 8))
    array[:] = VALUES
    array.decodings, decode = [], array._decode
    monkeypatch.setattr(array, "_decode", lambda content: array.decodings.append(1) or decode(content))
    return array


def decodings(array, box):
    array.decodings.clear()
    assert_array_equal(array[box], VALUES[box])
    return len(array.decodings)


def test_the_latest_chunks_are_kept_while_the_job_lasts(array):
    first, last = np.s_[:20, :1, :], np.s_[20:, :1, :]
    assert [decodings(array, first) for _ in range(2)] == [20, 20]
    with kept.keeping_chunks():
        assert [decodings(array, box) for box in (first, first, last, last, first)] == [20, 0, 20, 0, 20]
    assert decodings(array, first) == 20


def test_chunks_that_are_read_whole_are_not_kept(array):
    with kept.keeping_chunks():
        assert [decodings(array, np.s_[:5]) for _ in range(2)] == [5, 5]


def test_a_chunk_that_has_changed_is_read_anew(array):
    with kept.keeping_chunks():
        assert decodings(array, np.s_[38:, :1, :]) == 2
        array[39:] = VALUES[:1]
        assert_array_equal(array[38:, :1, :], VALUES[[38, 0], :1])
