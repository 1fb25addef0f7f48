"""Compiles the kernels that resize pictures. A call of one does not hold Python's lock."""

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from shoal.backends.cpu_acc.codegen.code import Code
from shoal.backends.cpu_acc.codegen.compiler import Function
from shoal.backends.cpu_acc.cpu_features import host_targets
from shoal.backends.cpu_acc.runtime.code_cache import CodeCache

_compiling = threading.Lock()


def native(generate: Callable[..., Code], *options: Any) -> Callable[..., int]:
    """`generate` takes a target, and then the options."""
    with _compiling:
        return _compiled(generate, *options)[0]


@cache
def _compiled(generate: Callable[..., Code], *options: Any) -> tuple[Callable[..., int], Function]:
    """The function, and what owns its code."""
    code = generate(target := host_targets()[-1], *options)
    function = CodeCache(target).function_for(code.text())
    kind = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(code.parameters))
    return kind(function.address), function
