import numpy as np
import pytest
from skimage.metrics import variation_of_information

import blockseg
from blockseg.engine.context import Context
from blockseg.engine.data.run_folder import RunFolder
from blockseg.kernels.fragments.tissue import synthetic_tissue
from blockseg.stages.costs import rounds
from blockseg.storage.graph.problem import Problem
from blockseg.storage.tables.store import Store


@pytest.fixture
def truth(project):
    boundaries, labels = synthetic_tissue((32, 64, 160))
    project.put("boundaries", boundaries)
    project.configure("global", block_shape=[32, 32, 32])
    return labels


def test_rounds_change_the_costs_and_have_a_switch(project, truth):
    project.segment()
    weighed = blockseg.read_problem(project.problem).costs
    project.configure("probs_to_costs", rounds=0)
    assert project.stages_run_by(project.segment).isdisjoint({"survey", "watershed", "calibrate", "rounds"})
    assert not np.allclose(blockseg.read_problem(project.problem).costs, weighed)


def test_rounds_lower_the_error_on_most_volumes():
    def error(seed, **settings):
        boundaries, labels = synthetic_tissue((32, 64, 160), seed)
        found = blockseg.segment(boundaries, target="inline", progress=False, overrides={"probs_to_costs": settings})
        return variation_of_information(labels, found).sum()

    assert np.median([error(seed) - error(seed, rounds=0) for seed in range(5)]) < 0


def test_tiles_decide_nearly_as_the_whole_graph_does(project, truth, monkeypatch):
    project.segment()
    problem = Problem(project.problem)
    usual, whole = (problem.costs.sibling(name, Store) for name in ("calibration", "rounds"))
    output = problem.costs.sibling("tiled", Store)
    output.path.mkdir()
    monkeypatch.setattr(rounds, "EDGES_PER_TILE", problem.graph.n_edges // 3)
    stage = rounds.Rounds(Context(RunFolder(project.tmp)), features=problem.features, calibration=usual, output=output)
    list(map(stage.worker(), stage.units()))
    assert len(stage.units()) > 2
    shards = list(zip(stage.tiles(), map(str, problem.graph.blocks), strict=True))
    tiled, single = (
        np.concatenate([store[tile * many][shard] for tile, shard in shards])
        for store, many in [(output, 1), (whole, 0)]
    )
    threshold = usual.attrs["scales"][0]
    assert np.mean((tiled > threshold) == (single > threshold)) > 0.98
