"""A hook's file and the files beside it that it imports. They travel as source.

Each job imports them afresh in each process, as a package with a name of its own. So two jobs on
one board can each have a `helper.py`.
"""

import ast
import builtins
import secrets
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from shoal.backends.host.user_code import import_source

_imported = weakref.WeakValueDictionary[str, "HookFiles"]()  # by package


class SourceFile(NamedTuple):
    path: str
    source: bytes
    is_package: bool = False


class HookFiles:
    """`files` are by module name, and the first is the hook's own. Its modules end with it."""

    def __init__(self, package: str, files: Mapping[str, SourceFile]) -> None:
        self.files, self._package = files, package
        weakref.finalize(self, _forget, package).atexit = False
        self.module = _Importer(package, files).module(next(iter(files)))

    @classmethod
    def read(cls, path: Path) -> "HookFiles":
        name = "__hook__" if _is_installed(path.stem) or "." in path.stem else path.stem
        files = {name: SourceFile(str(path.absolute()), path.read_bytes())}
        _gather(path.absolute().parent, name, files)
        return _import(f"shoal_hook_{secrets.token_hex(8)}", files)

    def __reduce__(self) -> tuple[Any, ...]:
        return _import, (self._package, self.files)


def _import(package: str, files: Mapping[str, SourceFile]) -> HookFiles:
    """Once in a process. No lock is held meanwhile, since a file may hang as it is imported."""
    return _imported.get(package) or _imported.setdefault(package, HookFiles(package, files))


def _forget(package: str) -> None:
    for name in [name for name in list(sys.modules) if name.partition(".")[0] == package]:
        sys.modules.pop(name, None)


def _gather(folder: Path, name: str, files: dict[str, SourceFile]) -> None:
    """Adds the files in the folder that this one imports, and those that they import."""
    for imported in _imports(name, files[name]):
        parts = imported.split(".")
        if _is_installed(parts[0]):
            continue
        for end in range(1, len(parts) + 1):
            module = ".".join(parts[:end])
            if module not in files and (file := _find(folder.joinpath(*parts[:end]))):
                files[module] = file
                _gather(folder, module, files)


def _imports(name: str, file: SourceFile) -> Iterator[str]:
    """Those inside functions too. A bad import is reported when it runs."""
    package = name if file.is_package else name.rpartition(".")[0]
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    base = resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in node.names)


def _find(stem: Path) -> SourceFile | None:
    for path, is_package in ((stem / "__init__.py", True), (stem.with_suffix(".py"), False)):
        if path.is_file():
            return SourceFile(str(path), path.read_bytes(), is_package)
    return SourceFile(str(stem), b"", True) if any(stem.glob("**/*.py")) else None


def _is_installed(name: str) -> bool:
    """An installed module wins over a file of its name."""
    if name == "shoal" or name in sys.stdlib_module_names:
        return True
    spec = PathFinder.find_spec(name, [entry for entry in sys.path if entry.endswith("-packages")])
    return spec is not None


class _Importer:
    def __init__(self, package: str, files: Mapping[str, SourceFile]) -> None:
        self._files, self._package = files, package
        self._builtins = {**vars(builtins), "__import__": self._import}
        self._modules: dict[str, ModuleType] = {}
        self._lock = threading.RLock()
        sys.modules[package] = ModuleType(package)  # pickle imports it, to find a class

    def module(self, name: str) -> ModuleType:
        with self._lock:
            if name not in self._modules:
                self._run(name)
            return self._modules[name]

    def _run(self, name: str) -> None:
        parent, _, child = name.rpartition(".")
        above = self.module(parent) if parent else None
        if name in self._modules:  # its package has imported it
            return
        path, source, is_package = self._files[name]
        module = self._modules[name] = ModuleType(f"{self._package}.{name}")
        own = {"__builtins__": self._builtins, "__package__": name if is_package else parent}
        vars(module).update(own)
        try:
            import_source(module, path, source)
        except BaseException:
            del self._modules[name]
            raise
        if above:
            setattr(above, child, module)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        """The `import` statement of these files."""
        full = resolve_name("." * level + name, globals["__package__"]) if level else name
        if full not in self._files:
            return builtins.__import__(full, globals, locals, fromlist)
        module = self.module(full)
        for member in fromlist or ():
            if f"{full}.{member}" in self._files:
                self.module(f"{full}.{member}")
        return module if fromlist else self.module(full.partition(".")[0])
