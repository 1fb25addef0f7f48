"""The user's code that runs beside a backend: decoding before it, post-processing after it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shoal.backends.host.failures import Failure, FailureKind, describe
from shoal.backends.host.slices import PreparedSlices
from shoal.graph.errors import InputError
from shoal.graph.ir import Array, Tensor


class Prepared(NamedTuple):
    """What `preprocess` returns if `postprocess` must know something of the original item."""

    inputs: Any
    context: Any = None


@dataclass(frozen=True)
class FanOut:
    """A `preprocess` that makes many calls of one item. It needs a `postprocess`.

    `split` yields a label for each, with its inputs or the `InputError` that stands for them.
    """

    split: Callable[[Any], Iterator[tuple[Any, Any]]]
    inputs: Sequence[Tensor]

    def __call__(self, item: Any) -> Iterator[tuple[Any, Any]]:
        return self.split(item)

    def blank(self) -> Prepared:
        return Prepared([np.zeros([dim or 1 for dim in t.shape], t.dtype) for t in self.inputs])


class Part(NamedTuple):
    label: Any  # None for the failure that ended the item
    made: Prepared | Failure


class Parts(NamedTuple):
    parts: Iterator[Part]
    blank: Callable[[], Prepared]


@dataclass(frozen=True)
class Hooks:
    """An exception in either hook fails that item alone."""

    check: Callable[[Any], Sequence[Array]]  # from any form of item to the model's inputs
    preprocess: Callable[[Any], Any] | None = None
    postprocess: Callable[[dict[str, Array], Any], Any] | None = None

    @property
    def fans_out(self) -> bool:
        return isinstance(self.preprocess, FanOut)

    def before(self, item: Any) -> Any:
        """`Prepared` inputs or a `Failure`; for a `FanOut`, `Parts`."""
        if isinstance(self.preprocess, FanOut):
            return Parts(self._parts(self.preprocess, item), self.preprocess.blank)
        try:
            made = self.preprocess(item) if self.preprocess else item
        except (Exception, SystemExit) as error:
            return Failure(FailureKind.HOOK, describe(error))
        return made if type(made) is PreparedSlices else self._checked(made)

    def _parts(self, split: FanOut, item: Any) -> Iterator[Part]:
        try:
            for label, made in split(item):
                if isinstance(made, InputError):
                    made = Failure(FailureKind.INPUT, describe(made))
                else:
                    made = self._checked(made)
                yield Part(label, made)
        except (Exception, SystemExit) as error:
            yield Part(None, Failure(FailureKind.HOOK, describe(error)))

    def _checked(self, made: Any) -> Prepared | Failure:
        inputs, context = made if isinstance(made, Prepared) else (made, None)
        try:
            # A hook may fill the same array for every item.
            return Prepared([array.copy() for array in self.check(inputs)], context)
        except InputError as error:
            return Failure(FailureKind.INPUT, describe(error))

    def after(self, outputs: dict[str, Array] | Failure, context: Any) -> Any:
        if self.postprocess is None or isinstance(outputs, Failure):
            return outputs
        try:
            return self.postprocess(outputs, context)
        except (Exception, SystemExit) as error:
            return Failure(FailureKind.HOOK, describe(error))
