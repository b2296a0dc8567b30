"""The default multicut solver, and the rule by which a block decides what it may contract.

Each cycle coarsens the graph within the current segments, at random, and at every level moves nodes between
segments. A move thus shifts anything from one fragment to a whole branch, and a cycle costs a fixed multiple of the
number of edges however large the segments are. Early cycles see shaken costs, which leads out of local minima.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from blockseg.kernels.solvers import moves

_MAX_LEVELS = 60
_SHAKE, _JITTER = 0.8, 0.6  # shares of a cost: in the second cycle, and when groups are chosen
_CAUTION = 2  # at 1, small blocks of real tissue lost up to 4% of the energy; more than 2 gains little


class Graph(NamedTuple):
    starts: np.ndarray
    neighbours: np.ndarray
    costs: np.ndarray

    @classmethod
    def of(cls, edges: np.ndarray, costs: np.ndarray, n_nodes: int) -> "Graph":
        return cls(*moves.adjacency(edges, costs, n_nodes))

    @property
    def n_nodes(self) -> int:
        return len(self.starts) - 1

    def contract(self, groups: np.ndarray, count: int) -> "Graph":
        return Graph(*moves.contract(*self, groups, count))


def improve(graph: Graph, labels: np.ndarray | None, cycle: int, deadline: float = np.inf) -> np.ndarray:
    """Run one cycle, or as much of it as fits before the deadline. Without labels, build the first partition."""
    building = labels is None
    current = np.zeros(graph.n_nodes, np.uint32) if labels is None else labels.copy()
    members = np.arange(graph.n_nodes, dtype=np.uint32)
    budget, share = 3 * len(graph.costs), 2.0
    for level in range(_MAX_LEVELS):
        if not building:
            moves.move_nodes(*graph, current)
        if time.time() > deadline:
            break
        jitter = 0.0 if building else _JITTER
        groups = moves.group_strongest(*graph, current, share, jitter, cycle * _MAX_LEVELS + level)
        count = moves.renumber(groups)
        if count == graph.n_nodes:
            break
        # Careful grouping gives better moves, but around a hub it would take a level per neighbour.
        budget -= len(graph.costs)
        if budget < len(graph.costs) or (not building and count > 0.75 * graph.n_nodes):
            share = 0.0
        coarse = np.empty(count, np.uint32)
        coarse[groups] = current
        moves.renumber(coarse)
        graph, current, members = graph.contract(groups, count), coarse, groups[members]
    return members if building else current[members]


class Checkpoint(NamedTuple):
    cycles: int  # that are finished
    labels: np.ndarray
    best: np.ndarray


def cycles(graph: Graph, start: Checkpoint | None, deadline: float, count: int) -> Iterator[Checkpoint]:
    """Yield the state after each cycle, and at the deadline. The same start always gives the same end."""
    first, labels, best = start or (0, None, None)
    lowest = np.inf if best is None else moves.energy(*graph, best)
    for cycle in range(first, count):
        amount = _SHAKE * (count - 1 - cycle) / (count - 2) if 0 < cycle < count - 1 else 0
        seen = graph._replace(costs=moves.shaken(*graph, amount, -cycle)) if amount else graph
        labels = improve(seen, labels if amount else best, cycle, deadline)
        del seen
        moves.renumber(labels)
        if (reached := moves.energy(*graph, labels)) <= lowest or best is None:
            best, lowest = labels, reached
        is_late = time.time() > deadline
        yield Checkpoint(cycle + (not is_late), labels, best)
        if is_late:
            return


def safe_groups(graph: Graph, labels: np.ndarray, exposure: np.ndarray) -> np.ndarray:
    """Return groups within the labels that the rest of the volume is unlikely to want apart.

    `exposure` is each node's total cost, of either sign, on edges that leave the block. Two groups fuse only if they
    attract each other by twice the exposure of the less exposed one. So the inside of a block collapses,
    while two branches that both run on stay apart until a larger block sees enough of them.
    """
    members = np.arange(graph.n_nodes, dtype=np.uint32)
    budget = 4 * len(graph.costs)
    for _ in range(_MAX_LEVELS):
        allowed = moves.without_weak(*graph, _CAUTION * exposure)
        budget -= len(graph.costs)
        groups = moves.group_strongest(
            graph.starts, graph.neighbours, allowed, labels, 2.0 if budget > 0 else 0.0, 0.0, 0
        )
        count = moves.renumber(groups)
        if count == graph.n_nodes:
            break
        coarse = np.empty(count, np.uint32)
        coarse[groups] = labels
        exposure = np.bincount(groups, exposure, count).astype(np.float32)
        graph, labels, members = graph.contract(groups, count), coarse, groups[members]
    return members
