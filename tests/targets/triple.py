"""A user's stage whose blocks can be told to hang or to use memory. Jobs import it where there is no pytest."""

import time
from pathlib import Path

import blockseg


class TripleConfig(blockseg.Config, file="triple"):
    pass


class Triple(blockseg.VolumeStage):
    name = "triple"
    config_classes = (TripleConfig,)

    def compute(self, block):
        root = Path(self.tmp_folder).parent
        with (root / "calls").open("a") as calls:
            calls.write(f"{block.id}\n")
        while (root / f"hang_{block.id}").exists():
            time.sleep(0.05)
        if (root / f"raise_{block.id}").exists():
            raise ZeroDivisionError("a broken block")
        if (outages := root / f"outages_{block.id}").exists() and (left := int(outages.read_text())):
            outages.write_text(str(left - 1))
            raise ConnectionError("the object store does not answer")
        if (root / f"insatiable_{block.id}").exists():
            raise MemoryError
        if (greed := root / f"gigabytes_{block.id}").exists() and self.job.request.mem_limit < float(greed.read_text()):
            held = [b"x" * 2**26 for _ in range(int(self.job.request.mem_limit * 16) + 1)]
            time.sleep(60)
            raise AssertionError(f"still alive with {len(held) * 64} MiB")
        return self.source.read(block.box).astype("uint64") * 3
