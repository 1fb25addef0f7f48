"""A hash of a callable's code and of the values that it reaches, equal from process to process.

A pickle would not do: it names most functions without their code, and its bytes depend on the
order of sets and on which strings are shared.
"""

import copyreg
import dis
import hashlib
import os
import secrets
import sys
import sysconfig
from collections.abc import Iterator, Mapping, MappingView
from contextlib import suppress
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from shoal.api.chunks import UNCOPYABLE

SCALARS = (type(None), bool, int, float, complex, str)


def fingerprint(value: object) -> str:
    try:
        return _Hasher().digest(value).hex()[:12]
    except RecursionError:  # too deep to compare, so it must not pass for unchanged
        return secrets.token_hex(6)


def is_user_code(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a module that is neither installed nor Shoal's."""
    package = str(namespace.get("__name__")).partition(".")[0]
    if file := namespace.get("__file__"):
        return package != "shoal" and _is_user_file(file)
    return package not in sys.stdlib_module_names  # typed at a prompt, or built in


def _is_user_file(file: str) -> bool:
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return not is_installed and not file.startswith(sysconfig.get_path("stdlib"))


class _Hasher:
    def __init__(self) -> None:
        # By id. Holding the value keeps its id from being used again.
        self._seen: dict[int, tuple[object, bytes]] = {}

    def digest(self, value: Any) -> bytes:
        if type(value) in SCALARS:
            return hashlib.sha256(ascii(value).encode()).digest()
        if type(value) is bytes:
            return hashlib.sha256(b"b" + value).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"cycle"
            parts = [self.digest(part) for part in _parts(value)]
            if isinstance(value, set | frozenset):
                parts.sort()
            whole = hashlib.sha256(type(value).__name__.encode() + b"".join(parts))
            self._seen[id(value)] = value, whole.digest()
        return self._seen[id(value)][1]


def _parts(value: Any) -> Any:
    """The values that decide how this one behaves."""
    if type(value) in (list, tuple) or isinstance(value, set | frozenset):
        return value
    if value is os.environ:  # most of it differs from one shell to the next
        return ()
    if type(value) is dict or isinstance(value, type(type.__dict__)):
        return [part for pair in value.items() for part in pair]
    match value:
        case FunctionType():
            return _function_parts(value)
        case CodeType():  # without its file and lines, so that it may move
            names = value.co_names, value.co_varnames
            return value.co_code, value.co_exceptiontable, value.co_consts, names
        case MethodType():
            return value.__func__, value.__self__
        case partial():
            return value.func, value.args, sorted(value.keywords.items())
        case property():
            return (value.fget,)
        case cached_property():
            return (value.func,)
        case ModuleType():
            members = vars(value) if is_user_code(vars(value)) else {}
            name = value.__name__.rpartition(".")[2]  # a hook's package is named anew for each job
            return name, {n: v for n, v in members.items() if not n.startswith("__")}
        case type():
            return _class_parts(value)
        case MappingView():
            return list(value)  # type: ignore[call-overload]
        case np.ndarray() if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            data = np.ascontiguousarray(value).view(np.uint8).data  # it may be too large to copy
            return str(value.dtype), value.shape, hashlib.sha256(data).digest()
    return type(value), _state(value)


def _function_parts(function: FunctionType) -> Iterator[object]:
    code, namespace = function.__code__, function.__globals__
    yield from (code, function.__defaults__, function.__kwdefaults__, vars(function))
    instructions = list(_instructions(code))
    names = list(dict.fromkeys(i.argval for i in instructions if i.opcode in dis.hasname))
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            yield _used(cell.cell_contents, names)
    is_own = is_user_code(namespace)  # a library is followed no further than its constants
    for instruction in instructions:
        name = instruction.argval
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and not name.startswith("__"):
            if is_own or type(namespace.get(name)) in SCALARS:
                yield _used(namespace.get(name), names)
        elif instruction.opname == "IMPORT_NAME" and is_own:
            yield _user_source(name)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _used(value: object, names: list[str]) -> object:
    """Of a module of the user's, only the attributes that a function names."""
    if not isinstance(value, ModuleType) or not is_user_code(vars(value)):
        return value
    found = {name: vars(value)[name] for name in names if name in vars(value)}
    return {n: _used(v, [name for name in names if name != n]) for n, v in found.items()} or value


def _user_source(module: str) -> bytes | None:
    """A module that a function imports as it runs may not be loaded yet."""
    package = module.partition(".")[0]
    with suppress(ImportError, ValueError, OSError):  # the function will meet that itself
        spec = None if package == "shoal" else find_spec(package)
        if spec and spec.has_location and _is_user_file(str(spec.origin)):
            spec = find_spec(module)
            return Path(str(spec.origin)).read_bytes() if spec else None
    return None


def _class_parts(kind: type) -> Iterator[object]:
    yield kind.__qualname__
    if _is_user_class(kind):
        yield kind.__bases__
        for name, member in vars(kind).items():
            # Python adds members such as `__slotnames__` as a program runs.
            if not name.startswith(("__", "_abc_")) or isinstance(member, FunctionType):
                yield name, member


def _is_user_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return is_user_code(vars(module) if module else {"__name__": kind.__module__})


def _state(value: Any) -> object:
    """What a pickle would hold; for a lock, a file or a session, its attributes, if any."""
    with suppress(*UNCOPYABLE):
        if not _is_user_class(type(value)):
            if hasattr(value, "__wrapped__"):  # a cache or a compiler around a function
                return value.__wrapped__
            if hasattr(value, "__dlpack__") and type(value).__module__.split(".")[0] != "numpy":
                return np.array(value.tolist())  # a tensor's pickle holds its address
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced
        # Its arguments and its state, then iterators over its elements and its pairs.
        return reduced[1:3], [list(members or ()) for members in reduced[3:5]]
    return getattr(value, "__dict__", None)
