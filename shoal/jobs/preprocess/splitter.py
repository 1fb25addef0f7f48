"""Many calls of the model from one item: a piece's windows or frames, or what a hook yields."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from shoal.graph.errors import InputError
from shoal.jobs.preprocess.preprocessor import Preprocessor

Place = dict[str, Any]  # the fields that tell an input's rows apart, such as `start` and `end`


class Encoded(NamedTuple):
    """A piece of a recording or a video, as against an item that travels whole."""

    piece: Any


@dataclass(frozen=True)
class Splitter:
    preprocessor: Preprocessor
    decode: Callable[[Any], Iterator[tuple[Place, Any]]] | None = None

    def __call__(self, item: Any) -> Iterator[tuple[Place, Any]]:
        """Each row's place, with the model's inputs or the error that stands for them."""
        contents: Iterable[tuple[Place, Any]] = [({}, item)]
        if self.decode and isinstance(item, Encoded):
            contents = self.decode(item.piece)
        for place, content in contents:
            try:
                if self.preprocessor.yields:
                    for number, made in enumerate(self.preprocessor.each(content)):
                        yield place | {"part": number}, made
                else:
                    yield place, self.preprocessor(content)
            except InputError as error:
                yield place, error
