"""Finds the branches of a segment, and says how doubtful a merge or a split is."""

import heapq

import numpy as np

from blockseg.kernels.tallies import Columns, first_rows

SUMMED = ("costs", "weights", "faces")  # the columns that add up over a contact
_SHARPNESS = 2  # a mean over a contact errs less often than its single values suggest


def whole_contacts(rows: Columns) -> Columns:
    """Make one row of those between the same two `segments`. The other columns are those of the `widest` edge."""
    order = np.lexsort((-rows["widest"], *rows["segments"].T))
    starts = first_rows(*rows["segments"][order].T)
    return {
        name: np.add.reduceat(column[order], starts) if name in SUMMED else column[order[starts]]
        for name, column in rows.items()
    }


def branches(rows: Columns) -> Columns:
    """Join a segment's `fragments` again, surest contact first. Return a row for each join of two branches.

    It has the sums over their whole contact, the `sizes` of both, and otherwise the columns of their `widest` edge.
    """
    ends, widest = rows["fragments"].tolist(), rows["widest"].tolist()
    sizes = dict(zip(rows["fragments"].ravel().tolist(), rows["sizes"].ravel().tolist(), strict=True))
    contacts: dict[int, dict[int, tuple[float, float, float, int]]] = {fragment: {} for fragment in sizes}
    queue, joins = [], []
    for row, (cost, weight, faces) in enumerate(zip(*(rows[name].tolist() for name in SUMMED), strict=True)):
        one, other = ends[row]
        contacts[one][other] = contacts[other][one] = contact = cost, weight, faces, row
        queue.append((-cost / weight, one, other, contact))
    heapq.heapify(queue)
    while queue:
        _, kept, gone, contact = heapq.heappop(queue)
        if kept not in contacts or contacts[kept].get(gone) is not contact:
            continue
        if len(contacts[kept]) < len(contacts[gone]):
            kept, gone = gone, kept
        joins.append((*contact, sizes[kept], sizes[gone]))
        sizes[kept] += sizes[gone]
        del contacts[kept][gone], contacts[gone][kept]
        for neighbour, moved in contacts.pop(gone).items():
            del contacts[neighbour][gone]
            if known := contacts[kept].get(neighbour):
                row = known[3] if widest[known[3]] >= widest[moved[3]] else moved[3]
                moved = known[0] + moved[0], known[1] + moved[1], known[2] + moved[2], row
            contacts[kept][neighbour] = contacts[neighbour][kept] = moved
            heapq.heappush(queue, (-moved[0] / moved[1], kept, neighbour, moved))
    table = np.array(joins, np.float64).reshape(-1, 6)
    found = {name: column[table[:, 3].astype(np.int64)] for name, column in rows.items()}
    return found | dict(zip(SUMMED, table.T, strict=False)) | {"sizes": table[:, 4:].astype(np.int64)}


def judge(rows: Columns) -> Columns:
    """Add the `margins`, the mean log odds in favour of each decision, and the `scores` that rank the decisions.

    A score is a guess at the chance of an error, times the logarithm of the voxels at stake. Two parts of one object
    share much of the smaller one's surface, so a narrow contact counts against a merge, and a wide one against a split.
    """
    signs = np.where(rows["segments"][:, 0] == rows["segments"][:, 1], 1, -1)
    margins, voxels = signs * rows["costs"] / rows["weights"], rows["sizes"].min(axis=1)
    evidence = _SHARPNESS * margins + signs * np.log(rows["faces"] / voxels ** (2 / 3))
    return rows | {"margins": margins, "scores": np.exp(-np.logaddexp(0, evidence)) * np.log2(1 + voxels)}


def most_doubtful(parts: list[Columns], count: int) -> Columns:
    """Return the rows with the highest scores, in that order. Fragment ids settle a tie."""
    rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    best = np.lexsort((*rows["fragments"].T, -rows["scores"]))[:count]
    return {name: column[best] for name, column in rows.items()}
