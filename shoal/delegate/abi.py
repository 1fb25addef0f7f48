"""LiteRT's classic C interface for delegates: every layout and constant that Shoal relies on.

A struct that LiteRT owns is declared only as far as its last field that is used, unless it is an
element of an array.
"""

import ctypes
from collections.abc import Sequence
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)
from importlib.metadata import version

from shoal.graph.errors import BackendError

TESTED = "2.4"  # the LiteRT releases whose layouts these are

OK, ERROR = 0, 1
DYNAMIC = 4  # an allocation type: the tensor gets its memory when it is resized
ALLOW_DYNAMIC_TENSORS = 1  # a delegate's flag: its kernels follow changes of shape themselves

_malloc = ctypes.CDLL(None).malloc
_malloc.argtypes, _malloc.restype = [c_size_t], c_void_p


def check_version() -> None:
    found = version("ai-edge-litert")
    if not found.startswith(f"{TESTED}."):
        raise BackendError(
            f"the delegate is tested with LiteRT {TESTED}, not {found}: pip install 'shoal[litert]'"
        )


def read_ints(address: int) -> list[int]:
    """A `TfLiteIntArray` is a count, then that many ints."""
    array = ctypes.cast(address, POINTER(c_int))
    values: list[int] = array[1 : 1 + array[0]]
    return values


def first_int(address: int) -> int:
    return c_int.from_address(address + ctypes.sizeof(c_int)).value


def ints(values: Sequence[int]) -> ctypes.Array[c_int]:
    return (c_int * (1 + len(values)))(len(values), *values)


def ints_to_give(values: Sequence[int]) -> int:
    """An array that LiteRT will free."""
    array = ints(values)
    return int(ctypes.memmove(_malloc(ctypes.sizeof(array)), array, ctypes.sizeof(array)))


class TfLiteTensor(Structure):
    _fields_ = (
        ("type", c_int),
        ("data", c_void_p),
        ("dims", c_void_p),
        ("scale", c_float),
        ("zero_point", c_int),
        ("allocation_type", c_int),
        ("bytes", c_size_t),
        ("allocation", c_void_p),
        ("name", c_char_p),
        ("delegate", c_void_p),
        ("buffer_handle", c_int),
        ("data_is_stale", c_bool),
        ("is_variable", c_bool),
        ("quantization_type", c_int64),  # an int, at the start of a struct that a pointer aligns
        ("quantization", c_void_p),
        ("sparsity", c_void_p),
        ("dims_signature", c_void_p),
    )


class TfLiteDelegateParams(Structure):
    """One run of nodes that becomes one kernel."""

    _fields_ = (
        ("delegate", c_void_p),
        ("nodes", c_void_p),
        ("inputs", c_void_p),
        ("outputs", c_void_p),
    )


class TfLiteNode(Structure):
    _fields_ = (
        ("inputs", c_void_p),
        ("outputs", c_void_p),
        ("intermediates", c_void_p),
        ("temporaries", c_void_p),
        ("user_data", c_void_p),
        ("builtin_data", POINTER(TfLiteDelegateParams)),
    )


# Both callbacks take a context's address, then a node's or the delegate's, and give a status.
Callback = CFUNCTYPE(c_int, c_void_p, c_void_p)


class TfLiteRegistration(Structure):
    _fields_ = (
        ("init", c_void_p),
        ("free", c_void_p),
        ("prepare", Callback),
        ("invoke", Callback),
        ("profiling_string", c_void_p),
        ("builtin_code", c_int),
        ("custom_name", c_char_p),
        ("version", c_int),
        ("registration_external", c_void_p),
        ("async_kernel", c_void_p),
        ("inplace_operator", c_uint64),
    )


class TfLiteDelegate(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("prepare", Callback),
        ("copy_from_buffer_handle", c_void_p),
        ("copy_to_buffer_handle", c_void_p),
        ("free_buffer_handle", c_void_p),
        ("flags", c_int64),
        ("opaque_delegate_builder", c_void_p),
    )


def _method(*arguments: type) -> type:
    """A function of a context, which takes that context first and gives a status."""
    return CFUNCTYPE(c_int, c_void_p, *arguments)


class TfLiteContext(Structure):
    """One subgraph of an interpreter."""

    _fields_ = (
        ("tensors_size", c_size_t),
        ("get_execution_plan", _method(POINTER(c_void_p))),
        ("tensors", POINTER(TfLiteTensor)),
        ("impl", c_void_p),
        ("resize_tensor", _method(POINTER(TfLiteTensor), c_void_p)),
        ("report_error", CFUNCTYPE(None, c_void_p, c_char_p, c_char_p)),  # as printf
        ("add_tensors", c_void_p),
        ("get_node_and_registration", c_void_p),
        ("replace_node_subsets", _method(TfLiteRegistration, c_void_p, POINTER(TfLiteDelegate))),
        ("recommended_num_threads", c_int),
        ("get_external_context", c_void_p),
        ("set_external_context", c_void_p),
        ("allow_fp32_relax_to_fp16", c_bool),
        ("profiler", c_void_p),
        ("allocate_persistent_buffer", c_void_p),
        ("allocate_buffer_for_eval", c_void_p),
        ("request_scratch_buffer_in_arena", c_void_p),
        ("get_scratch_buffer", c_void_p),
        ("resize_tensor_explicit", c_void_p),
        (
            "preview_partitioning",
            _method(c_void_p, POINTER(POINTER(TfLiteDelegateParams)), c_void_p),
        ),
        ("get_tensor", c_void_p),
        ("get_eval_tensor", c_void_p),
        ("get_model_metadata", c_void_p),
        ("acquire_subgraph_context", _method(c_int, POINTER(c_void_p))),
        ("release_subgraph_context", _method(c_int)),
    )
