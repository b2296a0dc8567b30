"""How many tables are opened, where ids are scattered and where they count block by block."""

import math
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import blockseg
from blockseg.storage import Location
from blockseg.storage.graph.node_index import BlockGraphs
from blockseg.storage.tables.id_tables import Tallies
from blockseg.storage.tables.table import Table
from tests.support import Project, membranes

FRAGMENTS = np.random.default_rng(0).permutation(6 * 24 * 24).reshape(6, 24, 24).astype("uint64")
CELLS = np.broadcast_to(np.arange(24) // 8, FRAGMENTS.shape)


@pytest.fixture
def opened(monkeypatch):
    """Counts the tables of units that are opened, by their store."""
    counts, open_table = Counter(), Table.__init__

    def counting(table, path):
        counts[path.parent.name] += path.stem.isdigit()
        open_table(table, path)

    monkeypatch.setattr(Table, "__init__", counting)
    monkeypatch.setattr("blockseg.storage.tables.id_tables.SAMPLES_PER_RANGE", 90)
    monkeypatch.setattr("blockseg.storage.tables.id_tables._READS_PER_UNIT", 1)
    monkeypatch.setattr("blockseg.stages.measure.rows.ROWS_PER_UNIT", 512)
    monkeypatch.setattr("blockseg.stages.measure.rows.ROWS_PER_CHUNK", 512)
    monkeypatch.setattr("blockseg.stages.review.correcting.ROWS_PER_UNIT", 512)
    for kind in (Tallies, BlockGraphs):
        monkeypatch.setattr(kind, "rows_per_sample", 9)
    return counts


def scattered(folder):
    project = Project(folder)
    project.configure("global", block_shape=[3, 6, 6], invert_inputs=False)
    project.put("fragments", FRAGMENTS)
    project.put("boundaries", membranes(CELLS))
    return project


def segment(project):
    return project.segment(skip_ws=True, n_scales=1, target="inline")


def test_bundles_give_the_same_result_from_fewer_tables(tmp_path, opened, monkeypatch):
    project, plain = scattered(tmp_path / "bundled"), scattered(tmp_path / "plain")
    segments, bundled = segment(project), opened.copy()
    opened.clear()
    with monkeypatch.context() as patch:
        patch.setattr("blockseg.storage.tables.id_tables._READS_PER_UNIT", math.inf)
        assert_array_equal(segment(plain), segments)
    assert bundled["graph_nodes"] < opened["graph_nodes"] / 5
    assert bundled["groups"] < opened["groups"] - 4 * 32
    assert bundled["graph_blocks"] < opened["graph_blocks"] - 4 * 32
    assert_array_equal(project.get("node_labels")[FRAGMENTS], segments)
    for name, values in vars(blockseg.read_problem(project.problem)).items():
        assert_array_equal(values, getattr(blockseg.read_problem(plain.problem), name))

    assert not project.stages_run_by(lambda: segment(project))
    (project.root / "problem.n5/s0/graph_nodes_sightings/0.table").unlink()
    assert project.stages_run_by(lambda: segment(project)) == {"merge_edge_features_sightings"}
    blockseg.open_run(project.tmp).merge((2, 2, 2), (2, 2, 12), write=False)
    merged = segment(project)
    assert len(np.unique(merged)) == len(np.unique(segments)) - 1
    assert_array_equal(project.get("node_labels")[FRAGMENTS], merged)


def test_measurements_go_through_bundles(tmp_path, opened):
    project = scattered(tmp_path)
    places = project.at(input="fragments") | {"output_path": tmp_path / "out.h5", "output_key": "table"}
    blockseg.run(blockseg.MorphologyWorkflow(**project.common | places | {"target": "inline"}), progress=False)
    assert project.receipts()["merge_morphology_bundles"]["units"] > 2
    assert [count for store, count in opened.items() if store.endswith("_blocks")] == [32]
    table = project.get("table", tmp_path / "out.h5")
    assert_array_equal(table[FRAGMENTS.ravel(), 2:5], np.argwhere(FRAGMENTS >= 0))


def test_relabelling_in_place_goes_through_bundles(tmp_path, opened):
    project = scattered(tmp_path)
    project.put("fragments", FRAGMENTS << np.uint64(50), (3, 6, 6))
    places = project.at(input="fragments", assignment="table") | {"target": "inline"}
    blockseg.run(blockseg.RelabelWorkflow(**project.common | places), progress=False)
    assert_array_equal(project.get("fragments"), FRAGMENTS)
    assert [count for store, count in opened.items() if store.endswith("_sightings")] == [32]


@pytest.mark.parametrize("is_released", [False, True])
def test_a_range_opens_only_its_blocks_and_their_neighbours(tmp_path, opened, is_released):
    tallies, own, layer = Tallies(Location(str(tmp_path))), np.arange(1, 401, dtype=np.uint64), 30
    blocks = [np.r_[own[:1] * 0, own[::9] + 400 * block, own + 400 * (block + layer)] for block in range(2 * layer)]
    sketches = {block: tallies.write(block, {"ids": ids}) for block, ids in enumerate(blocks)}
    if is_released:
        sketches = {block: [ids[1], ids[-1], *sketches[block][2:]] for block, ids in enumerate(blocks)}
    tallies.finish(sketches)
    ranges = [np.sort(tallies.gather(number, ["ids"])["ids"]) for number in range(len(tallies.first_ids))]
    assert_array_equal(np.concatenate(ranges), np.sort(np.concatenate(blocks)))
    widest = max(len(list(tallies.stretches(number))) for number in range(1, len(ranges)))
    assert widest >= layer if is_released else widest < 0.8 * layer and not tallies.is_scattered
