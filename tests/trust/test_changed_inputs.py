"""A rerun notices what changed in an input or in a user's code, and redoes only what depends on it."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import z5py
import zarr
from numpy.testing import assert_array_equal

import blockseg
from tests.support import Project
from tests.trust.lab import (
    CELLS,
    FOLDER,
    MAP,
    VALUES,
    dataset,
    prepared,
    python,
    read,
    refuse,
    refused,
    run,
    times,
    untouched,
)
from tests.trust.toy import SumAround


def store(kind, folder, values):
    """Write the input, or rewrite in place what differs, and return its path and key."""
    path = folder / f"input.{kind}"
    if kind == "slices":
        path.mkdir(exist_ok=True)
        for z, plane in enumerate(values):
            if not (file := path / f"z{z}.tif").exists() or (tifffile.imread(file) != plane).any():
                tifffile.imwrite(file, plane)
    elif kind == "tif":
        if not path.exists():
            tifffile.imwrite(path, values, photometric="minisblack")
        pages = tifffile.memmap(path)
        pages[pages != values] = values[pages != values]
        pages.flush()
        path.touch()  # tmpfs keeps no times for writes through a map
    else:
        is_new = not path.exists()
        file = {"n5": z5py.File, "zarr": z5py.File, "h5": h5py.File}[kind](path, "a")
        if is_new:
            file.create_dataset("in", data=values, chunks=(4, 4, 4))
        for voxel in np.argwhere(file["in"][:] != values).tolist():
            file["in"][tuple(voxel)] = values[tuple(voxel)]
        file.close()
    return {"input_path": str(path), "input_key": "" if kind in ("tif", "slices") else "in"}


# The blocks that read the chunk, page or file of the last voxel.
READERS = {"n5": [7], "zarr": [7], "h5": [7], "tif": [4, 5, 6, 7], "slices": [4, 5, 6, 7]}


@pytest.mark.parametrize("kind", READERS)
def test_a_rewritten_chunk_redoes_the_blocks_that_read_it(project, kind):
    times(project, **store(kind, project.root, VALUES))
    changed = VALUES.copy()
    changed[-1, -1, -1] = 99
    computed = times(project, **store(kind, project.root, changed))
    assert_array_equal(project.get("out"), changed * 2)
    assert 7 in computed
    assert set(computed) <= set(READERS[kind])


@pytest.mark.parametrize("how", ["touched", "copied"])
@pytest.mark.parametrize("kind", READERS)
def test_new_times_alone_recompute_nothing(project, kind, how):
    source = store(kind, project.root, VALUES)
    times(project, **source)
    path = Path(source["input_path"])
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        if how == "copied":
            shutil.copyfile(file, project.root / "copy").replace(file)
        os.utime(file, (1e9, 1e9))
    assert times(project, **source) == []


@pytest.mark.parametrize("kind", ["n5", "h5"])
def test_one_voxel_of_a_large_input_is_noticed(project, kind):
    values, path = np.ones((40, 1024, 1024), "uint8"), project.root / f"large.{kind}"
    library, raw = (z5py, {"compression": "raw"}) if kind == "n5" else (h5py, {})
    with library.File(path, "a") as file:
        file.create_dataset("in", data=values, chunks=(8, 128, 128), **raw)
    arguments = {"input_path": str(path), "input_key": "in", "block_shape": (40, 512, 512)}
    times(project, **arguments)
    with library.File(path, "a") as file:
        file["in"][19, 700, 200] = 5
    assert times(project, **arguments) == [2]
    assert dataset(f"{project.data}/out")[19, 700, 200] == 10


def test_a_rewrite_that_keeps_size_and_time_is_noticed(project):
    z5py.File(project.data, "a").create_dataset("in", data=VALUES, chunks=(4, 4, 4), compression="raw")
    times(project)
    chunk = Path(project.data, "in/1/1/1")
    before = chunk.stat()
    chunk.write_bytes(chunk.read_bytes()[:-1] + bytes([99]))
    os.utime(chunk, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert times(project) == [7]
    assert project.get("out")[-1, -1, -1] == 198


def test_a_chunk_that_appears_or_goes_is_noticed(project):
    source = zarr.create_array(project.root / "sparse.zarr", name="in", data=VALUES, chunks=(4, 4, 4))
    arguments = {"input_path": str(project.root / "sparse.zarr"), "input_key": "in"}
    times(project, **arguments)
    for value in (0, 3):  # zarr deletes a chunk of zeros
        source[:4, :4, :4] = value
        assert times(project, **arguments) == [0]
        assert_array_equal(project.get("out"), source[:] * 2)


def test_a_rewritten_chunk_of_the_map_redoes_only_the_blocks_that_read_it(finished, clean, tmp_path):
    changed = MAP.copy()
    changed[:16, :16, :16] = MAP[16:, 32:48, 32:48]
    dataset("data.n5/boundaries")[:16, :16, :16] = changed[:16, :16, :16]
    finished.segment()
    fresh = prepared(Project(tmp_path / "fresh"), changed)
    assert_array_equal(read("data.n5/segments"), fresh.segment())
    assert_array_equal(read("data.n5/fragments"), fresh.get("fragments"))
    assert (fresh.get("fragments") != clean.fragments).any()
    assert finished.receipts()["watershed"]["units"] == 2  # of 8: its own, and the one below


def test_a_chunk_in_the_halo_redoes_the_neighbouring_block_too(finished, tmp_path):
    changed = MAP.copy()
    changed[:16, :16, 16:32] = MAP[16:, 32:48, 32:48]
    dataset("data.n5/boundaries")[:16, :16, 16:32] = changed[:16, :16, 16:32]
    finished.segment()
    fresh = prepared(Project(tmp_path / "fresh"), changed)
    assert_array_equal(read("data.n5/segments"), fresh.segment())
    assert_array_equal(read("data.n5/fragments"), fresh.get("fragments"))
    assert finished.receipts()["watershed"]["units"] == 4


def test_a_rewritten_chunk_of_the_mask_is_followed(lab):
    lab.put("mask", np.ones_like(MAP))
    lab.segment(**lab.at(mask="mask"))
    dataset("data.n5/mask")[:8, :8, :8] = 0
    assert_array_equal(lab.segment(**lab.at(mask="mask")) > 0, lab.get("mask"))
    assert lab.receipts()["watershed"]["units"] == 2


def test_the_output_follows_the_origin_of_given_fragments(lab):
    lab.put("fragments", CELLS)
    for origin in ([40, 80, 120], [400, 800, 1200]):
        dataset("data.n5/fragments").attrs.update({"resolution": [4, 4, 4], "offset": origin})
        lab.segment(skip_ws=True)
        assert dataset("data.n5/segments").attrs["offset"] == origin


SCRIPT = """import blockseg
import helper


class Own(blockseg.VolumeStage):
    name = "own"
    dtype = "uint8"

    def compute(self, block):
        with open(self.tmp_folder + ".calls", "a") as calls:
            calls.write(f"{block.id}\\n")
        return helper.scaled(self.source.read(block.box)) + 1


if __name__ == "__main__":
    volumes = {"input_path": "data.n5", "input_key": "in", "output_path": "data.n5", "output_key": "out"}
    blockseg.run(Own(**volumes, tmp_folder="tmp", config_dir="", max_jobs=1), progress=False)
"""


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("own.py", "+ 1", "+ 20", VALUES * 2 + 20),
        ("helper.py", "* 2", "* 3 + 0", VALUES * 3 + 1),
        ("own.py", "        return", "        # Scale, and then shift.\n\n        return", None),
        ("helper.py", "def", "# What the stage calls.\ndef", None),
    ],
    ids=["its code", "its helper", "a comment", "a comment in its helper"],
)
def test_a_users_stage_runs_again_for_new_code_but_not_for_a_comment(toy, monkeypatch, file, old, new, expected):
    monkeypatch.chdir(toy.root)
    Path("own.py").write_text(SCRIPT)
    Path("helper.py").write_text("def scaled(values):\n    return values * 2\n")
    python("own.py")
    Path(file).write_text(Path(file).read_text().replace(old, new))
    python("own.py")
    assert_array_equal(toy.get("out"), VALUES * 2 + 1 if expected is None else expected)
    assert len(Path("tmp.calls").read_text().split()) == (1 if expected is None else 2)


def with_own_lifted_edges(project):
    run(blockseg.WatershedWorkflow, project, **project.at(input="boundaries", output="fragments"))
    problem = z5py.File(project.problem, "a")
    problem.create_dataset("s0/lifted_nh_own", data=np.array([[1, 90]], "uint64"))
    problem.create_dataset("s0/lifted_costs_own", data=np.array([-5], "float32"))
    given = {"lifted_labels_path": "", "lifted_labels_key": "", "lifted_prefix": "own"}
    return given | {"kind": blockseg.LiftedMulticutSegmentationWorkflow}


def test_precomputed_lifted_edges_need_skip_ws(lab):
    arguments = with_own_lifted_edges(lab)
    with untouched("data.n5", "problem.n5"), refused("skip_ws"):
        lab.segment(**arguments)


def test_precomputed_lifted_edges_are_refused_once_the_fragments_have_changed(lab):
    arguments = with_own_lifted_edges(lab) | {"skip_ws": True}
    segments = lab.segment(**arguments)
    lab.configure("watershed", sigma_seeds=2, apply_ws_2d=True)
    run(blockseg.WatershedWorkflow, lab, **lab.at(input="boundaries", output="fragments"))
    assert lab.get("fragments").max() > 90  # so the edge still names two fragments
    with refused("lifted_nh_own"):
        lab.segment(**arguments)
    assert_array_equal(read("data.n5/segments"), segments)


PACKAGE = {
    "own.py": "import sys, blockseg\nfrom lab import stages\n\nif __name__ == '__main__':\n"
    "    places = dict(input_path='data.n5', input_key='in', output_path='data.n5', output_key='out')\n"
    "    blockseg.run(stages.Own(**places, tmp_folder='tmp', config_dir='', max_jobs=1))\n",
    "lab/__init__.py": "",
    "lab/constants.py": "FACTOR = 2\n",
    "late.py": "SHIFT = 1\n",
    "lab/stages.py": "import blockseg\nfrom .constants import FACTOR\n\nclass Own(blockseg.VolumeStage):\n"
    "    name = 'own'\n    def compute(self, block):\n        import late\n"
    "        return self.source.read(block.box) * FACTOR + late.SHIFT\n"
    "class Other(Own):\n    def compute(self, block):\n        return self.source.read(block.box)\n",
}


def test_a_users_stage_follows_relative_and_late_imports_and_its_class(toy, monkeypatch):
    monkeypatch.chdir(toy.root)
    Path("lab").mkdir()
    for name, text in PACKAGE.items():
        Path(name).write_text(text)
    for file, old, new, expected in [
        ("own.py", "", "", VALUES * 2 + 1),
        ("lab/constants.py", "2", "3 + 0", VALUES * 3 + 1),
        ("late.py", "1", "10", VALUES * 3 + 10),
        ("own.py", "stages.Own", "stages.Other", VALUES),
    ]:
        Path(file).write_text(Path(file).read_text().replace(old, new))
        python("own.py")
        assert_array_equal(toy.get("out"), expected)


def test_what_a_users_own_threads_read_counts_for_the_block(toy):
    arguments = toy.at(input="in", output="out") | {"overrides": {"global": {"block_shape": [4, 4, 4]}}}
    run(SumAround, toy, **arguments)
    dataset(f"{toy.data}/in")[:1, :1, 4:5] = 200
    run(SumAround, toy, **arguments)
    assert toy.get("out")[0, 0, 0] == toy.get("in")[:4, :4, :5].sum()


def test_a_new_fill_value_is_a_change_of_the_input(project):
    path = project.root / "sparse.zarr"
    zarr.open_group(path, zarr_format=2).create_array("in", shape=(8, 8, 8), chunks=(4, 4, 4), dtype="uint8")
    times(project, input_path=str(path))
    metadata = path / "in/.zarray"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"fill_value": 7}))
    refuse(f"verify {project.tmp}", "sparse.zarr/in")
    times(project, input_path=str(path))
    assert (project.get("out") == 14).all()


def test_verify_names_an_input_that_has_shrunk(has_run):
    has_run.put("boundaries", MAP[:16])
    refuse(f"verify {FOLDER}", "data.n5/boundaries", "another shape")
