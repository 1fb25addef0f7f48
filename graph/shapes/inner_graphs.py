"""Gives inner graphs the shapes that their node's inputs have."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from shoal.graph.errors import ModelError
from shoal.graph.ir import Graph, Known, Node, Op, Spec, Tensor
from shoal.graph.ops.control import Fail, If, Loop, While, either, passes_on
from shoal.graph.ops.layout import Identity

Rebuild = Callable[[Node, Sequence[Tensor]], Node]  # `inference.rebuilt`, which calls this module


def fitted(op: Op, inputs: Sequence[Tensor], rebuild: Rebuild) -> Op:
    """It takes the same inputs. Its graphs leave those unread that are constants."""
    if isinstance(op, If):
        return _branches(op, inputs[0], inputs[1:], rebuild)
    try:
        if isinstance(op, Loop):
            going, state, fixed = inputs[1], inputs[2 : 2 + op.states], inputs[2 + op.states :]
            body, _ = _settled(op.body, op.body.inputs[:2], state, fixed, rebuild)
            starts = going.value is not None and bool(going.value.item())
            return Loop(body, op.states, is_counted=starts and _stays_true(body))
        if isinstance(op, While):
            body, current = _settled(op.body, (), inputs, (), rebuild)
            return While(_on(op.condition, current, rebuild), body)
    except ModelError:
        pass  # no fault unless it goes round, and then the run reports it
    return op


def _on(graph: Graph, arguments: Sequence[Tensor], rebuild: Rebuild) -> Graph:
    inputs, tensors, nodes = [], dict[str, Tensor](), []
    for old, new in zip(graph.inputs, arguments, strict=True):
        tensor = replace(new, name=old.name, quantization=old.quantization)
        inputs.append(tensor if new.value is None else _variable(tensor))
        tensors[old.name] = tensor if new.value is None else _renamed(tensor)
    for node in graph.nodes:
        bound = rebuild(node, [tensors.get(tensor.name, tensor) for tensor in node.inputs])
        is_folded = any(tensor.value is not None for tensor in bound.outputs)
        tensors |= {t.name: _renamed(t) if is_folded else t for t in bound.outputs}
        nodes += [] if is_folded else [bound]
    outputs = []
    for old in graph.outputs:
        if (output := tensors.get(old.name, old)).value is not None:
            source, output = output, replace(_variable(output), name=f"{old.name}#result")
            nodes.append(Node(output.name, Identity(), (source,), (output,)))
        outputs.append(output)
    return Graph(tuple(inputs), tuple(outputs), tuple(nodes))


def _variable(constant: Tensor) -> Tensor:
    return Tensor(constant.name, constant.shape, constant.dtype, constant.quantization)


def _renamed(constant: Tensor) -> Tensor:
    return replace(constant, name=f"{constant.name}#value")


def _branches(op: If, condition: Tensor, arguments: Sequence[Tensor], rebuild: Rebuild) -> If:
    """A branch that cannot run is no fault until it is taken, and has the other's shapes."""

    def attempt(graph: Graph) -> Graph | str:
        if condition.value is not None and graph is not op.branch(condition.value):
            return "the condition rules this branch out"
        if failures := [node.op.reason for node in graph.nodes if isinstance(node.op, Fail)]:
            return failures[0]
        try:
            return _on(graph, arguments, rebuild)
        except ModelError as error:
            return str(error)

    sides = [attempt(graph) for graph in (op.then_branch, op.else_branch)]
    if not (like := next((side for side in sides if isinstance(side, Graph)), None)):
        return op
    return If(*(side if isinstance(side, Graph) else _failing(side, like) for side in sides))


def _failing(reason: str, like: Graph) -> Graph:
    results = tuple(
        Tensor(f"{t.name}#failed", t.shape, t.dtype, t.quantization) for t in like.outputs
    )
    failure = Fail(reason, tuple(Spec(tensor.shape, tensor.dtype) for tensor in results))
    return Graph(like.inputs, results, (Node("branch", failure, (), results),))


def _settled(
    body: Graph,
    counters: Sequence[Tensor],
    state: Sequence[Tensor],
    fixed: Sequence[Tensor],
    rebuild: Rebuild,
) -> tuple[Graph, list[Tensor]]:
    """The body on the tightest shapes that it keeps, and the state in those."""
    first = 1 if counters else 0  # a `Loop` gives its condition before its state
    triples = zip(state, body.inputs[len(counters) :], body.outputs[first:], strict=False)
    current = [t if passes_on(body, old, new) else _variable(t) for t, old, new in triples]
    while True:
        graph = _on(body, (*counters, *current, *fixed), rebuild)
        shapes = [either(*pair).shape for pair in zip(current, graph.outputs[first:], strict=False)]
        looser = [
            t
            if shape.count(None) == t.shape.count(None)
            else replace(t, shape=shape, known=Known.NOTHING)
            for t, shape in zip(current, shapes, strict=True)
        ]
        if looser == current:
            return graph, current
        current = looser


def _stays_true(body: Graph) -> bool:
    """Whether a `Loop`'s body gives the condition that it got, or the constant true."""
    node = body.producers.get(body.outputs[0].name)
    value = node.inputs[0].value if node and isinstance(node.op, Identity) else None
    return passes_on(body, body.inputs[1], body.outputs[0]) if value is None else bool(value.item())
