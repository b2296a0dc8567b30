"""The global solve."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from blockseg.engine.config.model import Config
from blockseg.engine.data.marks import token_of
from blockseg.engine.stage import writes
from blockseg.errors import Damaged, DataError, warn
from blockseg.stages.solve.method import EdgeList, Solving
from blockseg.stages.solve.subproblems import most_edges_to_solve
from blockseg.storage.data import Data
from blockseg.storage.graph.problem import Solution
from blockseg.storage.tables.table import write_table

if TYPE_CHECKING:
    from blockseg.kernels.solvers.multilevel import Checkpoint

_SECONDS_BETWEEN_CHECKPOINTS = 10


class SolveGlobal(Solving):
    """Solves what `scale` scales left undecided. It is the only job that holds a whole graph."""

    output: Solution = writes()
    is_result: bool = True  # if not, its segments are a run's fragments

    unit_name = "problem"

    def most_edges(self) -> int:
        """Return how many edges fit the most memory that it would ask for."""
        return most_edges_to_solve(self.resources_with(self.gigabytes_if_large).request.mem_limit)

    @property
    def name(self) -> str:
        return self.method.stage_names[2]

    @property
    def title(self) -> str:
        return self.method.prefix + self.name

    @property
    def config_classes(self) -> Sequence[type[Config]]:
        return self.method.configs[2:]

    def roles(self) -> dict[str, Any]:
        return {"solution": self.output, "method": self.method.name} if self.is_result else {}

    def check(self) -> None:
        super().check()
        if (self.config.threads_per_job or 1) > 1:
            warn(
                f'"threads_per_job" in {self.context.place(self.config)} reserves cores that {self.label} does not '
                "use: it runs on one. Remove it, unless the cluster hands out memory per core."
            )

    def process(self, unit: int) -> dict[str, Any]:
        job, limit = self.context.job, self.config.time_limit_solver
        deadline = (job.started if job and limit is None else time.time()) + self.seconds_per_solve()
        latest, saved_at = self._saved_checkpoint(), time.monotonic()

        def remember(checkpoint: "Checkpoint") -> None:
            nonlocal latest, saved_at
            latest = checkpoint
            if time.monotonic() > saved_at + _SECONDS_BETWEEN_CHECKPOINTS:
                self._save(checkpoint)
                saved_at = time.monotonic()

        lists, n_nodes = [EdgeList(*graph.owned(graph.blocks)) for graph in self.lists], len(self.graph.numbering)
        (labels, cut_short), energy = self.method.solve_whole(lists, n_nodes, self.config, deadline, latest, remember)
        if cut_short and latest:
            self._save(latest)
        write_table(self.output.file("labels"), labels=labels)
        return {"segments": int(labels.max()) + 1 if len(labels) else 0, "energy": energy, "cut_short": cut_short}

    def _save(self, checkpoint: "Checkpoint") -> None:
        cycles, labels, best = checkpoint
        write_table(self.output.file("checkpoint"), cycles=np.array([cycles]), labels=labels, best=best)

    def _saved_checkpoint(self) -> "Checkpoint | None":
        from blockseg.kernels.solvers.multilevel import Checkpoint

        try:
            table = self.output["checkpoint"]
            return Checkpoint(int(table["cycles"][0]), table["labels"], table["best" if "best" in table else "labels"])
        except Damaged:
            return None

    def finish(self, results: dict[int, Any]) -> dict[str, Any]:
        problem = self.output.problem
        settled = sum(int(problem.groups(scale)["index"]["first_settled"][-1]) for scale in range(self.scale))
        levels = [problem.level(scale).attrs for scale in range(self.scale + 1)]
        summary = {
            "scales": self.scale,
            "segments": settled + results[0]["segments"],
            "sizes": [{"nodes": level["numberOfNodes"], "edges": level["numberOfEdges"]} for level in levels],
            "reduced_energy": results[0]["energy"],
        } | self.report_cut_short(results[0]["cut_short"])
        self.output.update_attrs(summary | {"graph": token_of(problem.graph)})
        return summary


def check_solution(data: Data) -> None:
    if isinstance(data, Solution) and data.attrs.get("graph") not in (None, token_of(data.problem.graph)):
        raise DataError(f"The solution {data} belongs to another graph. Solve the problem again.")
