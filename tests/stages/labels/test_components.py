import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from skimage.measure import label

from blockseg import BlocksegWarning, ConnectedComponentsWorkflow
from tests.stages.labels.volumes import BLOCK_SHAPES, SHAPE, far_apart, patches, run, smooth_noise
from tests.support import same_partition


def components(project, values, **arguments):
    project.put("in", values)
    run(
        project,
        ConnectedComponentsWorkflow,
        **project.at(input="in", output="out"),
        assignment_key="table",
        **arguments,
    )
    return project.get("out")


def assert_components(found, values):
    expected = label(values, connectivity=1)
    assert same_partition(found, expected)
    assert np.array_equal(found == 0, expected == 0)
    assert found.max() == expected.max()


@pytest.mark.parametrize("block_shape", BLOCK_SHAPES)
def test_components_of_labels_equal_those_of_the_whole_array(project, block_shape):
    project.configure("global", block_shape=block_shape)
    labels = patches(0)
    labels[:5, :9] = 0
    found = components(project, far_apart(labels))
    assert_components(found, labels)
    assert project.attrs("out")["maxId"] == found.max()
    assert np.array_equal(np.unique(project.get("table")), np.unique(found))


@pytest.mark.parametrize(("block_shape", "rows", "level"), [((6, 9, 11), 1, 0.68), ((4, 9, 11), 100, 0.6)])
def test_many_ranges_give_the_components_of_one(project, monkeypatch, block_shape, rows, level):
    project.configure("global", block_shape=block_shape)
    noise = np.random.default_rng(0).random(SHAPE, np.float32)  # near the level of percolation, so that they wind
    noise[3:9, 6:18] = 0
    at_once = components(project, noise, threshold=level), project.get("table")
    monkeypatch.setattr("blockseg.stages.labels.components.ROWS_PER_RANGE", rows)
    found = components(project, noise, threshold=level, tmp_folder=project.root / "ranges", overwrite=True)
    assert list(project.root.glob("ranges/scratch/*_links_0/1.table"))
    assert len(list(project.root.glob("ranges/scratch/*[0-9a-f]/[0-9]*.table"))) > 8
    assert_components(found, noise > level)
    assert np.array_equal(found, at_once[0])
    assert np.array_equal(project.get("table"), at_once[1])


def test_the_settings_of_a_map_leave_labels_alone_and_do_not_invert_unnoticed(project):
    project.configure("global", axes="zyxc", invert_inputs=True)
    assert_components(components(project, patches(0)), patches(0))
    with pytest.warns(BlocksegWarning, match="no effect on connected components"):
        found = components(project, np.stack([smooth_noise(0), smooth_noise(1)], -1), threshold=0.5, channel=1)
    assert_components(found, smooth_noise(1) > 0.5)


def test_smoothed_threshold_of_averaged_channels_inside_a_mask(project):
    project.configure("global", block_shape=BLOCK_SHAPES[1])
    project.configure("connected_component_blocks", sigma_prefilter=1.2)
    channels, mask = np.stack([smooth_noise(seed, 0.5) for seed in range(3)]), smooth_noise(9) > 0.4
    project.put("mask", mask.astype(np.uint8))
    found = components(
        project, channels, threshold=0.5, threshold_mode="less", channel=[0, 2], **project.at(mask="mask")
    )
    assert_components(found, (gaussian_filter((channels[0] + channels[2]) / 2, 1.2) < 0.5) & mask)


def test_a_threshold_is_a_fraction_of_the_range_or_a_stored_value(project):
    project.configure("global", block_shape=BLOCK_SHAPES[1])
    values = (smooth_noise(1) * 255).astype(np.uint8)
    assert_components(components(project, values, threshold=0.55), values > 140)
    assert_components(components(project, values, threshold=100), values > 100)


def test_an_empty_result_is_all_zero_and_warns(project):
    with pytest.warns(BlocksegWarning, match="which is 7 in its values"):
        assert not components(project, np.ones(SHAPE, np.uint8), threshold=7).any()
