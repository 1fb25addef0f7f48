"""Single operators over their attributes and odd shapes, against ONNX Runtime."""

import math

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, mutually_broadcastable_shapes

from shoal.graph.interpreter import Interpreter

from support.onnx_models import assert_near, call, check, floats, graph_of, integers, parse

one_of = st.sampled_from
flags = st.integers(0, 1)
dynamic_axes = one_of([(), (0,), (0, 2, 3)])


def lists(draw, count, low, high):
    return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))


def some_axes(draw, rank):
    axes = draw(st.lists(st.integers(0, rank - 1), min_size=1, unique=True))
    return [axis - rank * draw(flags) for axis in axes]


def window(draw, dilated=True):
    """Attributes, and spatial sizes that the window fits."""
    axes = draw(st.integers(1, 3))
    kernel = lists(draw, axes, 1, 3)
    attributes = {"kernel_shape": kernel, "strides": lists(draw, axes, 1, 3)}
    mode = draw(one_of(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if mode == "NOTSET":
        attributes["pads"] = [draw(st.integers(0, size - 1)) for size in kernel * 2]
    else:
        attributes["auto_pad"] = mode
    if dilated and "SAME" not in mode:  # ONNX Runtime does not take the two together
        attributes["dilations"] = lists(draw, axes, 1, 2)
    return attributes, lists(draw, axes, 5, 8)


@given(st.data(), one_of(["Conv", "ConvTranspose"]), st.integers(1, 3), flags, dynamic_axes)
def test_convolutions(data, kind, groups, has_bias, dynamic):
    attributes, sizes = window(data.draw)
    inputs, outputs = lists(data.draw, 2, 1, 3)
    sides = (groups * outputs, inputs) if kind == "Conv" else (groups * inputs, outputs)
    if kind == "ConvTranspose" and "pads" in attributes:
        attributes["output_padding"] = [
            data.draw(st.integers(0, s - 1)) for s in attributes["strides"]
        ]
    # With a stride beyond the kernel, ONNX Runtime stops short of the size that SAME specifies.
    is_sparse = any(np.less(attributes["kernel_shape"], attributes["strides"]))
    assume(not (kind == "ConvTranspose" and is_sparse and "SAME" in attributes.get("auto_pad", "")))
    check(
        call(kind, "x, w, b" if has_bias else "x, w", group=groups, **attributes),
        {"x": floats(2, groups * inputs, *sizes)},
        dynamic=dynamic,
        w=floats(*sides, *attributes["kernel_shape"]),
        b=floats(groups * outputs),
    )


@settings(max_examples=12)
@given(st.data(), st.integers(1, 2), one_of([1, 3]), flags, dynamic_axes)
def test_deformable_convolutions(data, groups, offset_groups, has_mask, dynamic):
    kernel, strides, dilations = (lists(data.draw, 2, 1, high) for high in (3, 2, 2))
    pads, taps = lists(data.draw, 4, 0, 2), offset_groups * math.prod(kernel)
    room = np.add([6, 7], pads[:2]) + pads[2:] - (np.subtract(kernel, 1) * dilations + 1)
    pixels = room // strides + 1
    attributes = {"strides": strides, "dilations": dilations, "pads": pads, "group": groups}
    inputs = "x, w, moves, b, mask" if has_mask else "x, w, moves"
    check(
        call("DeformConv", inputs, offset_group=offset_groups, **attributes),
        {"x": floats(2, 6, 6, 7)},
        dynamic=dynamic,
        w=floats(4, 6 // groups, *kernel),
        moves=2 * floats(2, 2 * taps, *pixels),
        b=floats(4),
        mask=floats(2, taps, *pixels),
    )


@pytest.mark.parametrize("dynamic", [(), (2,)])
def test_a_transposed_convolution_of_an_empty_image_is_its_bias(dynamic):
    """The size is the specification's: `stride * (0 - 1) + kernel`."""
    inputs, bias = {"x": floats(1, 2, 0, 2)}, floats(3)
    body = call("ConvTranspose", "x, w, b", strides=[2, 2])
    graph = graph_of(parse(body, inputs, dynamic=dynamic, w=floats(2, 3, 3, 3), b=bias))
    assert graph.outputs[0].shape == (1, 3, None if dynamic else 1, 5)
    wanted = np.broadcast_to(bias[:, None, None], (1, 3, 1, 5))
    assert_near(Interpreter(graph)(inputs["x"]), [wanted])


@given(st.data(), one_of(["MaxPool", "AveragePool", "LpPool"]), flags, flags, dynamic_axes)
def test_pooling(data, kind, ceil_mode, flag, dynamic):
    attributes, sizes = window(data.draw, dilated=not (kind == "AveragePool" and flag))
    # There ONNX Runtime pads by a negative amount, which shifts the windows.
    is_sparse = any(np.less(attributes["kernel_shape"], attributes["strides"]))
    assume(not (is_sparse and "SAME" in attributes.get("auto_pad", "")))
    own = {"MaxPool": {"storage_order": flag}, "AveragePool": {"count_include_pad": flag}}
    outputs = "y, at" if kind == "MaxPool" else "y"
    attributes |= own.get(kind, {"p": 1 + flag}) | {"ceil_mode": ceil_mode * ("pads" in attributes)}
    line = call(kind, "x", outputs, **attributes)
    check(line, {"x": floats(2, 3, *sizes)}, outputs.replace(",", ""), dynamic=dynamic)


@settings(max_examples=120)
@given(
    st.data(),
    one_of(["nearest", "linear", "cubic"]),
    one_of(
        ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    ),
    one_of(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    flags,
    dynamic_axes,
)
def test_resize(data, mode, coordinates, nearest, by_scales, dynamic):
    x = floats(2, 3, *lists(data.draw, 2, 2, 7))
    scales = [1.0, 1.0, *(data.draw(one_of([0.5, 0.75, 1.0, 1.5, 2.0, 3.0])) for _ in "yx")]
    sizes = [2, 3, *lists(data.draw, 2, 1, 9)]
    line = call(
        "Resize",
        "x, , scales" if by_scales else "x, , , sizes",
        mode=mode,
        coordinate_transformation_mode=coordinates,
        nearest_mode=nearest,
        exclude_outside=data.draw(flags) * (mode == "cubic"),
    )
    check(line, {"x": x}, dynamic=dynamic, scales=scales, sizes=sizes)


@given(
    one_of(["Add", "Sub", "Mul", "Div", "Max", "Min", "Greater", "LessOrEqual", "Equal", "Mod"]),
    mutually_broadcastable_shapes(num_shapes=2, max_dims=4, min_side=0, max_side=3),
    one_of([np.float32, np.int32, np.int64]),
)
def test_broadcasting(kind, shapes, dtype):
    a, b = (integers(np.int8, *shape, seed=n) for n, shape in enumerate(shapes.input_shapes))
    attributes = {"fmod": int(dtype is np.float32)} if kind == "Mod" else {}
    inputs = {"a": np.asarray(a, dtype), "b": np.asarray(b | 1, dtype)}
    check(call(kind, "a, b", **attributes), inputs)


@given(
    st.data(),
    one_of(["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]),
    array_shapes(max_dims=4, max_side=4),
    flags,
    one_of([11, 21]),
)
def test_reductions(data, kind, shape, keep, opset):
    axes = some_axes(data.draw, len(shape))
    arguments, attributes = ("x", {"axes": axes}) if opset == 11 else ("x, axes", {})
    line = call(f"Reduce{kind}", arguments, keepdims=keep, **attributes)
    check(line, {"x": floats(*shape)}, opset=opset, axes=axes)


@given(
    st.data(),
    one_of(["Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin", "Flatten", "LpNormalization"]),
    array_shapes(max_dims=4, max_side=4),
    one_of([11, 21]),
    dynamic_axes,
)
def test_along_one_axis(data, kind, shape, opset, dynamic):
    line = call(kind, "x", axis=some_axes(data.draw, len(shape))[0])
    check(line, {"x": floats(*shape)}, opset=opset, dynamic=dynamic)


@given(st.data(), array_shapes(max_dims=4, min_side=0, max_side=5), dynamic_axes)
def test_slice(data, shape, dynamic):
    axes = some_axes(data.draw, len(shape))
    steps = [data.draw(one_of([1, 2, 3, -1, -2])) for _ in axes]
    starts = [data.draw(st.integers(-shape[axis], 7)) for axis in axes]
    ends = [data.draw(st.integers(-7, 7) | st.just(step * 2**40)) for step in steps]
    bounds = {"starts": starts, "ends": ends, "axes": axes, "strides": steps}
    check(
        "y = Slice (x, starts, ends, axes, strides)",
        {"x": floats(*shape)},
        dynamic=dynamic,
        **bounds,
    )


@given(st.data(), one_of(["constant", "reflect", "edge", "wrap"]), dynamic_axes)
def test_pad(data, mode, dynamic):
    shape = data.draw(array_shapes(max_dims=4, min_side=3, max_side=5))
    axes = some_axes(data.draw, len(shape))
    pads = lists(data.draw, 2 * len(axes), -1 if mode == "constant" else 0, 2)
    line = call("Pad", "x, pads, fill, axes", mode=mode)
    check(line, {"x": floats(*shape)}, dynamic=dynamic, pads=pads, fill=2.5, axes=axes)


@given(
    st.data(),
    array_shapes(max_dims=3, max_side=4),
    array_shapes(min_dims=0, min_side=0, max_side=2),
)
def test_gather(data, shape, picked):
    axis = some_axes(data.draw, len(shape))[0]
    flat = lists(data.draw, math.prod(picked), -shape[axis], shape[axis] - 1)
    inputs = {"x": floats(*shape), "at": np.array(flat, np.int64).reshape(picked)}
    check(call("Gather", "x, at", axis=axis), inputs)


@given(st.data(), flags, flags, one_of([(), (1,), (4,), (3, 1), (3, 4)]), one_of([1.0, -0.5]))
def test_gemm(data, turn_a, turn_b, bias, factor):
    a, b = floats(*(3, 5)[:: 1 - 2 * turn_a]), floats(*(5, 4)[:: 1 - 2 * turn_b])
    line = call("Gemm", "a, b, c", transA=turn_a, transB=turn_b, alpha=factor, beta=factor)
    check(line, {"a": a}, b=b, c=floats(*bias))


@given(st.data(), dynamic_axes)
def test_einsum(data, dynamic):
    sizes = {"a": 2, "b": 3, "c": 1, "d": 4}
    terms = data.draw(st.lists(st.text("abcd", min_size=1, max_size=3), min_size=1, max_size=3))
    target = data.draw(st.lists(one_of(sorted(set("".join(terms)))), unique=True))
    equation = f"{','.join(terms)}->{''.join(target)}"
    inputs = {f"x{n}": floats(*map(sizes.get, term), seed=n) for n, term in enumerate(terms)}
    model = parse(call("Einsum", ", ".join(inputs), equation=equation), inputs, dynamic=dynamic)
    wanted = np.asarray(np.einsum(equation, *inputs.values()))
    assert_near(Interpreter(graph_of(model))(*inputs.values()), [wanted], 1e-4)


@given(
    one_of(["RNN", "GRU", "LSTM"]),
    one_of(["forward", "reverse", "bidirectional"]),
    flags,
    flags,
    flags,
)
def test_recurrent_layers(kind, direction, is_full, variant, is_clipped):
    sides, gates = 1 + (direction == "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    own = {"GRU": {"linear_before_reset": variant}, "LSTM": {"input_forget": variant}}.get(kind, {})
    rest = ", b, lengths, h" + ", c, p" * (kind == "LSTM")
    outputs = "y, last" + ", cell" * (kind == "LSTM")
    own |= {"hidden_size": 3, "direction": direction} | ({"clip": 0.7} if is_clipped else {})
    check(
        call(kind, "x, w, r" + rest * is_full, outputs, **own),
        {"x": floats(4, 2, 5)},
        outputs.replace(",", ""),
        dynamic=(0, 1),
        w=floats(sides, gates * 3, 5),
        r=floats(sides, gates * 3, 3),
        b=floats(sides, gates * 6),
        lengths=np.array([4, 2], np.int32),
        h=floats(sides, 2, 3),
        c=floats(sides, 2, 3, seed=1),
        p=floats(sides, 9),
    )


@given(one_of(["nearest", "linear", "cubic"]), one_of(["zeros", "border", "reflection"]), flags)
def test_grid_sample(mode, padding, align):
    line = call("GridSample", "x, grid", mode=mode, padding_mode=padding, align_corners=align)
    check(line, {"x": floats(2, 2, 4, 5), "grid": floats(2, 3, 4, 2)})


@given(st.data(), one_of([np.int8, np.uint8]), st.integers(1, 2), flags)
def test_quantised_convolutions(data, dtype, groups, per_channel):
    attributes, sizes = window(data.draw)
    graph = check(
        call("QLinearConv", "x, xs, xz, w, ws, wz, ys, yz, b", group=groups, **attributes),
        {"x": integers(dtype, 1, 2 * groups, *sizes)},
        xs=0.02,
        xz=dtype(7),
        w=integers(dtype, 4, 2, *attributes["kernel_shape"], reach=63),
        ws=[0.01, 0.02, 0.005, 0.013] if per_channel else 0.01,
        wz=dtype(30 * (dtype is np.uint8)),
        ys=0.07,
        yz=dtype(100),
        b=integers(np.int32, 4),
    )
    assert [node.op.kind for node in graph.nodes if not node.op.moves_data] == ["Conv"]


@settings(max_examples=150)
@given(st.data(), dynamic_axes)
def test_chains_of_layout_changes(data, dynamic):
    """Whatever a transpose is moved through, the results stay the same."""
    draw, x = data.draw, floats(2, 4, 1, 6)
    lines, constants, values = ["t0 = Conv (x, w)"], {"w": floats(4, 4, 1, 1)}, [x]
    for n in range(1, draw(st.integers(2, 7))):
        source = draw(one_of([n - 1, n - 1, draw(st.integers(0, n - 1))]))
        kind, rest, attributes, value = layout_step(
            draw, values[source], values, constants, f"c{n}"
        )
        lines.append(call(kind, f"t{source}{rest}", f"t{n}", **attributes))
        values.append(value)
    last = f"t{len(values) - 1} t{draw(st.integers(0, len(values) - 2))}"
    check("\n".join(lines), {"x": x}, last, 1e-4, dynamic=dynamic, **constants)


def layout_step(draw, x, earlier, constants, name):
    """An operator, its further inputs, its attributes, and an array of its result's shape."""
    axis, order = draw(st.integers(0, x.ndim - 1)), draw(st.permutations(range(x.ndim)))
    twin = draw(one_of([n for n, other in enumerate(earlier) if other.shape == x.shape]))
    joined = (*x.shape[:axis], -1, *x.shape[axis + 2 :])
    halved = (*x.shape[:axis], 2 - x.shape[axis] % 2, -1, *x.shape[axis + 1 :])
    pads = lists(draw, 2 * x.ndim, 0, 1)
    options = [
        *[("Transpose", None, {"perm": order}, x.transpose(order))] * 3,
        ("Relu", None, {}, x),
        ("Softmax", None, {"axis": axis}, x),
        ("Add", twin, {}, x),
        ("Mul", floats(*x.shape[axis:]), {}, x),
        ("Concat", twin, {"axis": axis}, np.concatenate([x, x], axis)),
        ("Reshape", np.array([0] * axis + list(joined[axis:])), {}, x.reshape(joined)),
        ("Reshape", np.array(halved), {}, x.reshape(halved)),
        ("Unsqueeze", np.array([axis]), {}, np.expand_dims(x, axis)),
        ("Gather", np.array([0, -1]), {"axis": axis}, x.take([0, -1], axis)),
        ("Pad", np.array(pads), {}, np.pad(x, np.reshape(pads, (2, -1)).T)),
        ("Tile", np.array(pads[: x.ndim]) + 1, {}, np.tile(x, np.array(pads[: x.ndim]) + 1)),
        ("ReduceMax", np.array([axis]), {}, x.max(axis, keepdims=True)),
    ]
    if x.ndim > 1:
        options.append(("ReduceSum", np.array([axis]), {"keepdims": 0}, x.sum(axis)))
        options.append(("Gather", np.array(0), {"axis": axis}, x.take(0, axis)))
    kind, operand, attributes, value = options[draw(st.integers(0, len(options) - 1))]
    if isinstance(operand, np.ndarray):
        constants[name] = operand
        return kind, f", {name}", attributes, value
    return kind, "" if operand is None else f", t{operand}", attributes, value
