"""Compiles numba kernels once for each kind of processor, instead of in every job at the same time."""

import hashlib
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

from blockseg.engine.jobs.status import log
from blockseg.errors import StageError
from blockseg.storage.files import taking_turns
from blockseg.targets.base import FLEETING_DISK

CACHE_VARIABLE = "NUMBA_CACHE_DIR"


def compile_kernels(modules: Sequence[str]) -> None:
    """Import each module in a process of its own: numba caches the code, and the driver stays small."""
    missing = [module for module in modules if not is_compiled(module)]
    if not missing:
        return
    log.info("compiling kernels: %s (once per installation)", ", ".join(missing))
    commands = [[sys.executable, "-P", "-c", f"import blockseg.kernels.{module}"] for module in missing]
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    for module, process in zip(missing, processes, strict=True):
        _, errors = process.communicate()
        if process.returncode:
            raise StageError(f"The kernels in {module} could not be compiled:\n{errors}")
        with suppress(OSError):
            _stamp(module).parent.mkdir(parents=True, exist_ok=True)
            _stamp(module).touch()


def load_kernels(modules: Sequence[str], spare_cache: Path) -> None:
    """In a job: on a kind of processor that is new, let one job compile while the others wait for it."""
    if modules and not keeps_kernels():
        os.environ[CACHE_VARIABLE] = str(spare_cache)
    for module in (module for module in modules if not is_compiled(module)):
        # One lock for all processors: numba lists their code in one index, which it changes without a lock.
        with suppress(OSError):
            cache_folder().mkdir(parents=True, exist_ok=True)
            with taking_turns(cache_folder() / module):
                import_module(f"blockseg.kernels.{module}")
                _stamp(module).touch()


def is_compiled(module: str) -> bool:
    return _stamp(module).exists()


def cache_folder() -> Path:
    """Return where the stamps are that say what has been compiled."""
    home = os.environ.get(CACHE_VARIABLE) or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(home), "blockseg")  # noqa: PTH111  # in a container there may be no home


def keeps_kernels() -> bool:
    """Say whether what a job compiles outlasts it. numba writes beside the source, or else in the home folder."""
    writable = os.access(Path(__file__).parents[2] / "kernels", os.W_OK) or os.access(cache_folder(), os.W_OK)
    return bool(os.environ.get(CACHE_VARIABLE)) or (writable and FLEETING_DISK not in os.environ)


@cache
def processor() -> str:
    """Return what tells kinds of processors apart, without the time that importing numba takes."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        first = takewhile(str.strip, file)
        return "".join(line for line in first if line.startswith(("model", "flags", "Features", "CPU part")))
    return platform.machine()


def _stamp(module: str) -> Path:
    sources = [Path(str(spec.origin)) for spec in (find_spec(f"blockseg.kernels.{module}"), find_spec("numba")) if spec]
    state = repr([processor(), *((source, source.stat().st_mtime) for source in sources)])
    return cache_folder() / f"{module}-{hashlib.sha256(state.encode()).hexdigest()[:12]}.compiled"
