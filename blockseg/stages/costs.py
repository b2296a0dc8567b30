"""From edge features to multicut costs."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from blockseg.engine.config_files import config_path
from blockseg.engine.parameters import KeyParameter, PathParameter
from blockseg.engine.products import Folder, Product
from blockseg.engine.stage import Stage
from blockseg.errors import ConfigError
from blockseg.kernels.costs import probabilities_to_costs
from blockseg.stages.configs import CostsConfig
from blockseg.stages.extraction import ExtractFeatures
from blockseg.stages.maps import inverts
from blockseg.stages.watershed import Watershed
from blockseg.storage import Location
from blockseg.storage.store import Store
from blockseg.storage.tables import write_table


class Costs(Stage):
    name = "probs_to_costs"
    config_classes: Sequence[Any] = (CostsConfig,)

    features_path = PathParameter()
    features_key = KeyParameter()
    output_path = PathParameter()
    output_key = KeyParameter()

    @property
    def features(self) -> Store:
        return Store(self.location("features"))

    @property
    def store(self) -> Store:
        return Store(self.location("output"))

    @cached_property
    def described(self) -> dict[str, Any]:
        return self.features.attrs

    def inputs(self) -> Sequence[Location | Store]:
        return [self.features]

    def products(self) -> Sequence[Product]:
        return [Folder(self.store)]

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"invert": inverts(self, self.config)}

    def check(self) -> None:
        earlier = {type(stage): stage.fresh() for stage in self.upstream()}
        watershed, features = earlier.get(Watershed), earlier.get(ExtractFeatures)
        if not (
            isinstance(watershed, Watershed) and features and features.location("input") == watershed.location("input")
        ):
            return
        if watershed.inverts() != inverts(self, self.config):
            does, does_not = (watershed.config, self.config) if watershed.inverts() else (self.config, watershed.config)
            raise ConfigError(
                f'"invert_inputs" is true in {config_path(self.config_dir, does.file)} but not in '
                f"{does_not.file}.config, so the stages would disagree on what a boundary is. "
                "Set it in global.config, which holds for both."
            )

    def memory(self) -> float:
        return 1.0

    def units(self) -> np.ndarray:
        return self.features["index"]["blocks"]

    def process(self, unit: int) -> None:
        features, config = self.features[unit]["features"], self.config
        values = features[:, 0].astype(np.float64)
        if inverts(self, config) and not self.described["inverted"]:
            values = 1 - values
        if config.transform_to_costs:
            values = probabilities_to_costs(values, config.beta)
            if config.weight_edges:
                values *= (features[:, -1] / np.float64(self.described["largest_count"])) ** config.weighting_exponent
        write_table(self.store.file(unit), costs=values.astype(np.float32))

    def finish(self, results: dict[int, Any]) -> None:
        self.store.update_attrs({"rows": self.described["rows"]})
