"""What the peers share: each runs whole models of one format, or the operators that Shoal lacks."""

from typing import ClassVar

from shoal.backends import Backend, ModelFile, Unsupported
from shoal.graph.errors import BackendError
from shoal.graph.ir import Node
from shoal.graph.ops import Custom


class Peer(Backend):
    format: ClassVar[str]
    device_type = "cpu"
    dynamic_shapes = True

    def supports(self, node: Node) -> bool | Unsupported:
        if not isinstance(node.op, Custom):
            return Unsupported("it takes whole models, or only the operators that Shoal lacks")
        return node.op.format == self.format or Unsupported(self._only)

    def expect_own(self, model: ModelFile) -> None:
        if model.format != self.format:
            raise BackendError(self._only)
        if not model.data and not model.artifact:
            raise BackendError("it takes a model as one file, which cannot be over 2 GB")

    @property
    def _only(self) -> str:
        return f"it runs only .{self.format} models"
