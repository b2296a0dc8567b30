"""What grows faster than it should in a large run: opened tables, the memory for components, and files.

    python benchmarks/scale.py ids|components|files

`ids` counts the tables that each stage opens, with ranges of ids a hundredth of their real size. Each voxel is a
fragment, and their ids either count block by block or are shuffled.
`components` thresholds noise near the level of percolation, which gives very many pieces that wind far.
`files` segments medulla_520 with and without shards, and reads both results with zarr-python.
"""

import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import zarr
from common import data, print_stages, run_workflow, scratch, segmentation_arguments, write

import blockseg
from blockseg import storage
from blockseg.engine.driver import launch
from blockseg.stages.measure import rows
from blockseg.storage.graph.node_index import BlockGraphs
from blockseg.storage.tables.table import Table


def ids():
    counts, stage, open_table, work_inline = Counter(), ["driver"], Table.__init__, launch.work_inline

    def counting(table, path):
        counts[stage[-1]] += path.stem.isdigit()
        open_table(table, path)

    def named(work, *arguments):
        stage.append(work.label)
        try:
            return work_inline(work, *arguments)
        finally:
            stage.pop()

    Table.__init__, launch.work_inline, BlockGraphs.rows_per_sample = counting, named, 200
    rows.ROWS_PER_UNIT = rows.ROWS_PER_CHUNK = 10_000
    grid, side = (2, 20, 20), 8
    ordered = np.arange(1, np.prod(grid) * side**3 + 1, dtype="uint64").reshape(*grid, side, side, side)
    ordered = ordered.transpose(0, 3, 1, 4, 2, 5).reshape(np.multiply(grid, side))
    shuffled = np.random.default_rng(0).permutation(ordered.ravel()).reshape(ordered.shape)
    for title, fragments in {"block by block": ordered, "shuffled": shuffled}.items():
        with scratch() as folder:
            write(folder / "out.n5", "fragments", fragments, (side,) * 3)
            write(folder / "in.n5", "map", np.float32(np.indices(ordered.shape) % 20 == 9).max(axis=0), (side,) * 3)
            arguments = segmentation_arguments(folder, folder / "in.n5", "map") | {"tmp_folder": f"{folder}/tmp"}
            arguments["overrides"] = {"global": {"block_shape": [side] * 3, "invert_inputs": False}}
            workflow = blockseg.MulticutSegmentationWorkflow(
                **arguments, config_dir="", max_jobs=1, target="inline", skip_ws=True, n_scales=1
            )
            began = time.process_time()
            blockseg.run(workflow, progress=False)
            print(f"{title}: {counts.total():,} tables, CPU {time.process_time() - began:.0f} s")
            print("".join(f"    {name:36}{count:9,}\n" for name, count in counts.items() if count), flush=True)
            counts.clear()


def components():
    for layers in (2, 16):
        with scratch() as folder:
            place, chance = storage.Location(f"{folder}/in.n5", "noise"), np.random.default_rng(0)
            noise = storage.create_array(place, (64 * layers, 512, 512), "uint8", (64, 128, 128))
            for layer in range(layers):
                noise[64 * layer : 64 * layer + 64] = np.uint8(chance.random((64, 512, 512), np.float32) > 0.68)
            arguments = {"input_path": place.path, "input_key": place.key, "assignment_key": ""}
            arguments |= {"output_path": f"{folder}/out.n5", "output_key": "components"}
            configs = {"global": {"block_shape": [64, 128, 128]}}
            measured = run_workflow("blockseg", "ConnectedComponentsWorkflow", folder, arguments, configs)
            count = storage.open_array(storage.Location(f"{folder}/out.n5", "components")).attrs["maxId"]
            print(f"{np.prod(noise.shape):,} voxels, {count:,} components: {measured}")
            print_stages(folder)


def files():
    results = []
    for sharded in (False, True):
        with scratch() as folder:
            arguments = segmentation_arguments(folder, data("medulla_520.n5"), "boundaries")
            arguments |= dict.fromkeys(("ws_path", "output_path"), f"{folder}/out.zarr")
            configs = {"global": {"block_shape": [130, 260, 260], "sharded": sharded}}
            measured = run_workflow("blockseg", "MulticutSegmentationWorkflow", folder, arguments, configs)
            print(f"sharded={sharded}: {measured}")
            for name in ("out.zarr/fragments", "out.zarr/segments", "problem.n5", "tmp", ""):
                sizes = [path.stat().st_size for path in Path(folder, name).rglob("*") if path.is_file()]
                print(f"    {name or 'all':24}{len(sizes):6} files{sum(sizes) / 1e6:8.1f} MB")
            results.append(zarr.open_array(f"{folder}/out.zarr/segments")[:].astype("uint32"))
    print(f"zarr {zarr.__version__} reads the same from both: {np.array_equal(*results)}")


if __name__ == "__main__":
    {"ids": ids, "components": components, "files": files}[sys.argv[1]]()
