"""Resizing picks the pixels that ONNX Runtime picks, at many scales and sizes."""

import itertools

import numpy as np
import pytest

import shoal
from shoal.graph.interpreter import Interpreter

from support.onnx_models import assert_near, call, check, floats, graph_of, parse, session
from support.opencl import gpu_acc

COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
COORDINATES += ["asymmetric", "tf_half_pixel_for_nn"]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
SCALES = [1 / 3, 2 / 3, 10 / 3, 1.01, *(tenths / 10 for tenths in range(1, 20))]
FLOOR = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}

# As exporters write `interpolate(size=...)` where they cannot state sizes.
COMPUTED_SCALES = """shape = Shape (x)
    picked = Gather (shape, spatial)
    old = Cast <to = 1> (picked)
    ratios = Div (new, old)
    scales = Concat <axis = 0> (ones, ratios)
"""
COMPUTED = {"spatial": [2, 3], "ones": [1.0, 1.0], "new": [46.0, 9.0]}


def assert_agrees(line, settings, tolerance=0, opset=18):
    """`settings` are pairs of an input's length, and the last of the scales or sizes."""

    def inputs(length, setting):
        x = floats(1, 1, 1, length)
        return {"x": x, "s": np.array([1, 1, 1, setting], np.asarray(setting).dtype)}

    model = parse(line, inputs(*settings[0]), opset=opset, dynamic=(3,))
    run, peer = Interpreter(graph_of(model)), session(model)
    for given in itertools.starmap(inputs, settings):
        assert_near(run(*given.values()), peer.run(None, given), tolerance)


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize(
    "attributes",
    [
        *({"nearest_mode": rounding} for rounding in ROUNDINGS),
        {"mode": "linear"},
        {"mode": "cubic"},
        {"mode": "linear", "antialias": 1},
    ],
    ids=str,
)
def test_scales_and_sizes(coordinates, attributes):
    attributes = attributes | {"coordinate_transformation_mode": coordinates}
    tolerance = 1e-5 if "mode" in attributes else 0
    scales = list(itertools.product([20, 300], np.float32(SCALES)))
    assert_agrees(call("Resize", "x, , s", **attributes), scales, tolerance)
    sizes = list(itertools.product([1, 14, 20, 26, 66], [1, 6, 7, 18, 20, 22, 46, 58]))
    assert_agrees(call("Resize", "x, , , s", **attributes), sizes, tolerance)


@pytest.mark.parametrize(("kind", "opset", "least"), [("Upsample", 9, 1), ("Resize", 10, 0)])
def test_early_opsets(kind, opset, least):
    scales = [(90, np.float32(scale)) for scale in SCALES if scale >= least]
    assert_agrees(call(kind, "x, s"), scales, opset=opset)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_keeping_the_aspect_ratio_of_a_dynamic_image(policy):
    line = call("Resize", "x, , , sizes", axes=[2, 3], keep_aspect_ratio_policy=policy)
    check(line, {"x": floats(1, 2, 14, 33)}, tolerance=0, dynamic=(2, 3), sizes=[46, 20])


@pytest.mark.parametrize("backend", ["CpuRef", "CpuAcc", "GpuAcc"])
@pytest.mark.parametrize("is_computed", [False, True])
def test_every_backend(backend, is_computed):
    x, line = floats(1, 2, 14, 30), call("Resize", "x, , scales", **FLOOR)
    if is_computed:
        model = parse(COMPUTED_SCALES + line, {"x": x}, dynamic=(2, 3), **COMPUTED)
    else:
        model = parse(line, {"x": x}, scales=[1, 1, 1.6, 1 / 3])
    chosen = gpu_acc() if backend == "GpuAcc" else backend
    with shoal.compile(model.SerializeToString(), [chosen], threads=1) as network:
        assert_near(network.run(x).values(), session(model).run(None, {"x": x}), 0)
