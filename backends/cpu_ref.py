"""The reference backend: every operator by its NumPy meaning."""

from shoal.backends.backend import Backend, Program, Unsupported
from shoal.graph.interpreter import Interpreter
from shoal.graph.ir import Array, Graph, Node
from shoal.graph.ops.custom import unknown_operators


class CpuRef(Backend):
    id = "CpuRef"
    device_type = "cpu"
    dynamic_shapes = True
    last_resort = True

    def supports(self, node: Node) -> bool | Unsupported:
        unknown = dict.fromkeys(op.refusal for op in unknown_operators(node))
        return Unsupported("; ".join(unknown)) if unknown else True

    def compile(self, graph: Graph) -> Program:
        interpreter = Interpreter(graph)

        def run(*arrays: Array) -> list[Array]:
            # A result may be a view of an input or of a constant.
            return [result.copy() for result in interpreter(*arrays)]

        return run

    def describe(self) -> str:
        return "NumPy reference"
