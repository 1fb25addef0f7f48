"""Runs a user's Python file from its source, since boards share no file system."""

import linecache
import sys
from importlib.util import decode_source
from types import ModuleType


def import_source(module: ModuleType, file: str, source: bytes) -> ModuleType:
    """`file` is only what tracebacks and `__file__` show."""
    text, name = decode_source(source), module.__name__
    module.__file__ = file
    sys.modules[name] = module  # dataclasses and pickle look classes up there
    linecache.cache[file] = (len(text), None, text.splitlines(True), file)
    try:
        exec(compile(text, file, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module
