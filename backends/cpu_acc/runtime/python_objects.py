"""Generated code that reads tuples and NumPy 2's arrays, by the layouts of their C interfaces."""

from shoal.backends.cpu_acc.codegen.code import Code, Variable
from shoal.backends.cpu_acc.codegen.memory import Pointer, pointer_at
from shoal.backends.cpu_acc.codegen.values import I32, I64, Value

# Words after an object's header, which ends with its type.
_TYPE, _LENGTH = -1, 0
_DATA, _RANK, _SHAPE, _DTYPE, _FLAGS = 0, 1, 2, 5, 6
_ITEM_SIZE = 3  # of a dtype
_C_CONTIGUOUS = 1


def elements(a_tuple: Value) -> Pointer:
    return pointer_at(a_tuple + tuple.__basicsize__, I64)


def length(a_tuple: Value) -> Value:
    return _word(a_tuple, _LENGTH).load()


def type_of(an_object: Value) -> Value:
    return _word(an_object, _TYPE).load()


def data(array: Value) -> Value:
    return _word(array, _DATA).load()


def dtype(array: Value) -> Value:
    return _word(array, _DTYPE).load()


def rank(array: Value) -> Value:
    return _word(array, _RANK).to(I32).load().to(I64)


def shape(array: Value) -> Pointer:
    return pointer_at(_word(array, _SHAPE).load(), I64)


def is_strided(array: Value) -> Value:
    return (_word(array, _FLAGS).to(I32).load() & _C_CONTIGUOUS).equals(0)


def nbytes(code: Code, array: Value) -> Value:
    total = Variable(_word(dtype(array), _ITEM_SIZE).load())
    for axis in code.range(0, rank(array)):
        total.value *= (shape(array) + axis).load()
    return total.value


def _word(an_object: Value, number: int) -> Pointer:
    return pointer_at(an_object + object.__basicsize__, I64) + number
