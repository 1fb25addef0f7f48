"""From an item as it travels to the model's inputs. It runs beside the backend."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.api.items import ItemChecker
from shoal.backends.host.hooks import Prepared
from shoal.graph.errors import InputError
from shoal.graph.ir import Array, Tensor
from shoal.jobs.hooks import Hook
from shoal.jobs.preprocess.numbers import Numbers
from shoal.jobs.preprocess.pixels import Normalizer
from shoal.jobs.preprocess.resize import Photo, Resizer
from shoal.jobs.preprocess.tokenizer import TextEncoder


@dataclass(frozen=True)
class Preprocessor:
    tensors: tuple[Tensor, ...]
    check: ItemChecker
    resizer: Resizer | None = None
    normalize: Normalizer | None = None
    encoder: TextEncoder | None = None
    numbers: Numbers | None = None
    hook: Hook | None = None
    keeps_photo: bool = False  # whether the task gets the file too

    def __call__(self, item: Any) -> Prepared:
        """`item` is a file's bytes, text, an array's row, or the error from reading it."""
        if isinstance(item, InputError):
            raise item
        if isinstance(item, bytes) and self.resizer and self.normalize:
            pixels, frame = self.resizer(item)
            height, width = pixels.shape[:2]
            masks = (_whole_mask(tensor, height, width) for tensor in self.tensors[1:])
            photo = Photo(frame, (width, height), item if self.keeps_photo else None)
            return Prepared([self.normalize(pixels), *masks], photo)
        if isinstance(item, str | bytes) and self.encoder:
            return self.encoder(item)
        made = self.hook(item) if self.hook else item
        inputs, context = made if isinstance(made, Prepared) else (made, None)
        values = self.check.values(inputs)
        if self.numbers:
            values = list(map(self.numbers, values, self.tensors))
        return Prepared(list(map(quantized, values, self.tensors)), context)


def _whole_mask(tensor: Tensor, height: int, width: int) -> Array:
    """DETR's `pixel_mask`, which says that no pixel is padding."""
    return np.ones((1, tensor.shape[-2] or height, tensor.shape[-1] or width), tensor.dtype)


def quantized(value: Any, tensor: Tensor) -> Any:
    is_real = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    if tensor.quantization is None or not is_real:
        return value
    if np.isnan(value).any():
        raise InputError(f"NaN cannot be quantised for input {tensor.name!r}")
    return tensor.quantization.quantize(value, tensor.dtype)
