"""Stores a user's own graph as a problem for `MulticutWorkflow`."""

from __future__ import annotations  # so that help() shows short types

import hashlib
import math
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from blockseg.engine.data.marks import MARK, REPLACE, token_of
from blockseg.engine.data.run_folder import FORMAT
from blockseg.engine.driver.outputs.kinds import begin_store, check_store, foreign_in_store
from blockseg.engine.workflow import KeyParameter
from blockseg.errors import ConfigError, DataError
from blockseg.storage import Location
from blockseg.storage.blocks import Grid
from blockseg.storage.files import sync_files
from blockseg.storage.graph.node_index import index_arrays, range_arrays
from blockseg.storage.graph.problem import Problem
from blockseg.storage.graph.shards import Graph, Numbering
from blockseg.storage.tables.store import Store
from blockseg.storage.tables.table import write_table
from blockseg.tools.problems.pieces import ROWS, EdgeParcels, Parcels, Pieces, checked_positions

_NODES_PER_BLOCK = 50_000
_MAX_GRID = 2**62


def write_problem(
    problem_path: str | os.PathLike[str],
    edges: Pieces,
    costs: Pieces,
    positions: Pieces,
    *,
    lifted_edges: Pieces | None = None,
    lifted_costs: Pieces | None = None,
    lifted_prefix: str = "",
    block_shape: Sequence[int] | None = None,
    overwrite: bool = False,
) -> None:
    """Store nodes 0 to N - 1 at `positions` (N, 3), in voxels, with their edges and costs.

    A graph larger than memory can be given in pieces: as datasets, which are read in slices, or as generators of
    arrays. `positions` is read to its end first.

    Args:
        problem_path: The container to write.
        edges: The two nodes of each edge, with the shape (E, 2).
        costs: One number for each edge. Positive costs attract, and those of duplicate edges are summed.
        positions: The z, y and x of each node.
        lifted_edges: Pairs of nodes that have a cost but do not touch, for `LiftedMulticutWorkflow`.
        lifted_costs: One number for each of those.
        lifted_prefix: The name by which that workflow finds them.
        block_shape: The blocks of the first scale. By default they are cubes of some 50,000 nodes.
        overwrite: Replace a problem that is there.
    """
    if (lifted_edges is None) != (lifted_costs is None):
        raise ConfigError("lifted_edges and lifted_costs go together. Give both or neither.")
    problem = Problem(Location(os.fspath(problem_path)).absolute().path)
    stores = [problem.graph, problem.nodes, problem.costs]
    second = Problem.lifted(problem.path, KeyParameter().normalize(lifted_prefix)).second(0)
    _check_stores(stores if lifted_edges is None else [*stores, second], overwrite)
    with _scratch_in(Path(problem.path)) as scratch:
        nodes = _Nodes(scratch, positions, block_shape)
        plain, lifted = nodes.edges("edges", edges, costs), None
        try:
            if lifted_edges is not None and lifted_costs is not None:
                lifted = nodes.edges("lifted", lifted_edges, lifted_costs)
        except DataError as error:
            raise DataError(f"In lifted_edges and lifted_costs: {error}") from None

        fingerprint = hashlib.sha256(nodes.digest + plain.digest).hexdigest()[:20]
        for store in stores:  # only now that all input is known to be good
            begin_store(store, _mark(fingerprint, finished=False))
        _write_plain(problem, nodes, plain, fingerprint)
        for store in stores:
            _seal(store, fingerprint)
        if lifted:
            _write_lifted(second, problem.graph, lifted)
        elif _is_own(second):  # they would pass for this problem's
            second.empty()
            (second.path / "attributes.json").unlink()


@contextmanager
def _scratch_in(container: Path) -> Iterator[str]:
    """The name is fixed, so that what a killed call has left goes with the next one."""
    is_new, folder = not container.exists(), container / "write_problem.scratch"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield str(folder)
    finally:
        shutil.rmtree(folder)
        if is_new and not any(container.iterdir()):
            container.rmdir()


class _Nodes:
    """Numbers the nodes block by block. Of all that it makes, only their dense ids stay in memory."""

    def __init__(self, scratch: str, positions: Pieces, block_shape: Sequence[int] | None) -> None:
        self._scratch, content, extents = scratch, hashlib.sha256(), []
        given, self.index, self.parcels = self._store("given"), self._store("index"), Parcels(self._store("nodes"))
        for number, points in enumerate(checked_positions(positions)):
            write_table(given.file(number), points=points)
            content.update(points.reshape(-1).data)
            extents.append([[column.min() for column in points.T], [column.max() for column in points.T]])
            count = number * ROWS + len(points)
        self.grid = grid = _grid(np.array(extents).reshape(-1, 3).astype(np.int64), count, block_shape)
        self.digest = repr(grid.block_shape).encode() + content.digest()

        ranges = [range(first, min(first + ROWS, count)) for first in range(0, count, ROWS)]
        for number, span in enumerate(ranges):
            points, ids = given[number]["points"], np.arange(span.start, span.stop, dtype=np.uint64)
            owners = np.ravel_multi_index(tuple((points // grid.block_shape).astype(np.int64).T), grid.counts)
            write_table(self.index.file(number), **range_arrays(ids, owners))
            self.parcels.add(owners, ids=ids, centres=points.astype(np.float32))
            given.file(number).unlink()
        index = index_arrays(self.index, np.arange(0, count, ROWS, dtype=np.uint64))
        write_table(self.index.file("index"), **index)
        self.numbering, self._dense = Numbering(index["blocks"], index["offsets"]), np.empty(count, np.uint32)
        for block in self.numbering.blocks.tolist():
            span = self.numbering.span(block)
            self._dense[self.parcels.of(block, "ids")[0]] = np.arange(span.start, span.stop)

    def edges(self, name: str, edges: Pieces, costs: Pieces) -> EdgeParcels:
        return EdgeParcels(self._store(name), edges, costs, self._dense, self.numbering)

    def _store(self, name: str) -> Store:
        Path(self._scratch, name).mkdir()
        return Store(Location(self._scratch, name))


def _write_plain(problem: Problem, nodes: _Nodes, edges: EdgeParcels, fingerprint: str) -> None:
    for file in nodes.index.path.iterdir():
        file.replace(problem.nodes.path / file.name)
    shards: dict[int, Any] = {}
    for block in nodes.numbering.blocks.tolist():
        (pairs, costs), (ids, centres) = edges.shard(block), nodes.parcels.of(block, "ids", "centres")
        shards[block] = problem.graph.write(block, nodes.numbering, pairs, ids=ids, centres=centres)
        write_table(problem.costs.file(block), costs=costs)
    problem.graph.finish(nodes.grid, nodes.numbering, shards)
    problem.graph.update_attrs({"rows": fingerprint, "maxId": len(nodes.numbering) - 1})
    problem.costs.update_attrs({"rows": fingerprint})


def _mark(fingerprint: str, *, finished: bool) -> dict[str, Any]:
    """No run makes these stores. Their attempt and their token are both what their content hashes to."""
    return {"format": FORMAT, "attempt": fingerprint, "token": fingerprint, "finished": finished}


def _is_own(store: Store) -> bool:
    mark = store.attrs.get(MARK)
    return bool(mark) and mark["attempt"] == mark["token"]  # type: ignore[index]


def _check_stores(stores: Sequence[Store], overwrite: bool) -> None:
    for store in stores:
        check_store(store)
    taken = [str(store) for store in stores if not _is_own(store) and foreign_in_store(store)]
    if taken and not overwrite:
        raise DataError(f"There is data that write_problem did not write in {', '.join(taken)}. {REPLACE}")


def _seal(store: Store, fingerprint: str) -> None:
    sync_files(store.path.glob("*.table"))
    store.update_attrs({MARK: _mark(fingerprint, finished=True)})


def _write_lifted(store: Graph, graph: Graph, edges: EdgeParcels) -> None:
    fingerprint = hashlib.sha256(token_of(graph).encode() + edges.digest).hexdigest()[:20]
    begin_store(store, _mark(fingerprint, finished=False))
    shards: dict[int, Any] = {}
    for block in graph.blocks.tolist():
        pairs, costs = edges.shard(block)
        shards[block] = store.write(block, graph.numbering, pairs, costs=costs)
    store.finish(graph.grid, graph.numbering, shards)
    store.update_attrs({"graph": token_of(graph)})
    _seal(store, fingerprint)


def _grid(corners: np.ndarray, count: int, block_shape: Sequence[int] | None) -> Grid:
    shape = corners.max(axis=0) + 1
    if block_shape is None:
        extent = shape - corners.min(axis=0)
        side = int(extent.max())
        while side > 1 and math.prod((-(-extent // side)).tolist()) * _NODES_PER_BLOCK < count:
            side = int(side * 0.8)
        block_shape = [side] * 3
    if len(block_shape) != 3 or not all(side >= 1 and side == int(side) for side in block_shape):
        raise ConfigError(f"block_shape must be three whole numbers from 1 up, not {block_shape}.")
    grid = Grid(shape.tolist(), block_shape)
    if math.prod(grid.counts) > _MAX_GRID:
        raise ConfigError(
            f"Blocks of {grid.block_shape} are too many for positions up to {grid.shape}. Use larger ones."
        )
    return grid
