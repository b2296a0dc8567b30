"""The examples, run as scripts."""

import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from numpy.testing import assert_array_equal
from skimage.metrics import variation_of_information

from blockseg.kernels.fragments.tissue import synthetic_tissue

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(project, name, *arguments):
    return subprocess.run(
        [sys.executable, EXAMPLES / name, *arguments], cwd=project.root, capture_output=True, text=True
    )


def test_the_multicut_script_finds_the_cells(project):
    boundaries, truth = synthetic_tissue((48, 100, 60))
    project.put("boundaries", boundaries)
    result = run_example(project, "multicut.py", "data.n5", "boundaries", "results")
    assert result.returncode == 0, result.stderr
    fragments, segments = (
        variation_of_information(truth, project.get(key, project.root / "results/labels.n5").astype(int)).sum()
        for key in ("fragments", "segmentation")
    )
    assert segments < min(1, fragments / 2)


def test_the_multicut_script_fails_aloud(project):
    result = run_example(project, "multicut.py", "missing.n5", "boundaries", "results")
    assert result.returncode == 1
    assert "missing.n5" in result.stderr


def test_a_stage_defined_in_a_script_runs_with_its_config(project):
    boundaries, _ = synthetic_tissue((20, 30, 40))
    project.put("boundaries", boundaries)
    (project.root / "global.config").write_text('{"block_shape": [16, 16, 16]}')
    (project.root / "membranes.config").write_text('{"threshold": 0.7}')
    result = run_example(project, "own_stage.py", "data.n5", "boundaries", "membranes")
    assert result.returncode == 0, result.stderr
    assert_array_equal(project.get("membranes"), (boundaries > 0.7).astype("uint8"), strict=True)


def test_the_notebook_runs_and_shows_progress_bars(tmp_path):
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", 4)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    found, true = map(int, re.search(r"(\d+) segments for (\d+) cells", str(outputs)).groups())
    assert abs(found - true) < 0.2 * true
    assert '<progress value="4" max="4">' in str(outputs)
    assert not [output for output in outputs if output.get("name") == "stderr"]
    assert (tmp_path / "example_cells_run/report.html").exists()
