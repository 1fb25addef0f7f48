"""The stand-in for an operator that Shoal does not know."""

from shoal.graph.ir import Graph, Node, Op, Spec, Tensor
from shoal.graph.ops.rules import new_symbols, per_output

__all__ = ["Custom"]


class Custom(Op):
    """It loads, so that a plug-in may claim it, and fails at placement if none does.

    `options` are the file's own bytes: TFLite's custom options, or ONNX's serialised node.
    `reason` is set where Shoal knows the operator, but not this use of it.
    """

    foldable = False
    symbols = new_symbols
    operations = per_output
    name: str
    outputs: tuple[Spec, ...]
    options: bytes = b""
    reason: str = ""
    format: str = ""  # of the file: "tflite" or "onnx"

    @property
    def kind(self) -> str:
        return self.name

    @property
    def refusal(self) -> str:
        return f"{self.name}: {self.reason}" if self.reason else f"unknown operator {self.name}"

    def infer(self, *inputs: Tensor) -> list[Spec]:
        return list(self.outputs)


def unknown_operators(within: Node | Graph) -> list[Custom]:
    return [node.op for node in within.walk() if isinstance(node.op, Custom)]
