"""From an image to a map by a network, and on to segments."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import luigi
import numpy as np
from pydantic import NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from blockseg.engine.block_stage import has_region
from blockseg.engine.context import Context
from blockseg.engine.stage import Steps
from blockseg.engine.user_function import UserFunction
from blockseg.engine.workflow import (
    JsonParameter,
    KeyParameter,
    PathParameter,
    TaskInstanceParameter,
    Workflow,
    as_json,
    dataset_parameters,
)
from blockseg.errors import ConfigError
from blockseg.stages.predict.config import InferenceConfig
from blockseg.stages.predict.inference import Inference
from blockseg.storage import Location
from blockseg.storage.data import Dataset, Rows

_FRAMEWORKS = (None, "pytorch", "inferno", "bioimageio")
_LEAST_MARGIN = 16  # covers the automatic halos of the watershed and the filters


class NetworkParameter(luigi.Parameter[Any]):
    """A path, "module:function", or the function itself."""

    def normalize(self, x: Any) -> Any:
        is_file = isinstance(x, os.PathLike) or (isinstance(x, str) and Path(x).exists())
        return (x and not is_file and UserFunction.of(x)) or PathParameter().normalize(x)

    def serialize(self, x: Any) -> str:
        return repr(x) if isinstance(x, UserFunction) else x


class _KeysParameter(JsonParameter):
    def normalize(self, x: Any) -> Any:
        return super().normalize(x) if isinstance(x, Mapping) else KeyParameter().normalize(x)


def _source(network: Any) -> Location | UserFunction:
    return network if isinstance(network, UserFunction) else Location(network)


class InferenceWorkflow(Workflow):
    """Runs a network on the image in `input_path/input_key`, and writes its result without seams."""

    config_classes = (InferenceConfig,)

    input_path, input_key = dataset_parameters()
    output_path = PathParameter()
    output_key = _KeysParameter(description="A dataset, or {dataset: [first channel, end]} for several.")
    network = NetworkParameter(default="", description='A file or folder, "module:function", or the function itself.')
    halo = JsonParameter(default=None, description="Voxels of context around a tile (z, y, x). None: measured.")
    mask_path, mask_key = dataset_parameters(default="")
    checkpoint_path = NetworkParameter(default="", description="What cluster_tools calls `network`.")
    framework = JsonParameter(default=None, description='Needed only for a folder of "inferno".')

    def steps(self, context: Context) -> Steps:
        if bool(self.network) == bool(self.checkpoint_path):
            raise ConfigError("Give the network once: as `network`, or as `checkpoint_path`.")
        if self.framework not in _FRAMEWORKS:
            raise ConfigError(f"framework cannot be {self.framework!r}. Leave it out, since the file tells.")
        context = context if self.halo is None else context.overridden(inference=self.given("halo"))
        source, channels = _source(self.network or self.checkpoint_path), self._channels()
        if self.framework == "inferno" and isinstance(source, Location) and Path(source.path).is_dir():
            source = Location(f"{source.path}/{'best_' * context.load(InferenceConfig).use_best}checkpoint.pytorch")
        yield Inference(
            context,
            image=context.declared(self.location("input")),
            mask=self.mask,
            results=tuple(Dataset(Location(self.output_path, KeyParameter().normalize(key))) for key in channels),
            channels=tuple(channels.values()),
            source=source,
        )

    def _channels(self) -> dict[str, Any]:
        if not isinstance(self.output_key, Mapping):
            return {self.output_key: (0, None)}
        try:
            if found := TypeAdapter(dict[str, tuple[NonNegativeInt, PositiveInt]]).validate_python(self.output_key):
                return found
        except ValidationError:
            pass
        raise ConfigError(f"output_key must be a key or {{key: [first channel, end]}}, not {as_json(self.output_key)}.")


class _WithNetwork(Workflow):
    inner = TaskInstanceParameter()
    network = NetworkParameter()
    input_path, input_key = dataset_parameters()
    output_path, output_key = dataset_parameters()

    def _on_map(self, context: Context) -> Workflow:
        places = {"input_path": context.folder.path / f"prediction{context.shared.own_suffix}", "input_key": "map"}
        return type(self.inner)(**self.inner.param_kwargs | places | self.given("output_path", "output_key"))

    def steps(self, context: Context) -> Steps:
        inner = self._on_map(context)
        volumes: dict[str, Any] = {"image": context.declared(self.location("input")), "mask": inner.mask}
        source, results = _source(self.network), (Dataset(inner.location("input")),)
        yield Inference(context, **volumes, results=results, source=source, margin=_margin(context, inner))
        yield from inner.steps(context.overridden(**{"global": {"axes": None}}))  # those are the image's

    def retired(self, context: Context) -> Sequence[Rows]:
        return self._on_map(context).retired(context)


def _margin(context: Context, workflow: Workflow) -> list[int]:
    """Without a region it is always the same, so that no setting of a later stage makes the network run again."""
    if not has_region(context):
        return [0, 0, 0]
    halos = (getattr(each, "halo", None) for each in (workflow, *map(context.load, workflow.config_classes)))
    return np.max([[_LEAST_MARGIN] * 3, *filter(None, halos)], axis=0).tolist()


def with_network(workflow: Workflow, network: Any) -> Workflow:
    """Return a segmentation workflow whose input is an image, of which this network makes the map first.

    The map is kept in the run folder, as `prediction.n5/map`.

    Args:
        workflow: A segmentation workflow, with the image as its input.
        network: A file or folder, "module:function", or the function itself.
    """
    names = (*Workflow.get_param_names(), "input_path", "input_key", "output_path", "output_key")
    return _WithNetwork(**workflow.given(*names), inner=workflow, network=network)
