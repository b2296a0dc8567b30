import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import Project

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


class KeepingWorkers:
    """Preloaded workers are replaced when the environment changes, which pytest's variable would do for every test."""

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self):
        os.environ.pop("PYTEST_CURRENT_TEST", None)
        return (yield)

    pytest_fixture_setup = pytest_pyfunc_call


def pytest_configure(config):
    config.pluginmanager.register(KeepingWorkers())  # the hooks of this file do not see the session's fixtures


def pytest_collection_finish():
    gc.freeze()  # no collection of garbage need go through all the libraries again


def pytest_unconfigure():
    gc.unfreeze()  # else nanobind reports z5py's files as leaked


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def real_data():
    if not os.environ.get("BLOCKSEG_DATA"):
        pytest.skip("set BLOCKSEG_DATA to the folder of real volumes")
    return Path(os.environ["BLOCKSEG_DATA"])


@pytest.fixture
def small_demo(monkeypatch):
    monkeypatch.setattr("blockseg.tools.demo.SHAPE", (32, 96, 128))
    monkeypatch.setattr("blockseg.tools.demo._WHOLE", (slice(0, 32), slice(0, 96), slice(0, 128)))
