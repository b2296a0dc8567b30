"""A lower bound on the multicut energy, from packing conflicted cycles.

No partition can satisfy all edges of a cycle with exactly one repulsive edge. Each such cycle that is given a share
of its edges' costs thus raises the trivial bound, the sum of all negative costs, by that share. A good partition
shows where to look: around each edge that it violates, through edges that it satisfies.
"""

import numpy as np

from blockseg.kernels.jit import kernel

# Nodes that one search may expand. Short cycles go first, as they use up the least.
_SEARCH_LIMITS = (2, 6, 24, 96)


@kernel("f8(u4[:, ::1], f4[::1], u4[::1])")
def lower_bound(edges: np.ndarray, costs: np.ndarray, labels: np.ndarray) -> float:
    """Return a value that no partition's energy is below. It is valid for any `labels`, and tight for good ones."""
    n_nodes, bound = len(labels), 0.0
    left = np.abs(costs).astype(np.float64)
    violated = np.empty(len(edges), np.bool_)
    starts = np.zeros(2 * n_nodes + 2, np.int64)  # per node, its attractive edges and then its repulsive ones
    for edge in range(len(edges)):
        bound += min(costs[edge], 0)
        violated[edge] = (labels[edges[edge, 0]] == labels[edges[edge, 1]]) != (costs[edge] > 0)
        for side in range(0 if violated[edge] else 2):
            starts[2 * edges[edge, side] + (costs[edge] <= 0) + 2] += 1
    starts = np.cumsum(starts)
    links = np.empty((starts[-1], 2), np.uint32)
    for edge in range(len(edges)):
        for side in range(0 if violated[edge] else 2):
            slot = 2 * edges[edge, side] + (costs[edge] <= 0) + 1
            links[starts[slot], 0], links[starts[slot], 1] = edges[edge, 1 - side], edge
            starts[slot] += 1

    marks, arrival, search = np.zeros(n_nodes, np.int64), np.empty(n_nodes, np.uint32), 0
    queues, heads, tails = np.empty((2, n_nodes), np.uint32), np.empty(2, np.int64), np.empty(2, np.int64)
    open_edges = np.flatnonzero(violated)
    for limit in _SEARCH_LIMITS:
        n_open = 0
        for edge in open_edges:
            closes_on_repulsion, expanded = costs[edge] > 0, 0
            while left[edge] > 0:
                # Grow a tree of attractive edges from each end, until an edge of the right kind joins the two.
                search += 2
                for side in range(2):
                    queues[side, 0], heads[side], tails[side] = edges[edge, side], 0, 1
                    marks[edges[edge, side]], arrival[edges[edge, side]] = search + side, edge
                bridge, expanded = -1, 0
                while bridge < 0 and expanded < limit and (heads[0] < tails[0] or heads[1] < tails[1]):
                    side = int(heads[0] == tails[0] or (heads[1] < heads[0] and heads[1] < tails[1]))
                    node = np.int64(queues[side, heads[side]])
                    heads[side], expanded = heads[side] + 1, expanded + 1
                    begin = starts[2 * node + closes_on_repulsion]
                    for place in range(begin, min(starts[2 * node + closes_on_repulsion + 1], begin + 16 * limit)):
                        if marks[links[place, 0]] == search + 1 - side and left[links[place, 1]] > 0:
                            bridge = np.int64(links[place, 1])
                            break
                    begin = starts[2 * node]
                    for place in range(begin, min(starts[2 * node + 1], begin + 16 * limit) if bridge < 0 else 0):
                        other = links[place, 0]
                        if marks[other] < search and left[links[place, 1]] > 0:
                            marks[other], arrival[other] = search + side, links[place, 1]
                            queues[side, tails[side]] = other
                            tails[side] += 1
                if bridge < 0:
                    break
                share = min(left[edge], left[bridge])
                for paying in (False, True):
                    for side in range(2):
                        node = np.int64(edges[bridge, side])
                        while arrival[node] != edge:
                            step = arrival[node]
                            if paying:
                                left[step] -= share
                            else:
                                share = min(share, left[step])
                            node = np.int64(edges[step, 0]) + np.int64(edges[step, 1]) - node
                left[edge] -= share
                left[bridge] -= share
                bound += share
            if left[edge] > 0 and expanded == limit:
                open_edges[n_open] = edge
                n_open += 1
        open_edges = open_edges[:n_open]
    return bound
