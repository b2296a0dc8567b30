"""The layout of `tmp_folder`, and how it names places so that a project can move."""

import hashlib
import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from blockseg.engine.data.claims import Claimed, claim
from blockseg.errors import ConfigError, Damaged, StageError
from blockseg.storage import Location
from blockseg.storage.files import (
    file_checksum,
    read_checked_json,
    read_json,
    require_format,
    write_checked_json,
)
from blockseg.storage.formats import folders

FORMAT = 2
JOB_MODULE = "blockseg_job_script"  # the `__name__` under which a job reads a user's script
_DRIVER = uuid.uuid4().hex  # survives the forks of `luigi.build(workers=...)`, whose tasks take turns
_FOLDERS = ("receipts", "jobs", "logs", "error_logs")
_OWN_NAMES = ("run.json", "status.json", "report.html", "sweep.png", "doubts.csv", "jobs", "scratch", "doubts", "sweep")


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


def is_run_folder(location: Location) -> bool:
    return not location.is_remote and Path(*location, "run.json").is_file()


class RunFolder:
    """Its manifest, `run.json`, has the run's `id`, the `home` at which it was made, and its `results`."""

    def __init__(self, path: str | Path, *, within: "RunFolder | None" = None) -> None:
        """A folder `within` another holds more work on that one's result, and may be deleted."""
        if not path or Location(str(path)).is_remote:
            raise ConfigError(f"tmp_folder must be a folder on a file system that all jobs share, not {str(path)!r}.")
        self.path, self.within = Path(Location(str(path)).absolute().path), within or self
        self.status = self.path / "status.json"
        self.driver_claim = self.path / "driver.claim"
        self.cancel_request = self.path / "cancel.claim"
        self.scratch = self.path / "scratch"
        self._manifests = (self.path / "run.json", self.path / "receipts" / "run.copy")  # its id cannot be made again
        self.manifest = self._stored() or {"format": FORMAT, "id": uuid.uuid4().hex, "home": str(self.path)}
        self._note_what_stayed()

    @property
    def exists(self) -> bool:
        return bool(self._stored())

    def save(self, **changes: Any) -> None:
        self.manifest = self.manifest | changes
        write_checked_json(self._manifests[0], self.manifest, sync=True, spare=self._manifests[1])

    def owns(self, mark: dict[str, Any]) -> bool:
        """Say whether this run wrote the data that has this mark."""
        return mark.get("run") == self.manifest["id"]

    def recognised(self, mark: dict[str, Any]) -> dict[str, Any]:
        """Return a mark with its run and stage, also if it names only an attempt that the manifest has `inherited`."""
        key = self.manifest.get("inherited", {}).get(str(mark.get("attempt")).partition("-")[0])
        mark = {"run": self.manifest["id"], "stage": key} | mark if key else mark
        return mark | {"before": self.recognised(mark["before"])} if "before" in mark else mark

    def receipt(self, key: str) -> Path:
        return self.path / "receipts" / f"{key}.json"

    def receipts(self) -> list[dict[str, Any]]:
        """Return the receipts of all finished stages, oldest first."""
        found = filter(None, map(read_json, (self.path / "receipts").glob("*.json")))
        return sorted(found, key=lambda receipt: receipt["finished"])

    def jobs(self, name: str) -> Path:
        return self.path / "jobs" / name

    def log(self, label: str) -> Path:
        return self.path / f"{label}.log"

    def holds(self, location: Location) -> bool:
        return Path(location.path).is_relative_to(self.path)

    def relative(self, location: Location) -> list[str]:
        return [location.path if location.is_remote else os.path.relpath(location.path, self.path), location.key]

    def at_home(self, location: Location) -> Location:
        """Return where this would be had the project never moved. Names are made of that, so that they last."""
        path, key = _joined(self.manifest["home"], self.relative(location))
        return Location(self.manifest.get("stayed", {}).get(path, path), key)

    def name_of(self, outputs: list[Location]) -> str:
        return digest(list(map(self.at_home, outputs)))[:8]

    def _note_what_stayed(self) -> None:
        """Let the containers that this folder has moved away from keep their names."""
        home, stayed = self.manifest.get("home", ""), dict(self.manifest.get("stayed", {}))
        for entry in (entry for entry in self.manifest.get("results", []) if entry["at"] != str(self.path)):
            for place in [*entry["outputs"], *(each[1] for each in entry["data"])]:
                then, now = (_joined(home, at).path for at in (place, self.relative(self.find(place, entry["at"]))))
                stayed |= {now: stayed.get(then, then)} if now != then else {}
        self.manifest = self.manifest | ({"stayed": stayed} if stayed else {})

    def find(self, relative: list[str], was_at: str, *, is_output: bool = True) -> Location:
        """Return a place that `relative` gave while the folder `was_at` somewhere: it has moved along, or stayed."""
        moved, stayed = _joined(str(self.path), relative), _joined(was_at, relative)
        is_copy = Path(was_at, "run.json").exists()
        has_stayed = not Path(moved.path).exists() and Path(stayed.path).exists() and not (is_copy and is_output)
        return stayed if has_stayed else moved

    def scratch_for(self, name: str, purpose: Any) -> Location:
        return Location(str(self.scratch), f"{name}_{digest(purpose)[:8]}")

    def staging(self, location: Location, container: str = "staged.n5") -> Location:
        """Return where an output that has one writer is made, before it is copied into place."""
        name = hashlib.sha256(str(self.at_home(location)).encode()).hexdigest()[:12]
        return Location(str(self.scratch / container), name)

    @contextmanager
    def driving(self) -> Iterator[None]:
        """Create the folder and be its only driver. A new folder goes again if the run is refused."""
        if JOB_MODULE in sys.modules:
            raise ConfigError(
                "A job read the script that defines its stage, and the script started the workflow again. "
                'Put the call that runs it under `if __name__ == "__main__":`.'
            )
        is_new, made = not self.exists, self._create()
        with self._claimed():
            stored = self._stored()
            self.manifest = stored if stored.get("format") == FORMAT else self.manifest
            self._note_what_stayed()
            if stored != self.manifest or len(set(map(file_checksum, self._manifests))) > 1:
                self.save()
            try:
                yield
            except Exception:
                if is_new and not self.manifest.get("results"):
                    self._remove(made)
                raise

    @contextmanager
    def _claimed(self) -> Iterator[None]:
        with ExitStack() as stack:
            while True:
                try:
                    stack.enter_context(claim(self.driver_claim, driver=_DRIVER, command=" ".join(sys.argv)))
                    break
                except Claimed as taken:
                    first = taken.holder
                    if first and first.get("driver") != _DRIVER:
                        raise StageError(
                            f"{self.path} is in use by process {first['pid']} on {first['host']} "
                            f"({first.get('command', 'another thread')}). Wait for it, or use another tmp_folder."
                        ) from None
                    time.sleep(0.2)
            yield

    def _stored(self) -> dict[str, Any]:
        for path in self._manifests:
            with suppress(Damaged):
                if isinstance((found := read_checked_json(path)).get("format"), int):
                    require_format(found["format"], FORMAT, self.path)
                    return found
        if any(self.path.glob("receipts/*.table")):
            raise Damaged(
                f"{self._manifests[0]} and its copy are missing or damaged, so the run cannot tell what it wrote. "
                "Restore it, or give a new tmp_folder and overwrite=True (--overwrite)."
            )
        return {}

    def check_place(self) -> None:
        """Refuse a folder in which a run's files would replace others, or would become part of a dataset."""
        if self.driver_claim.exists() or self.exists:
            return
        if taken := [name for name in _OWN_NAMES if (self.path / name).exists()]:
            raise ConfigError(
                f"{self.path} is no run folder, and holds {', '.join(taken)}, which a run would replace. "
                "Give a new folder as tmp_folder (--tmp-folder)."
            )
        for above in filter(Path.is_dir, (self.path, *self.path.parents)):
            if folders.exists(Location(str(above))):
                raise ConfigError(f"{above} is a dataset, which has no room for a run. Give another tmp_folder.")

    def _create(self) -> list[Path]:
        """Return the folders that are new."""
        self.check_place()
        wanted = [*(self.path / name for name in _FOLDERS), self.path, *self.path.parents]
        made = [path for path in wanted if not path.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.driver_claim.touch()
            for name in _FOLDERS:
                (self.path / name).mkdir(exist_ok=True)
        except OSError as error:
            raise ConfigError(f"tmp_folder {self.path} cannot be written: {error.strerror}. Choose another.") from None
        return made

    def _remove(self, made: list[Path]) -> None:
        if self.status.exists():  # jobs have run, and their logs may say why they failed
            return
        for path in (*self._manifests, self.driver_claim):
            path.unlink(missing_ok=True)
        for path in made:
            with suppress(OSError):
                shutil.rmtree(path) if path.parent == self.path else path.rmdir()


def _joined(folder: str, relative: list[str]) -> Location:
    place = Location(*relative)
    return place if place.is_remote else Location(os.path.normpath(Path(folder, place.path)), place.key)
