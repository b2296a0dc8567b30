"""A few runs of the fault campaign."""

import json
import subprocess
import sys
from pathlib import Path

from tests.targets.site import on_sites

CAMPAIGN = Path(__file__).parents[2] / "benchmarks" / "fault_campaign.py"


def campaign(*args):
    return json.loads(subprocess.check_output([sys.executable, CAMPAIGN, *args]))


def test_one_trial_of_each_kind_ends_well(tmp_path):
    outcome = campaign(tmp_path, "--trials", "4")
    assert not outcome["failed"]
    assert len(outcome["faults"]) > 1


@on_sites("slurm")
def test_a_trial_with_a_cancellation_and_a_requeue_ends_well(site, tmp_path):
    outcome = campaign(tmp_path, "--target", "slurm", "--first", "18", "--trials", "1")
    assert outcome["clean result"] == 1
    assert outcome["faults"]
