"""Refuses at once a model that would be too large or too deep with its calls expanded."""

from shoal.graph import limits
from shoal.graph.errors import ModelError
from shoal.graph.importers.tflite.file import File, StoredOperator


def check_calls(file: File, entry: int) -> None:
    sizes: dict[int, int] = {}

    def size(index: int, callers: tuple[int, ...]) -> int:
        if index in callers:
            raise ModelError(f"subgraph {index} calls itself")
        limits.NESTING.check(len(callers))
        if index not in sizes:
            operators = file.subgraph(index).operators
            called = (callee for operator in operators for callee in _callees(operator))
            sizes[index] = len(operators) + sum(size(c, (*callers, index)) for c in called)
        return sizes[index]

    limits.NODES.check(size(entry, ()))


def _callees(operator: StoredOperator) -> list[int]:
    match operator.kind:
        case "IF":
            options = operator.options("IfOptions")
            return [options.then_subgraph_index, options.else_subgraph_index]
        case "WHILE":  # a body that changes a size is converted twice
            options = operator.options("WhileOptions")
            return [options.cond_subgraph_index, *[options.body_subgraph_index] * 2]
        case "STABLEHLO_COMPOSITE":
            return [operator.options("StableHLOCompositeOptions").decomposition_subgraph_index]
        case "CALL_ONCE":
            return [operator.options("CallOnceOptions").init_subgraph_index]
    return []
