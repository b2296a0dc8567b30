"""Solves a multicut with any solver, and decides what a block may contract.

Edges are (E, 2) uint32 without duplicates, costs are float32, and positive costs attract.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from blockseg.kernels.solvers import moves, multilevel
from blockseg.kernels.solvers.multilevel import Checkpoint, Graph
from blockseg.kernels.solvers.solver_choice import SolverChoice


class Partition(NamedTuple):
    labels: np.ndarray  # of connected segments, from 0
    cut_short: bool


def solve(
    edges: np.ndarray,
    costs: np.ndarray,
    n_nodes: int,
    choice: SolverChoice,
    deadline: float = math.inf,
    resume: Checkpoint | None = None,
    on_checkpoint: Callable[[Checkpoint], None] | None = None,
) -> Partition:
    """Return the best partition found by the deadline. Only the default solver has checkpoints."""
    if not (costs > 0).any():
        return Partition(np.arange(n_nodes, dtype=np.uint32), False)
    graph = Graph.of(edges, costs, n_nodes)
    if choice.name == "auto":
        state, count = resume, choice.options["cycles"]
        for reached in multilevel.cycles(graph, resume, deadline, count):
            if on_checkpoint and reached.cycles > (state.cycles if state else 0):
                on_checkpoint(reached)
            state = reached
        assert state
        labels, finished = state.best.copy(), state.cycles >= count
        moves.move_nodes(*graph, labels)
    else:
        labels, finished = _best_of_library(graph, edges, costs, choice, deadline)
    return Partition(moves.components(edges, labels[edges[:, 0]] == labels[edges[:, 1]], n_nodes), not finished)


def _best_of_library(
    graph: Graph, edges: np.ndarray, costs: np.ndarray, choice: SolverChoice, deadline: float
) -> tuple[np.ndarray, bool]:
    from blockseg.kernels.solvers.library_solvers import partitions
    from blockseg.kernels.solvers.solver_process import partitions_until

    if deadline == math.inf:
        found, finished = [labels.astype(np.uint32) for labels in partitions(edges, costs, graph.n_nodes, choice)], True
    else:
        quick = multilevel.improve(graph, None, 0, deadline)
        rows, finished = partitions_until(deadline, edges, costs, graph.n_nodes, choice)
        found = [row.copy() for row in rows] or [quick]
    # Library solvers have been seen to end above their start.
    return min(reversed(found), key=lambda labels: moves.energy(*graph, labels)), finished


def energy(edges: np.ndarray, costs: np.ndarray, labels: np.ndarray) -> float:
    """Return the sum of the costs of the cut edges."""
    return float(costs[labels[edges[:, 0]] != labels[edges[:, 1]]].sum(dtype=np.float64))


def decide(edges: np.ndarray, costs: np.ndarray, labels: np.ndarray, n_own: int) -> np.ndarray:
    """Return what becomes of a block's nodes, given a solution for them and the nodes next to them.

    Nodes from `n_own` up are those of other blocks. Each own node gets a group, counted from 0, or `-1 - s` if it
    is in the settled segment `s`, which lies so deep inside that nothing beyond the block bears on it.
    """
    leaving = np.maximum(*edges.T) >= n_own
    inner, inner_costs = edges.compress(~leaving, axis=0), costs[~leaving]
    exposure = np.bincount(np.minimum(*edges.compress(leaving, axis=0).T), np.abs(costs[leaving]), n_own)
    graph = Graph.of(inner, inner_costs, n_own)
    exposure = moves.spread_exposure(*graph, exposure.astype(np.float32))
    segments = moves.components(inner, labels[inner[:, 0]] == labels[inner[:, 1]], n_own)
    settled = (np.bincount(segments, exposure) == 0)[segments]
    groups, finished = multilevel.safe_groups(graph, segments, exposure)[~settled], segments[settled]
    moves.renumber(groups)
    moves.renumber(finished)
    decisions = np.empty(n_own, np.int32)
    decisions[~settled], decisions[settled] = groups, -1 - finished.astype(np.int32)
    return decisions
