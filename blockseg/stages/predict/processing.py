"""What is done to values before and after a network. Steps have the names and arguments that bioimage.io gives them.

Arrays run batch, channel, z, y, x.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from blockseg.errors import DataError
from blockseg.stages.predict.config import FixedScaling, InferenceConfig

Step = tuple[str, dict[str, Any]]

_SPACE = (2, 3, 4)


def scaling_steps(config: InferenceConfig, dtype: np.dtype, described: list[Step] | None) -> list[Step]:
    fixed, each_channel = config.preprocess_kwargs, {"axes": "zyx", "eps": 1e-6}
    if described is not None and not config.scaling and fixed == FixedScaling():
        return described
    if config.scaling == "none":
        return [("ensure_dtype", {"dtype": "float32"})]
    if config.scaling == "dtype":
        return [("scale_linear", {"gain": 1 / np.iinfo(dtype).max if dtype.kind in "ui" else 1, "offset": 0})]
    if config.scaling == "percentiles" or not fixed.use_zero_mean_unit_variance:
        low, high = config.percentiles if config.scaling == "percentiles" else (0, 100)
        return [("scale_range", each_channel | {"min_percentile": low, "max_percentile": high})]
    return [("zero_mean_unit_variance", each_channel | {"mean": fixed.mean, "std": fixed.std})]


def activation_steps(config: InferenceConfig) -> list[Step]:
    name = "sigmoid" if config.prep_model == "add_sigmoid" else config.activation
    return [(name, {"axis": "c"})] if name else []


def with_statistics(steps: Sequence[Step], values: np.ndarray, image: np.ndarray, *, of_volume: bool) -> list[Step]:
    """Return steps that treat every tile alike, with the statistics of these values filled in.

    A step may refer to those of the `image` instead. Values `of_volume` are a sample, in which no slice is told apart.
    """
    resolved: list[Step] = []
    for name, arguments in steps:
        axes = {"bczyx".index(axis) for axis in arguments.get("axes") or "bczyx"}
        axes |= {0, *_SPACE} if of_volume else set()
        steps_now = list(_resolve(name, arguments, values, image, tuple(axes)))
        values, resolved = apply(steps_now, values), resolved + steps_now
    return resolved


def _resolve(
    name: str, given: dict[str, Any], values: np.ndarray, image: np.ndarray, axes: tuple[int, ...]
) -> Iterator[Step]:
    def moments(of: np.ndarray) -> tuple[Any, Any]:
        return of.mean(axes, np.float64, keepdims=True), of.std(axes, np.float64, keepdims=True)

    def percentile(key: str) -> Any:
        of = image if given.get("reference_tensor") else values
        return np.percentile(of.astype(np.float32, copy=False), given[key], axes, keepdims=True)

    def along_axis(key: str) -> Any:
        if np.size(given[key]) > 1 and given["axis"] != "c":
            raise DataError(f"The step {name} differs along {given['axis']}, so it cannot be done tile by tile.")
        return np.reshape(given[key], (-1, 1, 1, 1))

    match name:
        case "zero_mean_unit_variance":
            mean, std = moments(values)
            mean, std = (
                found if given.get(key) is None else given[key] for key, found in (("mean", mean), ("std", std))
            )
            yield _linear(mean, 1 / (std + given["eps"]))
        case "fixed_zero_mean_unit_variance":
            yield _linear(along_axis("mean"), 1 / along_axis("std"))
        case "scale_linear":
            yield _linear(0, along_axis("gain"), along_axis("offset"))
        case "scale_range":
            low = percentile("min_percentile")
            yield _linear(low, 1 / (percentile("max_percentile") - low + given["eps"]))
        case "scale_mean_variance":
            (mean, std), (its_mean, its_std) = moments(values), moments(image)
            yield _linear(mean, (its_std + given["eps"]) / (std + given["eps"]), its_mean)
        case "clip":
            for end in ("min", "max"):
                limit = given.get(end) if given.get(f"{end}_percentile") is None else percentile(f"{end}_percentile")
                yield from [] if limit is None else [(f"clip_{end}", {"limit": _plain(limit)})]
        case "binarize":
            yield name, {"threshold": _plain(along_axis("threshold"))}
        case "sigmoid" | "softmax" if given.get("axis", "c") == "c":
            yield name, {}
        case "ensure_dtype":
            yield name, given
        case _:
            raise DataError(f"The model asks for the step {name} with {given}, which blockseg cannot do tile by tile.")


def _linear(subtract: Any, multiply: Any, add: Any = 0) -> Step:
    return "linear", {"subtract": _plain(subtract), "multiply": _plain(multiply), "add": _plain(add)}


def _plain(values: Any) -> Any:
    """Return a number, or one per channel, or the whole array, with the digits that float32 has."""
    values = np.asarray(values, np.float32)
    if values.size == 1:
        return values.item()
    return (values.ravel() if values.size == values.shape[-4] else values).tolist()


def apply(steps: Sequence[Step], values: np.ndarray) -> np.ndarray:
    from scipy import special  # slow to import, and every `blockseg run` loads this module

    for name, arguments in steps:
        if name == "ensure_dtype":
            values = _cast(values, np.dtype(arguments["dtype"]))
            continue
        constants = (np.asarray(each, np.float32) for each in arguments.values())
        given = [each.reshape(-1, 1, 1, 1) if each.ndim == 1 else each for each in constants]
        if name == "linear":
            values = np.subtract(values, given[0], dtype=np.float32)
            values *= given[1]
            values += given[2]
        elif name == "softmax":
            values = special.softmax(values, axis=1)
        else:
            functions = {"clip_min": np.maximum, "clip_max": np.minimum, "binarize": np.greater}
            values = functions.get(name, special.expit)(values, *given).astype(np.float32, copy=False)
    return values


def _cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind in "ui" and not np.iinfo(dtype).min <= values.min() <= values.max() <= np.iinfo(dtype).max:
        raise DataError(
            f"The model works on {dtype}, which cannot hold values from {values.min():g} to {values.max():g}. "
            "Convert the image to that type."
        )
    return values.astype(dtype, copy=False)
