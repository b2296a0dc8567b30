"""The files of an N5 or Zarr node, by name, wherever they are."""

import functools
import json
import os
import re
import shutil
import uuid
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from blockseg.errors import Damaged, DataError
from blockseg.storage.files import (
    ABSENT,
    DRAFT_SUFFIX,
    ask_guard,
    checksum,
    file_checksum,
    file_stamp,
    replacing,
    sync_files,
    taking_turns,
)
from blockseg.storage.location import FILE_FORMATS, METADATA_FILES, Location

RETRIES = {"max_retries": 7, "initial_delay": "0.25s", "max_delay": "16s"}  # about half a minute in all
OUTAGE_STATUSES = ("ABORTED", "UNAVAILABLE", "DEADLINE_EXCEEDED")  # tensorstore aborts when its retries are used up
DAMAGE_STATUSES = ("DATA_LOSS", "FAILED_PRECONDITION", "INVALID_ARGUMENT", "OUT_OF_RANGE")
ADVICE = {
    "NOT_FOUND": "Check that the bucket exists.",
    "PERMISSION_DENIED": "Either the server refused the credentials, or the file does not exist and the server will "
    "not say so. Check the address, the credentials and their rights; a bucket needs the right to list it too.",
    "UNAUTHENTICATED": "The server refused the credentials; check them and their rights.",
}


class Outage(DataError, ConnectionError):
    """A server did not answer, which may pass."""


class Node(ABC):
    """Everything below one location."""

    def __init__(self, location: Location) -> None:
        self.location = location

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """The content, or None if there is no such file."""

    @abstractmethod
    def write(self, name: str, content: bytes) -> None:
        """Write all of it or nothing."""

    @abstractmethod
    def stamp(self, name: str) -> bytes:
        """Bytes that change with every write. Empty if there is no such file."""

    @abstractmethod
    def files(self) -> Iterator[str]:
        """The names of all files at any depth."""

    def folders(self) -> list[str]:
        """The names of the folders directly below."""
        return sorted({name.partition("/")[0] for name in self.files() if "/" in name})

    @abstractmethod
    def clear(self) -> None:
        """Delete everything, the metadata last, so that an interrupted call can be repeated."""

    @abstractmethod
    def check_writable(self) -> None: ...

    @abstractmethod
    def tensorstore_spec(self) -> dict[str, Any]: ...

    def checksum(self, name: str) -> int:
        return 0 if (content := self.read(name)) is None else checksum(content)

    def sync(self, names: Iterable[str]) -> None:  # noqa: B027
        """Bring these files to the disk."""

    def turn(self, name: str) -> AbstractContextManager[None]:
        """Keep others who change this file waiting, where that is possible."""
        return nullcontext()

    def read_json(self, name: str) -> dict[str, Any] | None:
        content = self.read(name)
        if content is None:
            return None
        try:
            value = json.loads(content)
        except ValueError as error:
            raise Damaged(f"{self.location}/{name} is damaged: {error}. Restore it or write it again.") from error
        if not isinstance(value, dict):
            raise Damaged(f"{self.location}/{name} is damaged: it holds no JSON object. Restore it or write it again.")
        return value

    def write_json(self, name: str, value: dict[str, Any]) -> None:
        self.write(name, json.dumps(value, indent=2).encode())


class LocalNode(Node):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.folder = Path(str(location))

    def read(self, name: str) -> bytes | None:
        try:
            return (self.folder / name).read_bytes()
        except ABSENT:
            return None

    def write(self, name: str, content: bytes) -> None:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(content)

    def stamp(self, name: str) -> bytes:
        return file_stamp(f"{self.folder}/{name}")

    def checksum(self, name: str) -> int:
        return file_checksum(f"{self.folder}/{name}")

    def sync(self, names: Iterable[str]) -> None:
        sync_files(self.folder / part for path in map(Path, names) for part in [path, *path.parents[:-1]])

    def turn(self, name: str) -> AbstractContextManager[None]:
        return taking_turns(self.folder / name)

    def files(self) -> Iterator[str]:
        def below(prefix: str) -> Iterator[str]:
            with os.scandir(self.folder / prefix) as entries:
                for entry in entries:
                    yield from below(f"{prefix}{entry.name}/") if entry.is_dir() else [prefix + entry.name]

        return below("") if self.folder.is_dir() else iter(())

    def folders(self) -> list[str]:
        return sorted(path.name for path in self.folder.glob("*/"))

    def clear(self) -> None:
        for path in sorted(
            self.folder.iterdir(), key=lambda path: path.name in (".zarray", "zarr.json", "attributes.json")
        ):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        if not self.folder.is_symlink():
            self.folder.rmdir()

    def check_writable(self) -> None:
        folder = next(above for above in [self.folder, *self.folder.parents] if os.access(above, os.F_OK))
        if not folder.is_dir():
            raise DataError(f"Cannot write in {self.folder}: {folder} is a file. Choose another place.")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise DataError(f"Cannot write in {self.folder}: {folder} is not writable. Choose another place.")

    def tensorstore_spec(self) -> dict[str, Any]:
        return {"driver": "file", "path": f"{self.folder}/"}


class RemoteNode(Node):
    """In an object store or on a web server, through tensorstore. Credentials come from the environment alone."""

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        url = urlsplit(location.path)
        self._can_list = url.scheme in ("s3", "gs")
        if self._can_list:
            root = str(location).split("/", 3)[3:]
            self._prefix = f"{root[0]}/" if root else ""
        else:
            self._prefix = f"{unquote(url.path)}/{location.key}".strip("/") + "/"
        self._spec = _server_spec(url.scheme, url.netloc)
        with explained("open", location):
            self._files = _connect(json.dumps(self._spec)) / self._prefix

    def read(self, name: str) -> bytes | None:
        with explained("read", self.location.child(name)):
            try:
                return self._fetch(name)
            except ValueError as error:
                # Without the right to list, an absent file is "forbidden". A chunk is never taken for absent on that
                # word, since it would be read as zeros.
                if name not in METADATA_FILES or not _is_forbidden(error) or not self._shows_metadata():
                    raise
            try:
                return self._fetch(name)  # the refusal may have been a passing one
            except ValueError as error:
                if not _is_forbidden(error):
                    raise
                return None

    def _fetch(self, name: str) -> bytes | None:
        result = self._files.read(name).result()
        return result.value if result.state == "value" else None

    def _shows_metadata(self) -> bool:
        """If it does, the credentials are good here."""
        for name in METADATA_FILES:
            with suppress(ValueError):
                if self._fetch(name) is not None:
                    return True
        return False

    def write(self, name: str, content: bytes | None) -> None:
        ask_guard()
        with explained("write", self.location.child(name)):
            self._files.write(name, content).result()

    def stamp(self, name: str) -> bytes:
        with explained("read", self.location.child(name)):
            result = self._files.read(name, byte_range=slice(0, 0)).result()
        if result.state != "value":
            return b""
        generation = result.stamp.generation
        return generation if len(generation) > 1 else os.urandom(16)  # one byte of flags, then the server's tag

    def files(self) -> Iterator[str]:
        with explained("list", self.location):
            names = self._files.list().result() if self._can_list else []
        return (name.decode() for name in names if not name.endswith(b"/"))

    def clear(self) -> None:
        ask_guard()
        with explained("remove", self.location):
            self._files.delete_range(self._files.KeyRange("0", ":")).result()  # names that start with a digit
            self._files.delete_range(self._files.KeyRange("c", "d")).result()
        for name in sorted(self.files(), key=lambda name: name in METADATA_FILES):
            self.write(name, None)

    def check_writable(self) -> None:
        probe = uuid.uuid4().hex + DRAFT_SUFFIX
        self.write(probe, b"probe")
        self.write(probe, None)

    def tensorstore_spec(self) -> dict[str, Any]:
        return self._spec | {"path": self._prefix}


class ZipNode(Node):
    """In a zip archive, read only."""

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._prefix, self._version = f"{location.key}/".lstrip("/"), file_stamp(location.path)
        with self._unpacking():
            self._archive = _open_zip(location.path, self._version, os.getpid())

    @contextmanager
    def _unpacking(self) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise Damaged(f"{self.location.path} is damaged or no zip archive ({error}). Copy it again.") from error
        except RuntimeError as error:  # a password, or a rare compression
            raise DataError(f"Cannot read {self.location}: {error}. Unpack the archive.") from error

    def read(self, name: str) -> bytes | None:
        with self._unpacking():
            return self._archive.read(self._prefix + name) if self.stamp(name) else None

    def write(self, name: str, content: bytes) -> None:
        self.check_writable()

    def stamp(self, name: str) -> bytes:
        return self._version if self._prefix + name in self._archive.NameToInfo else b""

    def files(self) -> Iterator[str]:
        names = (name for name in self._archive.NameToInfo if name.startswith(self._prefix) and name[-1] != "/")
        return (name.removeprefix(self._prefix) for name in names)

    def clear(self) -> None:
        self.check_writable()

    def check_writable(self) -> None:
        raise DataError(f"{self.location} is in a zip archive, which can only be read. Write to a folder.")

    def tensorstore_spec(self) -> dict[str, Any]:
        return {"driver": "memory"}  # its own driver refuses a chunk that zarr-python has written twice


@functools.lru_cache(4)
def _open_zip(path: str, version: bytes, process: int) -> zipfile.ZipFile:
    """Its table of contents is read once. A forked process must not share the position in the file."""
    return zipfile.ZipFile(path)


def _is_forbidden(error: ValueError) -> bool:
    return str(error).startswith("PERMISSION_DENIED")


def _server_spec(scheme: str, host: str) -> dict[str, Any]:
    if scheme in ("http", "https"):
        return {"driver": "http", "base_url": f"{scheme}://{host}", "http_request_retries": RETRIES}
    if scheme == "gs":
        return {"driver": "gcs", "bucket": host, "gcs_request_retries": RETRIES}
    spec: dict[str, Any] = {"driver": "s3", "bucket": host, "s3_request_retries": RETRIES}
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        spec |= {"endpoint": endpoint.rstrip("/"), "aws_region": region or "us-east-1"}
    if "AWS_ACCESS_KEY_ID" in os.environ:  # no reason to go on to the instance metadata service
        spec["aws_credentials"] = {"type": "environment"}
    return spec


@functools.cache
def _connect(spec: str) -> Any:
    import tensorstore

    return tensorstore.KvStore.open(json.loads(spec)).result()


@contextmanager
def explained(action: str, location: Location, *, decoding: bool = False) -> Iterator[None]:
    """Turn tensorstore's errors into ours, without their payloads: source lines, the spec and the server's reply."""
    try:
        yield
    except ValueError as error:
        reason = re.split(r" \[[\w. ]+='", str(error))[0]
        status, message = reason.partition(":")[0], f"Cannot {action} {location}: {reason}."
        if decoding and status in DAMAGE_STATUSES:
            raise Damaged(f"{location} is damaged ({reason}). Restore it or write the dataset again.") from None
        if not location.is_remote:
            raise DataError(message) from None
        if status in OUTAGE_STATUSES:
            raise Outage(f"{message} Check the address, the server and the network.") from None
        raise DataError(f"{message} {ADVICE.get(status, 'Check the address and the dataset.')}") from None


def open_node(location: Location) -> Node:
    if location.is_remote:
        return RemoteNode(location)
    is_zipped = FILE_FORMATS.get(location.suffix) == "folders.zipped" and Path(location.path).is_file()
    return ZipNode(location) if is_zipped else LocalNode(location)


def check_file_writable(location: Location) -> None:
    file = Path(location.path).resolve()
    LocalNode(Location(str(file.parent))).check_writable()  # for the draft
    if file.exists() and not os.access(file, os.W_OK):
        raise DataError(f"Cannot write {location}: the file is read-only. Choose another place.")
