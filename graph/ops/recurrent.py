"""Recurrent layers. The products with their inputs are left to a `Dense` before them."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from shoal.graph.ir import Array, KnownSymbols, Node, Op, Spec, Symbols, Tensor
from shoal.graph.ops.activation import Sigmoid, Tanh
from shoal.graph.ops.numeric import Unary, real_values
from shoal.graph.ops.rules import products
from shoal.graph.ops.shapes import broadcast, common_dim, product

__all__ = ["Gru", "Lstm", "Rnn"]


class Recurrent(Op):
    """Takes `x [T, B, gates * H]`, `weights [gates * H, H]`, `extra`, `lengths [B]` and states.

    Gives every hidden state `[T, B, H]`, zero past a sequence's length, and the last states
    `[B, H]`. `clip` bounds what goes into each gate's activation.
    """

    gates: ClassVar[int]
    activations: tuple[Unary, ...]
    reverse: bool = False
    clip: float = math.inf

    def step(self, x: Array, weights: Array, extra: Array, *state: Array) -> Sequence[Array]:
        raise NotImplementedError

    def activate(self, which: int, x: Array) -> Array:
        return self.activations[which].real(np.clip(x, -self.clip, self.clip))

    def infer(self, x: Tensor, weights: Tensor, *rest: Tensor) -> list[Spec]:
        (steps, batch, width), (rows, hidden) = x.shape, weights.shape
        common_dim(width, rows, product((self.gates, hidden)))
        for state in rest[2:]:
            broadcast(state.shape, (batch, hidden))
        states = [Spec((batch, hidden), x.dtype)] * len(rest[2:])
        return [Spec((steps, batch, hidden), x.dtype), *states]

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        return known.of(node.inputs[0])[:2]

    def operations(self, node: Node) -> int:
        return self.gates * products(node.outputs[0], node.inputs[1])

    def evaluate(self, node: Node, *arrays: Array) -> list[Array]:
        x, weights, extra, lengths, *state = map(real_values, node.inputs, arrays)
        hidden = np.zeros((*x.shape[:2], weights.shape[1]), x.dtype)
        state = [np.broadcast_to(part, hidden.shape[1:]) for part in state]
        for time in range(len(x))[:: -1 if self.reverse else 1]:
            running = (time < lengths).reshape(-1, 1)
            stepped = self.step(x[time], weights, extra, *state)
            state = [np.where(running, new, old) for new, old in zip(stepped, state, strict=True)]
            hidden[time] = np.where(running, state[0], 0)
        return [hidden, *state]


class Rnn(Recurrent):
    """`extra` is not read."""

    gates = 1
    activations: tuple[Unary, ...] = (Tanh(),)

    def step(self, x: Array, weights: Array, extra: Array, *state: Array) -> Sequence[Array]:
        return [self.activate(0, x + state[0] @ weights.T)]


class Gru(Recurrent):
    """Gates: update, reset, candidate. `extra [H]` is the bias of the candidate's own product."""

    gates = 3
    activations: tuple[Unary, ...] = (Sigmoid(), Tanh())
    reset_after: bool = False

    def step(self, x: Array, weights: Array, extra: Array, *state: Array) -> Sequence[Array]:
        (hidden,), cut = state, 2 * weights.shape[1]
        update, reset = np.split(self.activate(0, x[:, :cut] + hidden @ weights[:cut].T), 2, 1)
        if self.reset_after:
            recalled = reset * (hidden @ weights[cut:].T + extra)
        else:
            recalled = (reset * hidden) @ weights[cut:].T + extra
        return [(1 - update) * self.activate(1, x[:, cut:] + recalled) + update * hidden]


class Lstm(Recurrent):
    """Gates: input, output, forget, cell. `extra [3, H]` are the first three's peepholes.

    The states are the hidden one and the cell. If `coupled`, forget is one less the input gate.
    """

    gates = 4
    activations: tuple[Unary, ...] = (Sigmoid(), Tanh(), Tanh())
    coupled: bool = False
    cell_clip: float = math.inf

    def step(self, x: Array, weights: Array, extra: Array, *state: Array) -> Sequence[Array]:
        hidden, cell = state
        admit, emit, keep, candidate = np.split(x + hidden @ weights.T, 4, 1)
        admit = self.activate(0, admit + extra[0] * cell)
        keep = 1 - admit if self.coupled else self.activate(0, keep + extra[2] * cell)
        cell = keep * cell + admit * self.activate(1, candidate)
        cell = np.clip(cell, -self.cell_clip, self.cell_clip)
        return [self.activate(0, emit + extra[1] * cell) * self.activations[2].real(cell), cell]
