import numpy as np
import pytest
from bioimage_cpp import segmentation
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage.measure import label
from skimage.segmentation import watershed as flood_by_heap

from blockseg.kernels.fragments import basins
from blockseg.kernels.fragments.distance import REACH, distance_to_boundary, peaks
from blockseg.kernels.fragments.smoothing import gaussian
from blockseg.kernels.fragments.watershed import Recipe, watershed
from blockseg.kernels.labels.runs import compact, find_pieces

shapes = st.tuples(st.integers(1, 7), st.integers(1, 12), st.integers(1, 12))
seeds = st.integers(0, 2**16)


def noise(shape, seed):
    return np.random.default_rng(seed).random(shape, np.float32)


def recipe(in_2d=False, **changes):
    defaults = {"threshold": 0.3, "sigma_seeds": 1, "sigma_weights": 0.5, "alpha": 0.8, "size_filter": 25}
    return Recipe(**defaults | {"apply_dt_2d": in_2d, "apply_ws_2d": in_2d} | changes)


@given(shapes, seeds, st.sampled_from([(1, 1, 1), (5, 1, 1), (1, 2.5, 1.5)]), st.booleans())
def test_distances_equal_scipys(shape, seed, pitch, in_2d):
    values = noise(shape, seed)
    values[:, 0, 0] = 1
    sampling = (1e6, *pitch[1:]) if in_2d else pitch
    expected = np.minimum(ndimage.distance_transform_edt(values <= 0.97, sampling), REACH)
    assert_allclose(distance_to_boundary(values, 0.97, np.array(pitch, "float32"), in_2d), expected, rtol=1e-6)


@given(shapes, seeds, st.booleans())
def test_peaks_are_the_local_maxima_off_the_boundary(shape, seed, in_2d):
    values, inside = noise(shape, seed), noise(shape, seed + 1).round()
    expected = (values == ndimage.maximum_filter(values, (1 if in_2d else 3, 3, 3))) & (inside > 0)
    assert_array_equal(peaks(values, inside, in_2d), np.flatnonzero(expected))


@given(shapes, seeds)
def test_basins_equal_flooding_from_every_minimum(shape, seed):
    heights = noise(shape, seed)
    labels, count = basins.find_basins(heights, False)
    minima = heights == ndimage.minimum_filter(heights, footprint=ndimage.generate_binary_structure(3, 1))
    assert count == minima.sum()
    assert_array_equal(labels, flood_by_heap(heights, labels * minima))


@given(shapes, seeds, st.integers(1, 5), st.integers(1, 3))
def test_pieces_equal_bioimage_cpps_in_number_and_order(shape, seed, n_values, run_length):
    labels = (noise(shape, seed) * n_values).astype("uint32").repeat(run_length, axis=2) * np.uint32(2**30 - 1)
    pieces, count = find_pieces(labels)
    assert_array_equal(pieces, segmentation.label(labels, connectivity=1))
    assert count == pieces.max()


@given(seeds, st.booleans(), st.booleans())
def test_fragments_are_connected_large_enough_and_fill_the_mask(seed, in_2d, thinned):
    values = ndimage.gaussian_filter(noise((6, 24, 24), seed), 1) * 3 - 1.2
    mask = np.ones(values.shape, bool)
    mask[:, :5, :9] = False
    values[~mask] = 1
    labels, count = watershed(values, mask, recipe(in_2d, non_maximum_suppression=thinned))
    assert_array_equal(labels > 0, mask)
    assert label(labels, connectivity=1).max() == count == labels.max()
    assert np.bincount(labels.ravel())[1:].min() >= 25
    assert not in_2d or not np.any((labels[1:] == labels[:-1]) & mask[1:])


@pytest.mark.parametrize("level", [0, 1])
def test_a_featureless_block_is_one_fragment(level):
    assert watershed(np.full((5, 9, 9), level, "float32"), None, recipe())[1] == 1


def test_suppression_drops_a_seed_beside_a_deeper_one():
    values = np.ones((1, 23, 30), "float32")
    values[0, 1:-1, 1:-1] = 0
    values[0, [1, 2, -2, -3], 15] = 1
    options = {"sigma_seeds": 0, "size_filter": 0}
    plain, thinned = (watershed(values, None, recipe(True, **options, non_maximum_suppression=on))[1] for on in (0, 1))
    assert plain > thinned == 1


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 5), (7, 33, 64), (5, 9, 97)])
@pytest.mark.parametrize("sigmas", [(1, 1, 1), (0, 0.5, 2.5), (3, 0, 0)])
def test_smoothing_is_that_of_scipy(shape, sigmas):
    values = np.random.default_rng(0).random(shape, np.float32)
    expected = ndimage.gaussian_filter(values, sigmas, mode="mirror", radius=np.ceil(3 * np.array(sigmas)).astype(int))
    assert_allclose(gaussian(values, sigmas), expected, atol=1e-6)


@pytest.mark.parametrize("width", [1, 31, 32, 33, 100])
def test_ranks_and_pieces_at_any_width(width):
    chance = np.random.default_rng(width)
    coarse = chance.choice(np.array([0, 5, 2**40, 2**64 - 1], np.uint64), (4, 5, width))
    labels = np.repeat(coarse, chance.choice([1, 1, 2, 70], width), axis=2)[:, :, :width]
    ids, ranks = compact(labels)
    assert ids.tolist() == sorted(set(labels.flat))
    assert np.array_equal(ids[ranks - 1], labels)
    assert_array_equal(find_pieces(ranks - 1)[0], segmentation.label(ranks - 1, connectivity=1))
