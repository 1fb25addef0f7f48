"""The user's code that runs beside a backend: decoding before it, post-processing after it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shoal.backends.host.failures import Failure, FailureKind, describe
from shoal.graph.errors import InputError
from shoal.graph.ir import Array


class Prepared(NamedTuple):
    """What `preprocess` returns if `postprocess` must know something of the original item."""

    inputs: Any
    context: Any = None


@dataclass(frozen=True)
class Hooks:
    """An exception in either hook fails that item alone."""

    check: Callable[[Any], Sequence[Array]]  # from any form of item to the model's inputs
    preprocess: Callable[[Any], Any] | None = None
    postprocess: Callable[[dict[str, Array], Any], Any] | None = None

    def before(self, item: Any) -> Prepared | Failure:
        try:
            made = self.preprocess(item) if self.preprocess else item
        except (Exception, SystemExit) as error:
            return Failure(FailureKind.HOOK, describe(error))
        inputs, context = made if isinstance(made, Prepared) else (made, None)
        try:
            return Prepared(self.check(inputs), context)
        except InputError as error:
            return Failure(FailureKind.INPUT, describe(error))

    def after(self, outputs: dict[str, Array] | Failure, context: Any) -> Any:
        if self.postprocess is None or isinstance(outputs, Failure):
            return outputs
        try:
            return self.postprocess(outputs, context)
        except (Exception, SystemExit) as error:
            return Failure(FailureKind.HOOK, describe(error))
