"""Unasked, a run replaces only what it wrote itself and nobody has changed since."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import z5py
import zarr
from numpy.testing import assert_array_equal

import blockseg
from tests.support import same_partition
from tests.trust.lab import (
    CELLS,
    FLAGS,
    FOLDER,
    MAP,
    NEW_BETA,
    RUN,
    VALUES,
    dataset,
    invoke,
    lose,
    read,
    refuse,
    refused,
    run,
    succeed,
    times,
    untouched,
)

LEFT, RIGHT = np.s_[:, :, :32], np.s_[:, :, 32:]


def correct(place):
    """Change a few values, as a proofreader's tool would."""
    array = dataset(place)
    array[(slice(1, 4),) * array.ndim] = 1000


@pytest.mark.parametrize("overrides", [{}, NEW_BETA], ids=["the same call", "a new beta"])
@pytest.mark.parametrize("key", ["segments", "fragments", "node_labels"])
def test_corrections_stop_the_run_until_overwrite_is_given(finished, clean, key, overrides):
    correct(f"data.n5/{key}")
    with untouched("data.n5", "problem.n5"), refused(f"data.n5/{key}", "--overwrite"):
        finished.segment(overrides=overrides)
    segments = finished.segment(overrides=overrides, overwrite=True)
    assert_array_equal(segments, clean.new_beta if overrides else clean.segments)
    assert_array_equal(read("data.n5/fragments"), clean.fragments)
    assert_array_equal(read("data.n5/node_labels")[clean.fragments], segments)
    assert finished.stages_run_by(lambda: finished.segment(overrides=overrides)) == set()


def test_the_command_refuses_to_replace_corrections(has_run, clean):
    correct("out.n5/segments")
    with untouched("out.n5"):
        refuse(f"{RUN} --beta 0.9", "out.n5/segments", "--overwrite")
        refuse(f"{RUN} --rerun-from watershed", "out.n5/segments", "--overwrite")
    succeed(f"{RUN} --beta 0.9 --overwrite")
    assert_array_equal(read("out.n5/segments"), clean.new_beta)


def test_corrections_in_an_hdf5_output_stay(lab):
    line = RUN.replace("out.n5", "out.h5")
    succeed(line)
    with h5py.File("out.h5", "a") as file:
        file["segments"][:4, :4, :4] = 1000
    with untouched("out.h5"):
        refuse(f"{line} --beta 0.9", "out.h5/segments", "--overwrite")


def test_a_dataset_that_the_user_adds_to_an_hdf5_output_is_no_correction(lab, clean):
    line = RUN.replace("out.n5", "out.h5")
    succeed(line)
    with h5py.File("out.h5", "a") as file:
        file["notes"] = [1, 2, 3]
    succeed(f"{line} --beta 0.9")
    with h5py.File("out.h5") as file:
        assert_array_equal(file["segments"], clean.new_beta)
        assert_array_equal(file["notes"], [1, 2, 3])


def test_a_correction_is_not_lost_to_the_mending_of_its_block(finished):
    correct("data.n5/segments")
    lose(Path("data.n5/segments/0/0/1"))
    with untouched("data.n5"), refused("data.n5/segments", "--overwrite"):
        finished.segment()


def test_painting_where_the_result_was_empty_is_a_correction(lab):
    succeed(f"{RUN} --roi :,:,32:64")
    correct("out.n5/segments")
    invoke(f"{RUN} --roi :,:,32:64 --beta 0.9")  # it may refuse, or leave the rest alone
    assert (read("out.n5/segments")[1:4, 1:4, 1:4] == 1000).all()


def test_a_refusal_lists_every_correction(finished):
    keys = ("fragments", "segments", "node_labels")
    for key in keys:
        correct(f"data.n5/{key}")
    with refused(*(f"data.n5/{key}" for key in keys), "--overwrite"):
        finished.segment(overrides={"watershed": {"sigma_seeds": 2}})


def test_a_refusal_lists_all_of_the_users_datasets_and_leaves_nothing(lab):
    for key, values in {"fragments": CELLS, "segments": CELLS, "node_labels": np.arange(5)}.items():
        lab.put(key, values)
    with untouched("."), refused("data.n5/fragments", "data.n5/segments", "data.n5/node_labels", "--overwrite"):
        lab.segment()


@pytest.mark.parametrize(
    "line",
    [
        f"run data.n5/boundaries data.n5/cells {FLAGS}",
        f"run data.n5/missing out.n5/segments {FLAGS}",
        f"{RUN} --mask data.n5/missing",
        f"convert data.n5/boundaries data.n5/cells {FLAGS}",
    ],
)
def test_a_refused_command_leaves_nothing(lab, line):
    lab.put("cells", CELLS)
    with untouched("."):
        refuse(line)


def test_converted_data_is_not_a_runs_to_replace(lab, clean):
    succeed(f"convert data.n5/boundaries out.n5/segments {FLAGS}")
    with untouched("out.n5"):
        refuse(RUN, "out.n5/segments", "--overwrite")
    succeed(f"{RUN} --overwrite")
    assert_array_equal(read("out.n5/segments"), clean.segments)


def test_the_output_of_another_run_folder_is_not_ours(toy):
    times(toy)
    other = {"factor": 3, "tmp_folder": str(toy.root / "other")}
    with untouched(toy.data), refused("data.n5/out", "--overwrite"):
        times(toy, **other)
    times(toy, **other, overwrite=True)
    with untouched(toy.data), refused("data.n5/out", "--overwrite"):
        times(toy)
    assert_array_equal(toy.get("out"), VALUES * 3)


def test_a_stray_file_in_the_output_is_refused_before_the_result_is_touched(finished, clean):
    Path("data.n5/segments/notes.txt").write_text("Cell 3 is glia.")
    with untouched("data.n5", "problem.n5"), refused("notes.txt"):
        finished.segment(overrides=NEW_BETA)
    Path("data.n5/segments/notes.txt").unlink()
    assert finished.stages_run_by(finished.segment) == set()
    assert_array_equal(read("data.n5/segments"), clean.segments)


def test_another_method_leaves_no_table_of_the_result_before(lab):
    same = [np.roll(CELLS, 1, axis) == CELLS for axis in range(3)] + [np.roll(CELLS, 4, 2) == CELLS]
    lab.put("affinities", np.float32(same), chunks=(4, 16, 32, 32))
    succeed(RUN)
    offsets = "'-1,0,0;0,-1,0;0,0,-1;0,0,-4'"
    succeed(f"run data.n5/affinities out.n5/segments {FLAGS} --method mws --invert --offsets {offsets}")
    assert not Path("out.n5/segments_assignments").exists()


def assert_region_has_new_ids(segments, rest):
    """The right half was segmented, and the left is as it was."""
    assert_array_equal(segments[LEFT], rest[LEFT])
    assert segments[RIGHT].min() > 0
    assert not np.intersect1d(segments[RIGHT], segments[LEFT]).size
    assert dataset("out.n5/segments").attrs["maxId"] == segments.max()
    fragments = read(FOLDER / "fragments.n5/fragments")[RIGHT]
    assert_array_equal(read("out.n5/segments_assignments")[fragments], segments[RIGHT])
    succeed(f"run data.n5/boundaries alone.n5/segments {FLAGS} --roi :,:,32:64")
    assert same_partition(segments[RIGHT], read("alone.n5/segments")[RIGHT])


@pytest.mark.parametrize("earlier", ["--roi :,:,0:32", ""], ids=["a region beside it", "a whole result"])
def test_a_region_needs_overwrite_and_then_keeps_the_rest(lab, earlier):
    succeed(f"{RUN} {earlier}")
    before = read("out.n5/segments")
    with untouched("out.n5"):
        refuse(f"{RUN} --roi :,:,32:64", "out.n5/segments", "--overwrite")
    succeed(f"{RUN} --roi :,:,32:64 --overwrite")
    assert_region_has_new_ids(read("out.n5/segments"), before)


def test_a_region_in_a_users_labels_gets_unused_ids(lab):
    z5py.File("out.n5", "a").create_dataset("segments", data=np.uint64(CELLS), chunks=(16, 16, 16))
    succeed(f"{RUN} --roi :,:,32:64 --overwrite")
    segments = read("out.n5/segments")
    assert_region_has_new_ids(segments, CELLS)
    with untouched("out.n5"):
        succeed(f"{RUN} --roi :,:,32:64")


def test_overwrite_replaces_no_dataset_that_the_refusal_did_not_list(lab):
    lab.put("features/nuclei", CELLS)
    with untouched("data.n5"), refused("data.n5/features") as refusal:
        lab.segment(problem_path=lab.data)
    if "features/nuclei" not in str(refusal.value):
        with untouched("data.n5/features/nuclei"):
            try:
                lab.segment(problem_path=lab.data, overwrite=True)
            except blockseg.BlocksegError:
                return
    assert_array_equal(read("data.n5/boundaries"), MAP)


def test_an_empty_output_made_beforehand_is_filled_and_refilled(lab, clean):
    z5py.File("data.n5", "a").create_dataset("segments", shape=MAP.shape, dtype="uint16", chunks=(16, 32, 16))
    assert_array_equal(lab.segment(), clean.segments)
    assert_array_equal(lab.segment(overrides=NEW_BETA), clean.new_beta)
    assert (dataset("data.n5/segments").dtype, dataset("data.n5/segments").chunks) == ("uint16", (16, 32, 16))


def test_a_workflow_in_place_needs_no_overwrite_and_can_be_repeated(lab):
    lab.put("labels", CELLS * 1000)
    for _ in range(2):
        run(blockseg.RelabelWorkflow, lab, **lab.at(input="labels", assignment="new_ids"))
        assert_array_equal(lab.get("labels"), CELLS)


def test_a_script_that_filters_its_segments_in_place_can_be_repeated(finished, clean):
    def script():
        finished.segment()
        places = finished.at(input="segments", output="segments")
        run(blockseg.SizeFilterWorkflow, finished, **places, size_threshold=5000)

    script()
    assert finished.stages_run_by(script) == set()
    large = np.bincount(clean.segments.ravel().astype(int))[clean.segments] >= 5000
    assert 0 < large.mean() < 1
    assert same_partition(read("data.n5/segments"), clean.segments * large)


TOOLS = {"doubts.csv": f"doubts {FOLDER}", "report.html": f"report {FOLDER}", "sweep.png": f"sweep {FOLDER} --beta 0.4"}


@pytest.mark.parametrize("whose", ["changed", "the user's"])
@pytest.mark.parametrize("name", TOOLS)
def test_a_tool_replaces_only_its_own_unchanged_file(has_run, name, whose):
    file = FOLDER / name
    if whose == "changed":
        succeed(TOOLS[name])
        succeed(TOOLS[name])
        file.write_bytes(file.read_bytes() + b"checked\n")
    else:
        file.write_bytes(b"checked\n")
    with untouched(file):
        refuse(TOOLS[name], name, "--overwrite")
    succeed(f"{TOOLS[name]} --overwrite")
    assert not file.read_bytes().endswith(b"checked\n")


def test_doubts_does_not_replace_a_users_table_elsewhere(has_run):
    Path("mine.csv").write_text("cell,type\n")
    with untouched("mine.csv"):
        refuse(f"doubts {FOLDER} -o mine.csv", "mine.csv", "--overwrite")


@pytest.mark.filterwarnings("ignore::blockseg.BlocksegWarning")
def test_a_run_does_not_replace_a_report_that_was_changed(has_run):
    (FOLDER / "report.html").write_text("My notes")
    with untouched(FOLDER / "report.html"):
        invoke(f"{RUN} --beta 0.9")


@pytest.mark.parametrize("whose", ["changed", "the user's"])
@pytest.mark.parametrize("name", ["cells.csv", "scores.json"])
def test_a_workflow_replaces_only_its_own_unchanged_file(lab, name, whose):
    def measure(labels, **more):
        lab.put("cells", labels)
        if name == "cells.csv":
            places = lab.at(input="cells", output="")
            run(blockseg.MorphologyWorkflow, lab, **places, csv_path=name, **more)
        else:
            run(blockseg.EvaluationWorkflow, lab, **lab.at(seg="cells", gt="truth"), output_path=name, **more)

    lab.put("truth", CELLS)
    lab.configure("global", voxel_size=[1, 1, 1])
    if whose == "changed":
        measure(CELLS)
        measure(CELLS // 2)
    with Path(name).open("a") as file:
        file.write("checked\n")
    with untouched(name), refused(name, "--overwrite"):
        measure(CELLS // 3)
    measure(CELLS // 3, overwrite=True)
    assert "checked" not in Path(name).read_text()


@pytest.mark.parametrize("folder", [".", "data.n5/boundaries"])
def test_a_folder_of_the_users_is_refused_as_run_folder(lab, folder):
    Path("report.html").write_text("My report")
    with untouched("."):
        refuse(f"{RUN} --tmp-folder {folder}")


def test_outputs_that_differ_only_in_their_suffix_get_a_run_folder_each(lab, clean):
    first, second = (f"run data.n5/boundaries c.{suffix}/s {FLAGS}" for suffix in ("n5", "zarr"))
    succeed(first)
    with untouched("c_s_run", "c.n5"):
        succeed(f"{second} --voxel-size 1,1,1")
    with untouched("c_s_run/fragments.n5", "c.n5", "c.zarr"):
        succeed(first)
        succeed(f"{second} --voxel-size 1,1,1")
    assert len(list(Path().glob("*/run.json"))) == 2
    assert_array_equal(read("c_s_run/fragments.n5/fragments"), clean.fragments)


@pytest.mark.parametrize("key", ["segments", "new"])
def test_consolidated_metadata_stays_true(lab, clean, key):
    group = zarr.open_group("out.zarr", mode="w", zarr_format=2)
    group.create_array("segments", data=np.uint16(CELLS), chunks=(32, 64, 64))
    zarr.consolidate_metadata("out.zarr")
    succeed(f"run data.n5/boundaries out.zarr/{key} {FLAGS} --overwrite")
    group = zarr.open_consolidated("out.zarr", mode="r")
    assert_array_equal(group[key][:], clean.segments)
    assert group[key].attrs["maxId"] == clean.segments.max()


def test_a_wider_region_does_not_paint_over_what_the_user_added(lab):
    succeed(f"{RUN} --roi :,:,32:64")
    correct("out.n5/segments")
    with untouched("out.n5"):
        refuse(RUN, "out.n5/segments", "--overwrite")


def test_a_correction_still_counts_after_a_change_in_place(finished):
    correct("data.n5/segments")
    run(blockseg.SizeFilterWorkflow, finished, **finished.at(input="segments", output="segments"), size_threshold=5)
    with untouched("data.n5"), refused("data.n5/segments", "--overwrite"):
        finished.segment(overrides=NEW_BETA)


def test_replacing_a_copy_of_a_result_leaves_the_originals_table(has_run):
    shutil.copytree("out.n5/segments", "out.n5/copy")
    with untouched("out.n5/segments_assignments"):
        succeed(RUN.replace("out.n5/segments", "out.n5/copy") + " --overwrite")


@pytest.mark.parametrize("container", ["out.n5", "out.h5"])
def test_attributes_that_the_user_added_stay(lab, container):
    line, library = RUN.replace("out.n5", container), h5py if container.endswith("h5") else z5py
    succeed(line)
    with library.File(container, "a") as file:
        file["segments"].attrs["notes"] = "left eye"
    for beta in (0.7, 0.9):
        succeed(f"{line} --beta {beta}")
    with library.File(container, "r") as file:
        assert file["segments"].attrs["notes"] == "left eye"
        assert file["segments"].attrs["maxId"] == file["segments"][:].max()
