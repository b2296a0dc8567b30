"""What all outputs share, and those that are no arrays: stores, groups and files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from blockseg import storage
from blockseg.engine.data.marks import MARK, Mark, OwnFile, layers, mark_of
from blockseg.engine.data.record import Written, kind_of
from blockseg.engine.stage import Stage
from blockseg.errors import DataError
from blockseg.storage import Location
from blockseg.storage.data import Data, Rows
from blockseg.storage.files import file_checksum
from blockseg.storage.formats import folders
from blockseg.storage.formats.nodes import open_node
from blockseg.storage.location import FILE_FORMATS, METADATA_FILES
from blockseg.storage.tables.store import Store

FOREIGN, OTHER_RUN = "holds data that blockseg did not write", "was written by another run"


class Output:
    has_parts = False  # each unit writes a part of its own

    def __init__(self, stage: Stage, data: Data) -> None:
        self.stage, self.data, self.folder = stage, data, stage.context.folder

    def mark(self) -> Mark:
        return mark_of(self.data, self.folder)

    def own_mark(self) -> Mark:
        """Return this stage's mark, which may lie under those of later changes in place."""
        own = (mark for mark in layers(self.mark()) if mark.get("stage") == self.stage.key and self.folder.owns(mark))
        return next(own, {})

    def is_on_top(self) -> bool:
        return self.own_mark() == self.mark() != {}

    def claim(self) -> Any:
        """Return what stays the same for as long as nobody else begins to write here."""
        return self.mark().get("attempt")

    def is_begun(self, attempt: str) -> bool:
        return self.claim() == attempt

    def describe(self) -> Any:
        return self.stage.describe(self.data)

    def cell(self) -> Sequence[int]:
        return ()

    def check(self) -> None:
        """Raise if writing would fail."""

    def at_stake(self) -> str:
        """Return what is there that is not this run's to replace; nothing if there is no such thing."""
        return OTHER_RUN if (mark := self.mark()) and not self.folder.owns(mark) else ""

    def begin(self, mark: Mark, *, anew: bool) -> None:
        """Mark it as unfinished. `anew` means that nothing of what is there is kept."""
        self.data.update_attrs({MARK: mark})

    def seal(self, more: Mark) -> None:
        self.data.update_attrs({MARK: self.mark() | more})

    def written(self) -> Written:
        place, cell = self.folder.relative(self.data.location), list(self.cell())
        in_folder = self.has_parts and not storage.has_one_writer(self.data.location)
        found = {name: open_node(self.data.location).read(name) for name in METADATA_FILES if in_folder}
        metadata = {name: content.decode() for name, content in found.items() if content}
        return Written(kind_of(self.data), place, self.data.scratch, cell, layout_of(self.data), metadata, self.mark())


def layout_of(data: Data) -> list[Any]:
    if not isinstance(data, Rows) or not storage.exists(data.location):
        return []
    array = data.array()
    return [list(array.shape), list(array.chunks), array.dtype.name]


class StoreOutput(Output):
    has_parts = True
    data: Store

    def check(self) -> None:
        check_store(self.data)

    def at_stake(self) -> str:
        if self.data.path.is_relative_to(self.folder.scratch):
            return ""
        return super().at_stake() if self.mark() else foreign_in_store(self.data)

    def begin(self, mark: Mark, *, anew: bool) -> None:
        begin_store(self.data, mark, self.stage.is_sharded) if anew else super().begin(mark, anew=False)


def check_store(store: Store) -> None:
    location = store.location
    if location.is_remote or storage.has_one_writer(location) or Path(location.path).is_file():
        raise DataError(
            f"{location.path} cannot hold graphs, which many jobs write at once. "
            "Give a folder on the shared file system, such as problem.n5."
        )
    if not location.key:
        raise DataError(f"Give a key to say where in {location.path} the result goes.")
    open_node(location).check_writable()


def foreign_in_store(store: Store) -> str:
    if storage.exists(store.location):
        return FOREIGN
    has_files = store.path.is_dir() and any(store.path.glob("[!.]*"))
    return f"{FOREIGN}; only its attributes and .table files would be replaced" if has_files else ""


def begin_store(store: Store, mark: Mark, sharded: bool = False) -> None:
    if storage.exists(store.location):
        storage.remove(store.location)
    store.path.mkdir(parents=True, exist_ok=True)
    folders.mark_container(store.location.path, sharded=sharded)
    store.replace_attrs({MARK: mark})  # first, so that a kill leaves it known as ours
    store.empty()


class GroupOutput(Output):
    def at_stake(self) -> str:
        if self.mark() or self.describe() or not folders.multiscale(self.data.attrs):  # described: it is extended
            return super().at_stake()
        return "is a pyramid that blockseg did not write"


class FileOutput(Output):
    """The stage writes a draft in the run folder. Until that is finished, an earlier file stays."""

    @property
    def draft(self) -> Path:
        return Path(*self.stage.working(self.data))

    def claim(self) -> Any:
        return file_checksum(self.data.path)

    def is_begun(self, attempt: str) -> bool:
        return False  # its draft has no print

    def check(self) -> None:
        location = self.data.location
        if not location.path or location.is_remote or self.data.path.is_dir():
            raise DataError(f"Cannot write the file {location.path!r}. Give the path of a file, not a folder or URL.")
        if location.suffix in FILE_FORMATS and self.data.path.exists() and not self.mark():
            raise DataError(f"{self.data} holds images, which would be replaced. Choose another name.")
        open_node(Location(str(self.data.path.parent))).check_writable()

    def at_stake(self) -> str:
        return "was changed, or this run did not write it" * OwnFile(self.folder, self.data.path).is_foreign()

    def begin(self, mark: Mark, *, anew: bool) -> None:
        self._mark = mark
        self.draft.parent.mkdir(parents=True, exist_ok=True)

    def seal(self, more: Mark) -> None:
        with self.draft.open("rb") as draft:
            OwnFile(self.folder, self.data.path).replace(draft, self._mark | more)
        self.draft.unlink()
