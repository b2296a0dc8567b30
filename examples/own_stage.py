"""A blockwise stage of your own. It gets configs, retries, resuming and every scheduler from its base class.

    blockseg demo
    python examples/own_stage.py blockseg_demo/tissue.n5 boundaries membranes

To change the threshold, put {"threshold": 0.7} into membranes.config in the current folder.
"""

import sys

import blockseg


class MembranesConfig(blockseg.Config, file="membranes"):
    threshold: float = 0.5


class Membranes(blockseg.VolumeStage):
    name = "membranes"
    config_classes = (MembranesConfig,)
    dtype = "uint8"

    def compute(self, block):
        return self.source.read(block.box) > self.config.threshold


if __name__ == "__main__":  # jobs import this file to find the stage
    path, input_key, output_key = sys.argv[1:]
    volumes = {"input_path": path, "input_key": input_key, "output_path": path, "output_key": output_key}
    blockseg.run(Membranes(**volumes, tmp_folder="membranes_run", config_dir=".", target="local", max_jobs=2))
