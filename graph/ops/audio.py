"""TensorFlow's front end for speech, which TFLite carries as custom operators."""

from typing import ClassVar

import numpy as np

from shoal.graph.ir import Array, Node, Op, Spec, Tensor
from shoal.graph.ops.rules import new_symbols
from shoal.graph.work import elements

__all__ = ["MelCepstrum"]


class MelCepstrum(Op):
    """From a power spectrum `[..., bins]` and its sample rate, `[..., coefficients]`.

    The magnitudes go through `bands` triangular filters, spaced evenly in mels from `low` to `high`
    hertz. Their logarithms go through a cosine transform.
    """

    symbols = new_symbols
    least_energy: ClassVar[float] = 1e-12
    low: float
    high: float
    bands: int
    coefficients: int

    def infer(self, powers: Tensor, rate: Tensor) -> Spec:
        if not (0 <= self.low < self.high and 0 < self.coefficients <= self.bands <= 4096):
            raise ValueError("its bands do not fit its frequencies or its coefficients")
        return Spec((*powers.shape[:-1], self.coefficients), powers.dtype)

    def operations(self, node: Node) -> int:
        return 2 * self.bands * (elements(node.inputs[0]) + elements(node.output))

    def evaluate(self, node: Node, powers: Array, rate: Array) -> Array:
        energies = np.sqrt(powers, dtype=np.float64) @ self.filters(powers.shape[-1], rate.item())
        return np.asarray(np.log(np.maximum(energies, self.least_energy)) @ self.cosines())

    def cosines(self) -> Array:
        """`[bands, coefficients]`"""
        phases = np.outer(np.arange(self.bands) + 0.5, np.arange(self.coefficients))
        return np.asarray(np.cos(np.pi / self.bands * phases) * np.sqrt(2 / self.bands))

    def filters(self, bins: int, rate: int) -> Array:
        """`[bins, bands]`"""
        hertz, indices = rate / 2 / (bins - 1), np.arange(bins)[:, None]
        bottom, top = _mels(self.low), _mels(self.high)
        positions = (_mels(indices * hertz) - bottom) / (top - bottom) * (self.bands + 1)
        triangles = np.maximum(1 - np.abs(positions - np.arange(1, self.bands + 1)), 0)
        return np.where(indices >= int(1.5 + self.low / hertz), triangles, 0)


def _mels(hertz: Array | float) -> Array:
    return np.asarray(1127 * np.log1p(np.divide(hertz, 700)))
