"""Exactly the affected stages run again, and a kill changes nothing."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import z5py
from numpy.testing import assert_array_equal

import blockseg
from blockseg.kernels.fragments.tissue import synthetic_tissue
from blockseg.stages.measure.bundles import Detour
from tests.support import Project

BOUNDARIES = synthetic_tissue((32, 64, 64))[0]
SOLVING = {"solve_global", "lower_bound", "write_assignments", "write_multicut"}
COSTS = {"calibrate", "rounds", "probs_to_costs"}
GRAPH = {"block_edge_features", "merge_sub_graphs", "merge_edge_features"}
WATERSHED = {"watershed", "write_fragments"}


def prepare(project):
    project.configure("global", block_shape=[16, 32, 32], voxel_size=[1, 1, 1])
    project.put("boundaries", BOUNDARIES)
    return project


@pytest.fixture
def finished(project):
    prepare(project).segment()
    return project


def test_a_new_beta_reruns_costs_solve_and_write(finished):
    before = finished.get("segments")
    finished.configure("probs_to_costs", beta=0.95)
    assert finished.stages_run_by(finished.segment) == {*COSTS, *SOLVING}
    assert finished.get("segments").max() > before.max()


def test_resources_and_dumped_defaults_rerun_nothing(finished):
    for name, config in blockseg.MulticutSegmentationWorkflow.get_config().items():
        if name != "global":
            finished.configure(name, **config | {"mem_limit": 7, "threads_per_job": 2})
    assert finished.stages_run_by(lambda: finished.segment(max_jobs=1, max_jobs_merge=3)) == set()


def test_a_replaced_input_reruns_everything(finished):
    finished.put("boundaries", BOUNDARIES[::-1].copy())
    assert finished.stages_run_by(finished.segment) == {"survey", *WATERSHED, *GRAPH, *COSTS, *SOLVING}


@pytest.mark.parametrize(
    ("path", "stages"),
    [
        ("data.n5/segments", {"write_multicut"}),
        ("data.n5/fragments", {"write_fragments"}),
        ("problem.n5/s0/costs", {"probs_to_costs"}),
    ],
)
def test_a_deleted_output_is_rebuilt_alone(finished, path, stages):
    before = finished.get("segments")
    shutil.rmtree(finished.root / path)
    assert finished.stages_run_by(finished.segment) == stages
    assert_array_equal(finished.get("segments"), before)


def test_cleaned_scratch_is_made_again_only_when_needed(finished):
    blockseg.run(finished.workflow(), progress=False, clean=True)
    assert {path.name for path in (finished.tmp / "scratch").rglob("*") if path.is_file()} == {"attributes.json"}
    finished.configure("probs_to_costs", beta=0.6)
    assert finished.stages_run_by(finished.segment) == {*COSTS, *SOLVING}
    shutil.rmtree(Path(finished.data, "fragments"))
    assert finished.stages_run_by(finished.segment) == WATERSHED


def test_a_corrected_voxel_size_reruns_the_features(project):
    project.put("boundaries", BOUNDARIES)
    project.segment()
    project.segment(skip_ws=True)
    z5py.File(project.data, "a")["boundaries"].attrs["resolution"] = [4, 4, 4]
    assert "block_edge_features" in project.stages_run_by(lambda: project.segment(skip_ws=True))
    assert "above the optimum" in (project.tmp / "lower_bound.log").read_text()


def test_a_corrected_origin_reaches_the_segments(finished):
    z5py.File(finished.data, "a")["boundaries"].attrs["offset"] = [5, 5, 5]
    assert "watershed" not in finished.stages_run_by(finished.segment)
    assert finished.attrs("segments")["offset"] == [5, 5, 5]


def test_no_output_key_writes_only_the_assignments(project):
    blockseg.run(prepare(project).workflow(output_key=""), progress=False)
    assert len(project.get("node_labels")) == project.get("fragments").max() + 1
    assert "write_multicut" not in project.receipts()


@pytest.mark.slow
def test_a_kill_in_every_stage_ends_in_the_clean_result(tmp_path):
    expected = prepare(Project(tmp_path / "clean")).segment(n_scales=1)
    project = prepare(Project(tmp_path / "killed"))
    workflow = project.workflow(n_scales=1, output_path=project.root / "out.h5")
    arguments = json.dumps(
        {name: value for name, value in workflow.param_kwargs.items() if isinstance(value, str | int)}
    )
    script = (
        "import blockseg, json, sys; blockseg.run(blockseg.MulticutSegmentationWorkflow(**json.loads(sys.argv[1])))"
    )
    for label in [stage.label for stage in workflow.stages if not isinstance(stage, Detour)]:
        command = [sys.executable, "-c", script, arguments]
        with subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL) as driver:
            while not list(project.tmp.glob(f"jobs/{label}-*/0.journal")):
                assert driver.poll() is None
                time.sleep(0.001)
            os.killpg(driver.pid, signal.SIGKILL)
    blockseg.run(workflow, progress=False)
    assert_array_equal(project.get("segments", project.root / "out.h5"), expected)


@pytest.mark.parametrize("option", ["two_pass_ws", "agglomerate_ws"])
def test_watershed_options_are_not_skipped_in_silence(project, option):
    with pytest.warns(blockseg.BlocksegWarning, match=option):
        project.workflow(skip_ws=True, **{option: True}).chain()
