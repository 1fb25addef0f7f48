"""ONNX's element types, stored tensors and declared shapes."""

import math

import numpy as np
from onnx import SparseTensorProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper

from shoal.graph import limits
from shoal.graph.errors import ModelError, UnsupportedUse
from shoal.graph.ir import Array, DType, Known, Spec, Tensor


class NeedsSizes(UnsupportedUse):
    """The use would be supported if a size or a setting were known at import."""


def element_type(code: int) -> DType:
    if code == TensorProto.STRING:
        raise UnsupportedUse("strings are not supported")
    if code not in helper.get_all_tensor_dtypes():
        raise ValueError(f"{code} is no element type")
    return helper.tensor_dtype_to_np_dtype(code)


def array_of(stored: TensorProto | SparseTensorProto | Array) -> Array:
    if isinstance(stored, np.ndarray):
        return stored
    is_sparse = isinstance(stored, SparseTensorProto)
    values = stored.values if isinstance(stored, SparseTensorProto) else stored
    dtype = element_type(values.data_type)
    limits.RANK.check(len(stored.dims))
    if min(stored.dims, default=0) < 0:
        raise ValueError(f"{list(stored.dims)} is no shape")
    limits.TENSOR_BYTES.check(math.prod(stored.dims) * dtype.itemsize)
    if values.data_location == TensorProto.EXTERNAL:
        raise ModelError(f"tensor {values.name!r} may not be stored in another file")
    if not is_sparse:
        return numpy_helper.to_array(values)
    dense, indices = np.zeros(stored.dims, dtype), array_of(stored.indices)
    if indices.ndim == 2:
        indices = np.ravel_multi_index(tuple(indices.T), dense.shape)
    dense.flat[indices] = array_of(values)
    return dense


def declared_spec(declared: TypeProto) -> Spec | None:
    """None unless it is a tensor of numbers, with a rank."""
    tensor = declared.tensor_type
    is_numeric = tensor.elem_type not in (TensorProto.UNDEFINED, TensorProto.STRING)
    if not is_numeric or not tensor.HasField("shape"):
        return None
    limits.RANK.check(len(tensor.shape.dim))
    dims = (dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim)
    return Spec(tuple(dim if dim >= 0 else None for dim in dims), element_type(tensor.elem_type))


def input_tensor(value: ValueInfoProto) -> Tensor:
    if spec := declared_spec(value.type):
        return Tensor(value.name, *spec)
    code = value.type.tensor_type.elem_type
    if code in (TensorProto.UNDEFINED, TensorProto.STRING):
        raise ModelError(f"input {value.name!r} is not a tensor of numbers")
    return Tensor(value.name, (None,), element_type(code), known=Known.NO_RANK)


def type_of(tensor: Tensor) -> TypeProto:
    return helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape
    )
