"""Libraries that only some jobs need."""

import importlib
from types import ModuleType

from shoal.graph.errors import InputError, ShoalError


def import_extra(
    module: str, extra: str, user: str, kind: type[ShoalError] = InputError
) -> ModuleType:
    """`user` is what needs the module, and `kind` is raised without it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise kind(f"{user} needs an extra: pip install 'shoal[{extra}]'") from error
