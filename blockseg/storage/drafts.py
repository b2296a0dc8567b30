"""Changing a single-file container without ever leaving it half changed."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def draft_of(path: str, *, keep_content: bool) -> Iterator[Path]:
    """A file beside `path` that replaces it if the block ends well. Writers of one path take turns."""
    final = Path(path).resolve()
    final.parent.mkdir(parents=True, exist_ok=True)
    draft = final.with_name(f".{final.name}.draft")
    with _locked(draft) as file:
        try:
            file.truncate(0)  # what a killed writer left
            if final.exists():
                if keep_content:
                    with final.open("rb") as original:
                        shutil.copyfileobj(original, file, 2**22)
                    file.flush()
                shutil.copymode(final, draft)
            yield draft
            os.fsync(file.fileno())
            draft.replace(final)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise


def _locked(path: Path) -> BinaryIO:
    while True:
        file = path.open("ab")
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # Lustre may be mounted without locks
                raise
        if path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno())):
            return file
        file.close()  # the writer before us renamed it
