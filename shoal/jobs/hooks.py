"""The user's own functions, for --preprocess and --postprocess."""

import hashlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from shoal.backends.host.failures import describe
from shoal.graph.errors import InputError
from shoal.jobs.fingerprint import fingerprint, is_user_code
from shoal.jobs.hook_files import HookFiles


@dataclass(frozen=True)
class FileFunction:
    """A function that travels as its files' source, since boards share no file system."""

    files: HookFiles
    name: str

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    @property
    def function(self) -> Any:
        return getattr(self.files.module, self.name, None)

    @property
    def sources(self) -> list[bytes]:
        return [file.source for file in self.files.files.values()]


@dataclass(frozen=True)
class Hook:
    function: Callable[..., Any]
    description: str  # changes when its source does
    takes_context: bool
    files: tuple[str, ...] = ()

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self.function(*arguments)
        except (Exception, SystemExit) as error:
            raise InputError(_located(error)) from error

    @cached_property
    def yields(self) -> bool:
        function = self.function
        function = function.function if isinstance(function, FileFunction) else function
        forms = function, inspect.unwrap(function), type(function).__call__
        return any(map(inspect.isgeneratorfunction, forms))

    def each(self, item: Any) -> Iterator[Any]:
        """What a function that yields gives."""
        try:
            yield from self.function(item)
        except (Exception, SystemExit) as error:
            raise InputError(_located(error)) from error

    def fingerprint(self) -> str:
        """Changes when its code does, or a value that the code uses."""
        if isinstance(self.function, FileFunction):
            return fingerprint((self.function.sources, self.function.function))
        return fingerprint(self.function)

    @classmethod
    def load(
        cls, given: str | Callable[..., Any], flag: str, loaded: dict[Path, HookFiles]
    ) -> "Hook":
        """`loaded` has the job's files so far, each of which runs once."""
        if callable(given):
            name = getattr(given, "__qualname__", type(given).__qualname__)
            return cls(given, _describe(name, _source(given)), _takes_context(given))
        file, _, name = given.rpartition(":")
        if not file or not name.isidentifier():
            raise InputError(f"{flag} takes FILE.py:FUNCTION, not {given!r}")
        path = Path(file)
        try:
            if (key := path.resolve()) not in loaded:
                loaded[key] = HookFiles.read(path)
        except (Exception, SystemExit) as error:
            is_unreadable = isinstance(error, OSError) and error.filename == str(path)
            cause = getattr(error, "strerror", "") if is_unreadable else _located(error)
            raise InputError(f"cannot load {file}: {cause}") from error
        shipped = FileFunction(loaded[key], name)
        if not callable(shipped.function):
            raise InputError(f"{file} has no function {name}")
        description = _describe(f"{path.name}:{name}", shipped.sources[0])
        paths = tuple(file.path for file in shipped.files.files.values())
        return cls(shipped, description, _takes_context(shipped.function), paths)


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
