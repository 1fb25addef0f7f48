"""Examples of Fourier transforms and audio features."""

from collections.abc import Iterator

import numpy as np

from shoal.backends.conformance.case import FLOAT, Case, CaseBuilder, each
from shoal.graph import ops
from shoal.graph.ir import Tensor


def examples() -> Iterator[Case]:
    yield from each("dft/there_and_back", FLOAT, _there_and_back)
    yield from each("real_fft_2d/padded", FLOAT, _spectrum)
    yield from each("complex_part/every_part", FLOAT, _parts)
    yield from each("mel_cepstrum/frames", FLOAT, _cepstrum)


def _there_and_back(s: CaseBuilder) -> list[Tensor]:
    half = s.op(ops.Dft(1, onesided=True), s.data((2, 12, 1)), s.constant(16))
    return [half, s.op(ops.Dft(1, inverse=True, onesided=True), half, s.constant(16))]


def _spectrum(s: CaseBuilder) -> Tensor:
    return s.op(ops.RealFft2d(), s.data((2, 4, 7)), s.sizes(4, 8))


def _parts(s: CaseBuilder) -> list[Tensor]:
    spectrum = _spectrum(s)
    return [s.op(ops.ComplexPart(part), spectrum) for part in ("real", "imaginary", "magnitude")]


def _cepstrum(s: CaseBuilder) -> Tensor:
    op = ops.MelCepstrum(20.0, 4000.0, 12, 8)
    return s.op(op, s.data((1, 3, 129), 0.1, 9), s.constant(16000, np.int32))
