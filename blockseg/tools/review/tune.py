"""Searches the settings of the watershed and of the costs on the labelled part of a finished run."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockseg.engine.chain import Chain
from blockseg.engine.config.model import CONFIG_FILES
from blockseg.engine.context import Context
from blockseg.engine.stage import Step
from blockseg.errors import ConfigError, DataError
from blockseg.kernels.measure.scores import variation_of_information
from blockseg.kernels.measure.tallies import Columns, count_overlaps
from blockseg.stages.costs.costs import CostsConfig
from blockseg.stages.costs.rounds import OnContacts
from blockseg.stages.fragments.watershed import TwoPassConfig, Watershed, WatershedConfig
from blockseg.storage import Location
from blockseg.storage.blocks import Box, box_around, box_shape
from blockseg.storage.graph.problem import Problem
from blockseg.storage.volumes.labels import read_labels
from blockseg.tools.plan.advice import save_configs
from blockseg.tools.plan.samples import halved
from blockseg.tools.review.follow_up import FollowUp
from blockseg.tools.review.sweep import compare_fragments
from blockseg.workflows.fragments import block_labels, written
from blockseg.workflows.problem import features

_MOST_VOXELS, _BLOCK_VOXELS = 2**24, 2**22
_LEAST_GAIN = 0.02  # of the error; less is taken for chance
_LUCK_PER_OBJECT = 0.3
_BETA_STEPS = np.linspace(-1.5, 1.5, 13)  # in log odds

Values = dict[str, Any]


class Trial(NamedTuple):
    watershed: Values
    costs: Values
    tuned_error: float  # the variation of information on the part that steers the search
    held_out_error: float


class Tuning(NamedTuple):
    before: Trial
    found: Trial
    is_better: bool  # clearly, on the part that was held out; if not, the files leave the choices to each run
    trials: int
    files: list[Path]


def tune(
    tmp_folder: str | Path,
    truth: Location,
    truth_offset: Sequence[int] | None,
    config_dir: str | Path,
    seconds: float,
    on_trial: Callable[[Trial], None] = lambda _: None,
) -> Tuning:
    """Change one setting at a time and keep what helps, until nothing does or the time is up."""
    deadline, work = time.monotonic() + seconds, FollowUp(tmp_folder, "tune", progress=False)
    if work.run.role("method") != "multicut" or work.run.model or work.run.node_labels:
        raise DataError("`blockseg tune` works on a multicut without a model or node labels. Try `blockseg sweep`.")
    if any(Path(config_dir).glob("*.config")):
        raise ConfigError(f"{config_dir} holds config files already. Give a new folder.")
    bench = _Bench(work, truth, truth_offset)
    own = bench.own_settings()
    before = best = bench.measure(*own)
    seen: list[tuple[Values, Values]] = []

    def better(watershed: Values, costs: Values) -> bool:
        nonlocal best
        if (watershed, costs) in seen or time.monotonic() > deadline:
            return False
        seen.append((watershed, costs))
        trial = bench.best_beta(watershed, costs)
        if is_gain := trial.tuned_error < (1 - _LEAST_GAIN) * best.tuned_error:
            best = trial
        on_trial(best)
        return is_gain

    better(*own)
    while any(
        [better(best.watershed, best.costs | change) for change in _other_costs(best.costs)]
        + [better(best.watershed | change, best.costs) for change in _other_watersheds(best.watershed)]
    ):
        pass
    is_better = best.held_out_error < (1 - bench.chance()) * before.held_out_error
    files = save_configs(config_dir, bench.configs(best if is_better else None))
    return Tuning(before, best, is_better, len(seen), files)


def _other_costs(now: Values) -> Iterator[Values]:
    yield from ({"weighting_exponent": exponent, "weight_edges": True} for exponent in (0.5, 1.0))
    yield from ({"rounds": rounds} for rounds in (0, 5))
    yield from (
        {"z_weight": round(min(now["z_weight"] * factor, 1), 3)} for factor in (0.4, 2.5) if now["z_weight"] < 1
    )


def _other_watersheds(now: Values) -> Iterator[Values]:
    if not now:
        return
    yield {"apply_ws_2d": not now["apply_ws_2d"], "apply_dt_2d": not now["apply_ws_2d"]}
    yield from ({"threshold": round(min(now["threshold"] * factor, 0.95), 3)} for factor in (0.65, 1.4))
    yield from ({"sigma_map": sigma, "sigma_weights": 0 if sigma else 0.5} for sigma in (0, 0.7, 1.2))
    yield from ({"sigma_seeds": sigma} for sigma in (0.6, 1.0, 2.0))
    yield from ({"size_filter": size} for size in (10, 25, 100))
    yield from ({"alpha": alpha} for alpha in (0.6, 0.8, 0.95))


class _Bench:
    """Makes fragments and features of the labelled box by the real stages, and solves in memory."""

    def __init__(self, work: FollowUp, truth: Location, offset: Sequence[int] | None) -> None:
        self.work, self.settings = work, work.run.settings
        self.kind = TwoPassConfig if TwoPassConfig.file in self.settings else WatershedConfig
        counted = compare_fragments(work, truth, offset)
        shape, labels, inside = (
            np.array(counted.grid.shape),
            counted.aligned(counted.labels),
            counted.masking(counted.mask),
        )
        box = box_around(counted.summary()["middle"], halved(shape.tolist(), _MOST_VOXELS), 0 * shape, shape)
        is_labelled = labels.labels(box) != 0
        spans = (np.flatnonzero(is_labelled.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1)))
        self.box: Box = tuple(
            slice(s.start + int(at[0]), s.start + int(at[-1]) + 1) for s, at in zip(box, spans, strict=True)
        )
        self.truth = labels.labels(self.box) * (True if (mask := inside(self.box)) is None else mask)
        axis = int(np.argmax(box_shape(self.box)))
        per_plane = np.count_nonzero(np.moveaxis(self.truth, axis, 0), axis=(1, 2))
        end = int(np.searchsorted(np.cumsum(per_plane), per_plane.sum() * 2 / 3))
        self.parts = [(slice(None),) * axis + (part,) for part in (slice(end), slice(end, None))]
        if any(len(np.setdiff1d(self.truth[part], 0)) < 2 for part in self.parts):
            raise DataError(f"The ground truth {truth} is too small: each end of it must show two objects or more.")
        self.problem = Problem(str(work.folder / "problem.n5"))
        self._made: tuple[Values, Context, list[Columns]] | None = None

    def own_settings(self) -> tuple[Values, Values]:
        made = self.settings.get(self.kind.file, {})
        return {key: value for key, value in made.items() if key != "halo"}, dict(self.settings[CostsConfig.file])

    def chance(self) -> float:
        """Return the share by which luck moves the held-out error. A few large objects decide it."""
        labels = self.truth[self.parts[1]]
        shares = np.unique(labels[labels != 0], return_counts=True)[1] / np.count_nonzero(labels)
        return float(_LUCK_PER_OBJECT * np.sqrt(np.square(shares).sum()))

    def configs(self, trial: Trial | None) -> dict[str, Values]:
        """Return all that the run's config files and flags said, with these settings and without the region."""
        run, context = self.work.run, self.work.context()
        files = {
            file: context.load(CONFIG_FILES[file]).model_dump(mode="json", exclude_defaults=True)
            for file in run.configs
        }
        tuned = {"global": run.chosen.get("global", {})}
        tuned |= {self.kind.file: trial.watershed, CostsConfig.file: trial.costs} if trial else {}
        files |= {file: files.get(file, {}) | values for file, values in tuned.items()}
        files["global"] = {
            key: value for key, value in files["global"].items() if not key.startswith(("roi_", "block_list"))
        }
        return {file: values for file, values in files.items() if values}

    def best_beta(self, watershed: Values, costs: Values) -> Trial:
        """Return the beta whose neighbours do well too, since a lone dip is luck."""
        betas = np.round(1 / (1 + (1 / costs["beta"] - 1) * np.exp(-_BETA_STEPS)), 3).clip(0.001, 0.999).tolist()
        trials = [self.measure(watershed, costs | {"beta": beta}) for beta in betas]
        errors = np.convolve([trial.tuned_error for trial in trials], [0.25, 0.5, 0.25], "valid")
        return trials[1 + errors.argmin()]._replace(tuned_error=float(errors.min()))

    def measure(self, watershed: Values, costs: Values) -> Trial:
        from blockseg.kernels.costs import calibration, rounds
        from blockseg.kernels.edges.costs import probabilities_to_costs, shifted

        context, overlaps = self._make(watershed)
        context = context.overridden(**{CostsConfig.file: costs})
        config, graph = context.load(CostsConfig), self.problem.graph
        reading = OnContacts(context, features=self.problem.features, output=graph, invert=False)
        contacts, nodes = reading.contacts([(shard, slice(None)) for shard in graph.blocks])
        values, threshold = contacts.means, 1 - costs["beta"]
        if config.rounds and len(values) >= calibration.FEWEST_CONTACTS:
            scales = calibration.scales_at(contacts, threshold)
            values = shifted(threshold, rounds.evidence_after(contacts, scales, config.rounds, config.exponent))
        weighted = (
            probabilities_to_costs(values, costs["beta"]) * contacts.areas**config.exponent * (contacts.areas > 0)
        )
        labels = calibration.partition(contacts.edges, weighted, len(nodes), calibration.CAREFUL)
        segment_of = dict(zip(graph.of_nodes("ids", nodes, np.uint64).tolist(), labels.tolist(), strict=True))
        errors = (
            variation_of_information(
                each | {"ids": np.array([segment_of.get(i, -1 - i) for i in each["ids"].tolist()])}
            )
            for each in overlaps
        )
        return Trial(watershed, costs, *errors)

    def _make(self, watershed: Values) -> tuple[Context, list[Columns]]:
        if self._made and self._made[0] == watershed:
            return self._made[1:]
        run, begin, end = self.work.run, *([getattr(side, name) for side in self.box] for name in ("start", "stop"))
        region = {"roi_begin": begin, "roi_end": end, "block_list_path": None, "sharded": False}
        region["block_shape"] = halved(np.minimum(run.grid.block_shape, run.grid.shape).tolist(), _BLOCK_VOXELS)
        changes: Values = {"global": region, "write": {"chunks": None}, self.kind.file: watershed | {"halo": None}}
        context = replace(self.work.context("trials"), overwrite=True).overridden(**changes)
        source, fragments = self.work.map, self.work.fragments
        steps: list[Step] = []
        if watershed:
            fragments = replace(fragments, location=Location(self.problem.path, "fragments"))
            blocks = block_labels(context, self.kind.file, fragments.location)
            steps = [Watershed(context, map=source, mask=run.mask, output=blocks, kind=self.kind)]
            steps += written(context, blocks, source.location, fragments.location)
        Chain(context, [*steps, *features(context, source, run.mask, fragments.location, self.problem)]).run()
        ids, pairs = read_labels(fragments.open(), self.box), []
        for part in self.parts:
            pairs.append(count_overlaps(ids[part][self.truth[part] != 0], self.truth[part][self.truth[part] != 0]))
        self._made = watershed, context, pairs
        return context, pairs
