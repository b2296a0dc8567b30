"""Cleans a segmentation, measures its objects, and scores it against the ground truth.

python examples/postprocess_and_evaluate.py results/labels.n5 segmentation data.n5 truth cleaned
"""

import json
import sys
from pathlib import Path

import blockseg

SMALLEST_OBJECT = 100  # voxels
VOXEL_SIZE = [8, 8, 8]  # z, y, x; None takes it from the segmentation's metadata


def clean_and_score(seg_path, seg_key, truth_path, truth_key, folder):
    out = folder / "labels.n5"
    common = {
        "tmp_folder": folder / "tmp",
        "config_dir": "",
        "max_jobs": 2,
        "overrides": {"global": {"voxel_size": VOXEL_SIZE}},
    }
    split = blockseg.ConnectedComponentsWorkflow(
        **common, input_path=seg_path, input_key=seg_key, output_path=out, output_key="parts", assignment_key=""
    )
    filtered = blockseg.SizeFilterWorkflow(
        **common,
        dependency=split,
        input_path=out,
        input_key="parts",
        output_path=out,
        output_key="objects",
        size_threshold=SMALLEST_OBJECT,
    )
    measured = blockseg.MorphologyWorkflow(
        **common,
        dependency=filtered,
        input_path=out,
        input_key="objects",
        output_path=out,
        output_key="morphology",
        csv_path=folder / "objects.csv",
    )
    scored = blockseg.EvaluationWorkflow(
        **common,
        dependency=measured,
        seg_path=out,
        seg_key="objects",
        gt_path=truth_path,
        gt_key=truth_key,
        output_path=folder / "scores.json",
    )
    blockseg.run(scored)
    return json.loads((folder / "scores.json").read_text())


if __name__ == "__main__":
    if len(sys.argv) != 6:
        sys.exit("usage: postprocess_and_evaluate.py SEG_PATH SEG_KEY TRUTH_PATH TRUTH_KEY FOLDER")
    scores = clean_and_score(*sys.argv[1:5], Path(sys.argv[5]))
    print(f"Variation of information: split {scores['vi-split']:.3f}, merge {scores['vi-merge']:.3f} bits")
