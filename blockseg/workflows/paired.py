"""The multicut's hierarchy for a problem with a second list of edges."""

from collections.abc import Iterator
from typing import ClassVar

from blockseg.engine.parameters import KeyParameter
from blockseg.engine.stage import Stage
from blockseg.engine.workflow import Step
from blockseg.stages.solving import ReduceProblem, SolveGlobal, SolveSubproblems
from blockseg.stages.write import WriteAssignments
from blockseg.workflows.multicut import MulticutWorkflow


class PairedHierarchy(MulticutWorkflow):
    """A subclass names its stages, as `solvers`: for the subproblems, the reduction and the global solve."""

    solvers: ClassVar[tuple[type[Stage], type[Stage], type[Stage]]]

    variant = KeyParameter()

    def steps(self) -> Iterator[Step]:
        plain = (SolveSubproblems, ReduceProblem, SolveGlobal, WriteAssignments)
        instead: dict[type, type[Stage]] = dict(zip(plain, (*self.solvers, WriteAssignments), strict=True))
        for kind, arguments in super().steps():
            if kind in instead:
                yield instead[kind], arguments | self.given("variant")
            if kind is ReduceProblem:
                yield instead[kind], arguments | self.given("variant") | {"second": True}
