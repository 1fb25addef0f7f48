"""LiteRT as a backend, and with it any accelerator that has a LiteRT delegate."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

from shoal.backends import ModelFile, Program, Unavailable
from shoal.backends.peers.peer import Peer
from shoal.extras import import_extra
from shoal.graph.errors import BackendError
from shoal.graph.ir import Array, Graph


class LiteRt(Peer):
    """`delegate` is an external delegate's library, such as "libedgetpu.so.1"."""

    id = "LiteRt"
    format = "tflite"
    takes_variables = True

    def __init__(
        self,
        threads: int | None = None,
        delegate: str | None = None,
        delegate_options: Mapping[str, str] | None = None,
    ) -> None:
        litert = import_extra("ai_edge_litert.interpreter", "litert", self.id, Unavailable)
        self._library = delegate
        delegates = []
        if delegate:
            self.power_class = 1
            try:
                ctypes.CDLL(delegate)  # LiteRT's own wrapper fails noisily on a missing library
                delegates.append(litert.load_delegate(delegate, delegate_options))
            except (OSError, AttributeError, ValueError) as error:
                raise Unavailable(f"cannot load the delegate {delegate}: {error}") from error
        self._open = partial(
            litert.Interpreter, num_threads=threads, experimental_delegates=delegates
        )

    def describe(self) -> str:
        return f"LiteRT {version('ai-edge-litert')}, {self._library or 'XNNPACK'}"

    def compile_model(self, model: ModelFile) -> Program:
        from shoal.backends.peers.tflite_file import TfliteFile

        self.expect_own(model)
        file = TfliteFile(model.artifact.read_bytes() if model.artifact else model.data)
        # An artifact with no such signature stands for the model's first subgraph.
        is_missing = model.artifact and model.signature not in file.signatures
        if is_missing and TfliteFile(model.data).signatures.get(model.signature):
            raise BackendError(f"the artifact has no signature {model.signature!r}")
        if model.artifact and model.variables:
            raise BackendError("an artifact's variables cannot be matched with the model's")
        data = file.entry_point(model)
        resets = file.has_resources and not model.variables
        names = [tensor.name for tensor in model.inputs], [tensor.name for tensor in model.outputs]
        return Interpreted(partial(self._open, model_content=data), resets, *names)

    def compile_part(self, graph: Graph, model: ModelFile) -> Program:
        from shoal.backends.peers.tflite_file import TfliteFile

        data, feeds = TfliteFile(model.data).excerpt(model.signature, graph)
        program = Interpreted(partial(self._open, model_content=data), has_resources=False)
        names = [tensor.name for tensor in graph.inputs]

        def run(*arrays: Array) -> Sequence[Array]:
            given = dict(zip(names, arrays, strict=True))
            return program(*(given.get(tensor.name, tensor.value) for tensor in feeds))

        return run


class Interpreted:
    """A program on an interpreter that forgets each item before the next.

    If the file's inputs or outputs have just the names that are given, they take that order.
    """

    def __init__(
        self,
        open_interpreter: Callable[[], Any],
        has_resources: bool,
        input_names: Sequence[str] = (),
        output_names: Sequence[str] = (),
    ) -> None:
        self._input_names, self._output_names = input_names, output_names
        self._open = open_interpreter
        self._has_resources = has_resources
        self._start()

    def _start(self) -> None:
        self._interpreter = self._open()
        self._interpreter.allocate_tensors()  # which finds an operator that LiteRT lacks too
        inputs = _in_order(self._interpreter.get_input_details(), self._input_names)
        outputs = _in_order(self._interpreter.get_output_details(), self._output_names)
        self._inputs = [detail["index"] for detail in inputs]
        self._shapes = [tuple(detail["shape"]) for detail in inputs]
        self._outputs = [detail["index"] for detail in outputs]

    def __call__(self, *arrays: Any) -> list[Array]:
        if self._has_resources:  # variables that only a new interpreter resets
            self._start()
        interpreter, shapes = self._interpreter, [array.shape for array in arrays]
        if shapes != self._shapes:
            self._shapes = []
            for index, shape in zip(self._inputs, shapes, strict=True):
                interpreter.resize_tensor_input(index, shape)
            interpreter.allocate_tensors()
            self._shapes = shapes
        interpreter.reset_all_variables()
        for index, array in zip(self._inputs, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return list(map(interpreter.get_tensor, self._outputs))


def _in_order(details: list[Any], names: Sequence[str]) -> list[Any]:
    """A vendor's compiler may reorder the tensors of an artifact."""
    if sorted(detail["name"] for detail in details) != sorted(names):
        return details
    return sorted(details, key=lambda detail: names.index(detail["name"]))
