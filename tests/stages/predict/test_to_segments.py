"""`blockseg run --network`, its plan and its report."""

import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal
from skimage.metrics import variation_of_information

from blockseg.cli import main
from blockseg.kernels.fragments.tissue import synthetic_tissue
from blockseg.tools.report.report import describe
from blockseg.tools.runs.run import Run
from tests.stages.predict.networks import save_unet
from tests.support import same_partition

NETWORK = "--network", "tests.stages.predict.functions:dark"


@pytest.fixture
def truth(project, monkeypatch):
    monkeypatch.chdir(project.root)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    boundaries, truth = synthetic_tissue((24, 48, 96))
    with h5py.File("in.h5", "w") as file:
        file["raw"] = np.uint8(230 - 200 * boundaries)
        file["turned"] = np.stack([file["raw"][:] * 0, file["raw"]], axis=-1)
    return truth


def command(*words, folder="tmp", fails=False):
    result = CliRunner().invoke(main, [*words, "--max-jobs", "1", "--tmp-folder", folder], catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    assert "Warning" not in result.output
    return result.output


def test_an_image_becomes_the_segments_of_its_prediction(project, truth):
    words = "in.h5/raw", "data.n5/segments", *NETWORK, "--voxel-size", "1,1,1"
    command("run", *words)
    assert variation_of_information(truth, project.get("segments").astype(int)).sum() < 1
    assert "halo       1,1,1" in command("predict", "in.h5/raw", "data.n5/map", *NETWORK, folder="first")
    command("run", "data.n5/map", "data.n5/again", "--voxel-size", "1,1,1", folder="second")
    assert same_partition(project.get("segments"), project.get("again"))

    shown = describe(Run.open("tmp"))
    assert shown["stages"][0]["name"] == "inference"
    assert shown["places"]["raw"].endswith("in.h5/raw")
    assert '"raw"' in json.dumps(shown["cut_out"])
    for change in ["--beta", "0.6"], ["--block-shape", "24,48,48"]:
        again = project.stages_run_by(lambda change=change: command("run", *words, *change))
        assert "probs_to_costs" in again
        assert "inference" not in again


def test_a_region_is_predicted_as_far_as_the_later_stages_look(project, truth):
    image = "in.h5/turned", *NETWORK, "--axes", "zyxc", "--image-channels", "1"
    region = "--block-shape", "24,48,32", "--roi", ":,:,0:32"
    command("run", image[0], "data.n5/segments", *image[1:], *region, "--pyramid")
    command("predict", image[0], "data.n5/map", *image[1:], folder="first")
    command("run", "data.n5/map", "data.n5/again", *region, folder="second")
    assert same_partition(project.get("segments/s0"), project.get("again"))
    predicted = project.get("map", project.tmp / "prediction.n5")
    assert_array_equal(predicted[..., :48], project.get("map")[..., :48])
    assert not predicted[..., 48:].any()


def test_a_plan_covers_the_network_and_writes_nothing(project, truth):
    before = sorted(project.root.rglob("*"))
    planned = json.loads(command("plan", "in.h5/raw", "data.n5/segments", *NETWORK, "--json"))
    stages = {stage["name"]: stage for stage in planned["stages"]}
    assert stages["inference"]["seconds"] > 0
    assert stages["inference"]["disk_bytes"] == truth.size
    assert stages["watershed"]["seconds"] > 0
    assert planned["fragments"] > 0
    assert planned["block_shape"] == [50, 512, 512]
    assert sorted(project.root.rglob("*")) == before


@pytest.mark.parametrize(
    ("kind", "flags", "words"),
    [
        ({"sigmoid": False}, ["--dtype", "float32"], "--activation sigmoid"),
        ({"channels": (1, 3)}, [], "Name the boundary channel"),
        (None, ["--halo", "8,8,8"], "--halo has no effect without --network"),
    ],
)
def test_a_result_that_would_be_no_map_is_refused_before_the_queue(project, truth, kind, flags, words):
    network = ["--network", str(save_unet(project.root / "net.onnx", **kind))] if kind else []
    assert words in command("run", "in.h5/raw", "data.n5/segments", *network, *flags, fails=True)
    assert not project.submitted_jobs()


@pytest.mark.slow
def test_the_example_goes_from_an_image_to_segments(project):
    example = Path(__file__).parents[3] / "examples/network.py"
    result = subprocess.run([sys.executable, example, "results"], cwd=project.root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    with h5py.File(project.root / "results/tissue.h5") as file:
        truth = file["truth"][:]
    segments = project.get("segments", project.root / "results/labels.n5").astype(int)
    assert variation_of_information(truth, segments).sum() < 1
