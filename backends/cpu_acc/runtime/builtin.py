"""Makes generated code a built-in function of Python, which is far quicker to call than ctypes."""

import ctypes
from collections.abc import Callable
from typing import Any

from shoal.backends.cpu_acc.codegen.compiler import Function

_FAST_CALL = 0x80  # METH_FASTCALL
_OBJECT, _WORD = ctypes.py_object, ctypes.c_void_p
_new_function = ctypes.PYFUNCTYPE(_OBJECT, _WORD, _OBJECT, _WORD)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _Definition(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", _WORD),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def builtin(function: Function, *kept: object) -> Callable[..., Any]:
    """The code is `run(owner, arguments, count)`. It gets the GIL, and returns an object.

    `owner` is a tuple that starts with what is `kept`.
    """
    definition = _Definition(b"run", function.address, _FAST_CALL)
    owner = *kept, definition, function  # the result keeps it alive
    result: Callable[..., Any] = _new_function(ctypes.addressof(definition), owner, None)
    return result
