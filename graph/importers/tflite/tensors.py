"""Tensors as a TFLite file stores them, checked against their buffers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shoal.graph.blockwise import Blocks
from shoal.graph.errors import ModelError
from shoal.graph.importers.tflite.flatbuffer import Table, integers, pick
from shoal.graph.importers.tflite.sparsity import densify
from shoal.graph.ir import Array, DType, Shape
from shoal.graph.limits import RANK, TENSOR_BYTES
from shoal.graph.quantization import Quantization

MOST_ELEMENTS = 2**31 - 1  # TFLite counts a tensor's elements in 32 bits

# Types that only constants may have. They are widened on reading.
_NARROW_BITS = {"INT2": 2, "INT4": 4, "UINT4": 4, "BFLOAT16": 16}
_OPAQUE = ("STRING", "VARIANT", "FLOAT8_E4M3FN", "FLOAT8_E5M2")
_READ_AS = {
    "BFLOAT16": "float32",
    **dict.fromkeys(("INT2", "INT4"), "int8"),
    # A handle to a variable stands as the bytes of its name.
    **dict.fromkeys(("UINT4", "RESOURCE", *_OPAQUE), "uint8"),
}


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """`shape` is the one stored; `signature` has None where it may change.

    `unreadable` says why no operator can take the tensor. Weights that are quantised in blocks
    count as floats, with `is_blockwise` set. They have `blocks` in place of a value if they can
    stay packed.
    """

    name: str
    shape: tuple[int, ...]
    signature: Shape
    dtype: DType
    parameters: Quantization | None = None
    value: Array | None = None
    is_variable: bool = False
    is_blockwise: bool = False
    unreadable: str = ""
    blocks: Blocks | None = None

    @property
    def quantization(self) -> Quantization | None:
        """Wider integers are sums, sizes or indices, whatever parameters the file gives them."""
        return self.parameters if self.dtype.itemsize <= 2 else None


class TensorReader:
    """Reads a subgraph's tensors. One may keep its scales in another."""

    def __init__(self, tables: Sequence[Table], buffers: Sequence[Array]) -> None:
        self._tables = tables
        self._buffers = buffers or [np.empty(0, np.uint8)]

    def read(self, table: Table, name: str) -> StoredTensor:
        try:
            tensor = self._plain(table, name)
            if tensor.unreadable or not (stored := table.quantization):
                return tensor
            if stored.details:
                return self._blockwise(tensor, stored)
            if tensor.dtype.kind not in "iu":  # converters leave parameters on floats
                return tensor
            return replace(tensor, parameters=_quantization(stored, tensor.shape, tensor.dtype))
        except ModelError as error:
            raise ModelError(f"tensor {name!r} is damaged: {error}") from error

    def _plain(self, table: Table, name: str) -> StoredTensor:
        """With its stored values, and no quantisation."""
        shape, signature = _shapes(table)
        buffer, kind = pick(self._buffers, table.buffer, "buffer"), table.type
        dtype = np.dtype("uint8" if kind.isdigit() else _READ_AS.get(kind, kind.lower()))
        if reason := _refusal(table, has_data=buffer.size > 0):
            value = buffer if buffer.size else None
            dtype = dtype if value is None else value.dtype
            return StoredTensor(name, shape, signature, dtype, value=value, unreadable=reason)
        value = _value(_elements(buffer, kind, dtype), shape, table) if buffer.size else None
        return StoredTensor(name, shape, signature, dtype, None, value, table.is_variable)

    def _blockwise(self, tensor: StoredTensor, stored: Table) -> StoredTensor:
        details, shape = stored.details, tensor.shape
        block = integers(details.block_shape) or (*[1] * (len(shape) - 1), details.block_size)
        if len(block) != len(shape) or min(block) < 1:
            raise ModelError(f"blocks of {list(block)[:8]} do not fit its shape")
        if stored.quantized_dimension not in (0, len(shape) - 1) and not details.block_shape.size:
            return replace(tensor, unreadable="blocks must lie along the last axis")
        scales = self._for_each_block(details.scales, block, shape)
        zero_points: Array | None = np.zeros((), np.float32)
        if self._has_zero_points(details):
            zero_points = self._for_each_block(details.zero_points, block, shape)
        if tensor.value is None or scales is None or zero_points is None:
            return replace(tensor, unreadable="block-wise quantisation must be constant")
        TENSOR_BYTES.check(4 * tensor.value.size)
        blocks = Blocks(tensor.value, scales, zero_points, block[-1])
        if block[:-1] == (1,) and blocks.can_pack:
            return replace(tensor, dtype=scales.dtype, value=None, is_blockwise=True, blocks=blocks)
        places = np.ix_(*(np.arange(size) // step for size, step in zip(shape, block, strict=True)))
        zero_points = np.broadcast_to(zero_points, scales.shape)[places]
        value = np.subtract(tensor.value, zero_points, dtype=np.float32) * scales[places]
        value.flags.writeable = False
        return replace(tensor, dtype=value.dtype, value=value, is_blockwise=True)

    def _has_zero_points(self, details: Table) -> bool:
        """A writer that has none gives the index -1, or leaves it at 0."""
        if details.zero_points == 0:
            return integers(self._tables[0].shape) == integers(self._tables[details.scales].shape)
        return bool(details.zero_points > 0)

    def _for_each_block(
        self, index: int, block: tuple[int, ...], shape: tuple[int, ...]
    ) -> Array | None:
        """A tensor that has a value for each block. None if it is no constant."""
        source = self._plain(pick(self._tables, index, "tensor"), "")
        if source.value is None or source.unreadable:
            return None
        counts = [-(-size // step) for size, step in zip(shape, block, strict=True)]
        if source.value.size != math.prod(counts):
            raise ModelError(f"it has {math.prod(counts)} blocks, not {source.value.size}")
        return source.value.astype(np.float32).reshape(counts)


def _shapes(table: Table) -> tuple[tuple[int, ...], Shape]:
    RANK.check(table.shape.size)
    declared = integers(table.shape)
    if min(declared, default=0) < -1 or math.prod(max(n, 1) for n in declared) > MOST_ELEMENTS:
        raise ModelError(f"its shape is {list(declared)[:8]}")
    shape = tuple(map(abs, declared))
    marks = table.shape_signature if table.shape_signature.size == len(shape) else declared
    return shape, tuple(None if m < 0 else size for m, size in zip(marks, shape, strict=True))


def _refusal(table: Table, has_data: bool) -> str:
    """Why Shoal cannot compute with a tensor, if it cannot."""
    kind, stored = table.type, table.quantization
    if stored and stored.details and stored.details.table_name != "BlockwiseQuantization":
        return f"{stored.details.table_name} is not supported"
    if reason := table.unknown():
        return reason
    if table.external_buffer:
        return "weights in an external file are not supported"
    if kind in _OPAQUE:
        return f"tensors of type {kind} are not supported"
    if kind in _NARROW_BITS and not has_data:
        return f"only constants may have the type {kind}"
    if kind == "INT4" and stored and (stored.zero_point > 7).any():  # XNNPACK reads them unsigned
        return "a zero point is outside the range of INT4"
    if table.is_variable and has_data:
        return "a variable tensor with initial values is not supported"
    return ""


def _elements(buffer: Array, kind: str, dtype: DType) -> Array:
    if kind == "BOOL":
        return np.asarray(buffer != 0)
    bits = _NARROW_BITS.get(kind, 8 * dtype.itemsize)
    if bits < 8:  # the first value is in a byte's lowest bits
        raised = buffer[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        return np.asarray(raised.ravel().view(dtype) >> (8 - bits))
    whole = buffer[: buffer.size - buffer.size % (bits // 8)]
    if kind == "BFLOAT16":
        return np.asarray((whole.view(np.uint16).astype(np.uint32) << 16).view(dtype))
    return np.require(whole.view(dtype), requirements="A")


def _value(elements: Array, shape: tuple[int, ...], table: Table) -> Array:
    size = math.prod(shape)
    if table.sparsity:
        value = densify(elements, shape, table.sparsity)
    elif elements.size < size:
        raise ModelError(f"it has {elements.size} values for a shape of {list(shape)}")
    else:
        value = elements[:size].reshape(shape)
    value.flags.writeable = False
    return value


def _quantization(table: Table, shape: tuple[int, ...], dtype: DType) -> Quantization | None:
    scales = table.scale
    zero_points = integers(table.zero_point) or (0,)
    if not scales.any():
        return None
    if len(zero_points) == 1:
        zero_points *= scales.size
    if len(zero_points) != scales.size:
        raise ModelError(f"it has {scales.size} scales but {len(zero_points)} zero points")
    if not (np.isfinite(scales) & (scales >= 0)).all():
        raise ModelError("a scale is negative or not finite")
    limits = np.iinfo(dtype)
    if min(zero_points) < limits.min or max(zero_points) > limits.max:
        raise ModelError(f"a zero point is outside the range of {dtype}")
    if scales.size == 1:
        return Quantization.per_tensor(scales[0], zero_points[0])
    # Old converters gave a bias the axis of its weights.
    axis = 0 if len(shape) == 1 else table.quantized_dimension
    if not 0 <= axis < len(shape) or shape[axis] != scales.size:
        raise ModelError(f"{scales.size} scales do not fit axis {axis} of {list(shape)}")
    return Quantization(tuple(scales.tolist()), zero_points, axis)
