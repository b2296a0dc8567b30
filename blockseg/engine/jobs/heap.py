"""Spares a job from having the system clear the same block-sized arrays again for each block."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # of glibc's mallopt


@contextmanager
def recycling_memory() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    library = ctypes.CDLL(None)
    library.mallopt(_MMAP_MAX, 0)
    library.mallopt(_TRIM_THRESHOLD, 2**30)
    try:
        yield
    finally:  # to what glibc settles on by itself
        for setting, value in {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}.items():
            library.mallopt(setting, value)
        library.malloc_trim(0)
