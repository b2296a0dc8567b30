"""Programs that follow the manual of fda0856 keep working."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import h5py
import luigi
import numpy as np
import pytest
import tifffile
import z5py
from numpy.testing import assert_array_equal
from scipy import ndimage

import blockseg
from blockseg.kernels.fragments.tissue import synthetic_tissue
from tests.released.runs import OFFSETS, at, command
from tests.support import Project

_, *_PARTS = re.split(r"^## (.*)\n", Path(__file__).with_name("manual.md").read_text(), flags=re.M)
PAGES = dict(zip(_PARTS[::2], _PARTS[1::2], strict=True))


@pytest.fixture
def workplace(tmp_path, monkeypatch, small_demo):
    """Make the files that the pages name, and go there. A small volume stands in for the demo's."""
    monkeypatch.chdir(tmp_path)
    boundaries, truth = synthetic_tissue((24, 48, 48))
    raw = np.uint8(255 - 255 * boundaries)
    volumes = {
        "in.h5": {
            "raw": raw,
            "boundaries": boundaries,
            "affinities": np.float32([truth == np.roll(truth, np.negative(each), (0, 1, 2)) for each in OFFSETS]),
            "truth": truth,
            "fragments": ndimage.label(boundaries < 0.2)[0],
            "nuclei": truth * (ndimage.distance_transform_edt(boundaries < 0.5) > 3),
        },
        "training.h5": dict(zip(("boundaries", "truth"), synthetic_tissue((24, 48, 48), seed=1), strict=True)),
        "truth.h5": {"labels": truth[8:, 16:, 16:]},
        "export.h5": {"exported_data": np.stack([1 - boundaries, boundaries])},
    }
    for name, datasets in volumes.items():
        with h5py.File(name, "w") as file:
            file.update(datasets)
    Path("slices").mkdir()
    for z, plane in enumerate(raw):
        tifffile.imwrite(f"slices/z{z}.tif", plane)
    return boundaries, truth


def run_line(line):
    if not line.startswith("blockseg view"):
        command(line.removeprefix("blockseg "))
        return
    words = [sys.executable, "-m", "blockseg.cli", *shlex.split(line)[1:]]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            assert "http://127.0.0.1:" in viewer.stdout.readline()
        finally:
            viewer.terminate()


@pytest.mark.slow
@pytest.mark.filterwarnings("error::blockseg.BlocksegWarning")
@pytest.mark.parametrize("page", PAGES)
def test_the_page_runs_as_it_was_printed(page, workplace):
    if page == "first-segmentation":
        Path("blockseg_demo").mkdir()
        for key, values in zip(("boundaries", "truth"), workplace, strict=True):
            z5py.File("blockseg_demo/tissue.n5", "a").create_dataset(key, data=values)
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page], re.M | re.S):
        if language == "sh":
            for line in text.splitlines():
                run_line(line)
        else:
            Path("script.py").write_text(text)
            result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
            assert "Warning" not in result.stderr


def prepared(root):
    project = Project(root)
    project.put("boundaries", synthetic_tissue((16, 32, 32)).boundaries)
    project.configure("global", block_shape=[16, 16, 16])
    return project


def test_a_workflow_can_be_planned_and_built_by_luigi(tmp_path):
    project = prepared(tmp_path)
    for name, values in blockseg.MulticutSegmentationWorkflow.get_config().items():
        project.configure(name, **values)
    project.configure("global", **blockseg.Watershed.default_global_config() | {"block_shape": [16, 16, 16]})
    project.configure("watershed", **blockseg.Watershed.default_task_config())
    plan = blockseg.plan(project.workflow())
    assert "watershed" in str(plan)
    assert not plan.warnings
    assert not project.workflow().complete()
    assert luigi.build([project.workflow()], local_scheduler=True, log_level="WARNING")
    assert project.workflow().complete()
    assert project.get("segments").min() == 1


@pytest.mark.parametrize("chained", [True, False], ids=["as dependencies", "one by one"])
def test_the_single_stages_give_the_workflows_segments(tmp_path, monkeypatch, chained):
    whole, project = prepared(tmp_path / "whole"), prepared(tmp_path / "stages")
    whole.segment(n_scales=1)
    monkeypatch.chdir(project.root)
    problem, graph = {"problem_path": "problem.n5"}, "problem.n5/s0/graph"
    boundaries, fragments = "data.n5/boundaries", "data.n5/fragments"
    steps = [
        (blockseg.Watershed, at(input=boundaries, output=fragments)),
        (blockseg.WriteFragments, at(input=boundaries, output=fragments)),
        (blockseg.ExtractFeatures, at(input=boundaries, labels=fragments, output=f"{graph}_blocks")),
        (blockseg.IndexNodes, at(output=graph)),
        (blockseg.MergeFeatures, at(output=graph, features="problem.n5/features")),
        (blockseg.Costs, at(features="problem.n5/features", output="problem.n5/s0/costs")),
        (blockseg.SolveSubproblems, problem | {"scale": 0}),
        (blockseg.ReduceProblem, problem | {"scale": 0}),
        (blockseg.SolveGlobal, problem | {"n_scales": 1}),
        (blockseg.LowerBound, problem),
        (blockseg.WriteAssignments, problem | at(assignment="data.n5/node_labels")),
        (blockseg.WriteSegmentation, problem | at(input=fragments, output="data.n5/segments")),
        (blockseg.ExtractGraph, at(input=fragments, output="graph.n5/s0/graph_blocks")),
        (blockseg.IndexNodes, at(output="graph.n5/s0/graph")),
        (blockseg.MergeGraph, at(output="graph.n5/s0/graph")),
    ]
    last = blockseg.DummyTask()
    for kind, arguments in steps:
        if chained:
            last = kind(**project.common, **arguments, dependency=last)
        else:
            blockseg.run(kind(**project.common, **arguments), progress=False)
    if chained:
        blockseg.run(last, progress=False)
    for key in ("fragments", "node_labels", "segments"):
        assert_array_equal(project.get(key), whole.get(key))
    assert_array_equal(blockseg.read_problem("graph.n5").edges, blockseg.read_problem(whole.problem).edges)
