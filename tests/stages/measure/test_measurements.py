import csv
import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from skimage.measure import regionprops
from skimage.metrics import adapted_rand_error, contingency_table, variation_of_information
from sklearn.metrics import rand_score

from blockseg import BlocksegError, EvaluationWorkflow, MorphologyWorkflow, NodeLabelWorkflow, storage
from blockseg.cli import main
from blockseg.kernels.measure.tallies import stacked
from blockseg.stages.measure import overlaps
from blockseg.stages.measure.bundles import Detour
from blockseg.storage import Location
from tests.stages.labels.volumes import BLOCK_SHAPES, far_apart, patches, run, speckle

SEGMENTS, TRUTH = patches(0), patches(1, levels=5)
OVERLAPS = contingency_table(SEGMENTS.astype(int), TRUTH.astype(int)).toarray().astype(int)


def node_labels(project, segments, truth=TRUTH, **arguments):
    project.put("segments", segments)
    project.put("truth", truth)
    run(project, NodeLabelWorkflow, **project.at(ws="segments", input="truth", output="out"), **arguments)
    return project.get("out"), project.attrs("out")["layout"]


def evaluate(project, segments, truth, **arguments):
    project.put("segments", segments)
    project.put("truth", truth)
    path = project.root / "scores.json"
    run(project, EvaluationWorkflow, **project.at(seg="segments", gt="truth"), output_path=path, **arguments)
    return json.loads(path.read_text())


def assert_scores(found, segments, truth):
    segments, truth = segments.astype(int).ravel(), truth.astype(int).ravel()
    rand_error = adapted_rand_error(truth, segments, ignore_labels=())[0]
    expected = [*variation_of_information(truth, segments), rand_error, rand_score(truth, segments)]
    assert_allclose([found[name] for name in ("vi-split", "vi-merge", "adapted-rand-error", "rand-index")], expected)


@pytest.mark.parametrize("block_shape", BLOCK_SHAPES[:2])
def test_node_labels_are_the_largest_overlaps(project, block_shape):
    project.configure("global", block_shape=block_shape)
    labels, layout = node_labels(project, SEGMENTS)
    assert layout == "dense"
    assert_array_equal(labels, OVERLAPS.argmax(axis=1))


def test_node_labels_of_huge_ids_with_counts_and_an_ignored_label(project):
    rows, layout = node_labels(project, far_apart(SEGMENTS), ignore_label=6, serialize_counts=True)
    ids = np.unique(SEGMENTS)
    best = np.where(np.arange(OVERLAPS.shape[1]) == 6, 0.5, OVERLAPS[ids]).argmax(axis=1)
    assert layout == "sparse"
    assert rows.T.tolist() == [far_apart(ids).tolist(), best.tolist(), OVERLAPS[ids, best].tolist()]


def test_all_overlaps(project):
    project.configure("global", block_shape=BLOCK_SHAPES[1])
    rows, _ = node_labels(project, SEGMENTS, max_overlap=False)
    assert_array_equal(rows.T, [*OVERLAPS.nonzero(), OVERLAPS[OVERLAPS > 0]])
    assert node_labels(project, SEGMENTS, TRUTH * 0, max_overlap=False, ignore_label=0)[0].shape == (0, 3)


@pytest.mark.parametrize("block_shape", BLOCK_SHAPES)
def test_morphology_equals_regionprops(project, block_shape):
    project.configure("global", block_shape=block_shape)
    project.put("in", SEGMENTS)
    run(project, MorphologyWorkflow, **project.at(input="in", output="out"))
    expected = np.zeros((SEGMENTS.max() + 1, 11))
    expected[:, 0] = range(len(expected))
    for each in regionprops(SEGMENTS.astype(int) + 1):
        expected[each.label - 1, 1:] = each.area, *each.centroid, *each.bbox[:3], *np.subtract(each.bbox[3:], 1)
    assert_allclose(project.get("out"), expected)


def test_a_dense_table_from_several_ranges(project, small_ranges):
    project.put("in", labels := speckle(0))
    run(project, MorphologyWorkflow, **project.at(input="in", output="out"))
    assert project.receipts()["merge_morphology"]["units"] > 1
    assert_array_equal(project.get("out")[:, 1], np.bincount(labels.ravel()))


def test_the_csv_has_physical_units_and_exact_ids(project):
    project.put("in", far_apart(SEGMENTS))
    geometry = {"resolution": [4, 8, 40], "units": ["nm"] * 3}
    storage.open_array(Location(project.data, "in"), writable=True).update_attrs(geometry)
    path = project.root / "objects.csv"
    with pytest.raises(BlocksegError, match="would round it"):
        run(project, MorphologyWorkflow, **project.at(input="in", output="out"), csv_path=path)
    run(project, MorphologyWorkflow, **project.at(input="in", output=""), csv_path=path)
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert [int(row["id"]) for row in rows] == np.unique(far_apart(SEGMENTS))[1:].tolist()
    for row, each in zip(rows, regionprops(SEGMENTS.astype(int), spacing=(40, 8, 4)), strict=True):
        found = [float(row[name]) for name in ("volume_nm3", "centre_z_nm", "centre_y_nm", "centre_x_nm", "min_z_nm")]
        assert_allclose(found, [each.area, *each.centroid, 40 * each.bbox[0]])


@pytest.mark.parametrize("block_shape", BLOCK_SHAPES)
def test_scores_equal_those_of_the_whole_array(project, block_shape):
    project.configure("global", block_shape=block_shape)
    found = evaluate(project, far_apart(SEGMENTS), far_apart(TRUTH))
    assert_scores(found, SEGMENTS[TRUTH > 0], TRUTH[TRUTH > 0])
    assert sum(each["vi"] for each in found["most-split"]) == pytest.approx(found["vi-split"])


def test_scores_over_several_ranges_and_with_label_0(project, small_ranges):
    segments, truth = speckle(0) % 3000, speckle(1) % 1000
    assert_scores(evaluate(project, segments, truth, ignore_label=False), segments, truth)
    assert project.receipts()["measures"]["units"] > 2


def test_an_id_that_overlaps_many_labels_is_taken_in_parts(project, small_ranges, monkeypatch):
    segments, truth = speckle(0) % 40 * (speckle(2) > 15_000), speckle(1) % 1000
    scores = evaluate(project, segments, truth, ignore_label=False)
    labels = node_labels(project, segments, truth, ignore_label=0, serialize_counts=True)[0]
    monkeypatch.setattr(overlaps, "ROWS_PER_PART", 500)  # jobs would not see this, so the stages run here
    places = project.at(ws="segments", input="truth", output="out") | {"ignore_label": 0}
    stages = NodeLabelWorkflow(**project.common, **places).stages
    merge = next(stage.of for stage in stages if isinstance(stage, Detour))  # as it runs without bundles
    sizes = [len(part["ids"]) for part in overlaps.overlaps_in_parts(merge.tallies, 0, project.root)]
    assert max(sizes) < sum(sizes) / 4
    rows = stacked([merge.rows_of(number) for number in merge.units()])
    assert_array_equal(np.c_[rows["labels"], rows["counts"]], labels)
    assert_array_equal(rows["sizes"], np.bincount(segments.ravel()))
    places = project.at(seg="segments", gt="truth") | {"output_path": project.root / "scores.json"}
    measures = EvaluationWorkflow(**project.common, **places).stages[-1]
    measures.finish({unit: measures.worker()(unit) for unit in measures.units()})
    in_parts = json.loads(Path(*measures.working(measures.output)).read_text())
    assert_scores(in_parts, segments, truth)
    assert in_parts["most-merged"][0] == pytest.approx(scores["most-merged"][0])


def test_truth_without_labels_gives_no_score(project):
    with pytest.raises(BlocksegError, match="is 0, which means unlabelled"):
        evaluate(project, SEGMENTS, TRUTH * 0)
    assert not (project.root / "scores.json").exists()


def test_the_command_names_the_objects_that_are_split_and_merged(project):
    project.put("truth", np.uint8([[[1, 1, 2, 2, 3, 3, 3, 3, 0]]]))
    project.put("segments", np.uint8([[[7, 7, 7, 7, 8, 8, 9, 9, 9]]]))
    command = ["evaluate", f"{project.data}/segments", f"{project.data}/truth"]
    found = json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout)
    assert found["most-split"] == [{"id": 3, "vi": 0.5, "voxels": 4, "overlaps": 2}]
    assert found["most-merged"] == [{"id": 7, "vi": 0.5, "voxels": 4, "overlaps": 2}]
    assert "1.0000 bits (split 0.5000, merge 0.5000)" in CliRunner().invoke(main, command).stdout
    assert {path.name for path in project.root.iterdir()} == {"configs", "data.n5"}
