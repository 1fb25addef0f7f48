"""Files as people save them: control flow, functions, names, external data, unknown operators."""

import numpy as np
import onnx
import pytest

import shoal
from shoal import ModelError, PlacementError
from shoal.graph.interpreter import Interpreter
from shoal.graph.serialization import dumps, loads

from support.onnx_models import assert_near, check, floats, graph_of, kinds, parse

X = {"x": floats(2, 3)}


@pytest.mark.parametrize("trips", [1, 3, 50])
def test_a_loop_with_growing_state_a_branch_and_outer_tensors(trips):
    body = """e = Exp (x)
        y, z = Loop (trips, yes, x) <body = b (int64 i, bool go, all) => (more, next, step) {
            more = Less (i, most)
            step = If (more) <then_branch = t () => (a) { a = Neg (e) },
                              else_branch = f () => (b) { b = Identity (x) }>
            next = Concat <axis = 0> (all, step)
        }>"""
    inputs = X | {"trips": np.array(trips)}
    graph = check(body, inputs, "y z", yes=True, most=4)
    assert_near(
        Interpreter(loads(dumps(graph)))(*inputs.values()), Interpreter(graph)(*inputs.values())
    )


def test_scan_over_other_axes_and_backwards():
    body = """y, z = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [-1], body = b (float[2] sum, float[2] item) => (next, shown) {
            next = Add (sum, item)
            shown = Neg (next)
        }> (start, x)"""
    check(body, X, "y z", dynamic=(1,), start=floats(2))


def test_a_branch_on_a_fixed_size_disappears():
    body = """s = Shape <start = 1> (x)
        is_single = Equal (s, one)
        y = If (is_single) <then_branch = t () => (a) { a = Unsqueeze (x, one) },
                            else_branch = f () => (b) { b = Neg (x) }>"""
    assert kinds(check(body, X, dynamic=(0,), one=[1])) == {"Neg": 1}
    graph = check(body, {"x": floats(2, 1)}, dynamic=(1,), one=[1])
    assert_near(Interpreter(graph)(X["x"]), [-X["x"]])


def test_a_branch_on_two_measures_of_one_axis_disappears():
    """DeBERTa has one, and the branch that it never takes has another rank."""
    body = """m = MatMul (x, w)
        rows = Shape <end = 1> (x)
        others = Shape <end = 1> (m)
        is_same = Equal (rows, others)
        differ = Not (is_same)
        y = If (differ) <then_branch = t () => (a) { a = Unsqueeze (x, one) },
                         else_branch = f () => (b) { b = Neg (x) }>"""
    assert kinds(check(body, X, dynamic=(0,), one=[1], w=floats(3, 2))) == {"Neg": 1}


def test_indices_that_outgrow_their_data_never_reach_a_kernel():
    inputs = X | {"at": np.zeros((3, 3), np.int64)}
    with pytest.raises(ModelError, match="larger than the data"):
        graph_of(parse("y = GatherElements <axis = 1> (x, at)", inputs))


def test_two_dynamic_axes_may_differ():
    body = "a = Shape <end = 1> (x) \n b = Shape <start = 1> (x) \n y = Equal (a, b)"
    check(body, X, dynamic=(0, 1))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_early_resizing_by_computed_and_shrinking_scales(mode):
    body = f"""s = Shape (x)
        old = Cast <to = 1> (s)
        scales = Div (new, old)
        y = Resize <mode = "{mode}"> (x, scales)
        z = Resize <mode = "{mode}"> (x, smaller)"""
    lists = {"new": [1.0, 2, 10, 12], "smaller": [1.0, 1, 0.75, 0.6]}
    check(body, {"x": floats(1, 2, 4, 8)}, "y z", opset=10, dynamic=(2, 3), **lists)


def test_local_functions_take_attributes_and_defaults():
    function = """<domain: "local", opset_import: ["": 21]>
        Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"""
    graph = check("t = local.Leak <slope = 0.2> (x) y = local.Leak (t)", X, functions=function)
    assert [node.origins for node in graph.nodes] == [(0,), (1,)]


def test_a_function_may_give_one_tensor_twice():
    function = """<domain: "local", opset_import: ["": 21]>
        Pair (a) => (b, c) { b = Neg (a) c = Identity (b) }"""
    check("p, q = local.Pair (x) y = Add (p, q)", X, functions=function)


def test_sequences_of_known_length():
    body = """s = SplitToSequence <axis = 1, keepdims = 0> (x)
        a = SequenceAt (s, last)
        t = SequenceErase (s)
        u = SequenceInsert (t, a, first)
        y = ConcatFromSequence <axis = 0, new_axis = 1> (u)"""
    check(body, X, dynamic=(0,), first=0, last=-1)


def test_outputs_may_repeat_inputs_constants_and_each_other():
    graph = check("y = Neg (x) z = Identity (y) k = Neg (c)", X, "y z k x c", c=floats(2))
    assert [tensor.name for tensor in graph.outputs] == ["y", "z", "k", "x", "c"]


def test_an_initializer_listed_as_an_input_is_a_constant():
    model = parse("y = Add (x, c)", X | {"c": floats(3)}, c=floats(3))
    assert [tensor.name for tensor in graph_of(model).inputs] == ["x"]


def test_nodes_get_unique_and_stable_names_in_any_order():
    model = parse("y = Neg (b) b = Exp (a) a = Sin (x)", X)
    model.graph.node[0].name = model.graph.node[1].name = "same"
    assert [node.name for node in graph_of(model).nodes] == ["Sin_2", "same", "same#2"]


def test_noise_is_normal_and_the_same_for_every_item():
    body = "y = RandomNormalLike <mean = 3.0, scale = 2.0> (x) z = RandomNormalLike (x)"
    x = floats(100, 100)
    run = Interpreter(graph_of(parse(body, {"x": x}, "y z", dynamic=(0,))))
    y, z = run(x)
    np.testing.assert_allclose([y.mean(), y.std(), np.mean((y - 3) * z)], [3, 2, 0], atol=0.1)
    np.testing.assert_array_equal(run(x)[0], y)


def test_one_message_lists_every_unsupported_operator():
    body = """a = local.Strange (x)
        b = Resize <coordinate_transformation_mode = "tf_crop_and_resize"> (a, , s)
        c = Relu <surprise = 1> (b)
        y = If (flag) <then_branch = t () => (d) { d = local.Hidden (c) },
                       else_branch = f () => (e) { e = Neg (c) }>"""
    model = shoal.load(parse(body, X | {"flag": np.array(True)}, s=[1.0, 2.0]).SerializeToString())
    with pytest.raises(PlacementError) as refusal:
        shoal.compile(model, ["CpuRef"])
    for cause in "local.Strange", "tf_crop_and_resize", "surprise", "local.Hidden":
        assert cause in str(refusal.value)


@pytest.fixture
def external(tmp_path):
    """A model in a folder of its own, with its weights in `weights.bin`."""
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    model = parse("y = Add (x, c)", X, c=floats(3))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def point(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    path.write_bytes(model.SerializeToString())


def test_external_data_is_found_from_any_folder_and_travels_with_the_model(external, monkeypatch):
    monkeypatch.chdir(external.parent.parent)
    model = shoal.load("folder/model.onnx")
    for each in model, shoal.load(model.data):
        assert_near(Interpreter(each.graph)(X["x"]), [X["x"] + floats(3)])
    with pytest.raises(ModelError, match="by its path"):
        shoal.load(external.read_bytes())


def test_a_download_cache_of_links_loads(external, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in external.parent.iterdir():
        (snapshot / file.name).symlink_to(file)
    assert kinds(shoal.load(snapshot / "model.onnx").graph) == {"Add": 1}


@pytest.mark.parametrize("location", ["../outside.bin", "link.bin", "{outside}"])
def test_external_data_cannot_leave_the_folder(external, tmp_path, location):
    outside = (external.parent / "weights.bin").rename(tmp_path / "outside.bin")
    (external.parent / "link.bin").symlink_to(outside)
    point(external, location=location.format(outside=outside))
    with pytest.raises(ModelError, match="outside the model's folder"):
        shoal.load(external)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "gone"}, "missing"),
        ({"length": 2**40}, "too short"),
        ({"offset": -1}, "too short"),
    ],
)
def test_faulty_external_data_is_named(external, entries, cause):
    point(external, **entries)
    with pytest.raises(ModelError, match=cause):
        shoal.load(external)
