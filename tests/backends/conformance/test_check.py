"""The suite must pass a right backend, and catch each way of being wrong."""

import numpy as np
import pytest

from shoal import ops
from shoal.backends import CpuRef, Unsupported
from shoal.backends.cpu_acc import CpuAcc
from shoal.testing import cases, check_backend

from support.opencl import gpu_acc


class Tampering(CpuRef):
    def __init__(self, tamper):
        self.tamper = tamper

    def compile(self, graph):
        program = super().compile(graph)
        return lambda *arrays: self.tamper(program(*arrays))


def test_the_reference_passes_every_case():
    report = check_backend(CpuRef())
    assert report
    assert report.passed == [case.name for case in cases()]
    assert len(set(report.passed)) == len(report.passed)


def test_every_operator_has_a_case():
    """CpuRef takes all but `Custom`, which has no meaning of its own."""
    bases = {ops.Op, ops.Numeric, ops.Clamped, ops.Unary, ops.Binary, ops.Predicate, ops.Product}
    bases |= {ops.Pool, ops.Reduction, ops.Total, ops.View, ops.Composite}
    public = {kind for kind in ops.Op.registry.values() if vars(ops).get(kind.__name__) is kind}
    drawn = {type(node.op) for case in cases() for node in case.graph.walk()}
    assert public - bases - drawn == {ops.Custom}


@pytest.mark.parametrize("make", [CpuAcc, gpu_acc])
def test_every_operator_that_a_backend_takes_is_in_a_case_that_it_takes(make):
    backend, taken, checked = make(), set(), set()
    for graph in (case.graph for case in cases()):
        nodes = [node for node in graph.nodes if backend.supports(node)]
        taken |= {node.op.kind for node in nodes}
        if len(nodes) == len(graph.nodes):
            checked |= {node.op.kind for node in nodes}
    assert taken == checked


def test_shapes_that_depend_on_the_data_need_a_backend_with_dynamic_shapes():
    class Static(CpuRef):
        dynamic_shapes = False

    assert "depend on the data" in str(check_backend(Static(), cases("non_zero/*")).declined)


def test_cases_follow_from_their_names():
    (first,), (again,) = cases("conv/3x3/int8"), cases("conv/3x3/int8")
    assert np.array_equal(first.items(2), again.items(2))
    assert np.array_equal(*(case.graph.nodes[0].inputs[1].value for case in (first, again)))


def test_quantised_results_are_not_saturated_away():
    for case in cases("*/*int8*"):
        reference = CpuRef().compile(case.graph)
        values = np.concatenate([reference(*item)[0].ravel() for item in case.items(3)])
        assert len(np.unique(values)) >= 6, case.name


@pytest.mark.parametrize(
    ("name", "tamper", "reason"),
    [
        ("conv/3x3/int8", lambda ys: [ys[0] ^ (ys[0] == ys[0].max())], "differs in"),
        ("conv/3x3/float32", lambda ys: [ys[0] * np.float32(1.001)], "differs in"),
        ("conv/3x3/float32", lambda ys: [ys[0] * np.nan], "it is nan"),
        ("conv/3x3/float32", lambda ys: [ys[0][0]], "is float32 (9, 7, 24), not"),
        ("conv/3x3/int8", lambda ys: [ys[0].astype(int)], "is int64"),
        ("conv/3x3/int8", lambda ys: [], "0 outputs, not 1"),
        ("conv/3x3/int8", lambda ys: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_result_fails(name, tamper, reason):
    report = check_backend(Tampering(tamper), cases(name))
    assert not report
    assert reason in report.failed[name]
    assert name in repr(report)


def test_reusing_the_memory_of_a_result_fails():
    kept = np.empty((1, 10), np.float32)

    def reuse(outputs):
        kept[...] = outputs[0]
        return [kept]

    assert check_backend(Tampering(reuse), cases("dense/row/float32")).failed


def test_declining_is_reported_and_is_no_pass():
    class Idle(CpuRef):
        def supports(self, node):
            return Unsupported("no silicon")

    report = check_backend(Idle(), cases("dense/row/int8"))
    assert report.declined == {"dense/row/int8": "Dense: no silicon"}
    assert not report
