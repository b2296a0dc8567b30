"""What users ran and stored with a release keeps working, in another place than where it was made."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import z5py
from numpy.testing import assert_array_equal
from skimage.metrics import variation_of_information

import blockseg
from blockseg.engine.context import Context
from blockseg.kernels.solvers.multicut import energy
from blockseg.tools.runs.verify import verify
from tests.released import runs
from tests.released.runs import FINISHED, RUNS, STOPPED_IN, read
from tests.support import Project, same_partition, view

METADATA = ("attributes.json", "zarr.json", ".zarray", ".zattrs", ".zgroup")


class Stored:
    """One run of the archive, in the current folder, with what the release gave for it."""

    def __init__(self, name, archive):
        self.run = RUNS[name]
        self.folder = Path(self.run.folder)
        self.expected = np.load(archive / "expected" / f"{name}.npz")
        self.answers = json.loads((archive / "expected" / f"{name}.json").read_text())
        self.stages = {json.loads(path.read_text())["label"] for path in Path().glob("*/receipts/*.json")}

    def stages_with_jobs(self):
        """The archive holds no logs, so any log is of a new job."""
        logs = {re.sub(r"(_copy)?_\d+$", "", path.stem) for path in Path().glob("*/logs/*.log")}
        return logs & self.stages

    def units(self, stage):
        project = Project(Path.cwd())
        project.tmp = self.folder.absolute()
        return project.receipts()[stage]["units"]

    def assert_results_are_the_releases(self):
        for result in self.run.results:
            self.assert_result_is_the_releases(result)

    def assert_result_is_the_releases(self, result):
        if result.endswith(".json"):  # it may have gained keys
            now, then = (json.loads("".join(lines)) for lines in (read(result), self.expected[result]))
            assert now.items() >= then.items()
        else:
            assert_array_equal(read(result), self.expected[result], err_msg=result)

    def assert_results_are_as_good(self):
        """For what is computed anew: the watershed may break ties otherwise, and the solver find other solutions."""
        for result in self.run.results:
            now, then = read(result), self.expected[result]
            if self.run.call is runs.stored_problem:
                edges, costs = read("in.n5/graph/edges"), read("in.n5/graph/costs")
                if result.endswith("lifted"):
                    edges, costs = np.r_[edges, runs.LIFTED["lifted_edges"]], np.r_[costs, runs.LIFTED["lifted_costs"]]
                assert energy(edges, costs, now) <= 0.99 * energy(edges, costs, then) < 0
            elif result in ("out.n5/fragments", "out.n5/segments") and not np.array_equal(now, then):
                assert distance(now, then) < 0.1
            else:
                self.assert_result_is_the_releases(result)


def distance(labels, others):
    return variation_of_information(labels, others).sum()


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for path in (runs.ARCHIVE, runs.ARCHIVE_2):
        with tarfile.open(path) as file:
            file.extractall(folder, filter="fully_trusted")
    return folder


@pytest.fixture
def stored(name, archive, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(archive / name, tmp_path / name, symlinks=True))
    return Stored(name, archive)


def each(names):
    return pytest.mark.parametrize("name", list(names))


def states(paths):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}


def files_in(folder):
    return [path for path in sorted(Path(folder).rglob("*")) if path.is_file() and path.name not in METADATA]


def data_files():
    """Chunks, tables and models. Metadata and scratch are the upgrade's to rewrite."""
    containers = [path for pattern in ("*.n5", "*.zarr", "*/*.n5") for path in Path().glob(pattern)]
    single = [path for pattern in ("in.h5", "*.npz", "*.csv", "*.json") for path in Path().glob(pattern)]
    return single + [path for container in containers for path in files_in(container)]


@each(FINISHED | runs.RUNS_2)
def test_a_finished_run_is_repeated_without_recomputing(stored):
    before = states(data_files())
    for _ in range(2):  # the second time it has been upgraded
        stored.run.call()
        assert stored.stages_with_jobs() == set()
        assert [path for path, state in states(before).items() if state != before[path]] == []
    stored.assert_results_are_the_releases()
    assert verify(stored.folder, progress=False).is_sound


@pytest.fixture
def not_automatic(monkeypatch):
    """Take the changelog's step for the old result, in calls that have no folder of configs to put it in."""
    start = Context.__init__

    def init(context, *given, **named):
        start(context, *given, **named)
        object.__setattr__(context, "overrides", {**context.overrides})
        context.overrides["global"] = {**context.overrides.get("global", {}), "automatic": False}

    monkeypatch.setattr(Context, "__init__", init)


@each(FINISHED)
def test_the_same_call_gives_the_releases_result_from_the_inputs_alone(stored, not_automatic):
    for path in list(Path().iterdir()):
        if path.name not in runs.INPUTS:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    stored.run.call()
    stored.assert_results_are_as_good()


@each(STOPPED_IN)
def test_an_unfinished_run_keeps_its_finished_blocks_and_gives_the_clean_result(stored, name):
    stage, written = STOPPED_IN[name], states(files_in("out.n5/segments"))
    stored.run.call()
    stored.assert_results_are_the_releases()
    assert bool(written) == (stage == "write_multicut")
    assert states(written) == written
    assert stored.stages_with_jobs() == set()  # of those that had finished
    assert stored.units(stage) == runs.BLOCKS - 2


@pytest.mark.parametrize(
    ("name", "tool"), [(name, tool) for name, run in RUNS.items() for tool in run.tools if tool != "view"]
)
def test_a_tool_answers_as_it_did(stored, tool):
    before = states(data_files())
    answer, then = runs.use(tool, stored.folder), stored.answers[tool]
    if tool == "doubts":  # they are ranked otherwise now
        assert {tuple(row.split(",")[1:11]) for row in then} <= {tuple(row.split(",")[1:11]) for row in answer}
    elif tool == "sweep":  # the solver may find another solution
        assert [row[0] for row in answer] == [row[0] for row in then]
        assert [int(row[1]) for row in answer[1:]] == pytest.approx([int(row[1]) for row in then[1:]], rel=0.05)
    else:
        assert answer == then
    assert [path for path, state in states(before).items() if state != before[path]] == []
    assert stored.stages_with_jobs() == set()
    if tool == "report":
        page = (stored.folder / "report.html").read_text()
        assert str(Path.cwd()) in page


@each(["multicut", "hdf5", "pyramid", "lifted", "mws", "stopped_in_write"])
def test_the_viewer_starts(stored):
    assert view(stored.folder).startswith("Open ")


@each(name for name, run in RUNS.items() if run.takes_beta)
def test_a_new_beta_reuses_fragments_and_features(stored):
    stored.run.call(beta=runs.NEW_BETA)
    result, wanted = stored.run.results[0], stored.expected["new beta"]
    assert distance(read(result), wanted) <= distance(stored.expected[result], wanted) / 2 + 1e-9
    assert "probs_to_costs" in stored.stages_with_jobs()
    assert not stored.stages_with_jobs() & {"watershed", "write_fragments", "block_edge_features", "learn_rf"}


@each(["multicut", "masked", "region", "lifted"])
def test_an_output_that_the_user_edited_is_replaced_only_on_request(stored):
    z5py.File("out.n5", "a")["segments"][:4, :4, :4] = 1000
    edited = states(files_in("out.n5"))
    with pytest.raises(blockseg.BlocksegError, match="--overwrite"):
        stored.run.call(beta=runs.NEW_BETA)
    assert states(edited) == edited
    stored.run.call(beta=runs.NEW_BETA, overwrite=True)
    assert same_partition(read("out.n5/segments"), stored.expected["new beta"])


@each(["multicut", "masked", "region", "lifted", "agglomerative", "mws", "cleaned", "edited_2"])
def test_a_chunk_that_an_output_has_lost_is_mended(stored):
    Path("out.n5/segments/0/0/0").unlink()
    stored.run.call()
    stored.assert_results_are_the_releases()
    assert not stored.stages_with_jobs() & {"watershed", "mws_blocks", "block_edge_features"}


@each(["multicut", "masked"])
def test_a_run_whose_map_was_replaced_is_computed_again(stored):
    runs.replace_the_map()
    stored.run.call()
    assert same_partition(read("out.n5/segments"), stored.expected["new map"])
    assert not same_partition(stored.expected["new map"], stored.expected["out.n5/segments"])


@each(["masked", "trained_by_script", "stored_problem", "scales_2", "stored_problem_2"])
def test_a_problem_can_be_read(stored):
    problem = blockseg.read_problem("problem.n5")
    for field in ("nodes", "edges", "costs"):
        assert_array_equal(getattr(problem, field), stored.expected[f"problem/{field}"])


@each(["stored_problem", "stored_problem_2"])
def test_a_problem_is_solved_again_in_a_new_run_folder(stored):
    shutil.rmtree("out.n5")
    for folder in ("run", "lifted_run"):
        shutil.rmtree(folder)
    with pytest.raises(blockseg.BlocksegError, match="solution was written by another run"):
        stored.run.call()
    stored.run.call(overwrite=True)
    stored.assert_results_are_as_good()


@each(["trained_by_script"])
def test_a_model_predicts_for_a_new_run_what_it_did(stored, not_automatic):
    places = runs.SEGMENTING | runs.at(output="new.n5/segments") | {"skip_ws": True}
    costs = {"rf_path": "model.npz", "node_label_dict": {"ignore": ("in.n5", "spot")}}
    folders = {"problem_path": "new_problem.n5", "tmp_folder": "new_run"}
    runs.scripted(blockseg.MulticutSegmentationWorkflow, **places | costs | folders)()
    same = np.isclose(blockseg.read_problem("new_problem.n5").costs, stored.expected["problem/costs"], rtol=1e-5)
    assert same.mean() > 0.99  # quantiles are rounded now, so one may fall on the other side of a tree's threshold
    assert same_partition(read("new.n5/segments"), stored.expected["out.n5/segments"])


@pytest.mark.parametrize("other", ["lifted", "agglomerative", "mws"])
@each(["configured"])
def test_the_files_of_blockseg_config_open_for_every_method(stored, other, archive, not_automatic):
    Path("configs/watershed.config").write_text(
        json.dumps(json.loads(Path("configs/watershed.config").read_text()) | {"size_filter": 25})
    )
    runs.command(RUNS[other].call.line.replace("out.n5", "new.n5") + " --config-dir configs")
    assert same_partition(read("new.n5/segments"), np.load(archive / "expected" / f"{other}.npz")["out.n5/segments"])
