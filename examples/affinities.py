"""A multicut segmentation from affinities that are high inside objects, with three short and three long offsets.

python examples/affinities.py medulla_slab.h5 affinities results
"""

import sys
from pathlib import Path

import blockseg

OFFSETS = [[-1, 0, 0], [0, -1, 0], [0, 0, -1], [-4, 0, 0], [0, -4, 0], [0, 0, -4]]


def segment(input_path, input_key, folder):
    task = blockseg.MulticutSegmentationWorkflow(
        input_path=input_path,
        input_key=input_key,
        ws_path=folder / "labels.n5",
        ws_key="fragments",
        problem_path=folder / "problem.n5",
        node_labels_key="node_labels",
        output_path=folder / "labels.n5",
        output_key="segmentation",
        overrides={"global": {"offsets": OFFSETS, "invert_inputs": True, "block_shape": [40, 128, 128]}},
        config_dir="",
        tmp_folder=folder / "tmp",
        max_jobs=2,
    )
    blockseg.run(task)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit("usage: affinities.py INPUT_PATH INPUT_KEY FOLDER")
    segment(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
