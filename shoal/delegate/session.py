"""The delegate's part in one interpreter."""

import ctypes
import sys
from typing import NamedTuple

from shoal.delegate import abi
from shoal.delegate.claim import Claim
from shoal.delegate.context import InterpreterContext, callback
from shoal.delegate.excerpts import SourceModel
from shoal.delegate.kernel import Compiler, DelegateKernel
from shoal.delegate.options import DelegateOptions
from shoal.graph.errors import PlacementError
from shoal.graph.importers.tflite.file import File

KERNEL_NAME = b"ShoalDelegate"


class LeftOperator(NamedTuple):
    """An operator that stays with LiteRT."""

    subgraph: int
    operator: int  # its index there
    kind: str
    reason: str

    def __str__(self) -> str:
        where = f" of subgraph {self.subgraph}" if self.subgraph else ""
        return f"{self.kind} (operator {self.operator}{where}): {self.reason}"


class Session:
    """It must outlive its interpreter's last call. LiteRT calls nothing of it on destruction."""

    def __init__(self, name: str, data: bytes, compile: Compiler, options: DelegateOptions) -> None:
        file = File(data)
        entries = sorted({0, *(index for index, _ in file.signatures().values())})
        self.claims = [Claim(SourceModel(name, file, index), compile) for index in entries]
        self._options = options
        self._by_context: dict[int, Claim] = {}
        self._delegate = abi.TfLiteDelegate(
            prepare=callback(self._claim), flags=abi.ALLOW_DYNAMIC_TENSORS
        )
        self._registration = abi.TfLiteRegistration(
            prepare=callback(self._prepare),
            invoke=callback(self._invoke),
            custom_name=KERNEL_NAME,
            version=1,
        )

    @property
    def address(self) -> int:
        return ctypes.addressof(self._delegate)

    @property
    def left(self) -> list[LeftOperator]:
        return [
            LeftOperator(claim.source.index, at, claim.source.stored.operators[at].kind, reason)
            for claim in self.claims
            for at, reason in sorted(claim.left.items())
        ]

    def close(self) -> None:
        for claim in self.claims:
            claim.close()

    def _claim(self, context: InterpreterContext, _: int) -> None:
        """LiteRT offers each subgraph, and does so again if another delegate cannot resize."""
        for claim in self.claims:
            if context.is_subgraph(claim.source.index):
                claim.compile_partitions(context)
                self._log_left([left for left in self.left if left.subgraph == claim.source.index])
                self._by_context[context.address] = claim
                context.replace(claim.operators, self._registration, self._delegate)

    def _log_left(self, left: list[LeftOperator]) -> None:
        if left and not self._options.fallback:
            listed = "; ".join(map(str, left))
            raise PlacementError(f"fallback is disabled, and it cannot take {listed}")
        if self._options.is_verbose:
            for operator in left:
                print(f"shoal: LiteRT runs {operator}", file=sys.stderr)

    def _prepare(self, context: InterpreterContext, node: int) -> None:
        self._kernel(context, node).prepare(context)

    def _invoke(self, context: InterpreterContext, node: int) -> None:
        self._kernel(context, node).invoke(context)

    def _kernel(self, context: InterpreterContext, node: int) -> DelegateKernel:
        params = abi.TfLiteNode.from_address(node).builtin_data.contents
        return self._by_context[context.address].kernel_with(abi.first_int(params.nodes))
