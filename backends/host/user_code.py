"""Runs a user's Python file from its source, since boards share no file system."""

import linecache
import sys
from importlib.util import decode_source
from types import ModuleType


def import_source(name: str, file: str, source: bytes) -> ModuleType:
    """`file` is only what tracebacks and `__file__` show."""
    text, module = decode_source(source), ModuleType(name)
    module.__file__ = file
    sys.modules[name] = module  # dataclasses and pickle look classes up there
    linecache.cache[file] = (len(text), None, text.splitlines(True), file)
    try:
        exec(compile(text, file, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module
