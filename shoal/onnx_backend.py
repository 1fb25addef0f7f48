"""Shoal as a standard `onnx.backend`. The module itself may be passed wherever one is wanted."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper, shape_inference
from onnx.backend.base import Backend, BackendRep, namedtupledict

from shoal.api.compile import compile
from shoal.api.items import ItemChecker
from shoal.api.local import CompiledNetwork
from shoal.graph.errors import InputError, ModelError
from shoal.graph.importers import load
from shoal.graph.importers.onnx.operation import NEEDS_CONSTANT
from shoal.graph.ir import Graph
from shoal.graph.ops.custom import unknown_operators

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_KEPT_SETTINGS = 16


class PreparedModel(BackendRep):
    """Inputs that act as settings, such as a reduction's axes, are compiled in for each value."""

    def __init__(self, proto: ModelProto, options: Mapping[str, Any]) -> None:
        self._data, self._options = proto.SerializeToString(), options
        model = load(self._data)
        self._inputs, self._settings = model.inputs, _settings(model.graph)
        self._check = ItemChecker(model.inputs)
        self._fixed = None if self._settings else compile(model, **options)
        self._compiled_for = lru_cache(_KEPT_SETTINGS)(self._compile)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, which can be taken by position or by name."""
        arrays = {t.name: a for t, a in zip(self._inputs, self._check(inputs), strict=True)}
        settings = (numpy_helper.from_array(arrays.pop(name), name) for name in self._settings)
        network = self._fixed or self._compiled_for(*(s.SerializeToString() for s in settings))
        outputs = network.run(arrays)
        return namedtupledict("Outputs", list(outputs))(*outputs.values())

    def _compile(self, *settings: bytes) -> CompiledNetwork:
        proto = ModelProto.FromString(self._data)
        proto.graph.initializer.extend(map(TensorProto.FromString, settings))
        return compile(load(proto.SerializeToString()), **self._options)


class ShoalBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            graph = load(model.SerializeToString()).graph
        except ModelError:
            return False
        unknown = unknown_operators(graph)
        return cls.supports_device(device) and (not unknown or bool(_settings(graph)))

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """`backends`, `threads` and `backend_options` are those of `shoal.compile`."""
        if not cls.supports_device(device):
            raise InputError(f"the device must be CPU, not {device!r}; `backends` chooses others")
        # ONNX's test runner passes its own tolerances along too.
        known = kwargs.keys() & {"backends", "threads", "backend_options"}
        return PreparedModel(model, {name: kwargs[name] for name in known})

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Sequence[Any],
        device: str = "CPU",
        outputs_info: object = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", defs.onnx_opset_version()))
        graph = helper.make_graph([node], node.op_type, declared, results)
        model = helper.make_model(graph, opset_imports=[opset])
        return cls.prepare(shape_inference.infer_shapes(model), device, **kwargs).run(arrays)


def _settings(graph: Graph) -> list[str]:
    """The inputs that are lists or numbers, and that reach an operator which wants constants."""
    wanted: set[str] = set()
    for node in reversed(graph.nodes):
        is_waiting = any(op.reason == NEEDS_CONSTANT for op in unknown_operators(node))
        if is_waiting or any(tensor.name in wanted for tensor in node.outputs):
            wanted.update(tensor.name for tensor in node.inputs if tensor.rank <= 1)
    return [tensor.name for tensor in graph.inputs if tensor.name in wanted]


is_compatible = ShoalBackend.is_compatible
prepare = ShoalBackend.prepare
run_model = ShoalBackend.run_model
run_node = ShoalBackend.run_node
supports_device = ShoalBackend.supports_device
