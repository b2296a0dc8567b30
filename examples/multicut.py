"""A multicut segmentation, written as for cluster_tools: only the import differs.

blockseg demo
python examples/multicut.py blockseg_demo/tissue.n5 boundaries results
"""

import json
import sys
from pathlib import Path

import luigi

from blockseg import MulticutSegmentationWorkflow


def segment(input_path, input_key, folder, target="local", max_jobs=2):
    configs = MulticutSegmentationWorkflow.get_config()
    configs["global"].update(block_shape=[32, 96, 96])
    configs["watershed"].update(apply_dt_2d=False, apply_ws_2d=False)
    configs["probs_to_costs"].update(beta=0.5)
    configs["solve_global"].update(agglomerator="kernighan-lin", mem_limit=4, time_limit=120)

    config_dir = folder / "configs"
    config_dir.mkdir(parents=True, exist_ok=True)
    for name, config in configs.items():
        (config_dir / f"{name}.config").write_text(json.dumps(config))

    task = MulticutSegmentationWorkflow(
        input_path=input_path,
        input_key=input_key,
        ws_path=folder / "labels.n5",
        ws_key="fragments",
        problem_path=folder / "problem.n5",
        node_labels_key="node_labels",
        output_path=folder / "labels.n5",
        output_key="segmentation",
        n_scales=1,
        config_dir=config_dir,
        tmp_folder=folder / "tmp",
        target=target,
        max_jobs=max_jobs,
    )
    return luigi.build([task], local_scheduler=True, log_level="WARNING")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit("usage: multicut.py INPUT_PATH INPUT_KEY FOLDER")
    if not segment(sys.argv[1], sys.argv[2], Path(sys.argv[3])):
        sys.exit("The segmentation failed; the log above says why.")
