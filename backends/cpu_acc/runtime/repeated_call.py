"""A whole call in native code, from checking its inputs to making its outputs.

In Python those steps take longer than a small model does.
"""

import ctypes
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from threading import Lock

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from shoal.backends.backend import RepeatedCall
from shoal.backends.cpu_acc.codegen.code import Code
from shoal.backends.cpu_acc.codegen.compiler import Function
from shoal.backends.cpu_acc.codegen.memory import Pointer, pointer_at
from shoal.backends.cpu_acc.codegen.values import I64, Index, Value
from shoal.backends.cpu_acc.runtime import python_objects
from shoal.backends.cpu_acc.runtime.builtin import builtin
from shoal.backends.cpu_acc.targets import Target
from shoal.graph.ir import DType

_PY_ARRAY_EMPTY = 184  # its place in NumPy's C interface, which is stable
_SPEC_WORDS = 3  # a dtype, a rank, and the address of a shape

Specs = Sequence[tuple[Sequence[int], DType]]


class _Field(IntEnum):
    DISPATCH = 0  # the addresses of two functions
    EMPTY = 1
    INPUTS = 2  # how many
    OUTPUTS = 3
    ARRAY_TYPE = 4  # from here on, Python objects
    NONE = 5
    ACQUIRE = 6
    RELEASE = 7
    ARGUMENTS = 8  # the four of `dispatch`
    ARRAYS = 10
    SPECS = 12  # of the inputs, and then of the outputs


def repeated_call(
    function: Function,
    dispatch: Function,
    lock: Lock,
    arguments: tuple[int, int, object, int],
    inputs: Specs,
    outputs: Specs,
) -> RepeatedCall:
    """`function` is `source`, compiled. The third of the `arguments` is only kept alive."""
    objects = np.ndarray, None, lock.acquire, lock.release, *arguments
    specs = [
        (np.dtype(dtype.str), np.array(shape, np.intp)) for shape, dtype in (*inputs, *outputs)
    ]
    words = [dispatch.address, _numpy_empty(), len(inputs), len(outputs), *map(id, objects)]
    for dtype, shape in specs:
        words += id(dtype), len(shape), shape.ctypes.data
    return builtin(function, np.array(words, np.int64), dispatch, objects, specs)


@cache
def _numpy_empty() -> int:
    pointer_of = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p
    )
    table = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(
        _multiarray_umath._ARRAY_API, None
    )
    return int(table[_PY_ARRAY_EMPTY])


@cache
def source(target: Target) -> str:
    code = Code(target, 3)
    owner, given, count = (
        code.parameters[0],
        pointer_at(code.parameters[1], I64),
        code.parameters[2],
    )
    table = pointer_at(python_objects.data(python_objects.elements(owner).load()), I64)
    total, specs = count + (table + _Field.OUTPUTS).load(), table + _Field.SPECS

    def python(function: str, *arguments: Index) -> Value:
        return code.call(function, count, *map(code.index, arguments), pure=False)

    def leave_if(condition: Value, result: Index, held: Value | None = None) -> None:
        """A result of 0 raises the exception that is set."""
        with code.when(condition):
            if held is not None:
                code.perform("Py_DecRef", held)
            code.perform("Py_IncRef", code.index(result))
            code.leave(result)

    none = (table + _Field.NONE).load()
    leave_if(_differ(count, (table + _Field.INPUTS).load()), none)
    for at in code.range(0, count):
        array, spec = (given + at).load(), specs + at * _SPEC_WORDS
        leave_if(_differ(python_objects.type_of(array), (table + _Field.ARRAY_TYPE).load()), none)
        leave_if(_differ(python_objects.dtype(array), spec.load()), none)
        rank, shape = python_objects.rank(array), _pointer(spec + 2)
        omitted = (spec + 1).load() - rank
        with code.when(_differ(omitted, 0)):  # a leading 1 may be left out
            leave_if(_differ(omitted, 1), none)
            leave_if(_differ(shape.load(), 1), none)
        for axis in code.range(0, rank):
            size = (python_objects.shape(array) + axis).load()
            leave_if(_differ(size, (shape + (omitted + axis)).load()), none)
    arrays = python("PyTuple_New", total)
    leave_if(arrays.equals(0), 0)
    for at in code.range(0, count):
        code.perform("Py_IncRef", array := (given + at).load())
        (python_objects.elements(arrays) + at).store(array)
    for at in code.range(count, total):
        dtype, rank, sizes = ((specs + (at * _SPEC_WORDS + word)).load() for word in range(3))
        code.perform("Py_IncRef", dtype)  # the array takes this reference over
        array = python(_pointer(table + _Field.EMPTY).name, rank, sizes, dtype, 0)
        leave_if(array.equals(0), 0, arrays)
        (python_objects.elements(arrays) + at).store(array)
    acquired = python("PyObject_CallNoArgs", (table + _Field.ACQUIRE).load())
    leave_if(acquired.equals(0), 0, arrays)
    (table + _Field.ARRAYS).store(arrays)
    dispatch, arguments = _pointer(table + _Field.DISPATCH), table + _Field.ARGUMENTS
    answer = python(dispatch.name, 0, arguments.address, 4)
    released = python("PyObject_CallNoArgs", (table + _Field.RELEASE).load())
    failure = python("PyLong_AsLong", answer)
    for reference in acquired, answer, released:
        code.perform("Py_DecRef", reference)
    leave_if(_differ(failure, 0), none, arrays)
    outputs = python("PyTuple_GetSlice", arrays, count, total)
    code.perform("Py_DecRef", arrays)
    code.leave(outputs)
    return code.text()


def _differ(a: Value, b: Index) -> Value:
    return a.equals(b) ^ 1


def _pointer(word: Pointer) -> Pointer:
    return pointer_at(word.load(), I64)
