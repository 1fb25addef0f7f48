"""Sizes that are expressions of symbols, and stand in for integers while a graph is compiled.

Arithmetic on them gives expressions. A comparison is answered for the example sizes of the current
`Trace`, and leaves a guard there: what was compiled is right for all sizes that pass its guards.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from fractions import Fraction
from functools import lru_cache, wraps
from numbers import Real
from typing import TYPE_CHECKING, Any, cast

_LONGEST_FACTOR = 2000  # characters: nested expressions could double at each node
_TYPICAL = 384  # of every symbol, as of the side of an image
_FUNCTIONS = {"__builtins__": {}, "min": min, "max": max}

_current: ContextVar[Trace] = ContextVar("trace")


class _Factor(str):
    """A symbol, or a `//`, `min` or `max` of two operands, as the Python that computes it."""

    kind = "symbol"
    operands: tuple[int, ...] = ()


_Terms = Mapping[tuple[_Factor, ...], Any]  # the coefficient of each product of factors


def _on_numbers(method: Callable[[Size, Any], Any]) -> Any:
    @wraps(method)
    def checked(self: Size, other: Any) -> Any:
        if isinstance(other, Real):  # NumPy's scalars would overflow, and print their types
            other = int(other) if float(other).is_integer() else float(other)  # type: ignore[call-overload]
        elif not isinstance(other, Size):
            return NotImplemented
        return method(self, other)

    return checked


if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object


class Size(_Integer):
    """A polynomial that is not a constant. Only estimates have fractions for coefficients."""

    __array_priority__ = 1  # so that NumPy's scalars leave their operators to it

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms
        products = (
            "*".join([repr(terms[factors])] * (terms[factors] != 1 or not factors) + [*factors])
            for factors in sorted(terms)
        )
        self.text = "+".join(products)

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    @_on_numbers
    def __add__(self, other: Any) -> Any:
        return _sum([*self.terms.items(), *_terms(other).items()])

    @_on_numbers
    def __mul__(self, other: Any) -> Any:
        return _sum(
            (tuple(sorted(left + right)), a * b)
            for left, a in self.terms.items()
            for right, b in _terms(other).items()
        )

    __radd__, __rmul__ = __add__, __mul__
    __sub__ = _on_numbers(lambda a, b: a + -b)
    __rsub__ = _on_numbers(lambda a, b: -a + b)
    __truediv__ = _on_numbers(lambda a, b: a * (1 / b))
    __rtruediv__ = _on_numbers(lambda a, b: b / float(a))
    __floordiv__ = _on_numbers(lambda a, b: _floor_quotient(a, b))
    __rfloordiv__ = _on_numbers(lambda a, b: _floor_quotient(b, a))
    __mod__ = _on_numbers(lambda a, b: a - a // b * b)
    __rmod__ = _on_numbers(lambda a, b: b - b // a * a)
    __eq__ = _on_numbers(lambda a, b: current_trace().is_zero(a - b))
    __ne__ = _on_numbers(lambda a, b: not current_trace().is_zero(a - b))
    __lt__ = _on_numbers(lambda a, b: current_trace().is_negative(a - b))
    __gt__ = _on_numbers(lambda a, b: current_trace().is_negative(b - a))
    __le__ = _on_numbers(lambda a, b: not a > b)
    __ge__ = _on_numbers(lambda a, b: not a < b)

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __neg__(self) -> int:
        return cast(int, self * -1)

    def __abs__(self) -> int:
        return larger(self, -self)

    def __bool__(self) -> bool:
        return not current_trace().is_zero(self)

    def __index__(self) -> int:
        return int(self.__float__())

    def __float__(self) -> float:
        """The example's value, which no other may then differ from."""
        value = example(self)
        current_trace().is_zero(self - value)
        return float(value)

    @property
    def is_whole(self) -> bool:
        return all(isinstance(coefficient, int) for coefficient in self.terms.values())


class Trace:
    """Example values for symbols, and what has been taken for granted about them."""

    def __init__(self, values: Iterable[int] = ()) -> None:
        self.values = list(values)
        self.guards: dict[str, None] = {}  # conditions as Python, in the order in which they arose
        self.equals: dict[_Factor, int] = {}  # the factors that guards have shown to be needless

    @contextmanager
    def active(self) -> Iterator[Trace]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def new_symbol(self, value: int) -> int:
        """Symbols are never negative, so such a value stays a number."""
        name = _Factor(symbol_name(len(self.values)))
        self.values.append(value)
        self.guards[f"{name}>=0" if value >= 0 else f"{name}=={value}"] = None
        return Size({(name,): 1}) if value >= 0 else value

    def evaluate(self, formula: str) -> Any:
        names = {symbol_name(at): value for at, value in enumerate(self.values)}
        return eval(_compiled(formula), _FUNCTIONS, names)

    def is_negative(self, size: int) -> bool:
        size = self.simplified(size)
        if not isinstance(size, Size):
            return size < 0
        if _lowest(size) >= 0 or _lowest(-size) > 0:
            return bool(_lowest(size) < 0)
        answer = bool(self.evaluate(size.text) < 0)
        self.guards[f"{size}{'<' if answer else '>='}0"] = None
        return answer

    def is_zero(self, size: int) -> bool:
        size = self.simplified(size)
        if not isinstance(size, Size):
            return size == 0
        if _lowest(size) > 0 or _lowest(-size) > 0:
            return False
        answer = bool(self.evaluate(size.text) == 0)
        self.guards[f"{size}{'==' if answer else '!='}0"] = None
        if answer and size.is_whole:
            self._solve(size)
        return answer

    def simplified(self, size: int) -> int:
        """Without the factors that are known to equal something else."""
        if not isinstance(size, Size) or self.equals.keys().isdisjoint(_factors(size)):
            return size
        return sum(
            math.prod((self.equals.get(f, Size({(f,): 1})) for f in factors), start=coefficient)
            for factors, coefficient in size.terms.items()
        )

    def _solve(self, zero: Size) -> None:
        """Best is a factor that is a sum of others, and then one that is long, or came late."""
        terms, uses = zero.terms, Counter(_factors(zero))
        unit = common_factor(zero)
        lone = [f for f, *more in filter(None, terms) if not more and uses[f] == 1]

        def merit(factor: _Factor) -> tuple[object, ...]:
            alike = sum(c * terms[factor,] > 0 for factors, c in terms.items() if factors)
            return -alike, len(factor), factor

        if best := max((f for f in lone if abs(terms[f,]) == unit), key=merit, default=None):
            self.equals[best] = Size({(best,): 1}) - zero // terms[best,]
            self.equals = {factor: self.simplified(size) for factor, size in self.equals.items()}


def current_trace() -> Trace:
    """Outside any, only what holds for all sizes can be answered."""
    return _current.get(None) or Trace()


def symbol_name(number: int) -> str:
    return f"s{number}"


def variable(name: str) -> int:
    """A symbol that is no part of a trace, and so cannot be compared."""
    return Size({(_Factor(name),): 1})


def evaluator(
    symbols: int, formulas: Iterable[object], definitions: Iterable[Sequence[object]] = ()
) -> Callable[..., list[Any]]:
    """A function from the symbols' values to the formulas', which may use the defined names."""
    names = ",".join(map(symbol_name, range(symbols)))
    defined = "".join(f"({name}:={formula})," for name, formula in definitions)
    source = f"lambda {names}:({defined}[{','.join(map(str, formulas))}],)[-1]"
    function: Callable[..., list[Any]] = eval(source, _FUNCTIONS)
    return function


def example(size: int) -> int:
    """For choices that are right whatever the size turns out to be. It leaves no guard."""
    return current_trace().evaluate(size.text) if isinstance(size, Size) else size


def typical(size: int) -> int:
    """For estimates that choose code, which then does not depend on the first call's sizes."""
    if not isinstance(size, Size):
        return size
    guess = 0
    with suppress(ZeroDivisionError):
        guess = eval(_compiled(size.text), _FUNCTIONS, defaultdict(lambda: _TYPICAL, _FUNCTIONS))
    return min(max(round(guess / 12), 1), 4) * 12  # which tiles of most sizes divide


def split(size: int) -> tuple[int, int]:
    """The part that depends on symbols, and the number that is added to it."""
    number = _terms(size).get((), 0)
    return size - number, number


def common_factor(size: int) -> int:
    """A number that divides it, whatever the symbols are."""
    return math.gcd(*_terms(size).values())


def is_symbolic(*sizes: object) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def same(a: int | None, b: int | None) -> bool:
    """Whether they are sure to be equal. It leaves no guard."""
    if a is None or b is None or not is_symbolic(a, b):
        return a == b
    difference = a - b
    return not isinstance(difference, Size) and difference == 0


def same_shape(a: Sequence[int | None], b: Sequence[int | None]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def surely_at_least(a: int, b: int) -> bool:
    """It leaves no guard."""
    return bool(_lowest(a - b) >= 0)


def larger(a: int, b: int) -> int:
    """`max`, with no guard."""
    return a if surely_at_least(a, b) else b if surely_at_least(b, a) else _factor("max", a, b)


def smaller(a: int, b: int) -> int:
    return b if surely_at_least(a, b) else a if surely_at_least(b, a) else _factor("min", a, b)


def exact_quotient(whole: int, part: int) -> int | None:
    """By long division. None unless it leaves nothing over, whatever the symbols are."""
    if same(part, 0):
        return None

    def leading(size: int) -> tuple[Counter[_Factor], int]:
        factors = max(_terms(size), key=lambda factors: (len(factors), factors))
        return Counter(factors), _terms(size)[factors]

    quotient, (below, divisor) = 0, leading(part)
    while not same(whole, 0):
        above, dividend = leading(whole)
        if below - above or dividend % divisor:
            return None
        term = _sum([(tuple(sorted((above - below).elements())), dividend // divisor)])
        quotient, whole = quotient + term, whole - term * part
    return quotient


def _terms(size: float) -> _Terms:
    return size.terms if isinstance(size, Size) else {(): size}


def _factors(size: Size) -> Iterator[_Factor]:
    return (factor for factors in size.terms for factor in factors)


def _sum(terms: Iterable[tuple[tuple[_Factor, ...], Any]]) -> Any:
    totals: defaultdict[tuple[_Factor, ...], Any] = defaultdict(int)
    for factors, coefficient in terms:
        totals[factors] += coefficient
    left = {factors: total for factors, total in totals.items() if total}
    return Size(left) if any(left) else left.get((), 0)


def _factor(kind: str, a: int, b: int) -> int:
    if len(f"{a}{b}") > _LONGEST_FACTOR:
        return {"//": int.__floordiv__, "min": min, "max": max}[kind](int(a), int(b))  # type: ignore[operator, no-any-return]
    both = ",".join(sorted((str(a), str(b))))
    factor = _Factor(f"(({a})//({b}))" if kind == "//" else f"{kind}({both})")
    factor.kind, factor.operands = kind, (a, b)
    return current_trace().simplified(Size({(factor,): 1}))


def _floor_quotient(whole: Any, part: Any) -> Any:
    """In one form for the many ways in which strides and paddings say the same."""
    if not all(isinstance(c, int) for size in (whole, part) for c in _terms(size).values()):
        return float(whole) // float(part)
    if isinstance(part, Size):
        exact = exact_quotient(whole, part)
        return _factor("//", whole, part) if exact is None else exact
    if part < 0:
        return -whole // -part
    outside = _sum((f, c // part) for f, c in _terms(whole).items() if not (f and c % part))
    rest = whole - outside * part
    if not isinstance(rest, Size):
        return outside
    if rest.terms[max(rest.terms)] < 0:
        return outside - (part - 1 - rest) // part
    if (unit := math.gcd(part, *(c for factors, c in rest.terms.items() if factors))) > 1:
        return outside + _sum((f, c // unit) for f, c in rest.terms.items()) // (part // unit)
    for factors, coefficient in rest.terms.items():
        if coefficient == 1 and (inner := _fixed_quotient(factors)):
            others = rest - Size({factors: 1})
            return outside + (inner[0] + others * inner[1]) // (inner[1] * part)
    return outside + _factor("//", rest, part)


def _fixed_quotient(factors: Sequence[_Factor]) -> tuple[int, ...] | None:
    """The operands, if this product is one division by a number."""
    is_quotient = len(factors) == 1 and factors[0].kind == "//"
    return factors[0].operands if is_quotient and not is_symbolic(factors[0].operands[1]) else None


def _lowest(size: float) -> Any:
    """A bound that the size is never below."""
    if not isinstance(size, Size):
        return size
    is_rising = all(
        coefficient > 0 and all(map(_is_never_negative, factors))
        for factors, coefficient in size.terms.items()
        if factors
    )
    if is_rising:
        return size.terms.get((), 0)
    for factors, coefficient in size.terms.items():
        if size.is_whole and (inner := _fixed_quotient(factors)):  # off by its remainder at most
            (dividend, divisor), others = inner, size - Size({factors: coefficient})
            scaled = others * divisor + coefficient * (dividend - (divisor - 1) * (coefficient > 0))
            bound = _lowest(scaled)
            return bound if bound == -math.inf else math.ceil(Fraction(bound, divisor))
    return -math.inf


def _is_never_negative(factor: _Factor) -> bool:
    signs = (_lowest(operand) >= 0 for operand in factor.operands)
    return any(signs) if factor.kind == "max" else all(signs)


@lru_cache(maxsize=4096)
def _compiled(formula: str) -> Any:
    return compile(formula, "<size>", "eval")
