"""What tells one hierarchical solve from another, and what its solving stages share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from blockseg.engine.config.model import Config
from blockseg.engine.config.quantities import Seconds
from blockseg.engine.data.marks import token_of
from blockseg.engine.stage import Stage, reads
from blockseg.errors import DataError, warn
from blockseg.kernels.solvers.solver_choice import SOLVER_OPTIONS, SolverChoice
from blockseg.storage.data import Data
from blockseg.storage.graph.problem import Problem
from blockseg.storage.graph.shards import Graph

if TYPE_CHECKING:
    from blockseg.kernels.solvers.multicut import Partition

_SHARE_OF_JOB_TIME = 0.8
_CYCLES_IN_BLOCKS = 5  # larger blocks and the global solve look again at what is doubtful


class SolverConfig(Config):
    not_in_fingerprint = ("time_limit_solver",)

    agglomerator: str = Field("auto", description=f"The solver: {', '.join(f'`{name}`' for name in SOLVER_OPTIONS)}.")
    time_limit_solver: Seconds | None = Field(None, description="Seconds per solve. Automatic: 80% of `time_limit`.")
    solver_kwargs: dict[str, Any] = Field({}, description="Options of the solver.")
    engine: Literal["blockseg", "nifty"] = Field("blockseg", description="`nifty` runs cluster_tools' solvers.")

    @model_validator(mode="after")
    def _check_solver(self) -> Self:
        self.solver()
        return self

    def solver(self) -> SolverChoice:
        return SolverChoice.of(self.agglomerator, self.solver_kwargs, self.engine)


class SubproblemsConfig(SolverConfig, file="solve_subproblems"):
    """Solving each block, to find what can be contracted."""

    def solver(self) -> SolverChoice:
        fewer = {"cycles": _CYCLES_IN_BLOCKS} if super().solver().name == "auto" else {}
        return SolverChoice.of(self.agglomerator, fewer | self.solver_kwargs, self.engine)


class ReduceConfig(Config, file="reduce_problem"):
    """Contracting the graph between scales."""

    accumulation_method: Literal["sum", "mean", "min", "max"] = Field(
        "sum", description="How parallel edges combine. Only `sum` keeps the energy."
    )


class GlobalSolveConfig(SolverConfig, file="solve_global"):
    """Solving what the scales left undecided. Its `mem_limit` also sets how many scales are automatic."""


class EdgeList(NamedTuple):
    edges: np.ndarray
    costs: np.ndarray


@dataclass(frozen=True)
class Method:
    """`solve_block` and `solve_whole` get the graph's edges, and after them those of the second list if there is one.

    The first also gets the block's own nodes, and returns the edges that bear on it, numbered by `own_nodes_first`,
    with the partition. The second also gets the number of nodes, and returns the partition and its energy. Both may
    empty the lists, to free their memory.
    """

    name: str
    solve_block: Callable[..., tuple[EdgeList, "Partition"]]
    solve_whole: Callable[..., tuple["Partition", float]]
    stage_names: Sequence[str] = ("solve_subproblems", "reduce_problem", "solve_global")
    configs: Sequence[type[Config]] = (SubproblemsConfig, ReduceConfig, GlobalSolveConfig)
    has_second_list: bool = False
    prefix: str = ""  # of the solving stages' labels

    def load_in_edges(self, problem: Problem, scale: int) -> float:
        """Return how many edges of a plain multicut would take as much memory as this scale."""
        edges = problem.level(scale).n_edges
        return 1.5 * (edges + problem.second(scale).n_edges) if self.has_second_list else edges


def own_nodes_first(edges: np.ndarray, own: range) -> tuple[np.ndarray, int]:
    """Number a block's nodes from 0, and the others after them."""
    from blockseg.kernels.edges.grouping import rank_nodes

    foreign = (edges < own.start) | (edges >= own.stop)
    others, ranks = rank_nodes(edges[foreign])
    local = (edges - own.start).astype(np.uint32)
    local[foreign] = ranks + len(own)
    return local, len(own) + len(others)


def cut_block(lists: list[EdgeList], own: range, config: SolverConfig, deadline: float) -> tuple[EdgeList, "Partition"]:
    from blockseg.kernels.solvers import multicut

    (edges, n_nodes), costs = own_nodes_first(lists[0].edges, own), lists[0].costs
    lists.clear()
    return EdgeList(edges, costs), multicut.solve(edges, costs, n_nodes, config.solver(), deadline)


def cut_whole(lists: list[EdgeList], n_nodes: int, config: SolverConfig, *timing: Any) -> tuple["Partition", float]:
    from blockseg.kernels.solvers import multicut

    edges, costs = lists.pop()
    edges = edges.astype(np.uint32)
    partition = multicut.solve(edges, costs, n_nodes, config.solver(), *timing)
    return partition, multicut.energy(edges, costs, partition.labels)


MULTICUT = Method("multicut", cut_block, cut_whole)


class Solving(Stage):
    graph: Graph = reads()
    second: Graph | None = reads(default=None)
    method: Method = MULTICUT
    scale: int = 0
    automatic: bool = False  # the number of scales

    kernels = ("solvers.moves", "edges.grouping")
    gigabytes_if_large = 2.0

    @property
    def lists(self) -> list[Graph]:
        return [self.graph, *filter(None, [self.second])]

    def check(self) -> None:
        seconds, minutes = self.config.time_limit_solver, self.resources().request.time_limit
        if seconds is not None and seconds > 60 * minutes:
            warn(
                f'{self.context.place(self.config)}: "time_limit_solver" is {seconds:g} seconds, but a job has '
                f'{minutes:g} minutes ("time_limit"), so it may be killed first. Lower or remove it.'
            )

    def check_values(self, data: Data) -> None:
        if data is self.graph.costs and self.graph.attrs["rows"] != data.attrs["rows"]:
            raise DataError(f"The costs {data} belong to another graph. Compute them again.")
        if data is self.second and data.attrs.get("graph") not in (None, token_of(self.graph)):
            raise DataError(f"The lifted edges {data} belong to another graph. Make them again.")

    def seconds_per_solve(self) -> float:
        request = self.context.job.request if self.context.job else self.resources().request
        given = self.config.time_limit_solver
        return _SHARE_OF_JOB_TIME * 60 * request.time_limit if given is None else given

    def can_improve(self, summary: dict[str, Any]) -> bool:
        return self.seconds_per_solve() > summary.get("cut_short_at", math.inf)

    def report_cut_short(self, cut_short: bool) -> dict[str, Any]:
        if not cut_short:
            return {}
        warn(
            f"{self.label} was cut short by its time limit; the result is valid but could be better. To go on, raise "
            f'"time_limit_solver" or "time_limit" in {self.context.place(self.config)} and run again.'
        )
        return {"cut_short_at": self.seconds_per_solve()}
