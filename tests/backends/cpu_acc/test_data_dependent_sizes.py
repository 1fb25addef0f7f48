"""Layers that follow a size which the data decides, against ONNX Runtime."""

import numpy as np
import pytest

import shoal
from shoal.backends.cpu_acc import CpuAcc

from support.onnx_models import assert_near, floats, parse, session

# Each row is repeated as often as its duration says, as in a text-to-speech model.
DURATIONS = """ends = CumSum (counts, zero)  total = ReduceSum <keepdims = 0> (counts)
    frames = Range (zero, total, one)  column = Unsqueeze (frames, ones)
    after = GreaterOrEqual (column, ends)  passed = Cast <to = 7> (after)
    rows = ReduceSum <keepdims = 0> (passed, ones)  picked = Gather (x, rows)"""
CHOSEN = """kept = Greater (counts, one)  places = NonZero (kept)  rows = Transpose (places)
    picked = GatherND (x, rows)"""
LAYER = """product = MatMul (picked, w)  sizes = Shape (product)
    halves = ConstantOfShape <value = float[1] {0.5}> (sizes)  y = Add (product, halves)"""
COUNTS = [2, 3, 4], [1, 5, 2, 2], [9, 9, 9, 9, 1, 3], [0, 0], [2], [0, 1, 0]


def run_all(body, monkeypatch):
    """The operators on CpuRef, and how many compiles there had been after each item."""
    graphs, compile_it = [], CpuAcc.compile
    monkeypatch.setattr(CpuAcc, "compile", lambda *a: graphs.append(a[1]) or compile_it(*a))
    items = [{"x": floats(len(counts), 8), "counts": np.array(counts)} for counts in COUNTS]
    model = parse(body, items[0], dynamic=(0,), zero=0, one=1, ones=[1], w=floats(8, 5))
    oracle, compiles = session(model), []
    with shoal.compile(model.SerializeToString(), ["CpuAcc", "CpuRef"], threads=1) as net:
        for inputs in items:
            assert_near([net.run(inputs)["y"]], oracle.run(None, inputs), 1e-4)
            compiles.append(len(graphs))
        return {fallback.operator for fallback in net.fallbacks}, compiles


@pytest.mark.parametrize(("start", "left"), [(DURATIONS, set()), (CHOSEN, {"NonZero"})])
def test_layers_after_such_a_size_are_compiled_once(start, left, monkeypatch):
    interpreted, compiles = run_all(f"{start}  {LAYER}", monkeypatch)
    assert interpreted == left
    assert compiles[0] == compiles[2] > 1


def test_an_end_without_layers_is_not_worth_compiling(monkeypatch):
    interpreted, _ = run_all(f"{CHOSEN}  y = Tanh (picked)", monkeypatch)
    assert {"NonZero", "GatherNd", "Tanh"} <= interpreted
