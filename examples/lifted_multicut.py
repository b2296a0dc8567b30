"""A segmentation in which each nucleus, or other marker, gets a segment of its own.

    python examples/lifted_multicut.py data.n5 boundaries nuclei results

The markers are a label volume beside the map, 0 where there is none. It may have a lower resolution.
"""

import sys
from pathlib import Path

import blockseg


def segment(path, boundaries_key, markers_key, folder):
    workflow = blockseg.LiftedMulticutSegmentationWorkflow(
        input_path=path,
        input_key=boundaries_key,
        lifted_labels_path=path,
        lifted_labels_key=markers_key,
        lifted_prefix="markers",
        label_ignore_label=0,  # a marker counts also where it covers only a little of a fragment
        ws_path=folder / "labels.n5",
        ws_key="fragments",
        problem_path=folder / "problem.n5",
        node_labels_key="node_labels",
        output_path=folder / "labels.n5",
        output_key="segmentation",
        config_dir="",
        overrides={"watershed": {"apply_ws_2d": False}},
        tmp_folder=folder / "tmp",
        max_jobs=2,
    )
    blockseg.run(workflow)


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit("usage: lifted_multicut.py PATH BOUNDARIES_KEY MARKERS_KEY FOLDER")
    segment(*sys.argv[1:4], Path(sys.argv[4]))
