"""The first stored run: a multicut with a model, which stays at the paths that its receipts name."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import blockseg
from blockseg.cli import main
from tests.support import Project, same_partition

# Receipts hold absolute paths. This one means the same in whatever folder the archive is unpacked.
HERE = Path("/proc/self/cwd")


def segmentation(project):
    return project.workflow(n_scales=1, rf_path=project.root / "model.npz")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format_1.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    return Project(HERE)


def test_a_stored_run_is_still_finished_and_can_be_read(stored):
    assert segmentation(stored).complete()
    expected = np.load("expected.npz")
    for name, values in vars(blockseg.read_problem(stored.problem)).items():
        assert_array_equal(values, expected[name])
    for command in ("report", "doubts"):
        result = CliRunner().invoke(main, [command, str(stored.tmp)])
        assert result.exit_code == 0, result.output


def test_stored_features_and_a_stored_model_give_the_same_segments(stored):
    blockseg.run(segmentation(stored), rerun_from="predict", progress=False)
    expected = np.load("expected.npz")
    assert_allclose(blockseg.read_problem(stored.problem).costs, expected["costs"], rtol=1e-5)
    assert same_partition(stored.get("segments"), expected["segments"])
