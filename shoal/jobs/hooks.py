"""The user's own functions, for --preprocess and --postprocess."""

import hashlib
import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from shoal.backends.host.failures import describe
from shoal.backends.host.user_code import import_source
from shoal.graph.errors import InputError
from shoal.jobs.fingerprint import fingerprint, is_user_code

_importing = threading.Lock()


@dataclass(frozen=True)
class FileFunction:
    """A function that travels as its file's source, since boards share no file system."""

    path: str
    source: bytes
    name: str

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    @cached_property
    def _module_name(self) -> str:
        return f"shoal_hook_{hashlib.sha256(self.source).hexdigest()}"

    @property
    def function(self) -> Any:
        """The file runs once in each process, however many of its functions are used."""
        key = self._module_name
        with _importing:
            if key not in sys.modules:
                import_source(key, self.path, self.source)
        return getattr(sys.modules[key], self.name, None)


@dataclass(frozen=True)
class Hook:
    function: Callable[..., Any]
    description: str  # changes when its source does
    takes_context: bool
    file: Path | None = None

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self.function(*arguments)
        except (Exception, SystemExit) as error:
            raise InputError(_located(error)) from error

    def fingerprint(self) -> str:
        """Changes when its code does, or a value that the code uses."""
        if isinstance(self.function, FileFunction):
            return fingerprint((self.function.source, self.function.function))
        return fingerprint(self.function)

    @classmethod
    def load(cls, given: str | Callable[..., Any], flag: str) -> "Hook":
        if callable(given):
            name = getattr(given, "__qualname__", type(given).__qualname__)
            return cls(given, _describe(name, _source(given)), _takes_context(given))
        file, _, name = given.rpartition(":")
        if not file or not name.isidentifier():
            raise InputError(f"{flag} takes FILE.py:FUNCTION, not {given!r}")
        path = Path(file)
        try:
            shipped = FileFunction(str(path.absolute()), path.read_bytes(), name)
        except OSError as error:
            raise InputError(f"cannot load {file}: {error.strerror}") from error
        try:
            function = shipped.function
        except (Exception, SystemExit) as error:
            raise InputError(f"cannot load {file}: {_located(error)}") from error
        if not callable(function):
            raise InputError(f"{file} has no function {name}")
        description = _describe(f"{path.name}:{name}", shipped.source)
        return cls(shipped, description, _takes_context(function), path)


def _located(error: BaseException) -> str:
    """The error, with the last line of the user's code that led to it."""
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals is not globals()
    ]
    own = [(frame, line) for frame, line in frames if is_user_code(frame.f_globals)]
    if not frames:
        return describe(error)
    frame, line = own[-1] if own else frames[0]  # the hook may be part of an installed package
    return f"{describe(error)} ({Path(frame.f_code.co_filename).name}, line {line})"


def _describe(name: str, source: bytes) -> str:
    return f"{name} (sha256 {hashlib.sha256(source).hexdigest()[:12]})"


def _source(function: Callable[..., Any]) -> bytes:
    try:
        return inspect.getsource(function).encode()
    except (OSError, TypeError):  # built in, or typed at a prompt
        return b""


def _takes_context(function: Callable[..., Any]) -> bool:
    """A second parameter with a default, such as `threshold=0.5`, is the function's own."""
    try:
        _, second, *_ = inspect.signature(function).parameters.values()
    except ValueError:  # it has one parameter, or is built in
        return False
    is_positional = second.kind <= second.POSITIONAL_OR_KEYWORD
    return is_positional and (second.default is second.empty or second.name == "context")
