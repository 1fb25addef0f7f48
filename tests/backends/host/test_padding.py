"""Padded graphs against the interpreter at the exact shape."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.graph import ops
from shoal.graph.builder import Builder
from shoal.graph.interpreter import Interpreter
from shoal.graph.shapes.lengths import Unpaddable, capacity, pattern_of
from shoal.graph.shapes.padding import Padding
from shoal.graph.validation import validate

from support.sequences import PADDABLE, POSITIONS, UNPADDABLE, Net, item, network


def padded_run(graph, arrays):
    pattern, lengths = pattern_of(graph, arrays)
    padding = Padding(graph, pattern)
    if (padded := padding.pad(arrays, lengths)) is None:
        return None
    fixed = padding.at(lengths)
    validate(fixed)
    assert [array.shape for array in padded] == [tensor.dims for tensor in fixed.inputs]
    return padding.crop(Interpreter(fixed)(*padded), lengths)


def assert_padding_is_unseen(graph, arrays):
    (result,), (expected,) = padded_run(graph, arrays), Interpreter(graph)(*arrays)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(result, expected, atol=1e-4 * abs(expected).max(), strict=True)


def test_capacities_are_few_and_close():
    capacities = sorted(set(map(capacity, range(2, 4097))))
    assert len(capacities) == 8 + 6 * 8
    assert all(
        length <= capacity(length) == capacity(capacity(length)) for length in range(2, 4097)
    )
    assert all(8 <= b - a <= max(8, a / 8) for a, b in pairwise(capacities))


@pytest.mark.parametrize("name", PADDABLE)
@pytest.mark.parametrize("shape", [(1, 2), (3, 4), (1, 16), (17, 29), (19, 19)])
def test_each_step(name, shape):
    assert_padding_is_unseen(network(PADDABLE[name]), item(*shape))


@settings(max_examples=100)
@given(
    st.lists(st.sampled_from(list(PADDABLE)), min_size=2, max_size=4),
    st.sampled_from([1, 2, 18, 21]),
    st.integers(2, POSITIONS),
)
def test_steps_in_any_order(names, batch, length):
    assert_padding_is_unseen(network(*map(PADDABLE.get, names)), item(batch, length))


@pytest.mark.parametrize("name", UNPADDABLE)
def test_a_step_that_padding_would_change_is_refused(name):
    with pytest.raises(Unpaddable):
        padded_run(network(UNPADDABLE[name]), item(1, 11))


def test_a_convolution_may_have_a_padded_batch():
    builder = Net()
    x = builder.input("image", (None, 6, 3), np.float32)
    y = builder.apply(ops.Conv(), x, builder.weights(2, 3, 3), builder.weights(2))
    image = builder.random.normal(size=(19, 6, 3)).astype(np.float32)
    assert_padding_is_unseen(builder.finish({"y": y}), [*item(1, 1), image])


def test_a_length_past_the_position_table_is_not_padded():
    assert padded_run(network(PADDABLE["positions"]), item(1, POSITIONS + 1)) is None


def test_sizes_that_turn_another_way_at_some_length_are_not_padded():
    builder = Net()
    columns = builder.apply(ops.Maximum(), builder.size(builder.x, 1), *builder.lists([20]))
    total = builder.apply(ops.Sum((0, 1, 2)), builder.x)
    graph = builder.finish({"y": builder.apply(ops.BroadcastTo(), total, columns)})
    assert_padding_is_unseen(graph, item(1, 19))
    assert padded_run(graph, item(1, 21)) is None


def test_two_inputs_keep_their_own_lengths():
    builder = Builder()
    a, b = (builder.input(name, (1, None, 4), np.float32) for name in "ab")
    scores = builder.apply(ops.MatMul(), a, builder.apply(ops.Transpose((0, 2, 1)), b))
    graph = builder.finish({"y": builder.apply(ops.Softmax(2), scores)})
    for lengths in (3, 5), (5, 3), (5, 5), (1, 9), (9, 1):
        assert_padding_is_unseen(graph, [item(1, length)[0] for length in lengths])


def test_a_row_of_the_lowest_scores_still_shares_only_among_real_places():
    builder = Builder()
    x = builder.input("x", (1, None), np.float32)
    graph = builder.finish({"y": builder.apply(ops.Softmax(1), x)})
    (shares,) = padded_run(graph, [np.full((1, 5), np.finfo(np.float32).min)])
    np.testing.assert_allclose(shares, np.full((1, 5), 0.2), rtol=1e-6)
