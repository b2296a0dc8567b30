"""A segmentation from affinities by the mutex watershed, which needs no seeds and no threshold.

    python examples/mutex_watershed.py data.n5 affinities results

Change OFFSETS to those of your network: for each channel, the (z, y, x) from a voxel to the one that it links.
"""

import sys
from pathlib import Path

import blockseg

OFFSETS = [[-1, 0, 0], [0, -1, 0], [0, 0, -1], [-4, 0, 0], [0, -4, 0], [0, 0, -4]]


def segment(input_path, input_key, folder):
    workflow = blockseg.MwsWorkflow(
        input_path=input_path,
        input_key=input_key,
        offsets=OFFSETS,
        output_path=folder / "labels.n5",
        output_key="segmentation",
        config_dir="",
        overrides={"global": {"block_shape": [64, 128, 128], "invert_inputs": True}},  # high inside objects
        tmp_folder=folder / "tmp",
        max_jobs=2,
    )
    blockseg.run(workflow)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit("usage: mutex_watershed.py INPUT_PATH INPUT_KEY FOLDER")
    segment(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
