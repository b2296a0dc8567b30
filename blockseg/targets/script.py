"""The job script that every target runs."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from blockseg.targets.base import Batch


def render_script(batch: Batch, directives: Iterable[str] = (), array_index: str = "") -> str:
    """Return the script. `array_index` is the shell text that gives the job's index when `$1` does not."""
    request = batch.request
    lines = ["#!/bin/bash -l" if request.modules else "#!/bin/bash", *directives, *request.directives, ""]
    lines.append(f'index="${{1:-{array_index}}}"' if array_index else 'index="${1:?give the index of the job}"')
    lines += [f"module load {shlex.quote(module)} || exit" for module in request.modules]
    lines += [f"export {shlex.quote(f'{name}={value}')}" for name, value in request.env.items()]
    lines.append(f'exec {shlex.join(batch.command)} "$index"')
    return "\n".join(lines) + "\n"


def save_script(path: Path, text: str) -> None:
    """Replace the file in one step: a shell may be reading the old one."""
    draft = path.with_suffix(".draft")
    draft.write_text(text, encoding="utf-8")
    draft.chmod(0o755)
    draft.replace(path)
