"""The mechanism that applies rewrite rules. The rules themselves are in `rewrites`."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, cast

from shoal.graph.composer import Composer
from shoal.graph.ir import Graph, Node, Op, Tensor
from shoal.graph.ops.layout import Transpose
from shoal.graph.quantization import Quantization
from shoal.graph.shapes.inference import is_folded, rebuilt
from shoal.graph.shapes.symbols import SymbolTable
from shoal.graph.weights import evict

Replacement = Tensor | Sequence[Tensor] | None

# Real graphs converge in under ten. A graph is right after any pass, so stopping costs only speed.
MOST_PASSES = 32


class Match(Node):
    """To the type checker, a node whose operator is of a kind that was asked for."""

    op: Any


@dataclass(frozen=True)
class Rule:
    """`function(rewriter, node, node.op)` returns what replaces the node's outputs, or None.

    It must not undo another rule's work.
    """

    kinds: tuple[type[Op], ...]
    function: Callable[["Rewriter", Node, Any], Replacement]


def rule(*kinds: type[Op]) -> Callable[[Callable[["Rewriter", Node, Any], Replacement]], Rule]:
    """Makes a function a rule for nodes of these kinds."""
    return partial(Rule, kinds)


class Rewriter(Composer):
    """Rebuilds a graph once, offering each node to the rules after its producers are rebuilt.

    Rebuilding infers shapes again, folds constants and drops dead nodes.
    """

    def __init__(self, graph: Graph, rules: Sequence[Rule]) -> None:
        super().__init__(graph.tensors)
        self._graph = graph
        self._rules_for: Callable[..., list[Rule]] = cache(
            lambda kind: [each for each in rules if issubclass(kind, each.kinds)]
        )
        # The reads of each tensor by live nodes, those that are still to be visited included.
        self._uses = Counter({name: len(nodes) for name, nodes in graph.consumers.items()})
        self._uses.update(tensor.name for tensor in graph.outputs)
        self._firsts: dict[Hashable, Node] = {}
        self.changed = False

    @cached_property
    def symbols(self) -> SymbolTable:
        return SymbolTable(self._graph.nodes)

    def made_by(self, tensor: Tensor, *kinds: type[Op]) -> Match | None:
        """The tensor's producer, if its operator is of one of these kinds."""
        node = self.producer(tensor)
        return cast(Match, node) if node and isinstance(node.op, kinds) else None

    def solely_from(self, tensor: Tensor, *kinds: type[Op]) -> Match | None:
        """`made_by`, for a tensor with one reader: fusing the two leaves no work done twice."""
        return self.made_by(tensor, *kinds) if self._uses[tensor.name] == 1 else None

    def reads(self, tensor: Tensor) -> int:
        return self._uses[tensor.name]

    def leads_to(self, output: Tensor, kind: type[Op]) -> bool:
        """Whether an operator of this kind depends on an output of the node being visited."""
        waiting, seen = [output], set[Node]()
        while waiting:
            for reader in set(self._graph.consumers.get(waiting.pop().name, ())) - seen:
                if isinstance(reader.op, kind):
                    return True
                seen.add(reader)
                waiting += reader.outputs
        return False

    def is_copy(self, node: Node) -> bool:
        """Whether it only repeats, as an output, a tensor that has to keep its own name."""
        (x,), results = node.inputs, {tensor.name for tensor in self._graph.outputs}
        return node.output.name in results and (x.name in results or not self.producer(x))

    def first_like(self, node: Node, key: Hashable) -> Node:
        """The earliest node that was shown under this key, and is still in use."""
        first = self._firsts.get(key)
        if not first or not all(
            self.producer(t) is first and self._uses[t.name] for t in first.outputs
        ):
            first = self._firsts[key] = node
        return first

    def revise(
        self, node: Node, op: Op, *inputs: Tensor, quantization: Quantization | None = None
    ) -> Tensor:
        """Adds a node that absorbs an earlier one, and takes over its name."""
        with self.scope(node.name, self._origins):
            return self.apply(op, *inputs, quantization=quantization)

    def redo(self, node: Node, op: Op, *inputs: Tensor) -> list[Tensor]:
        """Adds a node in another form. Its outputs keep their quantisation."""
        wanted = [tensor.quantization for tensor in node.outputs]
        return list(map(self.relabel, self.apply_many(op, *inputs, quantizations=wanted), wanted))

    def rebuild(self, inputs: Sequence[Tensor]) -> Graph:
        """The new graph, on these inputs. Those that are constants are inputs no longer."""
        tensors = {old.name: new for old, new in zip(self._graph.inputs, inputs, strict=True)}
        for tensor in inputs:
            if tensor.value is None:
                self.add_input(tensor)
        for node in self._graph.nodes:
            operands = tuple(tensors.get(tensor.name, tensor) for tensor in node.inputs)
            outputs = self._visit(node if operands == node.inputs else rebuilt(node, operands))
            tensors.update(zip((tensor.name for tensor in node.outputs), outputs, strict=True))
        return self.finish({t.name: tensors.get(t.name, t) for t in self._graph.outputs})

    def _visit(self, node: Node) -> list[Tensor]:
        if is_folded(node):
            self._release(node.inputs)
            return list(node.outputs)
        start = len(self._nodes)
        if rules := self._rules_for(type(node.op)):
            with self.scope(node.name, node.origins):
                for candidate in rules:
                    result = candidate.function(self, node, node.op)
                    if result is not None:
                        results = [result] if isinstance(result, Tensor) else result
                        return self._replace(node, results, start)
        return self._add(node)

    def _replace(self, node: Node, results: Sequence[Tensor], start: int) -> list[Tensor]:
        """Puts `results` in the node's place. The nodes from `start` on were added to make them."""
        self.changed = True
        pairs = zip(results, node.outputs, strict=True)
        results = [self.relabel(new, old.quantization) for new, old in pairs]
        readers = [self._uses.pop(tensor.name, 0) for tensor in node.outputs]
        results = self.rename_all(results, [tensor.name for tensor in node.outputs])
        for tensor, count in zip(results, readers, strict=True):
            self._uses[tensor.name] += count
        for added in reversed(self._nodes[start:]):
            if self._is_live(added):
                self._uses.update(tensor.name for tensor in added.inputs)
        # A transpose that passes through a node is not part of it.
        absorbed = [
            dead for dead in self._release(node.inputs) if not isinstance(dead.op, Transpose)
        ]
        origins = tuple(sorted({origin for n in (node, *absorbed) for origin in n.origins}))
        self._nodes[start:] = (replace(added, origins=origins) for added in self._nodes[start:])
        return results

    def _is_live(self, node: Node) -> bool:
        return any(self._uses[tensor.name] for tensor in node.outputs)

    def _release(self, tensors: Iterable[Tensor]) -> list[Node]:
        """Takes one read from each tensor, and returns the nodes that are now dead."""
        waiting, dead = list(tensors), []
        while waiting:
            tensor = waiting.pop()
            self._uses[tensor.name] -= 1
            evict(tensor.value)  # a rule may have read it
            producer = self.producer(tensor)
            if producer and not self._is_live(producer):
                dead.append(producer)
                waiting += producer.inputs
        return dead


def rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """Applies the rules until none fires."""
    for _ in range(MOST_PASSES):
        rewriter = Rewriter(graph, rules)
        graph = rewriter.rebuild(graph.inputs)
        if not rewriter.changed:
            break
    return graph
