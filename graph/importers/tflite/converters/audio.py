"""Spectra of sound."""

import numpy as np

from shoal.graph import ops
from shoal.graph.importers.tflite.operation import (
    Operation,
    converts,
    expect_floats,
    expect_integers,
    expect_rank,
)
from shoal.graph.ir import Tensor
from shoal.graph.limits import TENSOR_BYTES


@converts("RFFT2D")
def rfft_2d(op: Operation, x: Tensor, lengths: Tensor) -> Tensor:
    return op.apply(ops.RealFft2d(), x, op.builder.sizes(lengths))


@converts("AudioSpectrogram", options="window_size stride magnitude_squared")
def audio_spectrogram(op: Operation, samples: Tensor) -> Tensor:
    """From `[samples, channels]` to `[channels, frames, bins]`, through a periodic Hann window."""
    expect_rank(2, samples)
    expect_floats(samples)
    b, size, stride = op.builder, *(int(op.custom_option(n)) for n in ("window_size", "stride"))
    TENSOR_BYTES.check(64 * size)
    limit = b.compute(ops.Sub(), b.size(samples, 0), size - 1)
    starts = b.apply(ops.Range(), b.sizes(0), limit, b.sizes(stride))
    # Each frame is one row of a 2-D transform.
    positions = b.apply(ops.Add(), b.along(starts, 0, 3), b.count_up_to(size))
    frames = b.apply(ops.Gather(1), b.transpose(samples, (1, 0)), positions)
    tapered = b.apply(ops.Mul(), frames, b.constant(np.hanning(size + 1)[:-1], samples.dtype))
    spectra = rfft_2d(op, tapered, b.sizes(1, 1 << (size - 1).bit_length()))
    magnitudes = b.apply(ops.Squeeze((2,)), b.apply(ops.ComplexPart("magnitude"), spectra))
    return (
        b.apply(ops.Square(), magnitudes) if op.custom_option("magnitude_squared") else magnitudes
    )


@converts(
    "Mfcc",
    options="""lower_frequency_limit upper_frequency_limit filterbank_channel_count
        dct_coefficient_count""",
)
def mfcc(op: Operation, powers: Tensor, rate: Tensor) -> Tensor:
    expect_floats(powers)
    expect_integers(rate)
    cepstrum = ops.MelCepstrum(
        op.custom_option("lower_frequency_limit"),
        op.custom_option("upper_frequency_limit"),
        int(op.custom_option("filterbank_channel_count")),
        int(op.custom_option("dct_coefficient_count")),
    )
    return op.apply(cepstrum, powers, rate)
