import h5py
import numpy as np
import pytest
import z5py
import zarr
from numpy.testing import assert_array_equal

import blockseg
from blockseg import storage
from blockseg.engine.chain import Chain
from blockseg.errors import DataError
from blockseg.stages.labels.assignments import ReadAssignments
from blockseg.stages.labels.writing import WriteConfig
from blockseg.stages.measure.rows import RowsWriter
from blockseg.storage import Location
from blockseg.storage.data import Rows

ROWS = 2**32 + 5


class WriteLastRows(RowsWriter):
    config_classes = (WriteConfig,)

    def shape(self):
        return (ROWS, 2)

    def units(self):
        return super().units()[-1:]

    def rows(self, start, stop):
        return np.arange(start, stop, dtype=np.uint64)[:, None] + np.array([0, 7], np.uint64)


@pytest.mark.parametrize(
    ("name", "sharded", "library"),
    [
        ("t.n5", False, z5py.File),
        ("t.zarr", False, zarr.open_group),
        ("t.zarr", True, zarr.open_group),
    ],
)
def test_a_table_has_more_rows_than_32_bits_count(project, name, sharded, library):
    project.configure("global", sharded=sharded)
    context, table = project.workflow(target="inline").chain().context, Rows(Location(str(project.root / name), "t"))
    Chain(context, [WriteLastRows(context, output=table)]).run()
    expected = [[row, row + 7] for row in range(ROWS - 5, ROWS)]
    assert_array_equal(library(table.location.path, mode="r")["t"][ROWS - 5 :], expected)
    reader = ReadAssignments(context, table=table, output=None)
    assert_array_equal(reader._pairs(reader.units()[-1]), expected)


def test_so_has_one_in_hdf5(tmp_path):
    staged, final = Location(str(tmp_path / "staged.n5"), "t"), Location(str(tmp_path / "t.h5"), "t")
    storage.create_array(staged, (ROWS,), "uint64", (2**17,))[ROWS - 5 :] = np.arange(5, dtype="uint64")
    storage.publish(staged, final, {})
    with h5py.File(final.path) as file:
        assert_array_equal(file["t"][ROWS - 5 :], range(5))
    assert_array_equal(storage.open_array(final)[ROWS - 5 :], range(5))


def test_a_table_is_refused_a_tiff_file_before_the_first_job(project):
    project.put("labels", np.ones((2, 4, 4), "uint8"))
    places = project.at(input="labels") | {"output_path": project.root / "table.tif", "output_key": ""}
    with pytest.raises(DataError, match="cannot hold a table"):
        blockseg.run(blockseg.MorphologyWorkflow(**project.common, **places), progress=False)
    assert not project.submitted_jobs()
