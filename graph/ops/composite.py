"""What all fused operators share."""

from typing import TYPE_CHECKING, Any

from shoal.graph.ir import Op, Tensor

if TYPE_CHECKING:
    from shoal.graph.composer import Composer

__all__ = ["Composite"]


class Composite(Op):
    """A fused operator. A backend that refuses it is offered its parts."""

    def decompose(self, c: "Composer", *inputs: Any, **_: Any) -> Tensor:
        """Adds the simpler operators that give the same result, but for rounding."""
        raise NotImplementedError
