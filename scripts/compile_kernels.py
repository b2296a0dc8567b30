"""Compiles all kernels on two cores. Each process of the tests would compile the same ones at the same time."""

import gc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from blockseg.engine.jobs.compiling import cache_folder, load_kernels

KERNELS = Path(__file__).parents[1] / "blockseg/kernels"


def load(path: Path) -> None:
    load_kernels([".".join(path.relative_to(KERNELS).with_suffix("").parts)], cache_folder())


if __name__ == "__main__":
    paths = [path for path in KERNELS.rglob("*.py") if b"\n@kernel(" in path.read_bytes()]
    with ProcessPoolExecutor(2, initializer=gc.set_threshold, initargs=[100_000]) as pool:
        list(pool.map(load, sorted(paths, key=lambda path: -path.stat().st_size)))
