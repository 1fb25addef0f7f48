"""Questions that the built-in backends ask about a node's tensors before they take it."""

import numpy as np

from shoal.graph.ir import Known, Tensor

BYTES = (np.dtype(np.int8), np.dtype(np.uint8))


def are_quantized_bytes(*tensors: Tensor) -> bool:
    """Whether each has 8 bits, and one scale for all of its elements."""
    return all(
        t.dtype in BYTES and t.quantization and len(t.quantization.scales) == 1 for t in tensors
    )


def are_constant_when_bound(*tensors: Tensor) -> bool:
    return all(t.value is not None or t.known is Known.VALUE for t in tensors)
