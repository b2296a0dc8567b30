"""A process that runs one job's entry point after another, so that libraries and kernels load only once.

It reads one JSON line per job, answers with the exit code, and ends when its driver does.
"""

import gc
import importlib
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the driver, which then ends its jobs
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    for line in sys.stdin:
        job = json.loads(line)
        for descriptor, path in enumerate(job["logs"], start=1):
            with Path(path).open("ab") as log:
                os.dup2(log.fileno(), descriptor)
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # each job measures its own peak memory
        code = importlib.import_module(job["module"]).main(job["arguments"])
        with suppress(BrokenPipeError):
            answers.write(b"%d\n" % code)
        gc.collect()
        gc.freeze()  # what is left is loaded libraries; later collections need not look at them


if __name__ == "__main__":
    serve()
    os._exit(0)
