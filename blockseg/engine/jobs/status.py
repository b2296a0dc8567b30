"""What a run is doing: `status.json` for `blockseg status` and other tools, and the stages' logs for people."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from blockseg.engine.data.claims import this_process
from blockseg.engine.data.run_folder import RunFolder
from blockseg.storage.files import is_transient, read_json, write_json

FORMAT = 1

log = logging.getLogger("blockseg")
watcher: ContextVar[Callable[[dict[str, Any]], None] | None] = ContextVar("watcher", default=None)


def append_to_log(path: Path, *messages: str) -> None:
    stamp = time.strftime("%Y-%m-%d %H:%M:%S")
    with suppress(OSError), path.open("a", encoding="utf-8") as file:
        file.writelines(f"{stamp} {message}\n" for message in messages)


def publish_status(folder: RunFolder, stage: dict[str, Any]) -> None:
    """Record the state of one stage, which becomes the last in the list."""
    if show := watcher.get():
        show(stage)
    if is_transient(folder.path):
        return
    with suppress(OSError):  # no run should fail over its own report
        stages = [entry for entry in (read_json(folder.status) or {}).get("stages", []) if entry["key"] != stage["key"]]
        status = {"format": FORMAT, "updated": time.time(), "driver": this_process(), "stages": [*stages, stage]}
        write_json(folder.status, status, indent=None)
