"""A whole segmentation on real schedulers. For Slurm, see test_story.py."""

import numpy as np

from benchmarks.common import cell_walls
from tests.support import Project
from tests.targets.site import on_sites


@on_sites("sge", "htcondor", "kubernetes")
def test_the_result_equals_the_local_one(site, tmp_path):
    results = []
    for target, settings in ("local", {}), (site.target_name, site.settings(shebang=site.python)):
        project = Project(tmp_path / f"{target} 'é' $HOME")
        project.put("boundaries", cell_walls((16, 48, 48)))
        project.configure("global", block_shape=[16, 24, 24], **settings)
        results.append(project.segment(target=target))
    assert list(project.tmp.glob(f"{site.target_name}_*.sh"))
    assert (project.tmp / "kernels").exists() == (site.target_name == "kubernetes")  # a pod's own disk ends with it
    assert len(np.unique(results[0])) > 1
    np.testing.assert_array_equal(*results)
