"""What becomes of the memory that a job has freed. Only glibc can be told."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # of mallopt


def _tell(function: str, *arguments: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None)[function](*arguments)


@contextmanager
def recycling_memory() -> Iterator[None]:
    """Spare a job from having the system clear the same large arrays again for each block."""
    _tell("mallopt", _MMAP_MAX, 0)
    _tell("mallopt", _TRIM_THRESHOLD, 2**30)
    try:
        yield
    finally:  # to what glibc settles on by itself
        for setting in {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}.items():
            _tell("mallopt", *setting)


def give_back_memory() -> None:
    """Else it would count towards the peak of the next job in this process."""
    _tell("malloc_trim", 0)
