"""Names, figures and options as people read them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable

Notify = Callable[[str], None]
"""Takes one line for the user: a choice that the job made, or something that it left out."""


def printable(text: str) -> str:
    """Spells out control characters, and the bytes of a file name that is not UTF-8."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def number(value: float) -> str:
    """Three significant digits or more, and no exponent."""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    return f"{value:,.{min(max(2 - math.floor(math.log10(abs(value))), 0), 4)}f}"


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} GB"


def shown(value: object) -> str:
    """An option's value, as a sweep takes it."""
    if isinstance(value, list | tuple):
        return "+".join(value)
    return f"{value:g}" if isinstance(value, float) else str(value)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def words(name: str) -> str:
    return name.replace("_", " ")


def tallied(operators: Iterable[str]) -> list[str]:
    return [f"{times} {kind}" for kind, times in Counter(operators).most_common()]


def shortened(text: str, most: int) -> str:
    """Keeps both ends, since names often differ only at the last."""
    return text if len(text) <= most else f"{text[: most // 2 - 2]}...{text[1 - most // 2 :]}"
