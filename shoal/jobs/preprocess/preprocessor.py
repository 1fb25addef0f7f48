"""From an item as it travels to the model's inputs. It runs beside the backend."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

import numpy as np

from shoal.api.items import ItemChecker
from shoal.backends.host.hooks import Prepared
from shoal.graph.errors import InputError
from shoal.graph.ir import Array, Tensor
from shoal.jobs.hooks import Hook
from shoal.jobs.preprocess.numbers import Numbers
from shoal.jobs.preprocess.pixels import Normalizer
from shoal.jobs.preprocess.resize import Picture, Resizer
from shoal.jobs.preprocess.tokenizer import TextEncoder
from shoal.jobs.preprocess.waveform import Waveform, Window


@dataclass(frozen=True)
class Preprocessor:
    tensors: tuple[Tensor, ...]
    check: ItemChecker
    resizer: Resizer | None = None
    normalize: Normalizer | None = None
    encoder: TextEncoder | None = None
    numbers: Numbers | None = None
    hook: Hook | None = None
    waveform: Waveform | None = None
    keeps_photo: bool = False  # whether the task gets the photo too

    def __call__(self, item: Any) -> Prepared:
        """`item` is a file's bytes, text, an array's row, a video's frame, a window of sound, or
        the error from reading it."""
        if isinstance(item, InputError):
            raise item
        if isinstance(item, bytes | Picture) and self.resizer:
            pixels, photo = self.resizer.prepared(item, self.keeps_photo)
            return Prepared([column[0] for column in self.of_pixels(pixels[np.newaxis])], photo)
        if isinstance(item, str | bytes) and self.encoder:
            return self.encoder(item)
        if isinstance(item, Window) and self.waveform:
            return self._checked(self.waveform(item.samples))
        return self._checked(self.hook(_for_hook(item)) if self.hook else item)

    def of_pixels(self, pixels: Array) -> list[Array]:
        """Each input for several photos of one size, which lie along a first axis."""
        assert self.normalize
        masks = (_whole_masks(tensor, *pixels.shape[:3]) for tensor in self.tensors[1:])
        return [self.normalize(pixels), *masks]

    @property
    def yields(self) -> bool:
        return bool(self.hook and self.hook.yields)

    def each(self, item: Any) -> Iterator[Prepared | InputError]:
        """For a hook that yields. What does not fit the model is an error in its own place."""
        assert self.hook
        if isinstance(item, InputError):
            raise item
        for made in self.hook.each(_for_hook(item)):
            try:
                yield self._checked(made)
            except InputError as error:
                yield error

    def _checked(self, made: Any) -> Prepared:
        inputs, context = made if isinstance(made, Prepared) else (made, None)
        if isinstance(inputs, GeneratorType):
            raise InputError("--preprocess returned a generator: write `yield from` for `return`")
        values = self.check.values(inputs)
        if self.numbers:
            values = list(map(self.numbers, values, self.tensors))
        return Prepared(list(map(quantized, values, self.tensors)), context)


def _for_hook(item: Any) -> Any:
    """A copy, since windows overlap and a hook may write to what it gets."""
    return np.array(item[0]) if isinstance(item, Window | Picture) else item


def _whole_masks(tensor: Tensor, count: int, height: int, width: int) -> Array:
    """DETR's `pixel_mask`, which says that no pixel is padding."""
    return np.ones((count, 1, tensor.shape[-2] or height, tensor.shape[-1] or width), tensor.dtype)


def quantized(value: Any, tensor: Tensor) -> Any:
    is_real = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    if tensor.quantization is None or not is_real:
        return value
    if np.isnan(value).any():
        raise InputError(f"NaN cannot be quantised for input {tensor.name!r}")
    return tensor.quantization.quantize(value, tensor.dtype)
