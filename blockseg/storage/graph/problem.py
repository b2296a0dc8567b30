"""The layout of a problem container, and the way from a node to its segment."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from blockseg.storage.data import Rows
from blockseg.storage.graph.node_index import NodeIndex
from blockseg.storage.graph.shards import Graph, Numbering
from blockseg.storage.location import Location
from blockseg.storage.tables.store import Store, runs


@dataclass(frozen=True)
class Problem:
    """`variant` names one of several sets of costs, each with its own solution, on the same graph."""

    path: str
    variant: str = ""

    @classmethod
    def lifted(cls, path: str, prefix: str) -> "Problem":
        return cls(path, f"lifted_{prefix}" if prefix else "lifted")

    @property
    def graph(self) -> Graph:
        return Graph(Location(self.path, "s0/graph"))

    @property
    def nodes(self) -> NodeIndex:
        return self.graph.sibling("nodes", NodeIndex)

    @property
    def features(self) -> Store:
        return Store(Location(self.path, "features"))

    @property
    def costs(self) -> Store:
        """Those of a lifted problem are the plain multicut's."""
        return Store(Location(self.path, "s0/costs") if self.variant.startswith("lifted") else self._own("s0/costs"))

    @property
    def solution(self) -> "Solution":
        return Solution(self._own("solution"), variant=self.variant)

    def level(self, scale: int) -> Graph:
        """The graph, with its costs, that the decisions before this scale left."""
        return Graph(self._own(f"s{scale}/graph")) if scale else Graph(self.graph.location, costs=self.costs)

    def second(self, scale: int) -> Graph:
        """A second list of edges on the same nodes, such as the lifted ones. It is contracted like the first."""
        return Graph(self._own(f"s{scale}/second_edges"))

    def groups(self, scale: int) -> Store:
        """What the subproblems of a scale decided."""
        return Store(self._own(f"s{scale}/groups"))

    def given_lifted_edges(self) -> tuple[Rows, Rows]:
        """The datasets of precomputed lifted edges, as pairs of fragment ids, and of their costs."""
        prefix = self.variant.removeprefix("lifted").removeprefix("_")
        edges, costs = (Rows(Location(self.path, f"s0/lifted_{name}_{prefix}")) for name in ("nh", "costs"))
        return edges, costs

    def _own(self, key: str) -> Location:
        return Location(self.path, f"{key}_{self.variant}" if self.variant else key)


class Contraction:
    """Maps the nodes of one scale to those of the next.

    A shard's `groups` holds for each node its group, counted from 0, or `-1 - s` if it is in the shard's settled
    segment `s`, which no later scale sees.
    """

    def __init__(self, store: Store, numbering: Numbering) -> None:
        self.store, self.numbering = store, numbering
        self._firsts, self._first_settled = store["index"]["firsts"], store["index"]["first_settled"]
        self.n_settled = int(self._first_settled[-1])

    def __call__(self, nodes: np.ndarray) -> np.ndarray:
        """Return each node's id at the next scale, or `-1 - s` for this scale's settled segment `s`."""
        mapped, blocks, offsets = np.empty(len(nodes), np.int64), self.numbering.blocks, self.numbering.offsets
        for place, rows in runs(np.searchsorted(offsets, nodes, "right") - 1):
            groups = self.store[blocks[place]].take("groups", nodes[rows] - offsets[place])
            mapped[rows] = groups + np.where(groups < 0, -self._first_settled[place], self._firsts[place])
        return mapped


@dataclass(frozen=True)
class Solution(Store):
    """Gives the segment, counted from 1, of any nodes, and reads only what those need."""

    variant: str = ""

    @property
    def problem(self) -> Problem:
        return Problem(self.location.path, self.variant)

    @property
    def largest(self) -> int:
        """Of the segments' ids."""
        return self.attrs["segments"]

    @cached_property
    def contractions(self) -> list[Contraction]:
        scales = range(self.attrs["scales"])
        return [Contraction(self.problem.groups(scale), self.problem.level(scale).numbering) for scale in scales]

    @cached_property
    def nodes(self) -> NodeIndex:
        return self.problem.nodes

    def of_nodes(self, nodes: np.ndarray) -> np.ndarray:
        segments, open_rows, first = np.empty(len(nodes), np.uint64), np.arange(len(nodes)), 1
        for contraction in self.contractions:
            nodes = contraction(nodes)
            settled = nodes < 0
            segments[open_rows[settled]] = first - 1 - nodes[settled]
            nodes, open_rows, first = nodes[~settled], open_rows[~settled], first + contraction.n_settled
        segments[open_rows] = self["labels"].take("labels", nodes).astype(np.int64) + first
        return segments

    def of_fragments(self, ids: np.ndarray, block: int | None = None) -> np.ndarray:
        """Return 0 for an id that is no node. It can be much quicker if told the block that they are from."""
        (nodes,), segments = self.nodes.look_up(ids, "dense", near=block), np.zeros(len(ids), np.uint64)
        segments[nodes >= 0] = self.of_nodes(nodes[nodes >= 0])
        return segments
