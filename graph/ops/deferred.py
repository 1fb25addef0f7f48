"""The stand-in for a node whose ranks are known only when it runs."""

from shoal.graph.ir import Array, Node, Op, Spec, Tensor
from shoal.graph.ops.rules import new_symbols, per_output

__all__ = ["Deferred"]


class Deferred(Op):
    """`model` is an ONNX model of one node, which is imported for each item with its inputs given.

    Unless `is_ranked`, the shapes in `outputs` are only the likeliest ones.
    """

    foldable = False
    symbols = new_symbols
    operations = per_output
    model: bytes
    outputs: tuple[Spec, ...]
    is_ranked: bool = False

    def infer(self, *inputs: Tensor) -> list[Spec]:
        return list(self.outputs)

    def evaluate(self, node: Node, *arrays: Array) -> list[Array]:
        from shoal.graph.importers.onnx.conversion import evaluate  # which imports the operators

        results = evaluate(self.model, arrays)
        for result, spec in zip(results, self.outputs, strict=True):
            if result.dtype != spec.dtype or (self.is_ranked and result.ndim != len(spec.shape)):
                raise ValueError(f"it cannot give {result.dtype}{list(result.shape)}")
        return results
