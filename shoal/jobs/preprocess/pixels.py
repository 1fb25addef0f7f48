"""Turns a photo's pixels into a model's input: layout, normalisation and quantisation."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shoal.graph.ir import Array, Dim, Tensor
from shoal.graph.quantization import saturate

TIE = 0.501  # steps of quantisation: a half, and float noise
# What black and white become under the usual normalisations that treat all channels alike.
PIXEL_RANGES = ((0, 1), (-1, 1), (-0.5, 0.5), (0, 255), (-127.5, 127.5))


def real_range(tensor: Tensor) -> tuple[float, float] | None:
    """What a quantised tensor's lowest and highest integers stand for."""
    if tensor.quantization is None or len(tensor.quantization.scales) > 1:
        return None
    limits, quantization = np.iinfo(tensor.dtype), tensor.quantization
    low, high = (
        quantization.scale * (q - quantization.zero_point) for q in (limits.min, limits.max)
    )
    return low, high


def takes_pixels(tensor: Tensor) -> bool:
    """Whether an input's lowest integer is black and its highest is white.

    A calibrated range may fall a little short of the pixels', but passes it only by the rounding
    of its zero point. That rules out symmetric scales, which are the same for 0 to 1 and -1 to 1.
    """
    if tensor.quantization is None:
        return bool(tensor.dtype == np.uint8)
    if tensor.dtype.itemsize > 1 or (ends := real_range(tensor)) is None:
        return False
    (low, high), step = ends, tensor.quantization.scale
    return any(
        all(-TIE < short / step < 2 + TIE for short in (low - black, white - high))
        for black, white in PIXEL_RANGES
    )


@dataclass(frozen=True)
class Layout:
    """How a tensor holds one picture."""

    height: Dim
    width: Dim
    channels: int
    channels_first: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout | None":
        match tensor.shape:
            case (1 | None, height, width, 1 | 3 as channels):
                return cls(height, width, channels, channels_first=False)
            case (1 | None, 1 | 3 as channels, height, width):
                return cls(height, width, channels, channels_first=True)
            case (1 | None, int(height), int(width)):
                return cls(height, width, 1, channels_first=True)
            case (height, width, 1 | 3 as channels):
                return cls(height, width, channels, channels_first=False)
            case (3, height, width):
                return cls(height, width, 3, channels_first=True)
        return None

    @property
    def size(self) -> tuple[int, int] | None:
        return (self.width, self.height) if self.width and self.height else None


@dataclass(frozen=True)
class Normalizer:
    """`(pixel - mean) / std`, then quantisation. With no mean, integers get the pixels' range."""

    tensor: Tensor
    layout: Layout
    bgr: bool = False
    # One value for each channel, in the model's order.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    def __call__(self, pixels: Array) -> Array:
        """An input for each of the photos: [photos, height, width], and channels unless grey."""
        pixels = pixels if pixels.ndim == 4 else pixels[..., np.newaxis]
        pixels = pixels[..., ::-1] if self.bgr else pixels
        if self.tensor.dtype.kind == "f":
            values = self._floats(pixels)
        else:
            values = self._integers(pixels)
            values = values.transpose(0, 3, 1, 2) if self.layout.channels_first else values
        return np.ascontiguousarray(values[:, np.newaxis] if self.tensor.rank == 4 else values)

    def _floats(self, pixels: Array) -> Array:
        """Works on whole planes or rows: NumPy is slow along an axis of three."""
        mean, std = (np.array(values, np.float32) for values in (self.mean, self.std))
        if self.layout.channels_first:
            pixels, mean, std = pixels.transpose(0, 3, 1, 2), mean[:, None], std[:, None]
        else:
            mean, std = (np.tile(values, pixels.shape[2]) for values in (mean, std))
        real = pixels.astype(np.float32, order="C").reshape(*pixels.shape[:2], -1)
        if mean.any():
            real -= mean
        real /= std
        return np.asarray(real, self.tensor.dtype).reshape(pixels.shape)

    def _integers(self, pixels: Array) -> Array:
        channels, dtype = pixels.shape[3], self.tensor.dtype
        if self._table is None:
            lowest = np.iinfo(dtype).min
            return np.asarray(pixels + np.uint8(-lowest) if lowest else pixels).view(dtype)
        if dtype.itemsize == 1 and (self._table == self._table[0]).all():
            mapped = bytearray(pixels.tobytes()).translate(self._table[0].tobytes())
            return np.frombuffer(mapped, dtype).reshape(pixels.shape)
        return np.stack([self._table[c].take(pixels[..., c]) for c in range(channels)], axis=-1)

    @cached_property
    def _table(self) -> Array | None:
        """The integer that each pixel value becomes, [channel, 256]; None if it only moves into
        the type's range."""
        if not self.mean:
            return None
        levels, dtype = np.arange(256, dtype=np.float32), self.tensor.dtype
        mean, std = (np.array(v, np.float32)[:, np.newaxis] for v in (self.mean, self.std))
        real, quantization = (levels - mean) / std, self.tensor.quantization
        if quantization is None:
            return saturate(np.rint(real), dtype)
        # Often the scale just undoes the normalisation, and leaves every value on a tie. Float
        # noise should not decide those: such a model was made to take the pixels themselves.
        moved = (levels + np.iinfo(dtype).min).astype(dtype)
        error = np.abs(quantization.dequantize(moved) - real) / quantization.scale
        if dtype.itemsize == 1 and error.max() < TIE:
            return None
        return quantization.quantize(real, dtype)
