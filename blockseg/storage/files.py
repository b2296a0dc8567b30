"""Files that appear whole or not at all, and telling whether they have changed."""

import errno
import fcntl
import functools
import glob
import json
import os
import shutil
import struct
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from blockseg.errors import Damaged, DataError

DRAFT_SUFFIX = ".__lock"  # as in tensorstore, so that one rule covers what either leaves when it is killed
REMAKE = "Run the command that made it again, after `blockseg verify RUN_FOLDER` if that does not mend it."
_MEMORY, _MOST_IN_MEMORY = "/dev/shm", 2**30
ABSENT = (FileNotFoundError, NotADirectoryError)

guard: ContextVar[Callable[[], None] | None] = ContextVar("guard", default=None)
"""Called just before a write takes effect. It raises to stop the write."""


_transient: set[str] = set()


@contextmanager
def transient_folder(size: float) -> Iterator[Path]:
    """Yield a temporary folder for about this many bytes: in memory if they are few. Nothing in it is synced."""
    is_small = size < _MOST_IN_MEMORY and os.access(_MEMORY, os.W_OK) and shutil.disk_usage(_MEMORY).free > 4 * size
    with tempfile.TemporaryDirectory(prefix="blockseg-", dir=_MEMORY if is_small else None) as name:
        _transient.add(path := os.path.realpath(name))
        try:
            yield Path(path)
        finally:
            _transient.remove(path)


def is_transient(path: Path) -> bool:
    return str(path).startswith(tuple(_transient))


def ask_guard() -> None:
    if check := guard.get():
        check()


@contextmanager
def replacing(path: Path, *, mode: int | None = None, sync: bool = False) -> Iterator[BinaryIO]:
    """Yield a draft that takes the place of `path` once it is written. It is created with `mode`, less the umask."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}{DRAFT_SUFFIX}")
    try:
        with open(draft, "xb", opener=functools.partial(os.open, mode=0o666 if mode is None else mode)) as file:
            yield file
            if sync and not is_transient(path):
                file.flush()
                os.fsync(file.fileno())
        ask_guard()
        draft.replace(path)
    except BaseException as error:
        with suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(draft)):
            error.filename = str(path)
        raise
    if sync:
        _sync(path.parent)


@contextmanager
def rewriting(path: Path, *, keep_content: bool) -> Iterator[Path]:
    """`replacing` for a user's file and a library that wants a name. Links and permissions stay."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with taking_turns(path):
        for left in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 12}{DRAFT_SUFFIX}"):
            left.unlink()  # by a writer that was killed
        with replacing(path, mode=0o600 if path.exists() else None, sync=True) as file:
            if path.exists():
                if keep_content:
                    shutil.copyfile(path, file.name)
                shutil.copymode(path, file.name)
            yield Path(file.name)


@contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """Keep others who change this file waiting, where the file system has locks."""
    lock = path.with_name(f".{path.name}{DRAFT_SUFFIX}")
    while True:
        with lock.open("ab") as file:
            with _if_supported():
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if not os.path.samestat(lock.stat(), os.fstat(file.fileno())):
                    continue
            except FileNotFoundError:  # the one before us removed it
                continue
            try:
                yield
                return
            finally:
                lock.unlink(missing_ok=True)


@contextmanager
def _if_supported() -> Iterator[None]:
    """Lustre may be mounted without locks, and some mounts cannot sync a folder."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL):
            raise


def sync_files(paths: Iterable[Path]) -> None:
    """Bring those that exist to the disk, and then their names."""
    files = set(map(Path, paths))
    folders = {path.parent for path in files}
    for path in [*files - folders, *folders]:
        _sync(path)


def _sync(path: Path) -> None:
    if is_transient(path):
        return
    with suppress(*ABSENT), _if_supported():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def checksum(data: Any) -> int:
    """64 bits of any contiguous buffer. Never 0 or 1, which callers keep for other meanings."""
    return max(xxhash.xxh3_64_intdigest(data), 2)


def file_checksum(path: Path | str) -> int:
    """The `checksum` of the content, or 0 if there is no such file."""
    digest = xxhash.xxh3_64()
    with suppress(*ABSENT), open(path, "rb", buffering=0) as file:  # noqa: PTH123
        while piece := file.read(2**20):
            digest.update(piece)
        return max(digest.intdigest(), 2)
    return 0


def file_stamp(path: Path | str) -> bytes:
    """Size and times, which change with every write. Empty if there is no such file."""
    with suppress(*ABSENT):
        status = os.stat(path)  # noqa: PTH116
        return struct.pack("<3q", status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return b""


def write_json(
    path: Path, content: Any, *, mode: int | None = None, sync: bool = False, indent: int | None = 1
) -> None:
    """Without an `indent` it is several times as fast."""
    with replacing(path, mode=mode, sync=sync) as file:
        file.write(json.dumps(content, indent=indent).encode())


def read_json(path: Path) -> Any:
    """Return the content, or None for a file that is missing or was cut off by a crash."""
    try:
        return json.loads(path.read_bytes())
    except (*ABSENT, ValueError):
        return None


def write_checked_json(path: Path, content: dict[str, Any], *, sync: bool = False, spare: Path | None = None) -> None:
    text = json.dumps(content | {"checksum": _json_checksum(content)}, indent=1).encode()
    for each in filter(None, (path, spare)):
        with replacing(each, sync=sync) as file:
            file.write(text)


def read_checked_json(path: Path) -> dict[str, Any]:
    """Return nothing for a missing file. One of the first release has no checksum."""
    try:
        content = json.loads(path.read_bytes())
        if content.pop("checksum", None) in (None, _json_checksum(content)):
            return content
    except ABSENT:
        return {}
    except (ValueError, TypeError, AttributeError):
        pass
    raise Damaged(f"{path} is damaged. {REMAKE}")


def _json_checksum(content: dict[str, Any]) -> str:
    return f"{checksum(json.dumps(content).encode()):016x}"


def require_format(found: int, known: int, place: object) -> None:
    if found > known:
        raise DataError(f"{place} has format {found}, and this blockseg reads up to {known}. Update blockseg.")
