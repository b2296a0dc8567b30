"""Programs that were written against a release, and what users stored with it, keep working."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import blockseg
from blockseg.cli import main
from blockseg.engine.run_folder import FORMAT
from tests.released.stored import HERE, segmentation
from tests.released.surface import recorded, surface
from tests.support import Project, same_partition


def test_nothing_that_was_released_has_gone():
    assert sorted(recorded() - surface()) == []


def test_additions_are_deliberate():
    assert sorted(surface() - recorded()) == [], "If these are to stay for good: python -m tests.released.surface"


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name(f"format_{request.param}.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PWD", str(tmp_path))  # so that no preloaded worker from another folder is reused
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
