"""Variation of information and Rand scores, from sums that add up over ranges of ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blockseg.kernels.tallies import Columns, first_rows

N_WORST = 10


def summarize(overlaps: Columns) -> dict[str, Any]:
    """Return sums over the ids of sorted overlaps, and the ids that are most divided among labels."""
    counts, starts = overlaps["counts"].astype(np.float64), first_rows(overlaps["ids"])
    sizes, pieces = np.add.reduceat(counts, starts), np.diff(starts, append=len(counts))
    bits = np.add.reduceat(counts * np.log2(np.repeat(sizes, pieces) / counts), starts)
    worst = [row for row in np.argsort(-bits, kind="stable")[:N_WORST] if bits[row] > 0]
    return {
        "voxels": int(overlaps["counts"].sum()),
        "bits": float(bits.sum()),
        "pairs_in_ids": float(np.sum(sizes * (sizes - 1))),
        "pairs_in_overlaps": float(np.sum(counts * (counts - 1))),
        "worst": [[float(bits[i]), int(overlaps["ids"][starts[i]]), int(sizes[i]), int(pieces[i])] for i in worst],
    }


def scores(by_truth: Sequence[dict[str, Any]], by_segment: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Combine the summaries of all ranges of true objects and of segments. Information is in bits."""

    def total(parts: Sequence[dict[str, Any]], name: str) -> float:
        return sum(part[name] for part in parts)

    def worst(parts: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        found = sorted((each for part in parts for each in part["worst"]), key=lambda each: (-each[0], each[1]))
        return [
            {"id": label, "vi": bits / voxels, "voxels": size, "overlaps": pieces}
            for bits, label, size, pieces in found[:N_WORST]
        ]

    voxels, in_both = total(by_truth, "voxels"), total(by_truth, "pairs_in_overlaps")
    in_either = total(by_truth, "pairs_in_ids") + total(by_segment, "pairs_in_ids")
    in_one_only = max(in_either - 2 * in_both, 0)
    return {
        "vi-split": total(by_truth, "bits") / voxels,
        "vi-merge": total(by_segment, "bits") / voxels,
        "adapted-rand-error": in_one_only / max(in_either, 1),
        "rand-index": 1 - in_one_only / max(voxels * (voxels - 1), 1),
        "voxels": voxels,
        "most-split": worst(by_truth),
        "most-merged": worst(by_segment),
    }
