"""Turns the file's graphs and functions into one graph, a node at a time."""

import inspect
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper

from shoal.graph import limits, ops
from shoal.graph.errors import MISFITS, ModelError, UnsupportedUse
from shoal.graph.importers.onnx import converters, deferral  # noqa: F401  (fills CONVERTERS)
from shoal.graph.importers.onnx.functions import LocalFunctions, with_arguments
from shoal.graph.importers.onnx.operation import CONVERTERS, Call, Converter, Operation
from shoal.graph.importers.onnx.ordering import reads, running_order
from shoal.graph.importers.onnx.schemas import check_types, find_schema, function_body, type_sources
from shoal.graph.importers.onnx.screening import screen, screen_call
from shoal.graph.importers.onnx.tensors import NeedsSizes, array_of, declared_spec, input_tensor
from shoal.graph.interpreter import Interpreter
from shoal.graph.ir import Array, Graph, Spec, Tensor
from shoal.graph.ops.custom import unknown_operators

_INVALID = (*MISFITS, onnx.shape_inference.InferenceError, onnx.checker.ValidationError)

Value = Any  # a tensor, a sequence of them, or None for an input that is left out


def convert(model: ModelProto, weights: Mapping[str, Array]) -> Graph:
    """`weights` are initializers that were taken out of the main graph."""
    graph, opsets = model.graph, _opsets(model.opset_import)
    file, stored = _File(model), _stored(graph) | dict(weights)
    made = (name for node in graph.node for name in node.output)
    o = Operation([*stored, *(value.name for value in (*graph.input, *graph.output)), *made])
    inputs = {v.name: o.add_input(input_tensor(v)) for v in graph.input if v.name not in stored}
    frame = _Frame(file, opsets, ChainMap(), depth=-1).inner(graph)
    frame.values.update(weights)
    frame.values.update({name: o.widened(tensor) for name, tensor in inputs.items()})
    frame.run(o, graph.node)
    outputs = {}
    for value in graph.output:
        result = inputs.get(value.name) or frame.read(o, value.name)
        if not isinstance(result, Tensor):
            raise ModelError(f"output {value.name!r} is not a tensor")
        is_half = value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
        is_half |= o.file_type(result) == np.float16
        outputs[value.name] = o.cast(result, np.float16) if is_half else result
    return o.finish(outputs)


def evaluate(data: bytes, arrays: Sequence[Array]) -> list[Array]:
    """Runs the model of a `Deferred` node. Its inputs are constants here, so most of it folds."""
    model, o = ModelProto.FromString(data), Operation()
    given = zip(model.graph.input, arrays, strict=True)
    values = ChainMap({value.name: o.widened(o.constant(array)) for value, array in given})
    frame = _Frame(_File(model), _opsets(model.opset_import), values, depth=1, is_deferred=True)
    frame.run(o, model.graph.node)
    graph = o.finish({o.fresh_name("result"): frame.read(o, v.name) for v in model.graph.output})
    if unknown := unknown_operators(graph):
        raise ModelError(unknown[0].refusal)
    return Interpreter(graph)()


class _File:
    """What all frames share."""

    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.functions = LocalFunctions(model)
        self.results = {value.name for value in model.graph.output}
        self.converted = count(1)  # bodies of loops are converted more than once
        self.guessed: set[str] = set()  # tensors downstream of an unknown operator

    @cached_property
    def inferred(self) -> dict[str, Spec | None]:
        """ONNX's own idea of the main graph's shapes. It is slow, so only `Custom` asks."""
        try:
            onnx.checker.check_model(self.model)  # inference is native code that trusts its input
            return _declared(onnx.shape_inference.infer_shapes(self.model).graph)
        except _INVALID:
            return {}


@dataclass
class _Frame:
    """One graph or function body, and the values that its nodes can see."""

    file: _File
    opsets: Mapping[str, int]
    values: ChainMap[str, Value]
    depth: int
    declared: Mapping[str, Spec | None] = field(default_factory=dict)
    prefix: str = ""
    origins: tuple[int, ...] = ()
    is_deferred: bool = False  # it holds the node that `evaluate` runs

    def inner(self, graph: GraphProto, **changes: Any) -> "_Frame":
        values = self.values.new_child(_stored(graph))
        return replace(
            self,
            values=values,
            depth=self.depth + 1,
            declared=_declared(graph),
            is_deferred=False,
            **changes,
        )

    def run(self, o: Operation, nodes: Sequence[NodeProto]) -> None:
        limits.NESTING.check(self.depth)
        for index in running_order(nodes):
            limits.NODES.check(next(self.file.converted))
            node = nodes[index]
            name = f"{self.prefix}{node.name or f'{node.op_type}_{index}'}"
            origins = self.origins if self.depth else (index,)
            with o.scope(name, origins):
                self._define(o, node, self._convert(o, node, name, origins))

    def read(self, o: Operation, name: str) -> Value:
        if not name:
            return None
        scope = next((values for values in self.values.maps if name in values), None)
        if scope is None:
            raise ModelError(f"tensor {name!r} is read, but nothing makes it")
        if isinstance(scope[name], onnx.TensorProto | onnx.SparseTensorProto | np.ndarray):
            try:
                constant = o.widened(o.constant(array_of(scope[name])))
            except UnsupportedUse as reason:
                raise ModelError(f"tensor {name!r}: {reason}") from reason
            scope[name] = constant if self.depth else o.rename(constant, name)
        return scope[name]

    def _define(self, o: Operation, node: NodeProto, made: Sequence[Value]) -> None:
        values = {name: value for name, value in zip(node.output, made, strict=False) if name}
        if twice := values.keys() & self.values.maps[0].keys():
            raise ModelError(f"tensor {twice.pop()!r} is made twice")
        tensors = {name: o.widened(x) for name, x in values.items() if isinstance(x, Tensor)}
        if not self.depth:  # `finish` names the model's outputs, which may yet be cast
            names = [x.name if name in self.file.results else name for name, x in tensors.items()]
            tensors = dict(zip(tensors, o.rename_all(list(tensors.values()), names), strict=True))
        self.values.update(values | tensors)

    def _convert(
        self, o: Operation, node: NodeProto, name: str, origins: tuple[int, ...]
    ) -> Sequence[Value]:
        inputs = [self.read(o, source) for source in node.input]
        is_guess = bool(self.file.guessed) and any(
            x.name in self.file.guessed for x in inputs if isinstance(x, Tensor)
        )
        place = {"prefix": f"{name}/", "origins": origins}
        try:
            if o.is_nested:  # if need be, the branch or the loop is deferred as a whole
                made = self._known(o, node, inputs, place)
            else:
                made = self._known_or_deferred(o, node, inputs, place)
        except UnsupportedUse as reason:
            return self._custom(o, node, inputs, str(reason))
        except (ModelError, AttributeError, *_INVALID) as error:
            if is_guess:
                return self._custom(o, node, inputs, "the shapes of its inputs are not known")
            if isinstance(error, ModelError):
                raise
            raise ModelError(f"node {name!r} ({node.op_type}) is invalid: {error}") from error
        if is_guess:
            self._mark_guessed(node, made)
        return made

    def _known_or_deferred(
        self, o: Operation, node: NodeProto, inputs: list[Value], place: dict[str, Any]
    ) -> Sequence[Value]:
        sources = {name: self.read(o, name) for name in reads(node) if name}
        o.notes.rank_may_vary = is_ranked = False
        has_unranked = any(map(deferral.is_unranked, sources.values()))
        if has_unranked and not self.file.functions.called_by(node):
            made, is_ranked = self._likely(o, node, inputs, place)
        else:
            made = self._known(o, node, inputs, place)
            if not o.notes.rank_may_vary:
                return made
        o.notes.rank_may_vary = False
        likely = {name: y for name, y in zip(node.output, made, strict=False) if name}
        if not all(isinstance(x, Tensor) for x in (*sources.values(), *likely.values())):
            raise UnsupportedUse("a sequence cannot hold tensors whose rank may vary")
        if self.is_deferred:
            raise UnsupportedUse("a rank inside it depends on the data")
        if node.op_type in ("BitCast", "CastLike"):  # they tell float16 from float32
            sources = {name: o.cast(x, o.file_type(x)) for name, x in sources.items()}
        model = deferral.model_of(node, sources, self.opsets, self.file.model.functions)
        results = deferral.deferred(o, model, sources.values(), list(likely.values()), is_ranked)
        return list(map(dict(zip(likely, results, strict=True)).get, node.output))

    def _likely(
        self, o: Operation, node: NodeProto, inputs: list[Value], place: dict[str, Any]
    ) -> tuple[Sequence[Value], bool]:
        """Likely results of unranked inputs, and whether their ranks are sure. It adds no node."""
        domain, opset = self._version(node)
        screen(node, domain, opset)
        is_ranked = deferral.fixes_rank(node, opset, inputs)
        for trial in deferral.trial_inputs(inputs, keep_shapes=not is_ranked):
            with suppress(NeedsSizes, ModelError, *_INVALID):  # a true fault fails each item
                return self._known(o.nested(), node, trial, place), is_ranked
        schema = find_schema(domain, node.op_type, opset)
        return [deferral.likely_result(schema, at, inputs) for at in range(len(node.output))], False

    def _version(self, node: NodeProto) -> tuple[str, int]:
        """ONNX Runtime lets a model leave out the import of any domain but the standard one."""
        domain = _domain(node.domain)
        return domain, self.opsets.get(domain, 1 if domain else 0)

    def _known(
        self, o: Operation, node: NodeProto, inputs: list[Value], place: dict[str, Any]
    ) -> Sequence[Value]:
        if function := self.file.functions.called_by(node):
            screen_call(node, function)
            return self._expand(o, function, node, inputs, place)
        domain, opset = self._version(node)
        screen(node, domain, opset)
        if schema := find_schema(domain, node.op_type, opset):
            check_types(schema, inputs)
        converter = CONVERTERS.get((domain, node.op_type))
        if not converter:
            return self._expand(o, function_body(schema, opset, node, inputs), node, inputs, place)
        declared = tuple(map(self.declared.get, node.output))
        with o.calling(Call(node.op_type, opset, tuple(map(bool, node.output)), declared)):
            attributes = {a.name.lower(): self._attribute(a, place) for a in node.attribute}
            made = _call(converter, o, inputs, attributes)
        _note_halves(o, schema, inputs, made)
        return made

    def _expand(
        self,
        o: Operation,
        function: FunctionProto,
        node: NodeProto,
        inputs: list[Value],
        place: dict[str, Any],
    ) -> list[Value]:
        given = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        opsets = {**self.opsets, **_opsets(function.opset_import)}
        frame = _Frame(self.file, opsets, ChainMap(given), self.depth + 1, **place)
        arguments = {a.name: a for a in (*function.attribute_proto, *node.attribute)}
        frame.run(o, [with_arguments(inner, arguments) for inner in function.node])
        if any(node.output[len(function.output) :]):
            raise UnsupportedUse(f"only {len(function.output)} of its outputs are supported")
        pairs = zip(function.output, node.output, strict=False)
        return [frame.read(o, inner) if outer else None for inner, outer in pairs]

    def _body(
        self, graph: GraphProto, place: dict[str, Any], o: Operation, *inputs: Value
    ) -> list[Value]:
        """Adds an inner graph's nodes to `o`. Converters get this, with the first two bound."""
        frame = self.inner(graph, **place)
        frame.values.update(zip((value.name for value in graph.input), inputs, strict=True))
        frame.run(o, graph.node)
        return [frame.read(o, value.name) for value in graph.output]

    def _attribute(self, attribute: AttributeProto, place: dict[str, Any]) -> Any:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.GRAPH:
                return partial(self._body, value, place)
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return array_of(value)
            case AttributeProto.STRING:
                return value.decode()
            case AttributeProto.STRINGS:
                return tuple(text.decode() for text in value)
        return tuple(value) if isinstance(value, list) else value

    def _custom(
        self, o: Operation, node: NodeProto, inputs: list[Value], reason: str
    ) -> list[Tensor]:
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        like = tensors[0] if tensors else o.constant(0, np.float32)
        inferred = {} if self.depth else self.file.inferred
        specs = tuple(
            self.declared.get(name) or inferred.get(name) or Spec((None,) * like.rank, like.dtype)
            for name in node.output
        )
        kind = f"{node.domain}.{node.op_type}" if _domain(node.domain) else f"{node.op_type}"
        op = ops.Custom(kind, specs, node.SerializeToString(), reason, "onnx")
        made = o.apply_many(op, *tensors)
        self._mark_guessed(node, made)
        return made

    def _mark_guessed(self, node: NodeProto, made: Iterable[Value]) -> None:
        self.file.guessed.update(node.output, (x.name for x in made if isinstance(x, Tensor)))


def _call(
    converter: Converter, o: Operation, inputs: list[Value], attributes: dict[str, Any]
) -> list[Value]:
    known = _parameters(converter)
    if known and (unknown := attributes.keys() - known):
        raise UnsupportedUse(f"attribute {min(unknown)} is not supported")
    while inputs and inputs[-1] is None:
        inputs = inputs[:-1]
    result = converter(o, *inputs, **attributes)
    made = result if isinstance(result, list) else [result]
    if any(wanted and value is None for wanted, value in zip(o.call.wanted, made, strict=False)):
        raise UnsupportedUse("one of its optional outputs is not supported")
    if any(o.call.wanted[len(made) :]):
        raise UnsupportedUse(f"only {len(made)} of its outputs are supported")
    return made


@cache
def _parameters(converter: Converter) -> set[str]:
    """Empty if it takes any attribute."""
    signature = inspect.getfullargspec(converter)
    return set() if signature.varkw else {*signature.args, *signature.kwonlyargs}


def _note_halves(
    o: Operation, schema: onnx.defs.OpSchema | None, inputs: list[Value], made: list[Value]
) -> None:
    """Results that the file has in float16, as it has the inputs that they take their type from."""
    halves = o.notes.halves
    given = {at for at, x in enumerate(inputs) if isinstance(x, Tensor) and x.name in halves}
    for at, y in enumerate(made if given else ()):
        is_alike = not schema or given.intersection(type_sources(schema, at, len(inputs)))
        if is_alike and isinstance(y, Tensor) and y.dtype == np.float32:
            halves.add(y.name)


def _stored(graph: GraphProto) -> dict[str, Value]:
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {tensor.name: tensor for tensor in graph.initializer} | sparse


def _declared(graph: GraphProto) -> dict[str, Spec | None]:
    return {value.name: declared_spec(value.type) for value in (*graph.value_info, *graph.output)}


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
