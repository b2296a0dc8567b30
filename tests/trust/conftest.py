import subprocess
from contextlib import chdir
from types import SimpleNamespace

import pytest

from tests.support import Project
from tests.trust.lab import NEW_BETA, RUN, VALUES, prepared, succeed


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """The results of runs that nothing disturbed."""
    first, second = (prepared(Project(tmp_path_factory.mktemp("clean"))) for _ in range(2))
    segments, new_beta = first.segment(), second.segment(overrides=NEW_BETA)
    assert new_beta.max() > segments.max() > 1
    return SimpleNamespace(
        root=first.root,
        segments=segments,
        new_beta=new_beta,
        fragments=first.get("fragments"),
        node_labels=first.get("node_labels"),
    )


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """The current folder, with a map and configs."""
    project = prepared(Project(tmp_path / "a"))
    monkeypatch.chdir(project.root)
    return project


@pytest.fixture
def finished(lab, clean):
    """A copy of the clean run. One call has taken note of the copy's new times, so any later change is a test's."""
    subprocess.run(["cp", "-a", f"{clean.root}/.", lab.root], check=True)
    lab.segment()
    return lab


@pytest.fixture(scope="session")
def typed(tmp_path_factory):
    with chdir(root := prepared(Project(tmp_path_factory.mktemp("typed"))).root):
        succeed(RUN)
    return root


@pytest.fixture
def has_run(lab, typed):
    """`finished` for the command `RUN`."""
    subprocess.run(["cp", "-a", f"{typed}/.", lab.root], check=True)
    succeed(RUN)
    return lab


@pytest.fixture
def toy(project):
    project.put("in", VALUES, chunks=(4, 4, 4))
    return project
