"""How the Open Inference Protocol, and Triton's `config`, describe the server and its models."""

from typing import Any

import ml_dtypes
import numpy as np

import shoal
from shoal.api.arguments import Priority
from shoal.graph.errors import ModelError
from shoal.graph.ir import Tensor
from shoal.graph.model import Model

VERSION = "1"  # every model's
PRIORITY_LEVELS: tuple[Priority, ...] = ("high", "medium", "low")  # Triton numbers them from 1
DATATYPES = {
    np.dtype(bool): "BOOL",
    np.dtype(ml_dtypes.bfloat16): "BF16",
    **{np.dtype(f"float{bits}"): f"FP{bits}" for bits in (16, 32, 64)},
    **{np.dtype(f"{u}int{n}"): f"{u.upper()}INT{n}" for u in ("", "u") for n in (8, 16, 32, 64)},
}
EXTENSIONS = ("binary_tensor_data", "model_configuration", "schedule_policy", "sequence")
SEQUENCE_IDLE_SECONDS = 60


def check_types(model: Model) -> None:
    for tensor in (*model.inputs, *model.outputs):
        if tensor.dtype not in DATATYPES:
            raise ModelError(
                f"{model.name}: the protocol has no type for {tensor.name!r}, of {tensor.dtype}"
            )


def server_metadata() -> dict[str, Any]:
    return {"name": "shoal", "version": shoal.__version__, "extensions": EXTENSIONS}


def model_metadata(name: str, model: Model) -> dict[str, Any]:
    return {
        "name": name,
        "versions": [VERSION],
        "platform": model.format,
        "inputs": list(map(_tensor_metadata, model.inputs)),
        "outputs": list(map(_tensor_metadata, model.outputs)),
    }


def model_config(name: str, model: Model) -> dict[str, Any]:
    config: dict[str, Any] = {
        "name": name,
        "platform": model.format,
        "backend": "shoal",
        "max_batch_size": 0,  # a request is one call of the model, so `dims` are whole shapes
        "input": list(map(_tensor_config, model.inputs)),
        "output": list(map(_tensor_config, model.outputs)),
    }
    if model.is_stateful:
        idle = SEQUENCE_IDLE_SECONDS * 10**6
        config["sequence_batching"] = {"max_sequence_idle_microseconds": idle}
    else:
        config["dynamic_batching"] = {
            "priority_levels": len(PRIORITY_LEVELS),
            "default_priority_level": PRIORITY_LEVELS.index("medium") + 1,
        }
    if properties := model.metadata.properties:  # Ultralytics reads them as a Python literal
        config["parameters"] = {"metadata": {"string_value": repr(dict(properties))}}
    return config


def _dims(tensor: Tensor) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in tensor.shape]


def _tensor_metadata(tensor: Tensor) -> dict[str, Any]:
    described: dict[str, Any] = {
        "name": tensor.name,
        "datatype": DATATYPES[tensor.dtype],
        "shape": _dims(tensor),
    }
    if (q := tensor.quantization) and len(q.scales) == 1:
        described["parameters"] = {"scale": float(q.scale), "zero_point": int(q.zero_point)}
    return described


def _tensor_config(tensor: Tensor) -> dict[str, Any]:
    data_type = f"TYPE_{DATATYPES[tensor.dtype]}"
    return {"name": tensor.name, "data_type": data_type, "dims": _dims(tensor)}
