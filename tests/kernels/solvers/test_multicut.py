import itertools
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array

import blockseg
from blockseg.kernels.solvers import cycles, moves, multicut, multilevel
from blockseg.kernels.solvers.solver_choice import SOLVER_OPTIONS, SolverChoice
from tests.support import grid_graph

N_NODES = 7


def all_partitions(count):
    rows = [[0]]
    for _ in range(count - 1):
        rows = [[*row, label] for row in rows for label in range(max(row) + 2)]
    return np.array(rows)


PARTITIONS = all_partitions(N_NODES)


def small_graph(seed):
    rng = np.random.default_rng(seed)
    edges = np.array(list(itertools.combinations(range(N_NODES), 2)), "uint32")
    edges = edges[rng.random(len(edges)) < 0.7]
    costs = rng.normal(0.2, 1, len(edges)).astype("float32")
    optimum = ((PARTITIONS[:, edges[:, 0]] != PARTITIONS[:, edges[:, 1]]) @ costs.astype("float64")).min()
    return edges, costs, optimum


@pytest.mark.parametrize("name", SOLVER_OPTIONS)
def test_solvers_meet_brute_force(name):
    optimal = []
    for edges, costs, optimum in map(small_graph, range(40)):
        result = blockseg.solve_multicut(edges, costs, agglomerator=name, n_nodes=N_NODES)
        cut = result.labels[edges[:, 0]] != result.labels[edges[:, 1]]
        assert result.energy == pytest.approx(costs[cut].sum(dtype="float64"))
        assert result.lower_bound - 1e-9 <= optimum <= result.energy + 1e-9
        optimal.append(result.energy < optimum + 1e-9)
    assert np.mean(optimal) >= {"ilp": 1, "greedy-additive": 0.75, "greedy-fixation": 0.7}.get(name, 0.9)


@settings(max_examples=300)
@given(st.integers(0, 10**6), st.integers(0, len(PARTITIONS) - 1))
def test_the_bound_holds_whatever_partition_guides_it(seed, row):
    edges, costs, optimum = small_graph(seed)
    bound = cycles.lower_bound(edges, costs, PARTITIONS[row].astype("uint32"))
    assert np.minimum(costs, 0).sum(dtype="float64") - 1e-9 <= bound <= optimum + 1e-9


def test_the_bound_closes_the_gap_on_a_conflicted_cycle():
    result = blockseg.solve_multicut([[0, 1], [1, 2], [2, 3], [3, 0]], [3, 1, 3, -2])
    assert (result.energy, result.lower_bound, result.labels.tolist()) == (-1, -1, [1, 1, 2, 2])


def test_the_default_solver_beats_greedy_and_returns_the_best_that_it_saw():
    edges, costs, positions = grid_graph(14)
    seen = []
    labels, _ = multicut.solve(edges, costs, len(positions), SolverChoice.of(), on_checkpoint=seen.append)
    reached = multicut.energy(edges, costs, labels)
    assert reached <= min(multicut.energy(edges, costs, each.labels) for each in seen) + 1e-3
    assert reached < blockseg.solve_multicut(edges, costs, agglomerator="greedy-additive").energy


def test_both_ends_of_an_edge_see_it_shaken_alike():
    edges, costs, positions = grid_graph(5)
    graph = multilevel.Graph.of(edges, costs, len(positions))
    factors = moves.shaken(*graph, 0.5, 1) / graph.costs
    matrix = csr_array((factors, graph.neighbours, graph.starts)).toarray()
    assert_array_equal(matrix, matrix.T)
    assert 0.5 <= factors.min() < 0.6 < 1.4 < factors.max() <= 1.5


@pytest.mark.parametrize("count", [3, 12])
@pytest.mark.parametrize("side", range(4, 11))
def test_a_resumed_solve_ends_like_an_unbroken_one(side, count):
    edges, costs, positions = grid_graph(side)
    problem, saved = (edges, costs, len(positions), SolverChoice.of("auto", {"cycles": count})), []
    whole = multicut.solve(*problem, on_checkpoint=saved.append)
    assert [each.cycles for each in saved] == list(range(1, count + 1))
    for checkpoint in saved:
        assert_array_equal(multicut.solve(*problem, resume=checkpoint).labels, whole.labels)


def test_a_hub_takes_all_its_leaves():
    leaves = np.arange(1, 5000)
    assert blockseg.solve_multicut(np.c_[leaves * 0, leaves], np.ones(len(leaves))).labels.max() == 1


@pytest.mark.parametrize("name", ["auto", "kernighan-lin"])
def test_a_limit_of_no_time_gives_a_valid_partition(name):
    edges, costs, _ = grid_graph(8)
    result = blockseg.solve_multicut(edges, costs, agglomerator=name, time_limit=0)
    assert result.cut_short
    assert result.energy == pytest.approx(multicut.energy(edges, costs, result.labels))


def test_a_library_solver_that_cannot_finish_is_ended():
    edges, costs, positions = grid_graph(16)
    labels, cut_short = multicut.solve(edges, costs, len(positions), SolverChoice.of("ilp"), time.time() + 2)
    assert cut_short
    assert multicut.energy(edges, costs, labels) < 0


def test_duplicates_are_summed_and_lone_nodes_kept():
    result = blockseg.solve_multicut([[0, 1], [1, 0], [1, 3]], [2, -3, 1])
    assert (result.labels.tolist(), result.energy) == ([1, 2, 3, 2], -1)
    assert blockseg.solve_multicut([], []).labels.tolist() == []


@pytest.mark.parametrize(
    ("edges", "costs", "message"),
    [
        ([[0, 1], [2, 2]], [1, 1], r"Edge 1 is \[2, 2\].*self-loop"),
        ([[0, 1]], [np.nan], "finite"),
        ([[0, 1]], [1e300], "finite"),
        ([[0, 1]], [1, 2], "1 edges, but costs"),
        ([[0, -1]], [1], "whole numbers"),
        ([[0, 1.5]], [1], "whole numbers"),
        ([[0, 2**40]], [1], "whole numbers"),
        ([0, 1], [1], r"shape \(E, 2\)"),
    ],
)
def test_a_bad_graph_is_refused(edges, costs, message):
    with pytest.raises(blockseg.BlocksegError, match=message):
        blockseg.solve_multicut(edges, costs)


def test_an_unknown_solver_gets_the_nearest_alternative():
    with pytest.raises(blockseg.BlocksegError, match="use 'kernighan-lin'"):
        blockseg.solve_multicut([[0, 1]], [1], agglomerator="cut-glue-cut")
