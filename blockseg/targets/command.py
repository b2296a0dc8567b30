"""A call of a scheduler's program."""

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from blockseg.targets.base import Busy, Refused

COMMAND_SECONDS = 120


@dataclass(frozen=True)
class Command:
    """A program call that is run without a shell, and prints as the shell text that does the same."""

    args: Sequence[str | Path]
    stdin: Path | None = None
    cwd: Path | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    unset: Sequence[str] = ()

    def __str__(self) -> str:
        args = ["env", *(f"-u{name}" for name in self.unset), *self.args] if self.unset else self.args
        text = " ".join([*(f"{k}={shlex.quote(v)}" for k, v in self.env.items()), shlex.join(map(str, args))])
        if self.stdin:
            text += f" < {shlex.quote(str(self.stdin))}"
        return f"(cd {shlex.quote(str(self.cwd))} && {text})" if self.cwd else text

    def run(self) -> subprocess.CompletedProcess[str]:
        try:
            with (self.stdin or Path(os.devnull)).open("rb") as stdin:
                # In a session of its own, so that Ctrl-C cannot cut off the id of a job that was accepted.
                return subprocess.run(
                    self.args,
                    stdin=stdin,
                    cwd=self.cwd,
                    env={k: v for k, v in {**os.environ, **self.env}.items() if k not in self.unset},
                    capture_output=True,
                    errors="replace",
                    timeout=COMMAND_SECONDS,
                    start_new_session=True,
                )
        except FileNotFoundError as error:
            message = f"{error.filename} was not found. Run this on a machine that can submit jobs, or change `target`."
            raise Refused(message, str(self)) from None
        except subprocess.TimeoutExpired:
            raise Busy(f"{self.args[0]} did not answer within {COMMAND_SECONDS} s") from None
