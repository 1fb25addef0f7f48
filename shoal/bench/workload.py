"""The items that a measurement repeats: real ones, or seeded random ones."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np

from shoal.api.chunks import size_of
from shoal.api.opening import NetworkOptions
from shoal.backends.host.device import fits
from shoal.backends.host.failures import Failure
from shoal.backends.host.hooks import Hooks
from shoal.bench.options import InputOptions, Shapes
from shoal.destinations import FileName, network_files
from shoal.graph.errors import InputError
from shoal.graph.ir import Array, Graph, Tensor
from shoal.graph.limits import TENSOR_BYTES
from shoal.graph.model import Model
from shoal.graph.shapes.binding import bind
from shoal.graph.work import ASSUMED_SIZE
from shoal.jobs.families.recognition import describe, reads_text
from shoal.jobs.options import JobOptions
from shoal.jobs.preprocess.preprocessor import Preprocessor
from shoal.jobs.preprocessor_choice import choose_preprocessor
from shoal.jobs.sources.inputs import Inputs, find_inputs
from shoal.jobs.sources.kinds import Reads
from shoal.jobs.task_choice import TaskChooser

MOST_RANDOM, MOST_REAL = 16, 256  # items
MOST_BYTES = 64 << 20


@dataclass(frozen=True)
class Workload:
    model: Model
    items: list[Sequence[Array]]
    # The same items as a job would send them, if they are photos, and what decodes one.
    encoded: Sequence[Any] = ()
    decode: Preprocessor | None = None
    inputs: Inputs | None = None  # if they are real

    def files(self, where: NetworkOptions) -> Iterator[FileName]:
        """The files that a measurement with these options reads."""
        yield from network_files(self.model, where.plugin_dirs)
        artifacts = (where.artifacts or {}).values()
        yield from (path for path in artifacts if isinstance(path, str | os.PathLike))
        yield from self.inputs.files() if self.inputs else ()

    @cached_property
    def graph(self) -> Graph:
        """The model's graph at the first item's shapes."""
        graph = self.model.graph
        return graph if graph.is_static else bind(graph, self.first_inputs)

    @property
    def first_inputs(self) -> list[Array]:
        """All the graph's inputs in the first call."""
        return [*self.items[0], *(variable.initial for variable in self.model.variables)]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {t.name: a.shape for t, a in zip(self.model.inputs, self.items[0], strict=True)}


def make_workload(
    model: Model, input_options: InputOptions, *, may_guess: bool = False
) -> Workload:
    """`may_guess` says that a dynamic size which was not given can have any value."""
    if input_options.inputs:
        workload = _real(model, input_options)
    else:
        shapes = _shapes(model.inputs, input_options.shape, may_guess)
        random = np.random.default_rng(input_options.seed)
        items: list[Sequence[Array]] = []
        while len(items) < MOST_RANDOM and size_of(items) < MOST_BYTES:
            items.append([_random(t, shapes[t.name], random) for t in model.inputs])
        workload = Workload(model, items)
    _ = workload.graph  # refuses shapes that the layers cannot take
    return workload


def _real(model: Model, input_options: InputOptions) -> Workload:
    given = (
        [input_options.inputs]
        if isinstance(input_options.inputs, str | os.PathLike)
        else input_options.inputs
    )
    names = [os.fspath(name) for name in given]
    options, remarks = JobOptions(mean=input_options.mean, std=input_options.std), list[str]()
    reads = Reads(any_file=reads_text(model, options))
    inputs = find_inputs(names, reads, own=(), notify=remarks.append)
    described = describe(model, options, remarks.append, arrays=inputs.has_only_arrays)
    classifier = TaskChooser(model, described, options, remarks.append).scores is not None
    preprocessor = choose_preprocessor(
        model, described, inputs, options, classifier=classifier, notify=remarks.append
    )
    hooks = Hooks(preprocessor.check, preprocessor)
    encoded, items, room = [], list[Sequence[Array]](), MOST_BYTES
    for item in islice(inputs, MOST_REAL):
        try:
            encoded.append(item.read())
        except InputError as error:
            raise InputError(f"the input {item.id}: {error}") from error
        if isinstance(made := hooks.before(encoded[-1]), Failure):
            raise InputError(f"the input {item.id}: {made.message}")
        items.append([np.array(array) for array in made.inputs])
        if (room := room - size_of(items[-1]) - size_of(encoded[-1])) <= 0:
            break
    if inputs.has_files:
        return Workload(model, items, encoded, preprocessor, inputs)
    return Workload(model, items, inputs=inputs)


def _shapes(
    tensors: Sequence[Tensor], given: Shapes | None, may_guess: bool
) -> dict[str, tuple[int, ...]]:
    names = [tensor.name for tensor in tensors]
    if given is not None and not isinstance(given, Mapping):
        given = dict.fromkeys([t.name for t in tensors if not t.is_static] or names, given)
    given = given or {}
    if unknown := [name for name in given if name not in names]:
        raise InputError(f"the model has no input {unknown[0]!r}; it has {', '.join(names)}")
    shapes = {}
    for tensor in tensors:
        usual = [
            (ASSUMED_SIZE if axis else 1) if size is None else size
            for axis, size in enumerate(tensor.shape)
        ]
        if tensor.name not in given and None in tensor.shape[1:] and not may_guess:
            example = f"--shape {tensor.name}={','.join(map(str, usual))}"
            raise InputError(
                f"input {tensor.name!r} has the dynamic shape {list(tensor.shape)}: "
                f"give its size, as in {example}"
            )
        shapes[tensor.name] = (
            _fitted(given[tensor.name], tensor) if tensor.name in given else (*usual,)
        )
        TENSOR_BYTES.check(math.prod(shapes[tensor.name]) * tensor.dtype.itemsize)
    return shapes


def _fitted(sizes: Sequence[int], tensor: Tensor) -> tuple[int, ...]:
    if all(isinstance(size, Integral) and size >= 1 for size in sizes):
        for shape in (*sizes,), (1, *sizes):
            if fits(shape, tensor):
                return tuple(map(int, shape))
    raise InputError(
        f"the shape {list(sizes)} does not fit input {tensor.name!r}, which is {list(tensor.shape)}"
    )


def _random(tensor: Tensor, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Plain wide integers are indices, counts or masks, for which 0 and 1 are the safe values."""
    dtype = tensor.dtype
    if dtype.kind in "iu" and (tensor.quantization or dtype.itemsize == 1):
        limits = np.iinfo(dtype)
        return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    if dtype.kind in "iub":
        return random.integers(0, 2, shape).astype(dtype)
    return np.asarray(2 * random.random(shape, np.float32) - 1, dtype)
