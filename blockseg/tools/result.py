"""A finished segmentation, for scripts and notebooks."""

import base64
import csv
import html
import io
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from blockseg.errors import ConfigError, DataError
from blockseg.storage import Location
from blockseg.storage.volumes.labels import read_labels
from blockseg.storage.volumes.lazy import LazyArray
from blockseg.tools.runs.run import Run

if TYPE_CHECKING:
    from blockseg.tools.edit.editor import Edit, Editor, Wish

PathLike = str | os.PathLike[str]


def open_run(folder: PathLike, output: PathLike | None = None, *, author: str | None = None) -> "Result":
    """Return the segmentation that a run has made.

    >>> result = blockseg.open_run("out_segments_run")  # doctest: +SKIP
    >>> result.segments[50, :200, :200]  # doctest: +SKIP

    Args:
        folder: The run folder, which is a workflow's `tmp_folder`.
        output: Which segments, such as "out.n5/segments", if the folder has made several. Otherwise the latest.
        author: The name that the log gives to edits. Otherwise your login name.
    """
    if not isinstance(folder, str | os.PathLike):
        raise ConfigError(f"open_run takes the path of a run folder, not {type(folder).__name__}.")
    return Result(Run.with_segments(folder, Location.parse(output) if output else None), author)


class Result:
    """The segments of a run, and what can be done with them. `blockseg.open_run` returns one."""

    def __init__(self, run: Run, author: str | None = None) -> None:
        assert run.segments
        self._run, self._author, self._volume = run, author, run.segments.open()

    @property
    def folder(self) -> Path:
        """The run folder."""
        return self._run.folder.path

    @property
    def path(self) -> str:
        """Where the segments are stored."""
        return str(self._volume.location)

    @property
    def segments(self) -> LazyArray:
        """The segments with all edits, as an array that reads only what is sliced. napari and dask accept it."""
        return self._lazy(self._read_segments)

    @property
    def fragments(self) -> LazyArray:
        """The small pieces that the segments are made of, as such an array."""
        if not self._run.fragments:
            raise DataError(f"The run in {self.folder} made its segments without fragments.")
        return self._lazy(self._read_fragments)

    @property
    def voxel_size(self) -> tuple[float, float, float] | None:
        """Along z, y and x, in `unit`. None if it is unknown."""
        return self._volume.voxel_size

    @property
    def unit(self) -> str | None:
        """That of the voxel size, such as "nm" or "um"."""
        return self._volume.unit

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """All values that the result depends on, by config file, with the automatic ones as they were chosen."""
        return self._run.settings

    @property
    def choices(self) -> list[str]:
        """A line for each value that was chosen from the data, with its reason."""
        return self._run.choices

    def merge(self, first: ArrayLike, second: ArrayLike, *, write: bool = True) -> "Edit":
        """Join the segments at two voxels (z, y, x). They need not touch.

        With `write=False` this returns as soon as the edit is logged and `segments` shows it. The stored volume
        follows with the next edit, or with `write()`.
        """
        return self._edit("merge", first, second, write=write)

    def split(self, first: ArrayLike, second: ArrayLike, *, write: bool = True) -> "Edit":
        """Cut a segment between two voxels (z, y, x), or between two lists of them. `write` is as in `merge`."""
        return self._edit("split", first, second, write=write)

    def undo(self, number: int | None = None, *, write: bool = True) -> "Edit":
        """Take back the last edit, or the one with this number. `write` is as in `merge`."""
        return self._edit("undo", of=number, write=write)

    def redo(self, number: int | None = None, *, write: bool = True) -> "Edit":
        """Make the edit again that was undone last, or the one with this number. `write` is as in `merge`."""
        return self._edit("redo", of=number, write=write)

    def apply(self, source: PathLike, paintera_project: PathLike | None = None) -> list["Edit"]:
        """Make all edits of a source, or none.

        Args:
            source: The table of `blockseg doubts` with verdicts, another result's log, or an export for Paintera.
            paintera_project: The folder of a project with merges and detachments that are not committed.
        """
        from blockseg.tools.edit.sources import wishes_in

        self.write()
        self._editor.catch_up()
        return self._make(wishes_in(self._editor, source, paintera_project), True)

    def log(self) -> list["Edit"]:
        """Return all edits, oldest first, each with its `old_ids` and `new_ids`."""
        return self._editor.log()

    def write(self) -> None:
        """Bring the stored volume, its table and its pyramid up to date with the edits."""
        self._editor.write()

    def measure(
        self, output: PathLike | None = None, *, image: PathLike | None = None, contacts: PathLike | None = None
    ) -> dict[str, np.ndarray]:
        """Measure each segment, and return the table by its columns. `pandas.DataFrame` takes that.

        Args:
            output: The CSV file to write. Otherwise it is `segments.csv` in the run folder.
            image: An image whose intensities are to be measured too.
            contacts: A CSV file for the pairs of segments that touch.
        """
        from blockseg.workflows.measurements import MeasurementWorkflow

        path = Path(output or self.folder / "segments.csv")
        self._do(MeasurementWorkflow, "measure", image, output_path=path, contacts_path=contacts or "")
        with path.open(newline="", encoding="utf-8") as file:
            columns = zip(*csv.reader(file), strict=True)
            return {
                title: np.array(cells, np.uint64 if all(map(str.isdecimal, cells)) else float)
                for title, *cells in columns
            }

    def export(
        self,
        destination: PathLike,
        format: str,
        *,
        ids: Sequence[int] = (),
        min_size: int = 0,
        skeletons: bool = False,
        image: PathLike | None = None,
    ) -> None:
        """Write the segments as meshes or skeletons, or for a viewer.

        Args:
            destination: A folder, or for `bdv` and `paintera` a container.
            format: One of neuroglancer, ply, obj, stl, swc, paintera and bdv.
            ids: The segments that get a mesh or skeleton. Otherwise all do.
            min_size: The fewest voxels with which a segment gets one.
            skeletons: Whether neuroglancer gets skeletons too.
            image: The microscope's image, for neuroglancer.
        """
        from blockseg.workflows.export import ExportWorkflow

        fragments = self._run.fragments.location if format == "paintera" and self._run.fragments else Location("")
        options = {"format": format, "ids": ids, "min_size": min_size, "skeletons": skeletons}
        places = dict(
            zip(
                ("output_path", "output_key", "fragments_path", "fragments_key"),
                (*Location.parse(destination), *fragments),
                strict=True,
            )
        )
        self._do(ExportWorkflow, "export", image, **options, **places)

    def __reduce__(self) -> tuple[Any, ...]:
        """dask's workers open it anew."""
        return open_run, (self.folder, self.path)

    def __repr__(self) -> str:
        return f"<Result: {', '.join(f'{name} {text}' for name, text in self._summary().items())}>"

    def _repr_html_(self) -> str:
        from PIL import Image

        from blockseg.tools.report.colours import PALETTE, colour_numbers
        from blockseg.tools.report.slices import locate

        z, y, x = locate(self._run).box
        box = slice(middle := (z.start + z.stop) // 2, middle + 1), y, x
        shade = 1 - self._run.read_boundaries(box)[0, ..., None] / 400
        picture = io.BytesIO()
        Image.fromarray(np.uint8(PALETTE[colour_numbers(self._read_segments(box)[0])] * shade)).save(picture, "png")
        rows = self._summary() | {"picture": f"z = {middle}", "chosen": "\n".join(self.choices)}
        cells = (
            f"<tr><th>{name}</th><td style='text-align: left; white-space: pre-line'>{html.escape(text)}</td></tr>"
            for name, text in rows.items()
        )
        image = (
            f"<img alt='A slice' width=320 src='data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}'>"
        )
        return f"<div style='display: flex; gap: 1em; align-items: start'>{image}<table>{''.join(cells)}</table></div>"

    def _summary(self) -> dict[str, str]:
        count = Run(self._run.folder, self._run.entries).n_segments
        size = self.voxel_size and f"{' × '.join(f'{side:g}' for side in self.voxel_size)} {self.unit or ''}".strip()
        rows = {
            "segments": count and f"{count:,}",
            "shape": str(self.segments.shape),
            "voxel size": size,
            "in": self.path,
        }
        return {name: text for name, text in rows.items() if text}

    @cached_property
    def _editor(self) -> "Editor":
        from blockseg.tools.edit.editor import Editor

        return Editor(self._run, self._author)

    def _lazy(self, read: Callable[..., np.ndarray]) -> LazyArray:
        volume = self._volume
        return LazyArray(volume.shape, np.uint64, volume.inner_chunks, read, is_flat="z" not in volume.axes)

    def _read_fragments(self, box: tuple[slice, ...]) -> np.ndarray:
        return read_labels(self._run.fragments.open(), box)  # type: ignore[union-attr]

    def _read_segments(self, box: tuple[slice, ...]) -> np.ndarray:
        if self._run.has_unwritten_edits:
            return self._editor.segments_in(box)
        return read_labels(self._run.segments.open(), box)  # type: ignore[union-attr]

    def _edit(self, action: str, *sides: ArrayLike, of: int | None = None, write: bool) -> "Edit":
        from blockseg.tools.edit.editor import Wish

        return self._make([Wish(action, self._editor.sides(*sides) if sides else (), of)], write)[0]

    def _make(self, wishes: Sequence["Wish"], write: bool) -> list["Edit"]:
        made = self._editor.make(wishes)
        if write:
            self.write()
        return made

    def _do(self, kind: Any, name: str, image: PathLike | None, **arguments: Any) -> None:
        from blockseg.engine.run import run

        if self._run.has_unwritten_edits:
            self.write()
        context, (path, key) = self._run.context(), Location.parse(image) if image else ("", "")
        jobs = {"target": context.target, "max_jobs": context.max_jobs, "tmp_folder": self.folder / name}
        # The run's region, axes and blocks describe its map, and not its segments.
        volume = dict.fromkeys(("axes", "voxel_size", "roi_begin", "roi_end", "block_list_path"))
        places = {"input_path": self._volume.location.path, "input_key": self._volume.location.key}
        run(
            kind(
                **jobs,
                config_dir=context.config_dir,
                overrides={"global": volume},
                **places,
                image_path=path,
                image_key=key,
                **arguments,
            )
        )
