"""Scalars and vectors in generated code. Python's operators on them emit instructions."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import count

import numpy as np
from numpy.typing import DTypeLike

from shoal.backends.cpu_acc.targets import Target
from shoal.graph.ir import DType
from shoal.graph.shapes.symbolic import Size, same, smaller

BOOL, I8, U8, I16, I32, U32, I64, F16, F32, F64 = (
    np.dtype(code) for code in ("?", "i1", "u1", "i2", "i4", "u4", "i8", "f2", "f4", "f8")
)
_FLOATS = {2: "half", 4: "float", 8: "double"}


@cache
def type_name(dtype: DType, lanes: int = 0) -> str:
    """LLVM's name for a type. No lanes means a scalar."""
    bits = 1 if dtype == BOOL else 8 * dtype.itemsize
    element = _FLOATS[dtype.itemsize] if dtype.kind == "f" else f"i{bits}"
    return f"<{lanes} x {element}>" if lanes else element


def literal(number: float, dtype: DType, lanes: int = 0) -> str:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            text = "0x" + struct.pack(">d", dtype.type(float(number))).hex()
    else:
        text = str(int(number))
    return f"splat ({type_name(dtype)} {text})" if lanes else text


class Value:
    """The dtype's sign chooses between signed and unsigned instructions."""

    __slots__ = ("code", "dtype", "lanes", "name", "type")

    def __init__(self, code: Emitter, name: str, dtype: DType, lanes: int = 0) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes
        self.type = type_name(dtype, lanes)

    @property
    def suffix(self) -> str:
        """The type as it stands in the name of an intrinsic."""
        element = f"{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"
        return f"v{self.lanes}{element}" if self.lanes else element

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known while generating")

    def like(self, other: Value | float) -> Value:
        """A number or a scalar, spread over this value's lanes."""
        if not isinstance(other, Value):
            return self.code.number(other, self.dtype, self.lanes)
        return other.splat(self.lanes) if self.lanes and not other.lanes else other

    def _emit(self, instruction: str, dtype: DType | None = None, lanes: int = -1) -> Value:
        dtype = self.dtype if dtype is None else dtype
        return Value(
            self.code, self.code.pure(instruction), dtype, self.lanes if lanes < 0 else lanes
        )

    def _by_kind(self, signed: str, unsigned: str, floating: str) -> str:
        return {"i": signed, "f": floating}.get(self.dtype.kind, unsigned)

    def _binary(self, instruction: str, other: Value | float, dtype: DType | None = None) -> Value:
        return self._emit(f"{instruction} {self.type} {self.name}, {self.like(other).name}", dtype)

    def __add__(self, other: Value | float) -> Value:
        if not isinstance(other, Value | Size) and other == 0 and self.dtype.kind != "f":
            return self
        return self._binary(self._by_kind("add", "add", "fadd"), other)

    def __sub__(self, other: Value | float) -> Value:
        if not isinstance(other, Value | Size) and other == 0:
            return self
        return self._binary(self._by_kind("sub", "sub", "fsub"), other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Value | float) -> Value:
        if not isinstance(other, Value | Size) and other == 1 and self.dtype.kind != "f":
            return self
        return self._binary(self._by_kind("mul", "mul", "fmul"), other)

    def __truediv__(self, other: Value | float) -> Value:
        """Integers are rounded toward zero."""
        return self._binary(self._by_kind("sdiv", "udiv", "fdiv"), other)

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __floordiv__(self, other: Value | int) -> Value:
        """For integers that are not negative, as is `%`."""
        return self._binary("udiv", other)

    def __mod__(self, other: Value | int) -> Value:
        return self._binary("urem", other)

    def __neg__(self) -> Value:
        return self._emit(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __and__(self, other: Value | int) -> Value:
        return self._binary("and", other)

    def __or__(self, other: Value | int) -> Value:
        return self._binary("or", other)

    def __xor__(self, other: Value | int) -> Value:
        return self._binary("xor", other)

    def __lshift__(self, other: Value | int) -> Value:
        return self._binary("shl", other)

    def __rshift__(self, other: Value | int) -> Value:
        return self._binary(self._by_kind("ashr", "lshr", ""), other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __lt__(self, other: Value | float) -> Value:
        return self._binary(self._by_kind("icmp slt", "icmp ult", "fcmp olt"), other, BOOL)

    def __le__(self, other: Value | float) -> Value:
        return self._binary(self._by_kind("icmp sle", "icmp ule", "fcmp ole"), other, BOOL)

    def __gt__(self, other: Value | float) -> Value:
        return self.like(other) < self

    def __ge__(self, other: Value | float) -> Value:
        return self.like(other) <= self

    def equals(self, other: Value | float) -> Value:
        return self._binary(self._by_kind("icmp eq", "icmp eq", "fcmp oeq"), other, BOOL)

    def select(self, chosen: Value, otherwise: Value | float) -> Value:
        """`chosen` where this condition holds."""
        return chosen._emit(f"select {self}, {chosen}, {chosen.like(otherwise)}")

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        """An LLVM intrinsic whose operands and result all have this value's type."""
        return self.code.call(f"llvm.{name}.{self.suffix}", self, self, *map(self.like, others))

    def fma(self, factor: Value | float, addend: Value | float) -> Value:
        """`self * factor + addend`, rounded once where the CPU can."""
        if self.dtype == F16 and not self.code.target.is_arm:  # LLVM would round the product
            return self.to(F32).fma(self.like(factor).to(F32), self.like(addend).to(F32)).to(F16)
        return self.intrinsic("fmuladd", factor, addend)

    def at_least(self, bound: Value | float) -> Value:
        """A NaN stays a NaN, here and in `at_most`."""
        if self.dtype.kind == "f" and not self.code.target.is_arm:
            return (self < bound).select(self.like(bound), self)  # one `maxps`
        return self.intrinsic(self._by_kind("smax", "umax", "maximum"), bound)

    def at_most(self, bound: Value | float) -> Value:
        if self.dtype.kind == "f" and not self.code.target.is_arm:
            return (self > bound).select(self.like(bound), self)
        return self.intrinsic(self._by_kind("smin", "umin", "minimum"), bound)

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.dtype.kind == "f" else self.at_least(-self)

    def to(self, dtype: DTypeLike) -> Value:
        """Converts as C does. Floats must be in the range of an integer that they become."""
        old, new = self.dtype, np.dtype(dtype)
        if new == old:
            return self
        if type_name(old) == type_name(new):
            return Value(self.code, self.name, new, self.lanes)
        widens = new.itemsize > old.itemsize or old == BOOL
        if old.kind == "f":
            how = ("fpext" if widens else "fptrunc") if new.kind == "f" else "fptosi"
        elif new.kind == "f":
            how = self._by_kind("sitofp", "uitofp", "")
        else:
            how = self._by_kind("sext", "zext", "") if widens else "trunc"
        return self._emit(f"{how} {self} to {type_name(new, self.lanes)}", new)

    def bits_as(self, dtype: DType) -> Value:
        """The same bits as another type, with as many lanes as fit."""
        if dtype == self.dtype:
            return self
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self._emit(f"bitcast {self} to {type_name(dtype, lanes)}", dtype, lanes)

    def frozen(self) -> Value:
        """Gives unused lanes some value, as an address or a divisor needs."""
        return self._emit(f"freeze {self}")

    def opaque(self) -> Value:
        """The same register, which LLVM cannot see through to rearrange how it was made."""
        register = "w" if self.code.target.is_arm else "v"
        return self._emit(f'call {self.type} asm "", "={register},0"({self}) memory(none) nounwind')

    def pinned(self, after: Value | None = None) -> Value:
        """The same Arm register. LLVM moves neither what made it and `after` past this point, nor
        what uses the result before it."""
        kind = "w" if self.lanes else "r"
        operands = f'"={kind},0"({self})' if after is None else f'"=w,0,w"({self}, {after})'
        name = self.code.assign(f'call {self.type} asm sideeffect "", {operands} nounwind')
        return Value(self.code, name, self.dtype, self.lanes)

    def with_lane(self, lane: int, scalar: Value) -> Value:
        return self._emit(f"insertelement {self}, {scalar}, i32 {lane}")

    def splat(self, lanes: int) -> Value:
        vector = type_name(self.dtype, 1)
        return self._emit(f"insertelement {vector} poison, {self}, i32 0", lanes=1).pick(
            [0] * lanes
        )

    def lane(self, index: int) -> Value:
        return self._emit(f"extractelement {self}, i32 {index}", lanes=0)

    def pick(self, lanes: Sequence[int | None], other: Value | None = None) -> Value:
        """These lanes of this vector followed by `other`. None is a lane that nothing reads."""
        if other is None and len(lanes) == self.lanes and list(lanes) == list(range(self.lanes)):
            return self
        second = f"{self.type} poison" if other is None else other
        return self._emit(f"shufflevector {self}, {second}, {_mask(*lanes)}", lanes=len(lanes))

    def part(self, start: int, lanes: int) -> Value:
        """Consecutive lanes, which may run past the end."""
        inside = range(start, min(start + lanes, self.lanes))
        return self.pick([*inside, *[None] * (lanes - len(inside))])


Index = Value | int  # a position that may be known only at run time


@lru_cache(maxsize=1024)
def _mask(*lanes: int | None) -> str:
    picks = ", ".join("i32 poison" if lane is None else f"i32 {lane}" for lane in lanes)
    return f"<{len(lanes)} x i32> <{picks}>"


def power_of_two(count: int) -> int:
    """The smallest one that is not below `count`."""
    return 1 << max(count - 1, 0).bit_length()


def join(vectors: Sequence[Value]) -> Value:
    """Vectors of one type end to end, their number rounded up to a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    half = power_of_two(len(vectors)) // 2
    first = join(vectors[:half])
    return first.pick(range(2 * first.lanes), join(vectors[half:]).part(0, first.lanes))


def least(a: Index, b: Index) -> Index:
    if isinstance(a, Value):
        return a.at_most(b)
    return b.at_most(a) if isinstance(b, Value) else smaller(a, b)


def offset_of(position: Sequence[Index], strides: Sequence[int]) -> Index:
    pairs = zip(position, strides, strict=True)
    return sum(index * stride for index, stride in pairs if not same(stride, 0))


def unravel(number: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    position: list[Index] = []
    for size in reversed(shape):
        position.append(number % size if isinstance(size, Size) or size > 1 else 0)
        number //= size
    return tuple(reversed(position))


class Emitter:
    """The instructions of a function from 64-bit integers to one. Equal code gives equal text."""

    def __init__(self, target: Target, parameters: int) -> None:
        self.target = target
        self.parameters = [Value(self, f"%p{index}", I64) for index in range(parameters)]
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._numbers = count()
        self._known: dict[str, str] = {}  # the pure instructions of this block and those around it

    def text(self) -> str:
        bits = 8 * self.target.vector_bytes
        return "\n".join(
            [
                *self._declarations.values(),
                f"define i64 @run({', '.join(map(str, self.parameters))}) #0 {{",
                *self._entry,
                *self._lines,
                "ret i64 0\n}",
                f'attributes #0 = {{ nounwind "no-builtins" "prefer-vector-width"="{bits}" }}',
            ]
        )

    def line(self, instruction: str) -> None:
        self._lines.append(instruction)

    def assign(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """Like `assign`, but reuses the result if it is already at hand."""
        if (name := self._known.get(instruction)) is None:
            name = self._known[instruction] = self.assign(instruction)
        return name

    def call(self, function: str, like: Value, *arguments: object, pure: bool = True) -> Value:
        """Calls a function whose result has the type of `like`."""
        instruction = self._call(function, like.type, arguments)
        name = self.pure(instruction) if pure else self.assign(instruction)
        return Value(self, name, like.dtype, like.lanes)

    def counter(self, kind: str, name: str) -> str:
        """A loop's next count or address, of this type.

        On Arm it is hidden from LLVM, whose search for better ones takes a sixth of a compile.
        """
        hidden = f'call {kind} asm "", "=r,0"({kind} {name}) memory(none) nounwind'
        return self.pure(hidden) if self.target.is_arm else name

    def perform(self, function: str, *arguments: object) -> None:
        self.line(self._call(function, "void", arguments))

    def number(self, number: float, dtype: DType = I64, lanes: int = 0) -> Value:
        if isinstance(number, Size) and number.is_whole:
            value = self.size(number).to(dtype)
            return value.splat(lanes) if lanes else value
        return Value(self, literal(number, dtype, lanes), dtype, lanes)

    def size(self, size: Size) -> Value:
        """A size that each call gives."""
        raise NotImplementedError

    def numbers(self, numbers: Sequence[float], dtype: DType) -> Value:
        elements = ", ".join(f"{type_name(dtype)} {literal(n, dtype)}" for n in numbers)
        return Value(self, f"<{elements}>", dtype, len(numbers))

    def first_lanes(self, count: int, lanes: int) -> Value:
        return self.numbers([lane < count for lane in range(lanes)], BOOL)

    def index(self, index: Index) -> Value:
        return index if isinstance(index, Value) else self.number(index)

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Generates at the function's start, so that the results can be used anywhere."""
        outer = self._lines, self._known
        self._lines, self._known = self._entry, {}
        yield
        self._lines, self._known = outer

    def _call(self, function: str, result: str, arguments: Sequence[object]) -> str:
        texts = [str(argument) for argument in arguments]
        if function.startswith("%"):
            return f"call {result} {function}({', '.join(texts)})"
        if function not in self._declarations:
            types = [t[: t.index(">") + 1] if t.startswith("<") else t.split()[0] for t in texts]
            self._declarations[function] = f"declare {result} @{function}({', '.join(types)})"
        return f"call {result} @{function}({', '.join(texts)})"
