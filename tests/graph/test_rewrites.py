"""Each rewrite fires where it should and nowhere else, and keeps ONNX Runtime's results."""

import numpy as np
import pytest

from shoal.graph import ops

from support.onnx_models import check, floats, integers, kinds

IMAGE = {"x": floats(2, 4, 6, 6)}
POOLED = "p = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (a)"  # so channels come last
ROWS = {"x": floats(2, 3, 8)}
CONV = {"w": floats(4, 4, 1, 1)}
NUMBERS = {"half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": 6.0, "zero": 0.0}


def ends_in(wanted, body, inputs, **options):
    graph = check(body.replace(";", "\n"), inputs, **NUMBERS | options)
    assert [node.op.kind for node in graph.nodes] == wanted.split()
    return graph


@pytest.mark.parametrize(
    ("wanted", "body"),
    [
        ("Mul", "c = Add (one, two); y = Mul (x, c)"),  # constants fold
        ("Neg", "dead = Exp (x); y = Neg (x)"),
        ("Exp Add", "a = Exp (x); b = Exp (x); y = Add (a, b)"),
        ("Exp", "a = Identity (x); b = Dropout (a); y = Exp (b)"),
        ("Exp", "a = Mul (one, x); b = Add (a, zero); c = Pow (b, one); y = Exp (c)"),
        ("Sub", "y = Sub (zero, x)"),
        ("Exp", "a = Mul (x, six); b = Div (a, six); y = Exp (b)"),
        ("Exp", "a = Cast <to = 11> (x); b = Cast <to = 1> (a); y = Exp (b)"),
        ("Cast Cast", "a = Cast <to = 6> (x); y = Cast <to = 1> (a)"),
        ("Exp", "a = Pad (x, no_pads); b = Concat <axis = 0> (a); c = Clip (b); y = Exp (c)"),
        ("Exp", "s = Shape (x); a = Expand (x, s); y = Exp (a)"),
        ("Exp", "s = Shape (x); a = Resize (x, , , s); y = Exp (a)"),
        ("Mul", "s = Shape (x); a = Expand (row, s); y = Mul (x, a)"),
        ("Slice", "a = Slice (x, first, far, first); y = Slice (a, second, far, second)"),
        ("Slice", "a = Slice (x, second, far, first); y = Slice (a, second, far, second)"),
        ("Square Rsqrt", "a = Pow (x, two); b = Pow (a, half); y = Div (one, b)"),
        ("Square Mul", "y = Pow (x, three)"),
        ("Clip", "a = Max (x, zero); y = Min (six, a)"),
    ],
)
def test_cleanup(wanted, body):
    lists = {"no_pads": [0] * 6, "first": [0], "second": [1], "far": [2**31 - 1], "row": floats(8)}
    ends_in(wanted, body, ROWS, dynamic=(0,), **lists)


@pytest.mark.parametrize(
    ("wanted", "body"),
    [
        ("Silu", "g = Sigmoid (x); y = Mul (g, x)"),
        ("Neg Sigmoid Mul", "n = Neg (x); g = Sigmoid (n); y = Mul (g, x)"),
        ("HardSwish", "g = HardSigmoid <alpha = 0.16666667> (x); y = Mul (x, g)"),
        ("HardSigmoid Mul", "g = HardSigmoid (x); y = Mul (x, g)"),
        (
            "HardSwish",
            "a = Add (x, three); g = Clip (a, zero, six); m = Mul (x, g); y = Div (m, six)",
        ),
        (
            "HardSwish",
            "a = Add (x, three); g = Clip (a, zero, six); d = Div (g, six); y = Mul (x, d)",
        ),
        ("Add Mul", "a = Add (x, two); g = Clip (a, zero, six); y = Mul (x, g)"),
        (
            "Gelu",
            "d = Div (x, root); e = Erf (d); g = Add (e, one); m = Mul (x, g); y = Mul (m, half)",
        ),
        (
            "Gelu",
            "d = Div (x, root); e = Erf (d); g = Add (e, one); h = Mul (x, half); y = Mul (h, g)",
        ),
        (
            "Gelu Mul",
            "n = Neg (x); d = Div (n, root); e = Erf (d); g = Sub (one, e); y = Mul (x, g)",
        ),
        ("Div Erf Add Mul", "d = Div (x, two); e = Erf (d); g = Add (e, one); y = Mul (x, g)"),
        (
            "Gelu",
            """c = Pow (x, three); k = Mul (c, cubic); s = Add (x, k); u = Mul (s, slope)
               t = Tanh (u); g = Add (t, one); h = Mul (half, g); y = Mul (x, h)""",
        ),
    ],
)
def test_activations(wanted, body):
    ends_in(wanted, body, ROWS, root=2**0.5, cubic=0.044715, slope=0.7978846)


MOMENTS = """m = ReduceMean (x, axes); c = Sub (x, m); p = Pow (c, two); v = ReduceMean (p, axes)
    e = Add (v, epsilon); s = Sqrt (e);"""
SHIFTED = "m = ReduceMax (x, axes); z = Sub (x, m); e = Exp (z); s = ReduceSum (e, axes);"


@pytest.mark.parametrize(
    ("wanted", "axis", "body"),
    [
        ("LayerNorm", -1, MOMENTS + "n = Div (c, s); a = Mul (n, scale); y = Add (a, bias)"),
        (
            "LayerNorm",
            -1,
            MOMENTS
            + """r = Reciprocal (s); k = Mul (r, scale); a = Mul (x, k); b = Mul (m, k)
                d = Sub (bias, b); y = Add (a, d)""",
        ),
        ("Mean Sub Square Mean Add Sqrt Div", 1, MOMENTS + "y = Div (c, s)"),
        (
            "Mean Sub Square Mean Add Rsqrt Mul Mul Add",
            1,
            "y = InstanceNormalization (x, few, few)",
        ),
        ("Softmax", 1, SHIFTED + "y = Div (e, s)"),
        ("LogSoftmax", -1, SHIFTED + "l = Log (s); y = Sub (z, l)"),
    ],
)
def test_normalisations(wanted, axis, body):
    parameters = {"scale": floats(8), "bias": floats(8, seed=1), "few": floats(3)}
    ends_in(wanted, body, ROWS, dynamic=(0,), axes=[axis], epsilon=1e-3, **parameters)


@pytest.mark.parametrize(
    ("wanted", "body"),
    [
        ("Conv", "c = Conv (x, w); n = BatchNormalization (c, v, v, v, positive); y = Relu (n)"),
        ("ConvTranspose", "c = ConvTranspose (x, w); d = Div (c, each); y = Sub (d, each)"),
        ("Conv Mul", "c = Conv (x, w); r = Relu (c); y = Mul (r, each)"),
        ("Conv Mul", "c = Conv (x, w); y = Mul (c, columns)"),
        ("Conv Clip Add", "c = Conv (x, w); r = Relu (c); y = Add (r, c)"),
        ("Conv Add", "c = Conv (x, w); a = Add (x, c); y = Clip (a, zero, six)"),
        ("Conv", "p = Pad (x, pads); y = Conv <pads = [1, 0, 0, 1]> (p, w)"),
        ("Conv Pad Conv", "c = Conv (x, w); p = Pad (c, pads, one); y = Conv (p, w)"),
        ("Conv MaxPool", "c = Conv (x, w); r = Relu (c); p = Pad (r, pads); y = POOL (p)"),
        ("Conv Pad MaxPool", "c = Conv (x, w); p = Pad (c, pads); y = POOL (p)"),
    ],
)
def test_convolutions_absorb_their_neighbours(wanted, body):
    parameters = {"v": floats(4), "positive": floats(4) ** 2, "each": floats(4, 1, 1)}
    body = body.replace("POOL", "MaxPool <kernel_shape = [3, 3]>")
    options = CONV | parameters | {"columns": floats(6), "pads": [0, 0, 1, 2, 0, 0, 1, 0]}
    ends_in(f"Transpose {wanted} Transpose", body, IMAGE, dynamic=(0, 2), **options)


def test_a_product_with_constant_weights_is_dense():
    body = "p = MatMul (x, w); a = Add (b, p); y = Relu (a)"
    graph = ends_in("Dense", body, ROWS, w=floats(8, 5), b=floats(5))
    assert graph.nodes[0].origins == (0, 1, 2)


def test_flattening_reorders_the_weights_not_the_features():
    body = "c = Conv (x, w); f = Flatten (c); y = Gemm (f, dense)"
    ends_in("Transpose Conv Reshape Dense", body, IMAGE, dynamic=(0,), dense=floats(144, 3), **CONV)


@pytest.mark.parametrize(
    "between",
    [
        "b = Concat <axis = 1> (p, q)",
        "s = Slice (a, ones, far, axes); b = Tile (s, repeats)",
        "b = Resize (a, , scales)",
        "s = Shape <end = 2> (a); t = Concat <axis = 0> (s, sizes); b = Resize (a, , , t)",
        'b = Pad <mode = "reflect"> (a, pads)',
        "m = ReduceMean (a, axes); g = Sigmoid (m); b = Mul (a, g)",
        "m = ReduceMax <keepdims = 0> (a, axes); u = Unsqueeze (m, axes); b = Mul (a, u)",
        "b = PRelu (a, each)",
        "b = Softmax <axis = 1> (a)",
        "b = InstanceNormalization (a, v, v)",
        "b = Add (x, a)",
        """s = Shape <start = 2> (a); halves = Concat <axis = 0> (split, s); r = Reshape (a, halves)
           t = Transpose <perm = [0, 2, 1, 3, 4]> (r); whole = Shape (a); b = Reshape (t, whole)""",
    ],
)
@pytest.mark.parametrize("dynamic", [(), (0, 2, 3)])
def test_no_transpose_stays_between_convolutions(between, dynamic):
    body = (
        f"a = Conv (x, w); q, p = Split <axis = 1, num_outputs = 2> (a); {between}; y = Conv (b, w)"
    )
    lists = {
        "ones": [1, 1],
        "far": [99, 99],
        "axes": [2, 3],
        "repeats": [1, 1, 2, 1],
        "sizes": [5, 9],
    }
    lists |= {"scales": [1.0, 1.0, 2.0, 1.5], "pads": [0, 0, 1, 2, 0, 0, 1, 0], "split": [0, 2, 2]}
    options = CONV | lists | {"each": floats(4, 1, 1), "v": floats(4)}
    graph = check(body.replace(";", "\n"), IMAGE, dynamic=dynamic, **options)
    assert kinds(graph)["Transpose"] == 2
    assert all(node.op.axes == (1, 2) for node in graph.nodes if isinstance(node.op, ops.Resize))


def test_patches_become_tokens_without_a_transpose():
    body = "c = Conv (x, w); r = Reshape (c, tokens); y = Transpose <perm = [0, 2, 1]> (r)"
    ends_in("Transpose Conv Reshape", body, IMAGE, dynamic=(0, 2, 3), tokens=[0, 4, -1], **CONV)


def test_a_transpose_of_single_axes_is_a_reshape():
    ends_in("Reshape", "y = Transpose <perm = [1, 0, 2]> (x)", {"x": floats(3, 1, 4)})


def test_shape_arithmetic_becomes_a_constant_shape():
    body = """e = Exp (x); s = Shape <end = 2> (x); t = Concat <axis = 0> (s, heads)
        r = Reshape (e, t); y = Unsqueeze (r, last)"""
    ends_in("Exp Reshape", body, ROWS, dynamic=(0, 1), heads=[2, 4], last=[-1])


def test_a_transpose_is_not_kept_to_be_measured():
    ends_in("ShapeOf Gather", "t = Transpose (x); y = Shape (t)", ROWS, dynamic=(0,))


STORED = {"x": integers(np.uint8, 1, 4, 6, 6)}
QUANTISED = {
    "s": 0.05,
    "z": np.uint8(120),
    "t": 0.11,
    "u": np.uint8(100),
    "ws": [0.01, 0.02, 0.004, 0.01],
    "wq": integers(np.int8, 4, 4, 1, 1),
    "mq": integers(np.int8, 6, 3),
    "b": floats(4),
    "bq": integers(np.int8, 3),
    "ms": 0.003,
    "pads": [0, 0, 1, 2, 0, 0, 1, 0],
    "flat": [1, -1],
}
LAYER = "w = DequantizeLinear <axis = 0> (wq, ws); c = Conv (d, w, b);"


@pytest.mark.parametrize(
    ("wanted", "between"),
    [
        ("Conv", LAYER + "r = Relu (c)"),
        ("Conv", LAYER + "r = Reshape (c, flat)"),
        ("Conv MaxPool", LAYER + "r = MaxPool <kernel_shape = [2, 2]> (c)"),
        ("Conv", "p = Pad (d, pads); w = DequantizeLinear <axis = 0> (wq, ws); r = Conv (p, w)"),
        ("Conv LeakyRelu Quantize", LAYER + "r = LeakyRelu (c)"),
        (
            "Dense",
            """m = DequantizeLinear (mq, ms); o = DequantizeLinear (bq, s)
               p = MatMul (d, m); r = Add (p, o)""",
        ),
        ("Add", "e = DequantizeLinear (x, t, u); r = Add (d, e)"),
        ("Sigmoid", "r = Sigmoid (d)"),
        ("Softmax", "r = Softmax (d)"),
        (
            "Dequantize Softmax Quantize MatMul",
            """a = Softmax (d); q = QuantizeLinear (a, ms); e = DequantizeLinear (q, ms)
               r = MatMul (e, d)""",
        ),
        (
            "Lookup",
            """g = Sigmoid (d); q = QuantizeLinear (g, ms); e = DequantizeLinear (q, ms)
               r = Mul (e, d)""",
        ),
        ("Mean", "r = GlobalAveragePool (d)"),
        ("Quantize", "e = DequantizeLinear (x, t, u); r = Concat <axis = 1> (d, e)"),
    ],
)
def test_qdq_becomes_integer_operators(wanted, between):
    body = f"d = DequantizeLinear (x, s, z); {between}; y = QuantizeLinear (r, t, u)"
    graph = check(body.replace(";", "\n"), STORED, steps=1, **QUANTISED)
    assert [node.op.kind for node in graph.nodes if not node.op.moves_data] == wanted.split()


def test_a_layer_with_no_quantiser_after_it_still_multiplies_integers():
    body = f"d = DequantizeLinear (x, s, z); {LAYER} y = Tanh (c)"
    graph = check(body.replace(";", "\n"), STORED, **QUANTISED)
    (conv,) = (node for node in graph.nodes if isinstance(node.op, ops.Conv))
    assert [tensor.dtype for tensor in conv.inputs] == [np.uint8, np.int8, np.float32]


def test_scales_for_each_row_of_a_table_stay_on_their_axis():
    body = """t = DequantizeLinear <axis = 0> (table, scales); g = Gather <axis = 1> (t, x)
        y = Reshape (g, flat)"""
    options = {"table": integers(np.int8, 2, 4), "scales": [0.5, 3.0], "flat": [-1]}
    ends_in("Gather Dequantize Reshape", body, {"x": np.array([3, 0])}, **options)


def test_a_quantised_table_stays_small():
    body = "t = DequantizeLinear (table, half); y = Gather (t, x)"
    ends_in("Gather Dequantize", body, {"x": np.array([2, 0])}, table=integers(np.int8, 9, 4))


@pytest.mark.parametrize("zero_points", [128, 3, [0, 255, 128]])
def test_dynamic_quantisation_becomes_two_operators(zero_points):
    body = """q, s, z = DynamicQuantizeLinear (x); p = MatMulInteger (q, w, z, wz)
        f = Cast <to = 1> (p); k = Mul (s, ws); m = Mul (f, k); y = Add (b, m)"""
    weights = {"w": integers(np.uint8, 8, 3), "wz": np.array(zero_points, np.uint8)}
    ends_in("DynamicQuantize DynamicDense", body, ROWS, ws=[0.1, 0.2, 0.3], b=floats(3), **weights)


def test_a_dynamically_quantised_convolution_runs_in_floats():
    body = """c = Conv (x, w); q, s, z = DynamicQuantizeLinear (c); p = ConvInteger (q, wq, z, wz)
        f = Cast <to = 1> (p); y = Mul (f, s)"""
    wanted = "Transpose Conv DynamicQuantize Cast Cast Sub Conv Mul Transpose"
    graph = ends_in(wanted, body, IMAGE, wq=integers(np.uint8, 3, 4, 3, 3), wz=np.uint8(99), **CONV)
    assert np.int32 not in [tensor.dtype for tensor in graph.tensors.values()]


def test_inner_graphs_are_simplified_too():
    body = """y = If (flag) <then_branch = a () => (t) { g = Sigmoid (x) t = Mul (x, g) },
        else_branch = b () => (e) { e = Neg (x) }>"""
    (node,) = check(body, ROWS | {"flag": np.array(True)}).nodes
    assert kinds(node.op.then_branch) == {"Silu": 1}


@pytest.mark.parametrize(
    ("a", "b", "product"),
    [
        ((1, 2, 5, 4), (6, 2, 4, 1), (1, 2, 5, 6)),
        ((2, 5, 4), (6, 2, 4, 1), (1, 2, 5, 6)),
        ((3, 6, 1, 4), (3, 1, 4, 5), (3, 1, 6, 5)),
        ((6, 5, 4), (6, 4, 1), (6, 5, 1)),
    ],
)
def test_vectors_that_meet_one_matrix_are_one_product(a, b, product):
    graph = check("y = MatMul (a, b)", {"a": floats(*a), "b": floats(*b)})
    assert [node.output.shape for node in graph.nodes if node.op.kind == "MatMul"] == [product]


SLICED = "a = Slice (x, first, cut, axes); b = Slice (x, cut, end, axes);"


@pytest.mark.parametrize(
    ("wanted", "body"),
    [
        ("Slice Neg Concat", SLICED + "c = Neg (b); y = Concat <axis = 2> (a, b, c)"),
        ("Slice Slice Concat", SLICED + "y = Concat <axis = 2> (b, a)"),
        ("Slice Slice Concat", SLICED + "y = Concat <axis = 1> (a, b)"),
        ("Neg Concat", "a, b = Split <axis = 2> (x); c = Neg (x); y = Concat <axis = 2> (c, a, b)"),
        ("Split Concat", "a, b = Split <axis = 2> (x); y = Concat <axis = 1> (a, b)"),
    ],
)
def test_a_concatenation_takes_a_tensor_for_all_its_parts(wanted, body):
    body = body.replace("> (x)", "> (x, halves)")
    ends_in(wanted, body, ROWS, first=[0], cut=[4], end=[8], axes=[2], halves=[4, 4])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    ("small", "body", "pixels"),
    [
        ((3, 4), "c = Conv (u, w16, bias); y = Relu (c)", [12]),
        ((3, 4), "j = Concat <axis = 1> (b, u); c = Conv (j, w20, bias); y = Relu (c)", [12, 48]),
        ((1, 1), "j = Concat <axis = 1> (u, b); y = Conv (j, w20, bias)", [1, 48]),
        ((3, 4), "j = Concat <axis = 1> (b, u, b, u); y = Conv (j, w40, bias)", [12, 12, 48]),
        ((3, 4), "y = Conv <pads = [1, 1, 1, 1]> (u, w16, bias)", [80]),
        ((3, 4), "y = Conv <strides = [2, 2]> (u, w16, bias)", [12]),
        ((3, 4), "j = Concat <axis = 2> (u, u); y = Conv (j, w16, bias)", [96]),
        ((9, 12), "y = Conv (u, w16, bias)", [48]),
    ],
)
def test_a_pointwise_convolution_precedes_upsampling(mode, small, body, pixels):
    inputs = {"a": floats(2, 16, *small), "b": floats(2, 4, 6, 8)}
    weights = {f"w{channels}": floats(5, channels, 1, 1) for channels in (16, 20, 40)}
    text = f'{POOLED}; u = Resize <mode = "{mode}"> (p, , , sizes); {body}'.replace(";", "\n")
    graph = check(text, inputs, sizes=[2, 16, 6, 8], bias=floats(5), **weights)
    convolved = [node.output.dims for node in graph.nodes if isinstance(node.op, ops.Conv)]
    assert sorted(height * width for _, height, width, _ in convolved) == pixels


def test_upsampling_by_scales_is_put_off_at_any_size():
    body = f"{POOLED}; u = Resize (p, , scales); y = Conv (u, w)".replace(";", "\n")
    numbers = {"scales": np.float32([1, 1, 2, 2]), "w": floats(5, 16, 1, 1)}
    graph = check(body, {"a": floats(1, 16, 3, 4)}, dynamic=(2, 3), **numbers)
    (resize,) = (node for node in graph.nodes if isinstance(node.op, ops.Resize))
    assert resize.output.shape == (1, None, None, 5)


def test_parts_of_unknown_sizes_stay_concatenated_since_a_sum_would_broadcast():
    body = f"{POOLED}; u = Resize (p, , scales); j = Concat <axis = 1> (u, b); y = Conv (j, w)"
    inputs = {"a": floats(1, 16, 3, 4), "b": floats(1, 4, 6, 8)}
    numbers = {"scales": np.float32([1, 1, 2, 2]), "w": floats(5, 20, 1, 1)}
    graph = check(body.replace(";", "\n"), inputs, dynamic=(2, 3), **numbers)
    assert [len(node.inputs) for node in graph.nodes if node.op == ops.Concat(3)] == [2]
    assert not any(isinstance(node.op, ops.Add) for node in graph.nodes)
