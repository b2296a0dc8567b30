"""Local search for the multicut on a graph in compressed rows, and the contraction that makes it multilevel.

A graph is `(starts, neighbours, costs)`: the edges of node `n` are `starts[n]:starts[n + 1]`, each stored from both
ends. Positive costs attract. Labels are below the number of nodes.
"""

import numpy as np

from blockseg.kernels.jit import helper, kernel

_GRAPH = "i8[::1], u4[::1], f4[::1]"
_TOLERANCE = 1e-9  # of a node's total cost: a smaller gain may be rounding, and could be undone for ever
_LOW = 2**32 - 1
# A cost is multiplied by one of these to count it or not. The compiler would make a test, or a product with its result,
# into a branch, which the processor guesses wrong so often that it takes three times as long.
_IF = np.array([0, 1], np.float32)


@kernel(f"Tuple(({_GRAPH}))(u4[:, ::1], f4[::1], i8)")
def adjacency(edges: np.ndarray, costs: np.ndarray, n_nodes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    starts = np.zeros(n_nodes + 2, np.int64)
    for node in edges.reshape(-1):
        starts[node + 2] += 1
    starts = np.cumsum(starts)
    neighbours, weights = np.empty(2 * len(edges), np.uint32), np.empty(2 * len(edges), np.float32)
    for edge in range(len(edges)):
        for side in range(2):
            place = starts[edges[edge, side] + 1]
            neighbours[place], weights[place] = edges[edge, 1 - side], costs[edge]
            starts[edges[edge, side] + 1] += 1
    return starts[:-1], neighbours, weights


@kernel(f"f8({_GRAPH}, u4[::1])")
def energy(starts: np.ndarray, neighbours: np.ndarray, costs: np.ndarray, labels: np.ndarray) -> float:
    total = 0.0
    for node in range(len(labels)):
        for place in range(np.uint64(starts[node]), np.uint64(starts[node + 1])):
            total += costs[place] * _IF[np.uint8(labels[neighbours[place]] != labels[node])]
    return total / 2


@kernel("i8(u4[::1])")
def renumber(labels: np.ndarray) -> int:
    """Make the labels 0, 1, ... in order of first use, and return their number."""
    new, count = np.zeros(labels.max() + 1 if len(labels) else 0, np.uint32), 0
    for node, label in enumerate(labels):
        if not new[label]:
            count += 1
            new[label] = count
        labels[node] = new[label] - 1
    return count


@kernel(f"Tuple(({_GRAPH}))({_GRAPH}, u4[::1], i8)")
def contract(
    starts: np.ndarray, neighbours: np.ndarray, costs: np.ndarray, groups: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fuse the nodes of each group, summing the costs of parallel edges."""
    first, following = np.full(count, -1, np.int32), np.empty(len(groups), np.int32)
    for node in range(len(groups) - 1, -1, -1):
        following[node], first[groups[node]] = first[groups[node]], node
    new_starts = np.zeros(count + 1, np.int64)
    new_neighbours, new_costs = np.empty(len(neighbours) + 1, np.uint32), np.empty(len(neighbours) + 1, np.float32)
    sums, seen_by, filled = np.zeros(count), np.full(count, -1, np.int32), np.uint64(0)
    for group in range(count):
        node, begin, seen_by[group] = first[group], filled, group
        while node >= 0:
            for place in range(np.uint64(starts[node]), np.uint64(starts[node + 1])):
                other = groups[neighbours[place]]
                new_neighbours[filled] = other
                filled += np.uint64(seen_by[other] != group)
                seen_by[other] = group
                sums[other] += costs[place]
            node = following[node]
        for place in range(begin, filled):
            new_costs[place] = sums[new_neighbours[place]]
            sums[new_neighbours[place]] = 0
        new_starts[group + 1], sums[group] = filled, 0
    return new_starts, new_neighbours[:filled], new_costs[:filled]


@helper
def _random(seed: int, node: int) -> np.uint32:
    """An odd number. The product of two is noise that both ends of an edge agree on."""
    mixed = np.uint64((seed << 32) + node + 1) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.uint32((mixed >> np.uint64(32)) | np.uint64(1))


@helper
def _noise(one: np.uint32, other: np.uint32) -> np.float32:
    return np.float32(np.int32(np.uint32(one * other) >> 8)) * np.float32(2.0**-24)


@kernel(f"f4[::1]({_GRAPH}, f4, i8)")
def shaken(starts: np.ndarray, neighbours: np.ndarray, costs: np.ndarray, amount: float, seed: int) -> np.ndarray:
    """Return the costs, each made larger or smaller by up to this share."""
    numbers, result = np.empty(len(starts) - 1, np.uint32), np.empty_like(costs)
    for node in range(len(numbers)):
        numbers[node] = _random(seed, node)
    for node in range(len(numbers)):
        for place in range(np.uint64(starts[node]), np.uint64(starts[node + 1])):
            noise = _noise(numbers[node], numbers[neighbours[place]])
            result[place] = costs[place] * (np.float32(1) - amount + (amount + amount) * noise)
    return result


@kernel(f"u4[::1]({_GRAPH}, u4[::1], f4, f4, i8)")
def group_strongest(
    starts: np.ndarray,
    neighbours: np.ndarray,
    costs: np.ndarray,
    labels: np.ndarray,
    share: float,
    jitter: float,
    seed: int,
) -> np.ndarray:
    """Return small groups within the labels: lone nodes join their most attractive neighbour.

    Nodes go strongest first. One joins an existing group only if the whole group attracts it by `share` of that edge.
    """
    n_nodes = len(labels)
    nodes = np.empty((n_nodes, 2), np.uint32)
    for node in range(n_nodes):
        nodes[node, 0], nodes[node, 1] = labels[node], _random(seed, node)
    partner, strength = np.empty(n_nodes, np.uint32), np.empty(n_nodes, np.float32)
    keys, places = np.empty(n_nodes, np.uint16), np.zeros(4097, np.int64)
    for node in range(n_nodes):
        best = 0  # a value's bits, which order positive floats, and below them the neighbour
        for place in range(np.uint64(starts[node]), np.uint64(starts[node + 1])):
            other = neighbours[place]
            value = costs[place] * (np.float32(1) - jitter * _noise(nodes[node, 1], nodes[other, 1]))
            bits = np.int64(np.float32(value).view(np.int32))
            best = max(best, (bits << 32 | ~np.int64(other) & _LOW) & -np.int64(nodes[other, 0] == nodes[node, 0]))
        partner[node], strength[node] = ~best & _LOW if best >> 32 else node, np.int32(best >> 32).view(np.float32)
        keys[node] = 4095 - (best >> 51)  # the upper bits order them closely enough, and sort in one pass
    for key in keys:
        places[key + 1] += 1
    places, order = np.cumsum(places), np.empty(n_nodes, np.uint32)
    for node, key in enumerate(keys):
        order[places[key]] = node
        places[key] += 1

    groups, taken = np.arange(n_nodes).astype(np.uint32), np.zeros(n_nodes, np.bool_)
    for node in order:
        other = partner[node]
        if taken[node] or other == node:
            continue
        if taken[other]:
            pull = 0.0
            for place in range(np.uint64(starts[node]), np.uint64(starts[node + 1])):
                pull += costs[place] * _IF[np.uint8(groups[neighbours[place]] == groups[other])]
            if pull < share * strength[node]:
                continue
        groups[node], taken[node], taken[other] = groups[other], True, True
    return groups


@kernel(f"f8({_GRAPH}, u4[::1])")
def move_nodes(starts: np.ndarray, neighbours: np.ndarray, costs: np.ndarray, labels: np.ndarray) -> float:
    """Move nodes to the segment that attracts them most, or out on their own, until none gains. Return the gain."""
    n_nodes = len(labels)
    sizes = np.zeros(n_nodes + 1, np.int32)
    for label in labels:
        sizes[label] += 1
    unused, n_unused = np.empty(n_nodes + 1, np.uint32), 0
    for label in range(n_nodes + 1):
        unused[n_unused] = label
        n_unused += sizes[label] == 0
    pull = np.zeros(n_nodes + 1)
    queue, queued = np.arange(n_nodes).astype(np.uint32), np.ones(n_nodes, np.bool_)
    head, waiting, gained = 0, n_nodes, 0.0
    while waiting:
        node = queue[head]
        head, waiting, queued[node] = head + 1 if head + 1 < n_nodes else 0, waiting - 1, False
        begin, end, own = np.uint64(starts[node]), np.uint64(starts[node + 1]), labels[node]
        lead = 0.0  # of its own segment over all that attracts it elsewhere
        for place in range(begin, end):
            offered = max(costs[place], np.float32(0))
            lead += (costs[place] + offered) * _IF[np.uint8(labels[neighbours[place]] == own)] - offered
        if lead >= 0:
            continue
        scale = 0.0
        for place in range(begin, end):
            pull[labels[neighbours[place]]] += costs[place]
            scale += abs(costs[place])
        staying = pull[own]
        best, target = 0.0, unused[n_unused - 1]
        for place in range(begin, end):
            label = labels[neighbours[place]]
            if pull[label] > best:
                best, target = pull[label], label
            pull[label] = 0
        if best - staying <= _TOLERANCE * scale:
            continue
        n_unused -= sizes[target] == 0
        labels[node], gained = target, gained + best - staying
        sizes[target] += 1
        sizes[own] -= 1
        if sizes[own] == 0:
            unused[n_unused], n_unused = own, n_unused + 1
        for place in range(begin, end):
            other = neighbours[place]
            if not queued[other] and (labels[other] != target or costs[place] < 0):
                queue[(head + waiting) % n_nodes], queued[other], waiting = other, True, waiting + 1
    return gained


@kernel("u4[::1](u4[:, ::1], b1[::1], i8)")
def components(edges: np.ndarray, joined: np.ndarray, n_nodes: int) -> np.ndarray:
    """Label the nodes, from 0, by the connected components of the `joined` edges."""
    parents = np.arange(n_nodes).astype(np.uint32)
    for edge in range(len(edges)):
        if joined[edge]:
            first, second = edges[edge, 0], edges[edge, 1]
            while first != second:
                if parents[first] < parents[second]:
                    first, second = second, first
                above = parents[first]
                parents[first] = parents[second]
                first = second if above == first else above
    count = 0
    for node in range(n_nodes):  # a parent always has the lower id, so it is labelled already
        is_root = parents[node] == node
        parents[node] = count if is_root else parents[parents[node]]
        count += is_root
    return parents


@kernel(f"f4[::1]({_GRAPH}, f4[::1])")
def spread_exposure(starts: np.ndarray, neighbours: np.ndarray, costs: np.ndarray, exposure: np.ndarray) -> np.ndarray:
    """Let each edge pass on as much of its cost as the node at its other end is exposed."""
    spread = exposure.copy()
    for node in np.flatnonzero(exposure):
        places = slice(starts[node], starts[node + 1])
        total = exposure[node]
        for cost in costs[places]:
            total += abs(cost)
        for other, cost in zip(neighbours[places], costs[places]):  # noqa: B905
            spread[other] += abs(cost) * exposure[node] / total
    return spread


@kernel(f"f4[::1]({_GRAPH}, f4[::1])")
def without_weak(starts: np.ndarray, neighbours: np.ndarray, costs: np.ndarray, needed: np.ndarray) -> np.ndarray:
    """Return the costs with 0 for each attraction that is less than both of its nodes need."""
    allowed = np.empty_like(costs)
    for node in range(len(needed)):
        for place in range(np.uint64(starts[node]), np.uint64(starts[node + 1])):
            cost = costs[place]
            allowed[place] = cost * _IF[np.uint8((cost < 0) | (cost >= min(needed[node], needed[neighbours[place]])))]
    return allowed
