"""Fourier transforms."""

import numpy as np

from shoal.graph.ir import Array, Node, Op, Spec, Tensor
from shoal.graph.ops.numeric import real_values
from shoal.graph.ops.rules import n_log_n, new_symbols
from shoal.graph.ops.shapes import with_dim

__all__ = ["Dft"]


class Dft(Op):
    """The transform along `axis`, which is first cut or padded with zeros to `length`.

    A last axis holds the parts of each number: one if it is real, two if it is complex.
    `onesided` gives half of a real signal's spectrum or, with `inverse`, takes that half.
    """

    shape_operands = (1,)
    symbols = new_symbols
    axis: int
    inverse: bool = False
    onesided: bool = False

    def infer(self, x: Tensor, length: Tensor) -> Spec:
        (size,) = length.entries
        if self.onesided and not self.inverse and size is not None:
            size = size // 2 + 1
        parts = 1 if self.onesided and self.inverse else 2
        return Spec((*with_dim(x.shape[:-1], self.axis, size), parts), x.dtype)

    def operations(self, node: Node) -> int:
        return 3 * n_log_n(node.output, node.output.shape[self.axis])

    def evaluate(self, node: Node, x: Array, length: Array) -> Array:
        x, size = real_values(node.inputs[0], x), length.item()
        signal = x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]
        if self.onesided and self.inverse:
            return np.fft.irfft(signal, size, self.axis)[..., None]
        result = (np.fft.ifft if self.inverse else np.fft.fft)(signal, size, self.axis)
        if self.onesided:
            result = np.take(result, np.arange(size // 2 + 1), self.axis)
        return np.stack([result.real, result.imag], -1)
