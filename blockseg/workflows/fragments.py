"""From a map to fragments."""

from collections.abc import Iterator

import luigi

from blockseg.engine.parameters import KeyParameter, PathParameter
from blockseg.engine.workflow import Step, Workflow
from blockseg.errors import ConfigError
from blockseg.stages.watershed import Watershed, WriteFragments


class WatershedWorkflow(Workflow):
    """Writes fragments with consecutive ids from 1, and 0 outside the mask."""

    parts = (Watershed, WriteFragments)

    input_path = PathParameter()
    input_key = KeyParameter()
    output_path = PathParameter()
    output_key = KeyParameter()
    mask_path = PathParameter(default="")
    mask_key = KeyParameter(default="")
    two_pass = luigi.BoolParameter(default=False)
    agglomeration = luigi.BoolParameter(default=False)

    def steps(self) -> Iterator[Step]:
        if self.two_pass or self.agglomeration:
            raise ConfigError("The two-pass and the agglomerated watershed are not supported.")
        volumes = self.pair("input") | self.pair("output")
        yield Watershed, volumes | self.pair("mask")
        yield WriteFragments, volumes
