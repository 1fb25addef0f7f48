"""A recording's windows, and how one becomes a model's inputs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shoal.graph.ir import Array, Tensor
from shoal.graph.quantization import saturate


class Window(NamedTuple):
    samples: Array  # float32, from -1 to 1


class Windows(NamedTuple):
    """In samples at the model's rate. Window N starts at N hops."""

    rate: int
    size: int
    hop: int
    context: int = 0  # samples before a window that the model gets too

    def span(self, first: int, count: int = 1) -> tuple[int, int]:
        """The samples that the model gets for those windows."""
        return first * self.hop - self.context, (first + count - 1) * self.hop + self.size

    def number(self, total: int, *, pads: bool) -> int:
        """With `pads`, one more takes in what the whole ones leave at the end."""
        whole = max((total - self.size) // self.hop + 1, 0)
        covered = (whole - 1) * self.hop + self.size if whole else 0
        return whole + (pads and total > max(covered, whole * self.hop))

    def place(self, first: int, total: int, count: int = 1) -> dict[str, float]:
        start, end = first * self.hop, min(self.span(first, count)[1], total)
        return {"start": round(start / self.rate, 6), "end": round(end / self.rate, 6)}

    def __str__(self) -> str:
        context = f" after {self.context:,} of context" if self.context else ""
        return (
            f"{self.rate:,} Hz, in windows of {self.size / self.rate:g} s ({self.size:,} samples"
            f"{context}) every {self.hop / self.rate:g} s"
        )


@dataclass(frozen=True)
class Waveform:
    """Floats from -1 to 1; integers with no scale get their whole range."""

    tensor: Tensor
    shape: tuple[int, ...]
    constants: dict[str, Array]  # for the model's other inputs
    standardizes: bool = False  # to a mean of 0 and a variance of 1

    def __call__(self, samples: Array) -> dict[str, Array]:
        if self.standardizes:
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        dtype = self.tensor.dtype
        if dtype.kind == "i" and self.tensor.quantization is None:
            samples = saturate(np.rint(samples * -float(np.iinfo(dtype).min)), dtype)
        return {self.tensor.name: samples.reshape(self.shape), **self.constants}
