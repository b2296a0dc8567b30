import numpy as np
import pytest
from bioimage_cpp import segmentation

from blockseg.kernels.fragments.mutex_watershed import mutex_watershed
from tests.support import same_partition

OFFSETS = [[-1, 0, 0], [0, 1, 0], [0, 0, -1], [2, 0, 0], [0, -3, 1], [-1, 2, 4], [0, 0, 70]]


def by_the_library(boundaries, mask, strides):
    strengths = np.concatenate([1 - boundaries[:3], boundaries[3:]])
    return segmentation.mutex_watershed(strengths, OFFSETS, 3, strides=strides, mask=mask)


@pytest.mark.parametrize("strides", [(1, 1, 1), (1, 2, 3)])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 9, 11), (6, 7, 8), (20, 50, 60)])
@pytest.mark.parametrize("exponent", [0.3, 3])  # the largest shape outgrows the first hash set
@pytest.mark.parametrize("levels", [255, 2**16])  # few are counted into order, and many sorted
def test_equals_the_library(shape, masked, strides, exponent, levels):
    rng = np.random.default_rng(0)
    boundaries = (np.round(rng.random((len(OFFSETS), *shape)) ** exponent * levels) / levels).astype("f4")
    mask = rng.random(shape) < 0.8 if masked else None
    found = mutex_watershed(boundaries, OFFSETS, mask, strides)
    assert same_partition(found, by_the_library(boundaries, mask, strides))
    assert np.array_equal(found > 0, mask if masked else np.ones(shape, bool))


def test_random_strides_are_seeded_and_repel_about_as_often():
    boundaries = np.random.default_rng(0).random((len(OFFSETS), 12, 40, 40), "f4")
    one, same, other = (
        mutex_watershed(boundaries, OFFSETS, None, (2, 2, 2), np.random.default_rng(seed)) for seed in (1, 1, 2)
    )
    assert np.array_equal(one, same)
    assert not same_partition(one, other)
    regular = mutex_watershed(boundaries, OFFSETS, None, (2, 2, 2))
    assert len(np.unique(one)) == pytest.approx(len(np.unique(regular)), rel=0.3)
