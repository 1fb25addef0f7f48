"""ONNX Runtime as a backend."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from shoal.backends import ModelFile, Program, Unavailable
from shoal.backends.peers.peer import Peer
from shoal.extras import import_extra
from shoal.graph.errors import BackendError
from shoal.graph.ir import Array, Graph, Tensor
from shoal.graph.ops import Custom

Provider = str | tuple[str, dict[str, Any]]  # a name, perhaps with its options


class OnnxRuntime(Peer):
    """`providers` are execution providers, in order of preference."""

    id = "OnnxRuntime"
    format = "onnx"

    def __init__(
        self,
        threads: int | None = None,
        providers: str | Sequence[Provider] = "CPUExecutionProvider",
    ) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # nothing leaves the machine unasked
        self._ort = import_extra("onnxruntime", "onnxruntime", self.id, Unavailable)
        self._providers = [providers] if isinstance(providers, str) else list(providers)
        self._names = [p if isinstance(p, str) else p[0] for p in self._providers]
        self._threads = threads
        available = self._ort.get_available_providers()
        if absent := [name for name in self._names if name not in available]:
            raise Unavailable(f"ONNX Runtime has no {absent[0]} here, only {', '.join(available)}")

    def describe(self) -> str:
        return f"ONNX Runtime {self._ort.__version__}, {', '.join(self._names)}"

    def compile_model(self, model: ModelFile) -> Program:
        self.expect_own(model)
        data = model.artifact.read_bytes() if model.artifact else model.data
        return self._program(data, model.inputs, model.outputs)

    def compile_part(self, graph: Graph, model: ModelFile) -> Program:
        return self._program(_excerpt(model, graph), graph.inputs, graph.outputs)

    def _program(self, data: bytes, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Program:
        options = self._ort.SessionOptions()
        options.intra_op_num_threads = self._threads or 0
        # Threads that spin between calls would take cores from the board's other backends.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = self._ort.InferenceSession(data, options, self._providers, enable_fallback=False)
        wanted = [tensor.name for tensor in outputs]

        def run(*arrays: Array) -> list[Array]:
            feed = {t.name: np.asarray(a, order="C") for t, a in zip(inputs, arrays, strict=True)}
            results = zip(session.run(wanted, feed), outputs, strict=True)
            return [np.asarray(result, tensor.dtype) for result, tensor in results]

        return run


def _excerpt(model: ModelFile, graph: Graph) -> bytes:
    """A model of just these unknown operators, under the graph's names for their tensors."""
    import onnx
    from onnx import helper, numpy_helper

    nodes = []
    for node in graph.nodes:
        assert isinstance(node.op, Custom)
        proto = onnx.NodeProto.FromString(node.op.options)
        proto.name = node.name
        if len(node.inputs) != sum(map(bool, proto.input)):
            raise BackendError(f"{node.name} takes a sequence, which cannot pass between backends")
        given = iter(node.inputs)
        proto.input[:] = [name and next(given).name for name in proto.input]
        proto.output[:] = [n and t.name for n, t in zip(proto.output, node.outputs, strict=True)]
        nodes.append(proto)
    inputs = [
        helper.make_tensor_value_info(t.name, helper.np_dtype_to_tensor_dtype(t.dtype), None)
        for t in graph.inputs
    ]
    outputs = [helper.make_empty_tensor_value_info(tensor.name) for tensor in graph.outputs]
    constants = [
        numpy_helper.from_array(tensor.value, name)
        for name, tensor in graph.tensors.items()
        if tensor.value is not None
    ]
    excerpt = onnx.ModelProto.FromString(model.data)  # for its versions and operator sets
    excerpt.graph.CopyFrom(helper.make_graph(nodes, "excerpt", inputs, outputs, constants))
    excerpt.ir_version = max(excerpt.ir_version, 4)  # before which constants had to be inputs
    return bytes(excerpt.SerializeToString())
