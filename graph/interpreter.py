"""Runs a graph by its operators' NumPy meaning."""

from shoal.graph.errors import MISFITS, InputError, ModelError
from shoal.graph.ir import Array, Graph, Node, Spec, Tensor
from shoal.graph.limits import TENSOR_BYTES


class Interpreter:
    """A graph as a function of its inputs. Each tensor is dropped after its last use."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._constants = {n: t.value for n, t in graph.tensors.items() if t.value is not None}
        results = {tensor.name for tensor in graph.outputs}
        last_read: dict[Node, list[str]] = {node: [] for node in graph.nodes}
        for name in graph.consumers.keys() - results:
            last_read[graph.consumers[name][-1]].append(name)
        self._steps = [
            (node, any(t.is_symbolic or not t.is_static for t in node.outputs), dropped)
            for node, dropped in last_read.items()
        ]

    def __call__(self, *arrays: Array) -> list[Array]:
        graph = self._graph
        values = self._constants | {t.name: a for t, a in zip(graph.inputs, arrays, strict=True)}
        for node, is_dynamic, dropped in self._steps:
            operands = [values[tensor.name] for tensor in node.inputs]
            try:
                if is_dynamic and not node.op.graphs:
                    _check_sizes(node, operands)
                results = node.evaluate(*operands)
                if is_dynamic:  # some sizes follow from the data, and no shape rule knows them
                    TENSOR_BYTES.check(max(result.nbytes for result in results))
            except (*MISFITS, ModelError) as error:  # a limit passed now is this item's fault
                raise InputError(f"node {node.name!r} ({node.op.kind}): {error}") from error
            for tensor, result in zip(node.outputs, results, strict=True):
                values[tensor.name] = result
            for name in dropped:
                del values[name]
        return [values[tensor.name] for tensor in graph.outputs]


def _check_sizes(node: Node, operands: list[Array]) -> None:
    """Sizes that are known only now are checked before anything so large is made."""
    given = zip(node.inputs, operands, strict=True)
    tensors = (Tensor(t.name, a.shape, t.dtype, t.quantization, a) for t, a in given)
    specs = node.op.infer(*tensors)
    for spec in [specs] if isinstance(specs, Spec) else specs:
        TENSOR_BYTES.check(Tensor("", *spec).least_bytes)
