"""The steps of a hierarchical solve: solve each block, contract what is safe, and solve the rest as a whole."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from blockseg.engine.workflow import Step
from blockseg.errors import ConfigError
from blockseg.stages.paired_solving import ReducePaired
from blockseg.stages.reduction import ReduceProblem
from blockseg.stages.solving import SolveGlobal
from blockseg.stages.subproblems import MAX_AUTOMATIC_SCALES, SolveSubproblems

SCALES_HELP = "None: as many as the global solve's mem_limit needs."
_MAX_SCALES = 20


class Hierarchy(NamedTuple):
    subproblems: type[SolveSubproblems] = SolveSubproblems
    reduction: type[ReduceProblem] = ReduceProblem
    whole: type[SolveGlobal] = SolveGlobal

    def steps(self, common: dict[str, Any], n_scales: Any = None) -> Iterator[Step]:
        """Every step gets the `common` arguments, which name the problem."""
        automatic = n_scales is None
        if not automatic and not (type(n_scales) is int and 0 <= n_scales <= _MAX_SCALES):
            raise ConfigError(f"n_scales must be None or a whole number from 0 to {_MAX_SCALES}, not {n_scales!r}.")
        count = MAX_AUTOMATIC_SCALES if automatic else n_scales
        for scale in range(count):
            yield self.subproblems, common | {"scale": scale, "automatic": automatic}
            yield self.reduction, common | {"scale": scale}
            if issubclass(self.reduction, ReducePaired):
                yield self.reduction, common | {"scale": scale, "second": True}
        yield self.whole, common | {"n_scales": count}
