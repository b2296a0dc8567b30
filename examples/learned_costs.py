"""Learns edge costs from one volume's `boundaries` and `groundtruth`, and segments the `boundaries` of another.

python examples/learned_costs.py training.h5 new.h5 results
"""

import sys
from pathlib import Path

import blockseg

# Training and segmenting must use the same features.
FEATURES = {"filters": ["gaussianSmoothing", "hessianOfGaussianEigenvalues"], "sigmas": [1.6]}


def train_and_segment(training_path, input_path, folder):
    common = {
        "overrides": {"block_edge_features": FEATURES},
        "config_dir": "",
        "tmp_folder": folder / "tmp",
        "max_jobs": 2,
    }
    training = blockseg.LearningWorkflow(
        input_dict={"training": (training_path, "boundaries")},
        groundtruth_dict={"training": (training_path, "groundtruth")},
        output_path=folder / "model.npz",
        **common,
    )
    segmentation = blockseg.MulticutSegmentationWorkflow(
        input_path=input_path,
        input_key="boundaries",
        rf_path=folder / "model.npz",
        ws_path=folder / "labels.n5",
        ws_key="fragments",
        problem_path=folder / "problem.n5",
        node_labels_key="node_labels",
        output_path=folder / "labels.n5",
        output_key="segmentation",
        dependency=training,
        **common,
    )
    blockseg.run(segmentation)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit("usage: learned_costs.py TRAINING_PATH INPUT_PATH FOLDER")
    train_and_segment(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
