import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shoal.graph.interpreter import Interpreter
from shoal.scheduler.plan import Lane, Stage
from shoal.scheduler.planning.partition import Partitioner, subgraph
from shoal.scheduler.planning.stage_io import stage_io

from support.cluster import chain, fork
from support.random_graphs import random_graph


@st.composite
def owned_graphs(draw):
    owners = draw(st.lists(st.lists(st.sampled_from("ABC"), min_size=1, unique=True), min_size=1))
    return random_graph(np.random.default_rng(draw(st.integers(0, 999))), len(owners)), owners


@given(owned_graphs())
def test_parts_cover_each_node_once_and_need_only_earlier_parts(case):
    graph, owners = case
    parts = Partitioner(graph).parts(owners)
    assert sorted(node for part in parts for node in part.nodes) == list(range(len(owners)))
    assert all(part.owner in owners[node] for part in parts for node in part.nodes)
    available = {"x"}
    for part in parts:
        piece = subgraph(graph, part.nodes)
        assert {tensor.name for tensor in piece.inputs} <= available
        available |= {tensor.name for tensor in piece.outputs}


@given(owned_graphs(), st.booleans())
def test_wired_stages_compute_what_the_whole_graph_does(case, first_decodes):
    graph, owners = case
    parts = Partitioner(graph).parts(owners)
    lane = Lane(tuple(Stage(*part) for part in parts), "A", 1.0)
    x = np.arange(4, dtype=np.float32)[None]
    results, waited_for = [], set()
    for at, io in enumerate(
        stage_io(graph, lane, ["x"] * first_decodes, [t.name for t in graph.outputs])
    ):
        values = {"x": x} if io.inputs or (first_decodes and at == 0) else {}
        for source in io.sources:
            values |= results[source]
        piece = subgraph(graph, parts[at].nodes)
        outputs = Interpreter(piece)(*(values[tensor.name] for tensor in piece.inputs))
        values |= dict(zip((tensor.name for tensor in piece.outputs), outputs, strict=True))
        results.append({name: values[name] for name in io.exports})
        waited_for.update(io.sources)
    assert waited_for == set(range(len(parts) - 1))
    np.testing.assert_equal(list(results[-1].values()), list(Interpreter(graph)(x)))


def test_neighbours_with_one_owner_share_a_part():
    parts = Partitioner(chain(5).graph).parts(["A", "A", "B", "B", "A"])
    assert parts == [("A", (0, 1)), ("B", (2, 3)), ("A", (4,))]


def test_a_branch_waits_rather_than_cut_its_owner_in_two():
    assert Partitioner(fork().graph).parts(["A", "B", "A"]) == [("B", (1,)), ("A", (0, 2))]


def test_branches_do_not_wait_for_each_other():
    lane = Lane((Stage("A", (0,)), Stage("B", (1,)), Stage("C", (2,))), "A", 1.0)
    graph = fork().graph
    ios = stage_io(graph, lane, (), [tensor.name for tensor in graph.outputs])
    assert [(io.inputs, io.sources) for io in ios] == [
        (("x",), ()),
        (("x",), ()),
        ((), (0, 1)),
    ]
