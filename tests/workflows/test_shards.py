"""With "sharded", the arrays of a run are Zarr 3 with a file per block, and all else is as without it."""

import shutil

import h5py
import numpy as np
import pytest
import tensorstore
import tifffile
import zarr
from click.testing import CliRunner
from numpy.testing import assert_array_equal

import blockseg
from blockseg import storage
from blockseg.cli import main
from blockseg.errors import BlocksegWarning, ConfigError, Damaged
from blockseg.storage import Location
from tests.support import membranes

CELLS = np.broadcast_to(np.arange(42) // 14, (7, 16, 42))
RUN = "run data.n5/map out.zarr/cells --block-shape 8,8,16 --no-invert --target inline"
RAW = np.arange(3 * 7 * 16 * 42, dtype="uint16").reshape(3, 7, 16, 42)


def command(line, code=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def chunk_files(folder):
    return sorted(path for path in (folder / "c").rglob("*") if path.is_file())


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.chdir(project.root)
    project.put("map", membranes(CELLS))
    project.put("raw", RAW)
    project.configure("global", block_shape=[8, 8, 16], sharded=True)
    return project


def conversion(project, path, **arguments):
    places = project.at(input="raw") | {"output_path": path, "output_key": "raw", "target": "inline"}
    return blockseg.ConversionWorkflow(**project.common | places | arguments)


def convert(project, path, **arguments):
    blockseg.run(conversion(project, path, **arguments), progress=False)


@pytest.mark.parametrize("dtype", ["bool", "int16", "uint64", "float32"])
def test_shards_are_shared_with_other_libraries(tmp_path, dtype):
    values, place = (RAW[0] % 7).astype(dtype), Location(str(tmp_path / "a.zarr"), "x")
    array = storage.create_array(place, values.shape, dtype, (2, 4, 8), (50, 8, 32))
    assert (array.chunks, array.inner_chunks) == ((8, 8, 32), (2, 4, 8))
    array[:] = values
    theirs = zarr.open_group(place.path)["x"]
    assert_array_equal(theirs[:], values)
    assert_array_equal(tensorstore.open({"driver": "zarr3", "kvstore": f"file://{place}/"}).result()[:], values)
    theirs[:2, :8] = values[:2, :8] = 0  # it leaves such chunks out
    array[3:4, 5:11, 30:35] = values[3:4, 5:11, 30:35] = np.ones((1, 6, 5), dtype)
    assert_array_equal(storage.open_array(place)[:], values)
    assert_array_equal(theirs[:], values)


def test_a_small_read_needs_only_its_chunk_and_damage_is_named(project):
    convert(project, "out.zarr")
    array, shard = storage.open_array(Location("out.zarr", "raw")), project.root / "out.zarr/raw/c/0/0/0/0"
    assert (array.chunks, array.inner_chunks) == ((3, 8, 8, 16), (1, 4, 4, 8))
    shard.write_bytes(bytes(40) + shard.read_bytes()[40:])
    assert_array_equal(array[:, 4:], RAW[:, 4:])
    for content in (shard.read_bytes(), shard.read_bytes()[:-1], b""):
        shard.write_bytes(content)
        with pytest.raises(Damaged, match="c/0/0/0/0 is damaged"):
            array[:1, :1]


def test_a_run_is_mended_edited_and_changes_its_layout(project):
    output, folder = project.root / "out.zarr/cells", project.root / "out_cells_run"
    command(f"{RUN} --sharded")
    expected = zarr.open_array(output)[:]
    assert len(np.unique(expected)) == 3
    assert len(chunk_files(output)) == len(chunk_files(folder / "fragments.zarr/fragments")) == 6
    lost, cut, kept, *_ = chunk_files(output)
    lost.unlink()
    cut.write_bytes(cut.read_bytes()[:50])
    written = kept.stat().st_mtime_ns
    found = command("verify out_cells_run", 1)
    assert [path.relative_to(output).as_posix() in found for path in (lost, cut, kept)] == [True, True, False]
    command(f"{RUN} --sharded")
    assert_array_equal(zarr.open_array(output)[:], expected)
    assert kept.stat().st_mtime_ns == written

    command("edit out_cells_run merge 2,2,2 2,2,20")
    merged = zarr.open_array(output)[:]
    assert len(np.unique(merged)) == 2
    assert blockseg.open_run(folder).segments.chunks == (4, 4, 8)
    for flag, shards, former in [("", None, "zarr"), ("--sharded", (8, 8, 16), "n5")]:
        command(f"{RUN} {flag}")
        assert zarr.open_array(output).shards == shards
        assert_array_equal(zarr.open_array(output)[:], merged)
        assert not (folder / f"fragments.{former}/fragments").exists()
    command("verify out_cells_run")


def test_a_masked_region_equals_one_without_shards(project):
    project.put("mask", np.uint8(CELLS > 0))
    line = "--block-shape 8,8,16 --no-invert --target inline --mask data.n5/mask --roi :,:8,:32"
    command(f"run data.n5/map plain.n5/cells {line}")
    command(f"run data.n5/map out.zarr/cells {line} --sharded")
    assert_array_equal(project.get("cells", "out.zarr"), project.get("cells", "plain.n5"))
    assert len(chunk_files(project.root / "out.zarr/cells")) == 2


def test_a_second_region_keeps_the_first_and_its_layout(project):
    for name, region in [("a", (0, 8)), ("b", (8, 16))]:
        project.configure("global", roi_begin=[0, region[0], 0], roi_end=[7, region[1], 42])
        convert(project, "out.zarr", tmp_folder=name, overwrite=True)
    assert_array_equal(zarr.open_array("out.zarr/raw")[:], RAW)
    project.configure("global", sharded=False)
    with pytest.warns(BlocksegWarning, match="keeps its shards"):
        convert(project, "out.zarr", tmp_folder="b", overwrite=True)


def test_pyramids_series_and_staged_files(project):
    convert(project, "out.h5")
    assert (project.tmp / "scratch/staged.zarr/zarr.json").exists()
    with h5py.File("out.h5") as file:
        assert file["raw"].chunks == (1, 4, 4, 8)
        assert_array_equal(file["raw"], RAW)
    project.put("wide", np.ones((2, 4, 600), "uint8"))
    command("convert data.n5/wide out.zarr/wide --pyramid --sharded --target inline")
    assert zarr.open_group("out.zarr/wide").attrs["ome"]["version"] == "0.5"
    assert zarr.open_array("out.zarr/wide/s1").shards
    project.put("film", np.stack([membranes(CELLS)] * 2))
    command(f"{RUN.replace('/map', '/film')} --axes tzyx --sharded")
    series = zarr.open_array("out.zarr/cells")
    assert (series.shards, series.chunks, len(np.unique(series[1]))) == ((1, 8, 16, 48), (1, 4, 4, 8), 3)


def test_what_cannot_have_shards_is_refused_before_any_job(project):
    zarr.open_group("two.zarr", zarr_format=2)
    zarr.open_group("made.zarr").create_array("raw", shape=RAW.shape, chunks=(1, 4, 4, 8), dtype="u2")
    for path, cause in [("out.n5", "is N5"), ("two.zarr", "is Zarr 2"), ("made.zarr", "was made for the result")]:
        with pytest.raises(ConfigError, match=f"{cause}.*global.config"):
            convert(project, path)
    storage.create_volume(Location("huge.n5", "raw"), (700,) * 3, "uint64", (70,) * 3)
    project.configure("global", block_shape=[700] * 3)
    with pytest.raises(ConfigError, match="smaller block_shape"):
        convert(project, "out.zarr", input_path="huge.n5")
    assert not project.submitted_jobs()
    assert not list(project.root.glob("out.*"))


def test_a_problem_in_the_container_of_the_output_leaves_that_zarr_3(project):
    project.put("fragments", np.uint64(CELLS + 1))
    places = {"input_key": "map", "output_path": "out.zarr", "problem_path": "out.zarr"}
    project.segment(**places, skip_ws=True, target="inline")
    assert zarr.open_group("out.zarr")["node_labels"].shards


def test_a_plan_counts_the_files(project):
    for sharded in (False, True):
        project.configure("global", sharded=sharded)
        planned = blockseg.plan(conversion(project, "out.zarr", target="local")).files
        convert(project, "out.zarr", target="local")
        found = [path for folder in (project.tmp, project.root / "out.zarr") for path in folder.rglob("*")]
        assert planned == pytest.approx(sum(path.is_file() for path in found), abs=10)
        shutil.rmtree(project.tmp)
        shutil.rmtree("out.zarr")


def test_a_tiff_output_is_the_same_with_shards(project):
    for name, flag in (("plain", ""), ("sharded", "--sharded")):
        command(f"{RUN.replace('out.zarr/cells', f'{name}.tif')} {flag}")
    assert_array_equal(tifffile.imread("sharded.tif"), tifffile.imread("plain.tif"))
    assert (project.root / "sharded_run/fragments.zarr").exists()
