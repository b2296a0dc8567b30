"""The distance-transform watershed of one block."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from blockseg.kernels.fragments import basins
from blockseg.kernels.fragments.distance import distance_to_boundary, peaks
from blockseg.kernels.fragments.smoothing import gaussian
from blockseg.kernels.labels.runs import find_pieces

# The distance, in voxels, at which its term of the height has fallen by half. A fixed scale makes blocks agree.
_DISTANCE_SCALE = 8.0

Sigma = float | Sequence[float]  # in pixels for all axes, or in voxels for each


@dataclass(frozen=True)
class Recipe:
    """The fields have the meaning of their keys in watershed.config."""

    threshold: float
    sigma_seeds: Sigma
    sigma_weights: Sigma
    alpha: float
    size_filter: int
    apply_dt_2d: bool
    apply_ws_2d: bool
    apply_filters_2d: bool = False
    non_maximum_suppression: bool = False
    pixel_pitch: Sequence[float] = (1, 1, 1)
    sigma_map: Sigma = 0

    @property
    def pitch(self) -> np.ndarray:
        return np.array(self.pixel_pitch, np.float32) / min(self.pixel_pitch)

    def smooth(self, values: np.ndarray, sigma: Sigma) -> np.ndarray:
        sigmas = np.array(sigma, np.float32) / (1 if np.ndim(sigma) else self.pitch)
        if self.apply_filters_2d or self.apply_ws_2d:
            sigmas[0] = 0
        return gaussian(values, sigmas.tolist())


class Flooded(NamedTuple):
    labels: np.ndarray  # from 1, and 0 outside the mask
    n_fragments: int
    seeds: np.ndarray  # flat indices of each fragment's deepest seed, if it has one
    heights: np.ndarray


def watershed(boundaries: np.ndarray, mask: np.ndarray | None, recipe: Recipe) -> tuple[np.ndarray, int]:
    """Return fragments labelled from 1, and their number."""
    return flood_from_seeds(denoised(boundaries, mask, recipe), mask, recipe)[:2]


def denoised(boundaries: np.ndarray, mask: np.ndarray | None, recipe: Recipe) -> np.ndarray:
    if not np.any(recipe.sigma_map):
        return boundaries
    smoothed = recipe.smooth(boundaries, recipe.sigma_map)
    return smoothed if mask is None else np.where(mask, smoothed, boundaries)


def flood_from_seeds(boundaries: np.ndarray, mask: np.ndarray | None, recipe: Recipe) -> Flooded:
    """Outside the mask the map must be 1."""
    pitch = recipe.pitch
    distance = distance_to_boundary(boundaries, recipe.threshold, pitch, recipe.apply_dt_2d)
    seeds = peaks(recipe.smooth(distance, recipe.sigma_seeds), distance, recipe.apply_ws_2d)
    if recipe.non_maximum_suppression:
        seeds = _thin(seeds, distance, pitch, recipe.apply_ws_2d)
    heights = recipe.smooth(boundaries, recipe.sigma_weights)
    basins.mix_in_place(heights.reshape(-1), distance.reshape(-1), recipe.alpha, _DISTANCE_SCALE)
    seeds = seeds[np.argsort(distance.reshape(-1)[seeds], kind="stable")]
    del boundaries, distance
    if mask is not None:
        heights[~mask] = np.inf
    labels, count = basins.find_basins(heights, recipe.apply_ws_2d)
    seeded = np.zeros(count + 1, bool)
    seeded[labels.reshape(-1)[seeds]] = True
    labels, count = _join(labels, heights, seeded, recipe.size_filter, recipe.apply_ws_2d)
    deepest = np.full(count + 1, -1)
    deepest[labels.reshape(-1)[seeds]] = seeds
    return Flooded(labels, count, deepest[1:][deepest[1:] >= 0], heights)


def split_after_crop(fragments: np.ndarray, boundaries: np.ndarray, recipe: Recipe) -> tuple[np.ndarray, int]:
    """Give the pieces that cutting off the halo has left their own labels, and fold the slivers into neighbours."""
    pieces, count = find_pieces(fragments)
    seeded = np.zeros(count + 1, bool)
    seeded[pieces[boundaries <= recipe.threshold]] = True
    return _join(pieces, np.ascontiguousarray(boundaries), seeded, recipe.size_filter, recipe.apply_ws_2d)


def _join(
    labels: np.ndarray, heights: np.ndarray, seeded: np.ndarray, least: int, in_2d: bool
) -> tuple[np.ndarray, int]:
    count = len(seeded) - 1
    passes = basins.find_passes(labels, heights, in_2d)
    joined = basins.flood(passes, seeded)
    if least > 1:
        sizes = np.bincount(joined, basins.count_voxels(labels.reshape(-1), count))
        joined = basins.flood(passes, seeded & (sizes[joined] >= least))
    basins.relabel_in_place(labels.reshape(-1), joined)
    return labels, int(joined.max())


def _thin(seeds: np.ndarray, distance: np.ndarray, pitch: np.ndarray, in_2d: bool) -> np.ndarray:
    """Drop the seeds that have a deeper one within their own distance from the boundary."""
    from scipy.spatial import KDTree

    if not len(seeds):
        return seeds
    depths = distance.reshape(-1)[seeds]
    points = np.column_stack(np.unravel_index(seeds, distance.shape)) * (pitch * (1e6, 1, 1) if in_2d else pitch)
    near = KDTree(points).query_ball_point(points, depths)
    return seeds[[depths[others].max() <= depth for others, depth in zip(near, depths, strict=True)]]
