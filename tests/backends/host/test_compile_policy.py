"""When a backend that compiles for fixed shapes does so, and what runs on the CPU until then."""

import uuid

import shoal
from shoal.backends import Backend, CpuRef
from shoal.backends.cpu_acc import CpuAcc
from shoal.backends.host import compile_policy
from shoal.backends.host.compile_policy import CompileOnDemand
from shoal.backends.host.device import Device
from shoal.backends.host.specialization import KEPT_SHAPES

from support.cluster import as_model
from support.dynamic_graphs import ON_SEQUENCES, assert_like_reference, item, network


class Counted(list):
    """A program on the interpreter, and the first input's shape in each graph that it compiled."""

    def __init__(self, graph, name=None):
        name = name or uuid.uuid4().hex
        self.program = CompileOnDemand(graph, self.compile, lambda: CpuRef().compile(graph), name)

    def compile(self, graph):
        self.append(graph.inputs[0].dims)
        return CpuRef().compile(graph)


def test_a_shape_runs_on_the_cpu_until_it_has_earned_a_compile(monkeypatch):
    monkeypatch.setattr(compile_policy, "COMPILING_WORK", 1_000_000)
    graph, name = network(ON_SEQUENCES["convolution"]), uuid.uuid4().hex
    counted = Counted(graph, name)
    for length in 0, *range(3, 40):
        assert_like_reference(graph, item(1, length), counted.program(*item(1, length)))
    assert counted == [(1, 3, 4)]
    counted.program.batch([item(1, 20)] * 1000)
    assert counted == [(1, 3, 4), (1, 20, 4)]
    counted.program(*item(16, 6000))
    assert counted[-1] == (16, 6000, 4), "one call can cost more than a compile"

    later = Counted(graph, name)
    for length in 5, 6, 20:
        later.program(*item(1, length))
    assert later == [(1, 5, 4), (1, 20, 4)]


def test_shapes_do_not_displace_each_other(monkeypatch):
    monkeypatch.setattr(compile_policy, "COMPILING_WORK", 0)
    counted = Counted(network(ON_SEQUENCES["softmax"]))
    counted.program.batch([item(1, length) for length in range(1, 2 * KEPT_SHAPES)] * 2)
    assert len(counted) == KEPT_SHAPES


def test_new_shapes_of_a_built_in_backend_share_one_program_of_cpu_acc(monkeypatch):
    class Fixed(CpuRef):
        dynamic_shapes = False

    graphs, compile_it = [], CpuAcc.compile
    monkeypatch.setattr(CpuAcc, "compile", lambda *a: graphs.append(a[1]) or compile_it(*a))
    graph, device = network(ON_SEQUENCES["attention"]), Device(Fixed())
    device.is_built_in = True
    program = device.compile(graph).program
    for length in range(2, 9):
        assert_like_reference(graph, item(1, length), program(*item(1, length)))
    assert [graph.is_symbolic for graph in graphs] == [True]


def test_a_plug_in_sees_exact_shapes():
    seen = []

    class Plain(Backend):
        id = "Plain"

        def supports(self, node):
            return True

        def compile(self, graph):
            seen.append((graph.inputs[0].dims[1], [node.name for node in graph.nodes]))
            return CpuRef().compile(graph)

    graph = network(ON_SEQUENCES["attention"])
    with shoal.compile(as_model(graph), [Plain]) as net:
        for length in 5, 6, 5:
            net.run(item(1, length))
    assert seen == [(length, [node.name for node in graph.nodes]) for length in (5, 6)]
