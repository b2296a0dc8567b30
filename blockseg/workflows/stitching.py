"""From labels that end at block faces to labels that go on across them."""

from collections.abc import Iterator
from typing import Any

from blockseg.engine.parameters import KeyParameter, PathParameter
from blockseg.engine.run_folder import RunFolder
from blockseg.engine.stage import digest
from blockseg.engine.workflow import Step, Workflow
from blockseg.stages.stitching import SolveStitching, SolveStitchingSubproblems
from blockseg.stages.write import WriteSegmentation
from blockseg.workflows.hierarchy import Hierarchy
from blockseg.workflows.problem import ProblemWorkflow


def overridden(common: dict[str, Any], **files: dict[str, Any]) -> dict[str, Any]:
    """Return the argument `overrides` for a step: those in `common`, overlaid by these."""
    own = common["overrides"]
    return {"overrides": {**own, **{file: {**own.get(file, {}), **values} for file, values in files.items()}}}


class BlockLabelsWorkflow(Workflow):
    """A workflow that labels a map block by block, and may stitch the blocks."""

    input_path = PathParameter()
    input_key = KeyParameter()
    output_path = PathParameter()
    output_key = KeyParameter()
    mask_path = PathParameter(default="")
    mask_key = KeyParameter(default="")

    def unstitched(self, prefix: str) -> dict[str, str]:
        """Return where in scratch the labels wait to be stitched."""
        path = RunFolder(self.tmp_folder).scratch / f"stitching_{digest(self.location('output'))[:8]}.n5"
        return {f"{prefix}_path": str(path), f"{prefix}_key": "labels"}

    def stitching(
        self, config_file: str, costs: Step, graph: type[ProblemWorkflow] = ProblemWorkflow
    ) -> Iterator[Step]:
        """Yield the steps from `unstitched` to the output."""
        container = {"problem_path": self.unstitched("ws")["ws_path"]}
        problem = container | {"variant": config_file}
        plain = overridden(
            self.common(),
            block_edge_features={"filters": None, "sigmas": None},
            initial_sub_graphs={"ignore_label": True},
        )
        volumes = self.pair("input") | self.pair("mask") | self.unstitched("ws")
        yield graph, volumes | container | plain | {"compute_costs": False}
        yield costs[0], costs[1] | problem
        yield from Hierarchy(SolveStitchingSubproblems, whole=SolveStitching).steps(problem)
        yield WriteSegmentation, problem | self.unstitched("input") | self.pair("output")
