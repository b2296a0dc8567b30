"""Builds the workflow that the options of a segmentation describe."""

from pathlib import Path
from typing import Any

import blockseg
from blockseg import storage
from blockseg.engine.config.choices import with_unstated
from blockseg.engine.config.files import load_config
from blockseg.engine.config.model import GlobalConfig
from blockseg.engine.driver.preflight import know_all_configs
from blockseg.engine.workflow import Workflow
from blockseg.errors import ConfigError
from blockseg.storage import Location
from blockseg.tools.runs.run import Run
from blockseg.tools.segment.options import instances_overrides, job_arguments, map_overrides, network_overrides
from blockseg.workflows.conversion import with_pyramid
from blockseg.workflows.inference import with_network

VOLUMES = ("source", "fragments", "mask", "foreground", "markers")  # the options that name one to read
METHODS = {
    "multicut": ("fragments", "watershed", "beta", "n_scales", "model"),
    "lifted": ("fragments", "watershed", "beta", "n_scales", "model", "markers"),
    "agglomerative": ("fragments", "watershed", "threshold", "model"),
    "mws": (),
}


def build_workflow(options: dict[str, Any]) -> Workflow:
    method, output = options["method"], options["output"]
    for name in sorted({name for names in METHODS.values() for name in names} - set(METHODS[method])):
        if options[name] is not None:
            takers = " or ".join(other for other, names in METHODS.items() if name in names)
            raise ConfigError(f"--{name.replace('_', '-')} has no effect with --method {method}; it is for {takers}.")
    if not output.key and not storage.holds_one_volume(output):
        raise ConfigError("The output must be a dataset in a container, such as out.n5/segments, or a TIFF file.")
    if options["watershed"] and options["fragments"]:
        raise ConfigError("--watershed has no effect with --fragments, which take the watershed's place.")
    overrides = map_overrides(options)
    overrides |= instances_overrides(options) if options["instances"] else network_overrides(options)
    overrides["global"] |= options["roi"]
    if options["beta"] is not None:
        overrides["probs_to_costs"]["beta"] = options["beta"]
    for file, values in (options.get("overrides") or {}).items():
        overrides[file] = values | overrides[file]
    if options["like"]:
        know_all_configs()
        chosen = Run.open(options["like"]).chosen
        if not chosen:
            raise ConfigError(f"The run in {options['like']} has chosen nothing from its data.")
        if options["model"] or method == "agglomerative":  # the map's beta means nothing to them
            chosen.pop("probs_to_costs", None)
        own, overrides = overrides["global"], with_unstated(chosen, options["config_dir"] or "", overrides)
        shared = overrides["global"]
        shared["borrowed"] = [key for key in ("invert_inputs", "value_range") if shared.get(key) != own.get(key)]
    arguments = job_arguments(options, output) | {"overwrite": options["overwrite"], "overrides": overrides}
    arguments |= _pair("input", options["source"]) | _pair("output", output) | _pair("mask", options["mask"])
    arguments |= _pair("foreground", options["foreground"])
    if options["instances"]:
        arguments |= {name: options[name] for name in ("instances", "n_scales")}
        workflow: Workflow = blockseg.InstanceSegmentationWorkflow(**arguments)
    else:
        workflow = blockseg.MwsWorkflow(**arguments) if method == "mws" else _from_fragments(options, arguments)
    workflow = with_network(workflow, options["network"]) if options["network"] else workflow
    return with_pyramid(workflow) if options["pyramid"] else workflow


def _from_fragments(options: dict[str, Any], arguments: dict[str, Any]) -> Workflow:
    folder = Path(arguments["tmp_folder"])
    suffix = load_config(GlobalConfig, arguments["config_dir"], arguments["overrides"]).own_suffix
    arguments = arguments | _pair("ws", options["fragments"] or Location(f"{folder}/fragments{suffix}", "fragments"))
    arguments |= {
        "skip_ws": bool(options["fragments"]),
        "problem_path": folder / "problem.n5",
        "node_labels_key": f"{options['output'].key or 'segments'}_assignments",
        "rf_path": options["model"],
    }
    if options["method"] == "agglomerative":
        return blockseg.AgglomerativeClusteringWorkflow(**arguments, threshold=options["threshold"] or 0.5)
    if options["method"] == "multicut":
        return blockseg.MulticutSegmentationWorkflow(**arguments, n_scales=options["n_scales"])
    if not options["markers"]:
        raise ConfigError("--method lifted needs --markers, a label volume such as nuclei.")
    arguments |= _pair("lifted_labels", options["markers"]) | {"label_ignore_label": 0}  # small markers count too
    return blockseg.LiftedMulticutSegmentationWorkflow(**arguments, n_scales=options["n_scales"])


def _pair(prefix: str, location: Location | None) -> dict[str, Any]:
    return {f"{prefix}_path": location.path, f"{prefix}_key": location.key} if location else {}
