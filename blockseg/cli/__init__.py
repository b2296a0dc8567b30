"""The `blockseg` command. Each subcommand is the `command` of the module of its name, loaded when it is called."""

import gc
import importlib
import signal
import sys
import warnings
from typing import Any

import click

from blockseg.errors import BlocksegError, BlocksegWarning
from blockseg.version import __version__

COMMANDS = ["run", "batch", "plan", "demo", "config", "report", "view", "sweep", "tune", "doubts", "edit", "evaluate"]
COMMANDS += ["train", "predict", "stitch", "measure", "export", "convert", "verify", "status", "cancel", "doctor"]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        if (module := f"blockseg.cli.{cmd_name}") not in sys.modules:
            gc.disable()  # imports leave little garbage, and looking for it takes a tenth of their time
            try:
                importlib.import_module(module)
            finally:
                gc.freeze()  # which also spares the exit from taking these libraries apart
                gc.enable()
        return sys.modules[module].command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Wrap each command's first sentence, which Click would cut off."""
        commands = {name: self.get_command(ctx, name) for name in COMMANDS}
        with formatter.section("Commands"):
            formatter.write_dl([(name, each.get_short_help_str(200)) for name, each in commands.items() if each])

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = _WarningPrinter()
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise
            except (BlocksegError, OSError) as error:
                raise click.ClickException(str(error)) from None
            except KeyboardInterrupt:
                click.echo("\nInterrupted. Run the same command to go on; finished work is kept.", err=True)
                signal.signal(signal.SIGINT, signal.SIG_DFL)  # only a death by the signal stops a shell's loop
                signal.raise_signal(signal.SIGINT)


class _WarningPrinter:
    def __init__(self) -> None:
        self._shown: set[str] = set()

    def __call__(self, message: Warning | str, category: type[Warning], *_where: Any, **_more: Any) -> None:
        text = f"Warning: {message}" if category is BlocksegWarning else f"{category.__name__}: {message}"
        if text not in self._shown:
            self._shown.add(text)
            print(text, file=sys.stderr)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def main() -> None:
    """Segment 3-D microscopy volumes far larger than memory."""
