"""The node that stands in the interpreter for a partition of claimed operators."""

from collections.abc import Callable, Sequence

from shoal.api.network import Network
from shoal.backends.lru import LruCache
from shoal.delegate.context import InterpreterContext
from shoal.delegate.excerpts import Excerpt, Shape, SourceModel
from shoal.graph.ir import Array, Tensor
from shoal.graph.model import Model

Compiler = Callable[[Model], Network]

KEPT_SHAPES = 8


class DelegateKernel:
    """It compiles for the file's shapes when it is made, and again when its inputs are resized."""

    def __init__(self, source: SourceModel, excerpt: Excerpt, compile: Compiler) -> None:
        self._excerpt = excerpt
        self._compile = compile
        self._inputs = [source.indices[tensor] for tensor in excerpt.inputs]
        self._outputs = [source.indices[tensor] for tensor in excerpt.outputs]
        self._networks = LruCache[Network](KEPT_SHAPES, lambda network: network.close())
        if self._outputs:  # one that only unpacks weights has nothing to do
            self._choose(tuple(source.shapes[tensor] for tensor in excerpt.inputs))

    def prepare(self, context: InterpreterContext) -> None:
        if self._outputs:
            self._choose(tuple(map(context.shape, self._inputs)))
            for index, tensor in zip(self._outputs, self._network.outputs, strict=True):
                context.declare(index, tensor.dims if tensor.is_static else None)

    def invoke(self, context: InterpreterContext) -> None:
        if not self._outputs:
            return
        network = self._network
        inputs = _views(context, self._inputs, network.inputs)
        if self._into:
            self._into(_views(context, self._outputs, network.outputs), inputs)
            return
        for index, array in zip(self._outputs, network.run(inputs).values(), strict=True):
            context.write(index, array)

    def close(self) -> None:
        self._networks.clear()

    def _choose(self, shapes: tuple[Shape, ...]) -> None:
        self._network = self._networks.get(
            shapes, lambda: self._compile(self._excerpt.model(shapes))
        )
        self._into = _in_place(self._network)


def _in_place(network: Network) -> Callable[[list[Array], list[Array]], None] | None:
    """CpuAcc, where it runs all of a network in this process, can write into LiteRT's tensors."""
    match getattr(network, "executables", ()):
        case [only] if only.device.is_built_in and all(t.is_static for t in network.outputs):
            return getattr(only.program, "into", None)
    return None


def _views(
    context: InterpreterContext, indices: Sequence[int], tensors: Sequence[Tensor]
) -> list[Array]:
    return [context.view(at, t.dims, t.dtype) for at, t in zip(indices, tensors, strict=True)]
