"""Lets a job keep decoded chunks, since its next block often reads many of the same."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import numpy as np

from blockseg.storage.files import checksum

BUDGET = 2**26  # bytes
_FEWEST = 16  # chunks that must fit

_kept: dict[Hashable, tuple[int, np.ndarray]] = {}  # with the checksum of its file; the latest last
_room, _lock = 0, threading.Lock()


@contextmanager
def keeping_chunks() -> Iterator[None]:
    global _room
    _room = BUDGET
    try:
        yield
    finally:
        _room = 0
        _kept.clear()


def decoded(key: Hashable, content: bytes, decode: Callable[[bytes], np.ndarray]) -> np.ndarray:
    """The file has been read all the same, so a chunk that has changed is never served as it was."""
    global _room
    if not (_room or _kept):  # nothing is being kept
        return decode(content)
    now = checksum(content)
    with _lock:
        before, chunk = _kept.pop(key, (0, None))
        _room += 0 if chunk is None else chunk.nbytes
    if chunk is None or before != now:
        chunk = decode(content)
    with _lock:
        if chunk.nbytes <= BUDGET // _FEWEST and key not in _kept:
            _kept[key], _room = (now, chunk), _room - chunk.nbytes
            while _room < 0:
                _room += _kept.pop(next(iter(_kept)))[1].nbytes
    return chunk
