"""A graph that is given in pieces."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import blockseg
from blockseg.tools.problems import pieces, write_problem
from tests.support import grid_graph

GRAPH = dict(zip(("edges", "costs", "positions"), grid_graph(6), strict=True))


@pytest.fixture(autouse=True)
def few_rows(monkeypatch):
    for module in (pieces, write_problem):
        monkeypatch.setattr(module, "ROWS", 54)  # the nodes and the edges both fill their last batch


def files(path):
    return {file.relative_to(path): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def one_buffer(array):
    buffer = np.empty_like(array[:7])
    for start in range(0, len(array), 7):
        part = array[start : start + 7]
        buffer[: len(part)] = part
        yield buffer[: len(part)]


@pytest.mark.parametrize("form", ["lists", "values", "generators", "datasets"])
def test_pieces_give_the_same_files_as_arrays(tmp_path, form):
    blockseg.write_problem(tmp_path / "whole.n5", **GRAPH, block_shape=(2, 3, 4))
    with h5py.File(tmp_path / "graph.h5", "w") as file:
        given = {
            "lists": lambda name, array: [np.array([]), *np.split(array, [0, 5, 5, 200])],
            "values": lambda name, array: dict(enumerate(np.split(array, 2))).values(),
            "generators": lambda name, array: one_buffer(array),
            "datasets": lambda name, array: file.create_dataset(name, data=array),
        }[form]
        graph = {name: given(name, array) for name, array in GRAPH.items()}
        blockseg.write_problem(tmp_path / "pieces.n5", **graph, block_shape=(2, 3, 4))
    assert files(tmp_path / "pieces.n5") == files(tmp_path / "whole.n5")


def test_no_scratch_outlasts_the_next_call(tmp_path):
    with pytest.raises(blockseg.BlocksegError, match="Give one each"):
        blockseg.write_problem(tmp_path / "p.n5", **GRAPH | {"costs": [1]})
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "p.n5/write_problem.scratch/edges").mkdir(parents=True)  # as a kill leaves it
    blockseg.write_problem(tmp_path / "p.n5", **GRAPH)
    assert sorted(path.name for path in (tmp_path / "p.n5").iterdir()) == ["attributes.json", "s0"]


def test_an_edge_that_comes_in_two_pieces_is_summed(tmp_path):
    edges, costs, positions = GRAPH.values()
    blockseg.write_problem(tmp_path / "p.n5", [edges, edges[:, ::-1]], [costs, costs], positions, block_shape=(2, 3, 4))
    problem, order = blockseg.read_problem(tmp_path / "p.n5"), np.lexsort(np.sort(edges).T[::-1])
    assert_array_equal(problem.edges, np.sort(edges)[order])
    assert_allclose(problem.costs, 2 * costs[order], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("edges", lambda edges: iter([edges[:-1], [[3, 3]]]), r"Edge 539 is \[3, 3\]"),
        ("edges", lambda edges: iter([edges[:9], np.ones((531, 3))]), "rows of one shape"),
        ("edges", lambda edges: iter(edges), r"shape \(E, 2\)"),
        ("costs", lambda costs: iter([costs, costs]), "After the first 540 edges there are 0 edges"),
        ("costs", lambda costs: costs[:54], "After the first 54 edges"),
        ("positions", lambda positions: iter([positions, [[0, -1, 0]]]), "Node 216"),
        ("positions", lambda positions: iter([]), r"shape \(N, 3\)"),
    ],
)
def test_a_bad_piece_leaves_the_stored_problem_as_it_was(tmp_path, name, change, message):
    blockseg.write_problem(tmp_path / "p.n5", **GRAPH)
    before = files(tmp_path)
    with pytest.raises(blockseg.BlocksegError, match=message):
        blockseg.write_problem(tmp_path / "p.n5", **GRAPH | {name: change(GRAPH[name])})
    assert files(tmp_path) == before
