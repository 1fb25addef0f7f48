"""Spectra of sound, against LiteRT's kernels."""

import numpy as np
from flatbuffers import flexbuffers

from support.tflite_models import nets


def test_fourier_transform():
    for net in nets():
        lengths = net.operand([2 ** net.between(0, 3), 2 ** net.between(1, 5)])
        x = net.input([*net.shape(1, 2), net.between(1, 30)])
        spectrum = net.op("RFFT2D", x, lengths, to=net.output("complex64"))
        parts = [net.op(kind, spectrum, to=net.output()) for kind in ("REAL", "COMPLEX_ABS")]
        net.check(
            [spectrum, *parts, net.op("ADD", parts[1], net.op("IMAG", spectrum, to=net.output()))]
        )


def test_spectrogram():
    for net in nets():
        options = {"window_size": net.between(2, 70), "stride": net.between(1, 30)}
        custom = flexbuffers.Dumps(options | {"magnitude_squared": net.flag()})
        samples = net.input([net.between(50, 200), net.between(1, 2)])
        net.check(net.op("AudioSpectrogram", samples, custom=custom))


def test_mfcc():
    for net in nets():
        options = {
            "lower_frequency_limit": net.choice(20, 125),
            "upper_frequency_limit": net.choice(4000, 7600),
            "filterbank_channel_count": net.between(13, 40),
            "dct_coefficient_count": net.between(1, 13),
        }
        powers = net.given(np.square(net.values([2, 3, net.choice(129, 257)])))
        custom = flexbuffers.Dumps(options)
        net.check(net.op("Mfcc", powers, net.operand([16_000]), custom=custom))
