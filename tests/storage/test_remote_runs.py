"""Whole runs from and to servers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

import blockseg
from blockseg.errors import DataError
from blockseg.storage import Location, create_array, open_volume
from blockseg.workflows.conversion import with_pyramid


@pytest.fixture
def on_disk(project):
    """The segmentation of a map of 20 cells, made from and to the local disk."""
    seeds = np.zeros((16, 40, 40), int)
    seeds.flat[np.random.default_rng(0).choice(seeds.size, 20, replace=False)] = range(1, 21)
    cells = seeds[tuple(ndimage.distance_transform_edt(seeds == 0, return_indices=True)[1])]
    project.put("boundaries", (ndimage.maximum_filter(cells, 2) != ndimage.minimum_filter(cells, 2)).astype("float32"))
    project.configure("global", block_shape=[16, 20, 20])
    segments = project.segment()
    assert len(np.unique(segments)) > 5
    return segments


def elsewhere(project):
    folders = {"tmp_folder": project.root / "remote_run", "problem_path": project.root / "remote_problem.n5"}
    return folders | {"node_labels_key": "remote_labels"}


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_segmenting_from_a_web_server(web, project, on_disk):
    places = {"input_path": f"{web.url}/data.n5", "ws_key": "web_fragments", "output_key": "web_segments"}
    assert_array_equal(project.segment(**elsewhere(project), **places), on_disk)


@pytest.mark.scheduler
def test_segmenting_from_and_to_a_bucket(bucket, project, on_disk):
    places = {"input_path": f"{bucket}/in.zarr", "ws_path": f"{bucket}/out.n5", "output_path": f"{bucket}/out.zarr"}
    upload = project.at(input="boundaries") | {"output_path": places["input_path"], "output_key": "boundaries"}
    blockseg.run(blockseg.ConversionWorkflow(**project.common, **upload), progress=False)
    blockseg.run(with_pyramid(project.workflow(**elsewhere(project), **places)), progress=False)
    assert_array_equal(project.get("segments", places["output_path"]), on_disk)
    assert_array_equal(project.get("fragments", places["ws_path"]), project.get("fragments"))
    assert not [path for path in files_in(project.root) if b"made-up-secret" in path.read_bytes()]


@pytest.mark.scheduler
def test_missing_bucket_stops_the_run_before_any_job(bucket, project):
    project.put("boundaries", np.zeros((4, 4, 4), "uint8"))
    with pytest.raises(DataError, match="bucket"):
        project.segment(output_path=f"{bucket[:2]}://no-such-bucket/out.zarr")
    assert not project.submitted_jobs()


@pytest.mark.scheduler
def test_voxels_pass_through_jobs_without_touching_their_disk(s3, project, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(project.root))
    noise = np.random.default_rng(0).integers(0, 256, (128, 256, 256), dtype="uint8")
    create_array(Location(f"{s3}/in.n5", "raw"), noise.shape, noise.dtype, (64, 128, 128))[:] = noise
    places = {"input_path": f"{s3}/in.n5", "input_key": "raw", "output_path": f"{s3}/out.zarr", "output_key": "raw"}
    blockseg.run(blockseg.ConversionWorkflow(**project.common, **places), progress=False)
    assert_array_equal(open_volume(Location(f"{s3}/out.zarr", "raw")).read(np.s_[:, :, :]), noise)
    assert sum(path.stat().st_size for path in files_in(project.root)) < noise.nbytes / 100
