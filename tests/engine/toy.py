"""A user's own stage, whose blocks can be made to fail."""

import errno
import os
import signal
import time
from pathlib import Path

import blockseg


class DoubleConfig(blockseg.Config, file="double"):
    factor: int = 2


class Double(blockseg.VolumeStage):
    name = "double"
    config_classes = (DoubleConfig,)

    def compute(self, block):
        root = Path(self.tmp_folder).parent
        with (root / "calls").open("a") as calls:
            calls.write(f"{block.id}\n")
        if (fault := root / f"fault_{block.id}").exists():
            misbehave(fault, self.job.request)
        return self.source.read(block.box).astype("uint64") * self.config.factor


def misbehave(fault, request):
    kind = fault.read_text()
    if kind == "raise":
        raise ZeroDivisionError("a broken block")
    if kind == "disk":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if kind == "memory" and request.mem_limit < 4:
        raise MemoryError
    if kind == "die once":
        fault.unlink()
    if kind.startswith("die"):
        os.kill(os.getpid(), signal.SIGKILL)
    while kind == "hang" and fault.exists():
        time.sleep(0.02)
