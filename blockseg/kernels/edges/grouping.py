"""Brings together the rows that belong to the same pair of nodes, and combines them."""

import numpy as np

from blockseg.kernels.jit import kernel


@kernel("Tuple((u4[:, ::1], i8[::1], u4[::1]))(u4[::1], u4[::1], i8)")
def _group(first: np.ndarray, second: np.ndarray, n_nodes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    by_low, by_high = np.zeros(n_nodes + 1, np.int64), np.zeros(n_nodes + 1, np.int64)
    for row in range(len(first)):
        by_low[min(first[row], second[row]) + 1] += 1
        by_high[max(first[row], second[row]) + 1] += 1
    by_low, by_high = np.cumsum(by_low), np.cumsum(by_high)
    halfway, order = np.empty(len(first), np.uint32), np.empty(len(first), np.uint32)
    for row in range(len(first)):
        high = max(first[row], second[row])
        halfway[by_high[high]] = row
        by_high[high] += 1
    for row in halfway:
        low = min(first[row], second[row])
        order[by_low[low]] = row
        by_low[low] += 1
    pairs, starts, count = np.empty((len(first), 2), np.uint32), np.empty(len(first) + 1, np.int64), 0
    for place, row in enumerate(order):
        low, high = min(first[row], second[row]), max(first[row], second[row])
        if count == 0 or pairs[count - 1, 0] != low or pairs[count - 1, 1] != high:
            pairs[count, 0], pairs[count, 1], starts[count] = low, high, place
            count += 1
    starts[count] = len(order)
    return pairs[:count].copy(), starts[: count + 1].copy(), order


def group_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct pairs as (low, high), sorted, with the rows of each.

    The rows of pair `p` are `order[starts[p]:starts[p + 1]]`, in their given order.
    """
    if first.dtype == np.uint32:
        n_nodes = int(max(first.max(initial=0), second.max(initial=0))) + 1
        return _group(np.ascontiguousarray(first), np.ascontiguousarray(second), n_nodes)
    nodes, ranks = rank_nodes(np.stack([first, second]))
    pairs, starts, order = _group(ranks[0], ranks[1], len(nodes))
    return nodes[pairs], starts, order


@kernel("Tuple((i8[::1], u4[::1]))(i8[::1], i8, i8)")
def _rank_by_pages(ids: np.ndarray, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
    page_of = np.zeros(((high - low) >> 8) + 1, np.int64)
    for node in ids:
        page_of[(node - low) >> 8] = 1
    pages = np.flatnonzero(page_of)
    page_of[pages] = np.arange(len(pages)) << 8
    table = np.zeros(len(pages) << 8, np.uint32)
    for node in ids:
        table[page_of[(node - low) >> 8] + ((node - low) & 255)] = 1
    nodes = np.flatnonzero(table)
    for rank, place in enumerate(nodes):
        table[place], nodes[rank] = rank, low + (pages[place >> 8] << 8) + (place & 255)
    ranks = np.empty(len(ids), np.uint32)
    for row, node in enumerate(ids):
        ranks[row] = table[page_of[(node - low) >> 8] + ((node - low) & 255)]
    return nodes, ranks


def rank_nodes(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct dense node ids, sorted, and each entry's place among them.

    A shard's ids lie in a few runs, so a paged table does this without sorting.
    """
    flat = np.ascontiguousarray(ids, np.int64).reshape(-1)
    nodes, ranks = _rank_by_pages(flat, *((flat.min(), flat.max()) if len(flat) else (0, 0)))
    return nodes, ranks.reshape(ids.shape)


@kernel("f4[:, ::1](f4[:, ::1], i8[::1], u4[::1])")
def merge_statistics(features: np.ndarray, starts: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Combine rows of statistics, nine columns per channel and then a count. Quantiles are averaged by count."""
    merged = np.empty((len(starts) - 1, features.shape[1]), np.float32)
    sums = np.empty(features.shape[1])
    for edge in range(len(merged)):
        rows = order[starts[edge] : starts[edge + 1]]
        for column in range(features.shape[1]):
            merged[edge, column] = features[rows[0], column]
        if len(rows) == 1:
            continue
        sums[:] = 0
        for row in rows:
            count = np.float64(features[row, -1])
            sums[-1] += count
            for column in range(len(sums) - 1):
                value = np.float64(features[row, column])
                sums[column] += count * (
                    value + np.float64(features[row, column - 1]) ** 2 if column % 9 == 1 else value
                )
                if column % 9 == 2:
                    merged[edge, column] = min(merged[edge, column], value)
                elif column % 9 == 8:
                    merged[edge, column] = max(merged[edge, column], value)
        merged[edge, -1] = sums[-1]
        for column in range(len(sums) - 1):
            if column % 9 == 1:
                merged[edge, column] = max(sums[column] / sums[-1] - (sums[column - 1] / sums[-1]) ** 2, 0)
            elif column % 9 not in (2, 8):
                merged[edge, column] = sums[column] / sums[-1]
    return merged


def shortened(features: np.ndarray) -> np.ndarray:
    """Round the quantiles, which are estimates anyway, to three digits, in place. They then pack much better."""
    is_quantile = np.isin(np.arange(features.shape[1]) % 9, range(3, 8))
    bits, dropped = features.view(np.uint32), is_quantile * np.uint32(2**14 - 1)
    bits += dropped >> 1
    bits &= ~dropped
    return features


def combine(values: np.ndarray, starts: np.ndarray, order: np.ndarray, method: np.ufunc = np.add) -> np.ndarray:
    """Reduce the values of each group to one."""
    return method.reduceat(values[order], starts[:-1]) if len(order) else values[:0]
