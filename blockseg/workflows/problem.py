"""From fragments to a multicut problem: graph, features and costs."""

from collections.abc import Iterator
from typing import Any

import luigi

from blockseg.engine.parameters import JsonParameter, KeyParameter, PathParameter
from blockseg.engine.workflow import Step, Workflow
from blockseg.errors import ConfigError
from blockseg.stages.costs import Costs
from blockseg.stages.extraction import ExtractFeatures, ExtractGraph
from blockseg.stages.merging import IndexNodes, MergeFeatures, MergeGraph
from blockseg.storage import Location
from blockseg.storage.problem import Problem
from blockseg.storage.store import Store


def _at(prefix: str, store: Store) -> dict[str, Any]:
    return {f"{prefix}_path": store.location.path, f"{prefix}_key": store.location.key}


class GraphWorkflow(Workflow):
    """Writes the graph of the touching fragments to `graph_path/output_key`."""

    parts = (ExtractGraph, IndexNodes, MergeGraph)

    input_path = PathParameter()
    input_key = KeyParameter()
    graph_path = PathParameter()
    output_key = KeyParameter()
    n_scales = luigi.IntParameter(default=1, description="Accepted for old scripts; the graph never depended on it.")

    def steps(self) -> Iterator[Step]:
        graph = Store(Location(self.graph_path, self.output_key))
        yield ExtractGraph, self.pair("input") | _at("output", graph.sibling("blocks"))
        yield IndexNodes, _at("output", graph)
        yield MergeGraph, _at("output", graph)


class EdgeFeaturesWorkflow(Workflow):
    """Describes the edges of a graph that `GraphWorkflow` made from the same labels."""

    parts = (ExtractFeatures, IndexNodes, MergeFeatures)

    input_path = PathParameter()
    input_key = KeyParameter()
    labels_path = PathParameter()
    labels_key = KeyParameter()
    graph_path = PathParameter()
    graph_key = KeyParameter()
    output_path = PathParameter()
    output_key = KeyParameter()
    max_jobs_merge = JsonParameter(default=None)

    def steps(self) -> Iterator[Step]:
        features = Store(self.location("output"))
        merging = self.pair("output") | {"max_jobs": self.max_jobs_merge or self.max_jobs}
        yield ExtractFeatures, self.pair("input") | self.pair("labels") | _at("output", features.sibling("blocks"))
        yield IndexNodes, merging
        yield MergeFeatures, merging | _at("features", features) | self.pair("graph")


class EdgeCostsWorkflow(Workflow):
    """Turns edge features into costs."""

    parts = (Costs,)

    features_path = PathParameter()
    features_key = KeyParameter()
    output_path = PathParameter()
    output_key = KeyParameter()
    node_label_dict = JsonParameter(default={})
    seg_path = PathParameter(default="")
    seg_key = KeyParameter(default="")
    rf_path = PathParameter(default="")

    def steps(self) -> Iterator[Step]:
        if self.rf_path or self.node_label_dict:
            raise ConfigError("rf_path and node_label_dict are not supported.")
        yield Costs, self.pair("features") | self.pair("output")


class ProblemWorkflow(Workflow):
    """Writes graph, features and costs to `problem_path`, in one pass over the voxels."""

    parts = (EdgeFeaturesWorkflow, EdgeCostsWorkflow)

    input_path = PathParameter()
    input_key = KeyParameter()
    ws_path = PathParameter()
    ws_key = KeyParameter()
    problem_path = PathParameter()
    mask_path = PathParameter(default="")
    mask_key = KeyParameter(default="")
    rf_path = PathParameter(default="")
    node_label_dict = JsonParameter(default={})
    max_jobs_merge = JsonParameter(default=None)
    compute_costs = luigi.BoolParameter(default=True)
    sanity_checks = luigi.BoolParameter(default=False)

    def steps(self) -> Iterator[Step]:
        problem = Problem(self.problem_path)
        volumes = self.pair("input") | self.pair("ws", to="labels") | self.pair("mask")
        merging = _at("output", problem.graph) | {"max_jobs": self.max_jobs_merge or self.max_jobs}
        yield ExtractFeatures, volumes | _at("output", problem.graph.sibling("blocks"))
        yield IndexNodes, merging
        yield MergeFeatures, merging | _at("features", problem.features) | self.given("sanity_checks")
        if self.compute_costs:
            stores = _at("features", problem.features) | _at("output", problem.costs)
            yield EdgeCostsWorkflow, stores | self.pair("ws", to="seg") | self.given("rf_path", "node_label_dict")
