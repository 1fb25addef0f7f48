"""Decides which of a subgraph's operators Shoal takes, and compiles them."""

from shoal.delegate.context import InterpreterContext, Partition
from shoal.delegate.excerpts import Excerpt, SourceModel
from shoal.delegate.kernel import Compiler, DelegateKernel
from shoal.graph.errors import ModelError, PlacementError


class Claim:
    """Only what has compiled is claimed, so that anything else is still LiteRT's to run."""

    def __init__(self, source: SourceModel, compile: Compiler) -> None:
        self.source = source
        self._kernels: dict[Partition, DelegateKernel] = {}
        self._owners: dict[int, DelegateKernel] = {}
        self._compile = compile
        reasons = map(source.refusal, range(len(source.stored.operators)))
        self.left = {at: reason for at, reason in enumerate(reasons) if reason}

    @property
    def operators(self) -> list[int]:
        return [at for at in range(len(self.source.stored.operators)) if at not in self.left]

    def compile_partitions(self, context: InterpreterContext) -> None:
        """Drops operators until every partition of the rest compiles."""
        taken = set(self.operators).difference(context.execution_plan())
        self.left |= dict.fromkeys(taken, "an earlier delegate has it")
        while True:
            shared = self.source.shared_weights(set(self.operators))
            self.left |= dict.fromkeys(shared, "LiteRT needs the weights that it unpacks")
            partitions = context.partitions(self.operators) if self.operators else []
            if all(partition in self._kernels or self._try(partition) for partition in partitions):
                break
        for outgrown in self._kernels.keys() - partitions:
            self._kernels.pop(outgrown).close()
        self._owners = {at: kernel for p, kernel in self._kernels.items() for at in p.operators}

    def kernel_with(self, operator: int) -> DelegateKernel:
        return self._owners[operator]

    def close(self) -> None:
        while self._kernels:
            self._kernels.popitem()[1].close()

    def _try(self, partition: Partition) -> bool:
        excerpt, blamed = Excerpt(self.source, *partition), {}
        try:
            self._kernels[partition] = DelegateKernel(self.source, excerpt, self._compile)
            return True
        except PlacementError as error:
            blamed = {excerpt.operators[at]: reason for at, reason in error.operators.items()}
            cause = str(error)
        except ModelError as error:
            cause = str(error)
        ours = {at: blamed[at] for at in partition.operators if at in blamed}
        self.left |= ours or dict.fromkeys(partition.operators, cause)
        return False
