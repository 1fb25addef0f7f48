"""Operators that pick boxes, against LiteRT's reference kernels."""

import numpy as np
from flatbuffers import flexbuffers
from pytest import mark

from support.litert import assert_matches, reference
from support.tflite_models import nets, units


@mark.parametrize("soft", [False, True], ids=["V4", "V5"])
def test_non_max_suppression(soft):
    for net in nets(count=10):
        count = net.between(0, 40)
        boxes, scores = (net.given(net.random.random(s, "f4")) for s in ([count, 4], [count]))
        scalars = [net.constant(n, "f4") for n in net.random.uniform([0.1, 0], [0.7, 0.6])]
        scalars += [net.constant(net.choice(0, 0.2, 1), "f4")] * soft
        to = [net.output("int32"), *[net.output()] * soft, net.output("int32")]
        kind, limit = f"NON_MAX_SUPPRESSION_V{4 + soft}", net.operand(net.between(1, 15))
        net.check(net.op(kind, boxes, scores, limit, *scalars, to=to))


@mark.parametrize("dtype", ["float32", "uint8"])
@mark.parametrize("regular", [False, True], ids=["fast", "regular"])
def test_detection_post_process(regular, dtype):
    for net in nets(dtype, 10):
        count, classes, background = net.between(1, 60), net.between(1, 5), net.flag()
        options = {
            "max_detections": net.between(1, 12),
            "max_classes_per_detection": 1 if regular else net.between(1, classes),
            "detections_per_class": net.between(1, 6),
            "use_regular_nms": regular,
            "nms_score_threshold": net.choice(0.0, 0.5, 2.0),
            "nms_iou_threshold": net.random.uniform(0.1, 0.7),
            "num_classes": classes,
        } | {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
        anchors = net.random.uniform(0.2, 0.8, (count, 4)) * (255 if net.is_quantized else 1)
        inputs = (
            net.input([1, count, 4]),
            # With a scale that is no power of two, LiteRT's rounding breaks ties by position.
            net.input([1, count, classes + background], net.is_quantized and units(1 / 32, 99)),
            net.constant(anchors, dtype, units(1 / 255) if net.is_quantized else None),
        )
        to, custom = [net.output("float32") for _ in range(4)], flexbuffers.Dumps(options)
        net.op("TFLite_Detection_PostProcess", *inputs, to=to, custom=custom)
        *ours, found = net.run(to)
        *theirs, expected = reference(net.file(to), *net.arrays)
        # LiteRT leaves whatever was in memory past the last box.
        rows = int(expected[0]) * options["max_classes_per_detection"]
        assert found == expected, net.seed
        assert [column.shape for column in ours] == [column.shape for column in theirs]
        assert_matches([c[:, :rows] for c in ours], [c[:, :rows] for c in theirs], 1e-6)
        assert not any(np.any(column[:, rows:]) for column in ours)
