"""What blockseg wrote and has been lost or damaged since is made again, and no more than that."""

import shutil
from pathlib import Path

import luigi
import pytest
import tifffile
import zarr
from numpy.testing import assert_array_equal

import blockseg
from tests.support import same_partition
from tests.trust.lab import (
    FOLDER,
    MAP,
    NEW_BETA,
    RUN,
    VALUES,
    cut_short,
    dataset,
    empty,
    flip_a_bit,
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

LOSSES = pytest.mark.parametrize("damage", [lose, cut_short, empty])
TABLES = {  # and the stage that writes each
    "s0/graph_blocks/1.table": "block_edge_features",
    "s0/graph_nodes/0.table": "merge_sub_graphs",
    "s0/graph/1.table": "merge_edge_features",
    "features/1.table": "merge_edge_features",
    "s0/costs/1.table": "probs_to_costs",
    "solution/labels.table": "solve_global",
}


def units_run_by(project, action):
    return {stage: project.receipts()[stage]["units"] for stage in project.stages_run_by(action)}


def scratch_files(project):
    return [path for path in (project.tmp / "scratch").rglob("*") if path.is_file()]


def test_an_undamaged_run_does_nothing(finished):
    with untouched("data.n5", "problem.n5"):
        assert finished.stages_run_by(finished.segment) == set()


@LOSSES
def test_a_chunk_of_the_output_is_written_again(finished, clean, damage):
    damage(Path("data.n5/segments/1/2/3"))
    assert units_run_by(finished, finished.segment) == {"write_multicut": 1}
    assert_array_equal(read("data.n5/segments"), clean.segments)
    assert finished.attrs("segments")["maxId"] == clean.segments.max()
    assert finished.stages_run_by(finished.segment) == set()


def test_luigi_build_mends_a_lost_chunk_too(finished, clean):
    lose(Path("data.n5/segments/1/2/3"))
    assert luigi.build([finished.workflow()], local_scheduler=True, log_level="WARNING")
    assert_array_equal(read("data.n5/segments"), clean.segments)


@pytest.mark.parametrize("damage", [lose, cut_short])
def test_the_command_mends_a_zarr_output(lab, clean, damage):
    line = RUN.replace("out.n5", "out.zarr")
    succeed(line)
    damage(max(path for path in Path("out.zarr/segments").rglob("[0-9]*") if path.is_file()))
    succeed(line)
    assert_array_equal(zarr.open_array("out.zarr/segments", mode="r")[:], clean.segments)


@LOSSES
def test_the_table_of_assignments_is_written_again(finished, clean, damage):
    damage(Path("data.n5/node_labels/0"))
    assert units_run_by(finished, finished.segment) == {"write_assignments": 1}
    assert_array_equal(read("data.n5/node_labels"), clean.node_labels)


@LOSSES
def test_a_chunk_of_the_fragments_is_mended_before_a_new_beta_is_written(finished, clean, damage):
    damage(Path("data.n5/fragments/1/2/3"))
    units = units_run_by(finished, lambda: finished.segment(overrides=NEW_BETA))
    assert_array_equal(read("data.n5/fragments"), clean.fragments)
    assert_array_equal(read("data.n5/segments"), clean.new_beta)
    assert units["write_fragments"] == 1
    assert not units.keys() & {"watershed", "block_edge_features"}


def test_mended_fragments_leave_the_later_stages_finished(finished, clean):
    lose(Path("data.n5/fragments/1/2/3"))
    assert units_run_by(finished, finished.segment) == {"write_fragments": 1}
    assert_array_equal(read("data.n5/fragments"), clean.fragments)


@pytest.mark.parametrize("damage", [lose, cut_short])
@pytest.mark.parametrize("table", TABLES)
def test_a_table_of_the_problem_is_made_again(finished, clean, table, damage):
    before = blockseg.read_problem("problem.n5")
    damage(Path("problem.n5", table))
    assert units_run_by(finished, finished.segment) == {TABLES[table]: 1}
    for name, values in vars(blockseg.read_problem("problem.n5")).items():
        assert_array_equal(values, getattr(before, name))
    assert_array_equal(read("data.n5/segments"), clean.segments)


@pytest.mark.parametrize("table", TABLES)
def test_a_flipped_bit_in_a_table_is_mended_or_named(finished, clean, table):
    file = Path("problem.n5", table)
    flip_a_bit(file)
    flipped = file.read_bytes()
    shutil.rmtree("data.n5/segments")
    message = ""
    try:
        finished.segment()
    except blockseg.BlocksegError as error:
        message = str(error)
    if message:
        assert table in message
        assert "Traceback" not in message
    else:
        assert_array_equal(read("data.n5/segments"), clean.segments)
        assert file.read_bytes() != flipped


def test_read_problem_names_a_table_with_a_flipped_bit(finished):
    flip_a_bit(Path("problem.n5/s0/costs/1.table"))
    with pytest.raises(blockseg.BlocksegError, match=r"costs/1\.table"):
        blockseg.read_problem("problem.n5")


def test_a_chunk_that_a_flipped_bit_made_unreadable_is_written_again(finished, clean):
    flip_a_bit(Path("data.n5/segments/1/2/3"))  # gzip's checksum fails
    assert units_run_by(finished, finished.segment) == {"write_multicut": 1}
    assert_array_equal(read("data.n5/segments"), clean.segments)


def test_purged_scratch_is_not_made_again_while_nothing_needs_it(finished, clean):
    for file in scratch_files(finished):
        lose(file)
    assert finished.stages_run_by(finished.segment) == set()
    assert "watershed" not in finished.stages_run_by(lambda: finished.segment(overrides=NEW_BETA))
    assert_array_equal(read("data.n5/segments"), clean.new_beta)


@pytest.mark.parametrize("damage", [lose, cut_short, flip_a_bit])
def test_scratch_is_made_again_when_the_fragments_need_it(finished, clean, damage):
    for file in scratch_files(finished):
        if file.stem.isdigit():  # chunks and tables
            damage(file)
    lose(Path("data.n5/fragments/1/2/3"))
    assert finished.stages_run_by(finished.segment) == {"watershed", "write_fragments"}
    assert_array_equal(read("data.n5/fragments"), clean.fragments)
    assert_array_equal(read("data.n5/segments"), clean.segments)


def test_a_purge_of_every_chunk_and_table_ends_in_the_clean_result(finished, clean):
    for folder in ("data.n5/fragments", "data.n5/segments", "problem.n5", "tmp/scratch"):
        for file in [path for path in Path(folder).rglob("*") if path.is_file() and path.stem.isdigit()]:
            lose(file)
    assert_array_equal(finished.segment(), clean.segments)


def test_chunks_that_were_left_empty_do_not_count_as_lost(lab):
    mask = MAP * 0
    mask[:, :20] = 1
    lab.put("mask", mask)
    assert_array_equal(lab.segment(**lab.at(mask="mask")) > 0, mask)
    assert lab.stages_run_by(lambda: lab.segment(**lab.at(mask="mask"))) == set()


@LOSSES
def test_a_users_stage_computes_only_the_block_whose_chunk_is_gone(toy, damage):
    times(toy)
    damage(Path(toy.data, "out/3/3/3"))
    assert times(toy) == [7]
    assert_array_equal(toy.get("out"), VALUES * 2)


@pytest.mark.parametrize("damage", [lose, cut_short, flip_a_bit])
@pytest.mark.parametrize("file", ["tmp/run.json", "tmp/receipts/run.copy", "problem.n5/s0/graph/attributes.json"])
def test_a_file_that_describes_the_run_is_put_back(finished, file, damage):
    before = Path(file).read_bytes()
    damage(Path(file))
    assert finished.stages_run_by(finished.segment) == set()
    assert Path(file).read_bytes() == before


@LOSSES
def test_the_metadata_of_the_output_is_put_back(finished, clean, damage):
    damage(Path("data.n5/segments/attributes.json"))
    assert finished.stages_run_by(finished.segment) == set()
    assert_array_equal(read("data.n5/segments"), clean.segments)


def test_a_run_that_has_lost_both_manifests_says_so(finished):
    lose(Path("tmp/run.json"))
    lose(Path("tmp/receipts/run.copy"))
    with untouched("data.n5"), refused("run.json", "--overwrite"):
        finished.segment()


@pytest.mark.parametrize(
    ("file", "word"),
    [("segments/attributes.json", word) for word in ("gzip", "dataType", '"run', '"token')]
    + [("attributes.json", '"n5')],
)
def test_metadata_that_is_wrong_by_a_letter_is_put_back(finished, clean, file, word):
    path = Path("data.n5", file)
    path.write_text(path.read_text().replace(word, f"{word[:-1]}x", 1))
    assert finished.stages_run_by(finished.segment) == set()
    assert_array_equal(read("data.n5/segments"), clean.segments)


def test_verify_names_a_damaged_record(finished):
    flip_a_bit(record := next(Path("tmp/receipts").glob("watershed-*.table")))
    refuse("verify tmp", record.name)


def test_verify_passes_a_sound_run(has_run):
    with untouched("data.n5", "out.n5", FOLDER / "fragments.n5", FOLDER / "problem.n5"):
        succeed(f"verify {FOLDER}")


def test_verify_names_all_that_a_rerun_will_mend_and_mends_nothing_itself(has_run, clean):
    damages = {
        "out.n5/segments/1/2/3": lose,
        "out.n5/segments/0/0/0": cut_short,
        f"{FOLDER}/fragments.n5/fragments/2/1/0": flip_a_bit,
        f"{FOLDER}/problem.n5/s0/costs/1.table": lose,
    }
    for file, damage in damages.items():
        damage(Path(file))
    with untouched("out.n5", FOLDER / "fragments.n5", FOLDER / "problem.n5"):
        said = refuse(f"verify {FOLDER}", *(file.removeprefix(f"{FOLDER}/") for file in damages))
    assert "segments/3/3/3" not in said
    succeed(RUN)
    succeed(f"verify {FOLDER}")
    assert_array_equal(read("out.n5/segments"), clean.segments)


@pytest.mark.parametrize("place", ["data.n5/boundaries", "out.n5/segments"])
def test_verify_names_a_chunk_that_was_rewritten(has_run, place):
    dataset(place)[:2, :2, :2] = 200
    refuse(f"verify {FOLDER}", f"{place}/0/0/0")


def test_verify_does_not_pass_a_folder_without_a_run(lab):
    Path("empty").mkdir()
    result = invoke("verify empty")
    assert result.exit_code == 1, result.output


def test_a_chunk_of_an_earlier_region_is_missed(lab):
    succeed(f"{RUN} --roi :,:,:32")
    succeed(latest := f"{RUN} --roi :,:,32: --overwrite")
    before = read("out.n5/segments")
    lose(Path("out.n5/segments/0/0/0"))
    refuse(f"verify {FOLDER}", "out.n5/segments/0/0/0")
    refuse(latest.removesuffix(" --overwrite"), "out.n5/segments/0/0/0", "outside the region")
    succeed(f"{RUN} --roi :,:,:32 --overwrite")
    succeed(f"verify {FOLDER}")
    assert same_partition(read("out.n5/segments"), before)


@pytest.mark.parametrize("damage", [cut_short, empty])
def test_a_tiff_output_is_written_again(lab, clean, damage):
    succeed(line := RUN.replace("out.n5/segments", "out.tif"))
    damage(Path("out.tif"))
    succeed(line)
    assert_array_equal(tifffile.imread("out.tif"), clean.segments)


def test_a_damaged_hdf5_output_is_left_to_the_user(lab):
    succeed(line := RUN.replace("out.n5", "out.h5"))
    cut_short(Path("out.h5"))
    with untouched("out.h5"):
        refuse(line, "out.h5", "delete it")
    lose(Path("out.h5"))
    succeed(line)


def test_a_change_in_place_outlives_the_receipt_of_its_copy(toy):
    arguments = toy.at(input="in", output="in") | {"size_threshold": 11}
    run(blockseg.SizeFilterWorkflow, toy, **arguments)
    before = toy.get("in")
    lose(next(toy.tmp.glob("receipts/copy_original-*.json")))
    run(blockseg.SizeFilterWorkflow, toy, **arguments)
    assert_array_equal(toy.get("in"), before)
