"""Arguments and options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from blockseg.storage import Location
from blockseg.targets.local import usable_cores


class _Dataset(click.ParamType):
    name = "container/key"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Location:
        return Location.parse(value).absolute() if isinstance(value, str) else value


class _Triple(click.ParamType):
    name = "z,y,x"

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[Any]:
        try:
            z, y, x = map(self.kind, value.lower().replace("x", " ").replace("×", " ").replace(",", " ").split())
        except ValueError:
            self.fail(f"{value!r} is not three numbers such as 50,512,512.", param, ctx)
        return [z, y, x]


DATASET = _Dataset()
SHAPE = _Triple(int)
SPACING = _Triple(float)


def job_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options that say where jobs run. `job_arguments` turns them into a workflow's arguments."""
    options = [
        click.option("--target", default="local", show_default=True, help="Where jobs run: local, slurm, lsf, ..."),
        click.option(
            "--max-jobs", type=click.IntRange(1), help="Jobs per stage. [default: the cores; 100 on a cluster]"
        ),
        click.option("--config-dir", type=click.Path(exists=True, file_okay=False), help="Folder of config files."),
        click.option("--tmp-folder", type=click.Path(file_okay=False), help="Run folder. [default: beside the output]"),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def job_arguments(options: dict[str, Any], output: Location) -> dict[str, Any]:
    container = Path(Path(output.path).name if output.is_remote else output.path)
    beside_output = container.with_name("_".join(filter(None, [container.stem, *output.key.split("/"), "run"])))
    return {
        "target": options["target"],
        "max_jobs": options["max_jobs"] or (usable_cores() if options["target"].lower() == "local" else 100),
        "config_dir": options["config_dir"] or "",
        "tmp_folder": options["tmp_folder"] or str(beside_output),
    }
