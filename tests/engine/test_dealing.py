"""Which job gets which blocks."""

from copy import deepcopy

import numpy as np
import pytest

from blockseg.engine.data.job_folder import JobFolder
from blockseg.engine.jobs import supervisor
from blockseg.engine.jobs.dealing import deal
from blockseg.targets import find_target
from tests.support import membranes


@pytest.mark.parametrize(("count", "max_jobs"), [(0, 2), (1, 5), (7, 3), (161, 2), (1000, 7), (5003, 3)])
def test_each_unit_is_dealt_once_and_all_jobs_get_as_many(tmp_path, count, max_jobs):
    folder, units = JobFolder(tmp_path), 3 * np.arange(count)
    shares = deal(folder, units, max_jobs, find_target("local"), "", 1).shares
    assert list(shares) == list(range(min(count, max_jobs)))
    assert sorted(unit for share in shares.values() for unit in share) == units.tolist()
    for index, share in shares.items():
        assert set(folder.share(index).tolist()) == share
        assert abs(len(share) - count / len(shares)) < 1
        assert count < 100 or np.mean(np.diff(folder.share(index)) == 3) > 0.8  # neighbours stay together


def test_no_job_gets_only_the_slivers(project, monkeypatch):
    shares = []

    def noting(*arguments):
        dealt = deal(*arguments)
        shares.append(deepcopy(dealt.shares))
        return dealt

    monkeypatch.setattr(supervisor, "deal", noting)
    project.put("boundaries", membranes(np.broadcast_to(np.arange(17) // 6, (32, 16, 17))))
    project.configure("global", block_shape=[8, 16, 16])
    project.segment()
    assert shares[0] == {0: {0, 4, 1, 5}, 1: {2, 6, 3, 7}}  # odd blocks are one voxel wide
