"""Branches, loops, calls and resource variables.

Variables exist only while a model is read: each read is joined to the last value assigned. Those
that last between calls become inputs and outputs: see `variables`.
"""

from dataclasses import replace

import numpy as np

from shoal.graph import ops
from shoal.graph.errors import ModelError, UnsupportedUse
from shoal.graph.importers.tflite.operation import Operation, converts
from shoal.graph.ir import Tensor
from shoal.graph.ops.control import either


@converts("IF")
def if_(op: Operation, condition: Tensor, *inputs: Tensor) -> list[Tensor]:
    options = op.options("IfOptions")
    indices = options.then_subgraph_index, options.else_subgraph_index
    if condition.value is not None:
        return op.context.inline(indices[not condition.value.item()], inputs)
    branches = (op.context.subgraph(index, inputs) for index in indices)
    return _call(op, ops.If(*branches), condition, *inputs)


@converts("WHILE")
def while_(op: Operation, *start: Tensor) -> list[Tensor]:
    """A size that the body changes is dynamic throughout the loop."""
    options, state = op.options("WhileOptions"), list(start)
    while True:
        body = op.context.subgraph(options.body_subgraph_index, state)
        shapes = [either(*pair).shape for pair in zip(state, body.outputs, strict=True)]
        if shapes == [tensor.shape for tensor in state]:
            break
        state = [replace(tensor, shape=shape) for tensor, shape in zip(state, shapes, strict=True)]
    condition = op.context.subgraph(options.cond_subgraph_index, state)
    return _call(op, ops.While(condition, body), *start)


def _call(op: Operation, control: ops.Op, *inputs: Tensor) -> list[Tensor]:
    quantizations = [stored.quantization for stored in op.stored.outputs]
    return op.builder.apply_many(control, *inputs, quantizations=quantizations)


@converts("STABLEHLO_COMPOSITE")
def composite(op: Operation, *inputs: Tensor) -> list[Tensor]:
    """A named pattern, such as attention, that comes with its own decomposition."""
    options = op.options("StableHLOCompositeOptions")
    return op.context.inline(options.decomposition_subgraph_index, inputs)


@converts("CALL_ONCE")
def call_once(op: Operation) -> list[Tensor]:
    return op.context.inline(op.options("CallOnceOptions").init_subgraph_index, [])


@converts("VAR_HANDLE")
def var_handle(op: Operation) -> Tensor:
    options = op.options("VarHandleOptions")
    name = bytes(options.container) + b"/" + bytes(options.shared_name)
    return op.builder.constant(np.frombuffer(name, np.uint8))


@converts("ASSIGN_VARIABLE")
def assign_variable(op: Operation, handle: Tensor, value: Tensor) -> list[Tensor]:
    op.context.variables[handle.constant.tobytes()] = value
    return []


@converts("READ_VARIABLE")
def read_variable(op: Operation, handle: Tensor) -> Tensor:
    if handle.value is None:
        raise UnsupportedUse("its variable is chosen at run time")
    if (name := handle.value.tobytes()) not in op.context.variables:
        raise ModelError("its variable was never assigned")
    if (value := op.context.variables[name]) is None:
        raise UnsupportedUse("an unsupported operator may have changed its variable")
    return value
