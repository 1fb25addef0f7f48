"""Runs inside LiteRT's interpreter, which calls it through its C interface.

It claims the operators that Shoal can run, and runs them.
"""

import inspect
import os
import weakref
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import shoal
from shoal.backends import Unavailable
from shoal.delegate import abi
from shoal.delegate.options import read_options
from shoal.delegate.session import LeftOperator, Session
from shoal.extras import import_extra
from shoal.graph.errors import InputError, ModelError
from shoal.graph.ir import Graph
from shoal.graph.model import Model

if TYPE_CHECKING:
    from shoal.api.runtime import Runtime

__all__ = ["Delegate", "LeftOperator"]

NOTHING = Model("nothing", "tflite", b"", Graph((), (), ()))


class Delegate:
    """For `Interpreter(model_path, experimental_delegates=[delegate])`.

    It runs the operators that it claims in this process, or on the actors of `runtime`. Any number
    of interpreters may share it; what it tells of claims is about the one made last.
    """

    def __init__(
        self, options: Mapping[str, Any] | None = None, *, runtime: "Runtime | None" = None
    ) -> None:
        self._litert = import_extra(
            "ai_edge_litert.interpreter", "litert", "the delegate", Unavailable
        )
        abi.check_version()
        self._options = chosen = read_options(options or {})
        self._runtime = runtime
        self._latest: Session | None = None
        if runtime is None:
            self._compile(NOTHING, chosen.threads).close()  # a wrong backend is refused now
        elif chosen.threads or chosen.plugin_dirs or chosen.backend_options:
            raise InputError("give threads, plug-ins and backends' options to the Runtime itself")

    @property
    def version(self) -> str:
        return str(shoal.__version__)

    @property
    def delegated_operators(self) -> list[int]:
        """The indices that it claimed in the model's first subgraph."""
        return self._latest.claims[0].operators if self._latest else []

    @property
    def left_operators(self) -> list[LeftOperator]:
        """What it left to LiteRT, and why, in every subgraph that can be called."""
        return self._latest.left if self._latest else []

    def report(self) -> str:
        claims = self._latest.claims if self._latest else []
        taken, left = sum(len(claim.operators) for claim in claims), self.left_operators
        head = f"Shoal runs {taken} of {taken + len(left)} operators"
        return "\n".join([head, *(f"LiteRT runs {operator}" for operator in left)])

    def identify_operators_to_delegate(self, model_path: str | os.PathLike[str]) -> list[int]:
        """The indices that it would claim. It finds out by compiling them."""
        trial = copy(self)
        trial._options = replace(self._options, fallback=True)
        try:
            self._litert.Interpreter(model_path, experimental_delegates=[trial])
        except ValueError as error:
            raise ModelError(f"LiteRT cannot load {model_path}: {error}") from error
        return trial.delegated_operators

    def _get_native_delegate_pointer(self) -> int:
        """LiteRT's interpreter calls this as it is made."""
        made = self._interpreter_arguments()
        path, threads = made["model_path"], self._options.threads or made["num_threads"]
        self._latest = session = Session(
            Path(path).name if path else "model",
            Path(path).read_bytes() if path else made["model_content"],
            partial(self._compile, threads=threads),
            self._options,
        )
        weakref.finalize(made["self"], session.close).atexit = False
        return session.address

    def _interpreter_arguments(self) -> dict[str, Any]:
        """The C interface gives a delegate neither the model's file nor notice of its end."""
        frame = inspect.currentframe()
        while frame and frame.f_code is not self._litert.Interpreter.__init__.__code__:
            frame = frame.f_back
        if frame is None:
            raise InputError("the delegate goes in ai_edge_litert's Interpreter(...)")
        return dict(frame.f_locals)

    def _compile(self, model: Model, threads: int | None) -> Any:
        options = self._options
        if self._runtime:
            return self._runtime.prepare(model, options.backends, preference="latency")
        return shoal.compile(
            model,
            options.backends,
            threads,
            backend_options=options.backend_options,
            plugin_dirs=options.plugin_dirs,
        )
