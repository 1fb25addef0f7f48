"""What the model is fed for a photo, and the user's own functions."""

from pathlib import Path

import numpy as np
import pytest

import shoal
from shoal import InputError
from shoal.graph.quantization import Quantization

from support.jobs import echo, encoded, fed, job, rows, write

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)
REAL = PIXELS.astype(np.float64)
NHWC = (1, 4, 5, 3)
STEPS = Quantization.per_tensor(0.02, -3)


@pytest.fixture(autouse=True)
def photo(in_a_new_folder):
    write("a.png", encoded(PIXELS))


@pytest.mark.parametrize(
    ("model", "flags", "expected", "notice"),
    [
        (echo(NHWC, np.uint8), {}, REAL, "as they are"),
        (echo(NHWC, np.uint8), {"bgr": True}, REAL[..., ::-1], "as they are"),
        (echo(NHWC), {"mean": 0, "std": 255}, REAL / 255, "/ 255 (from --mean and --std)"),
        (echo(NHWC, mean=(100,), std=(2,)), {}, REAL / 2 - 50, "(from the model's metadata)"),
        (
            echo(NHWC, mean=(100,), std=(2,)),
            {"std": 4},
            REAL / 4 - 25,
            "(from --std and the model's metadata)",
        ),
        (echo(NHWC, np.uint8, mean=(127.5,), std=(127.5,)), {}, REAL, "with no scale"),
        (
            echo((None, 3, 4, 5)),
            {"mean": [1, 2, 3], "std": 2, "bgr": True},
            ((REAL[..., ::-1] - [1, 2, 3]) / 2).transpose(2, 0, 1),
            "(pixel - [1, 2, 3]) / 2",
        ),
        (
            echo(NHWC, np.int8, STEPS),
            {"mean": [120, 110, 100], "std": [47, 53, 59]},
            np.rint((REAL - [120, 110, 100]) / [47, 53, 59] / 0.02 - 3).clip(-128, 127),
            "quantised to int8",
        ),
        (
            echo(NHWC, np.int8, STEPS),
            {"mean": 100, "std": 47},
            np.rint((REAL - 100) / 47 / 0.02 - 3).clip(-128, 127),
            "quantised to int8",
        ),
        (
            echo(NHWC, np.uint8, Quantization.per_tensor(1 / 127.5, 127)),
            {"mean": 127.5, "std": 127.5},
            REAL,  # where every value is a tie
            "quantised to uint8",
        ),
        (echo((1, None, None, 3), np.uint8), {}, REAL, "each at its own size"),
    ],
)
def test_pixels_are_normalised_and_the_job_says_how(model, flags, expected, notice):
    summary = job(model, "a.png", task="raw", **flags)
    np.testing.assert_allclose(fed()[0], [expected], rtol=1e-6)
    assert notice in "\n".join(summary.notices)


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (echo(NHWC), {}, "does not say how to normalise.*--mean 127.5 --std 127.5"),
        (echo(NHWC), {"mean": [1, 2]}, "one finite number or three"),
        (echo(NHWC), {"std": 0}, "--std must not be 0"),
        (echo(NHWC), {"std": float("nan")}, "finite"),
        (echo((1, 640)), {}, r"takes x \[1, 640\], not a photo"),
        (echo((1, 4, 5, 1), np.uint8), {"bgr": True}, "--bgr does not apply"),
        (echo(NHWC), {"resize": "stretch", "crop_fraction": 0.5}, "--crop-fraction does not"),
        (echo(NHWC), {"crop_fraction": 1.5}, "--crop-fraction must be in"),
        (echo(NHWC), {"preprocess": len, "mean": 1}, "--mean does not apply"),
    ],
)
def test_a_wrong_or_missing_choice_is_refused(model, flags, message):
    with pytest.raises(InputError, match=message):
        job(model, "a.png", **flags)


def scaled(dtype, scale, zero_point, **metadata):
    return echo(NHWC, dtype, Quantization.per_tensor(scale, zero_point), **metadata)


@pytest.mark.parametrize(
    ("scale", "zero_point"),
    [
        (1 / 255, -128),
        (1 / 256, -128),
        (2 / 255, -1),
        (2 / 255, 0),
        (1 / 128, 0),
        (1, -128),
        (1, 0),
    ],
)
@pytest.mark.parametrize(("dtype", "offset"), [(np.int8, 0), (np.uint8, 128)])
def test_bytes_get_the_pixels_where_their_range_is_the_pixels(dtype, offset, scale, zero_point):
    job(scaled(dtype, scale, zero_point + offset), "a.png", task="raw")
    np.testing.assert_array_equal(fed()[0], [REAL - 128 + offset])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (scaled(np.int8, 0.0185, -14), "int8 for -2.109 to 2.6"),  # ImageNet's
        (scaled(np.uint8, 0.0185, 114), "uint8 for -2.109 to 2.6"),
        (scaled(np.int8, 1.0774, -13), "int8 for -123.9 to 150.8"),  # Caffe's
        (scaled(np.int8, 1 / 127, 0), "int8 for -1.008 to 1 "),  # symmetric: 0 to 1 looks the same
        (scaled(np.int8, 0.8 / 255, -128), "int8 for 0 to 0.8"),  # calibrated on dark photos
        (scaled(np.int16, 1 / 32767, 0), "int16 for -1 to 1"),
        (echo(NHWC, np.int8), "--mean 128 --std 1 gives pixel - 128"),
        (echo(NHWC, np.int32, mean=(127.5,), std=(127.5,)), "int32 and does not say"),
    ],
)
def test_integers_of_any_other_range_need_a_mean_and_std(model, message):
    with pytest.raises(InputError, match=message):
        job(model, "a.png")


def test_blank_lines_keep_their_rows():
    job(
        echo((1,), np.int64),
        write("lines.txt", "\nab\n \n\n"),
        preprocess=lambda line: np.array([len(line)]),
    )
    assert [(row["id"], *row["outputs"]["x_out"]) for row in rows()] == list(
        enumerate([0, 2, 1, 0])
    )


HOOKS = """
import numpy as np, shoal

def before(line):
    return shoal.Prepared(np.array([float(line)]), context=line)

def after(outputs, line):
    return {"line": line, "half": outputs["x_out"][0, 0] / 2}

def own_default(outputs, times=3):
    return outputs["x_out"][0, 0] * times
"""


def test_hooks_come_from_a_file_and_a_failure_costs_one_row():
    write("hooks.py", HOOKS)
    write("lines.txt", "4\nfour\n\n6\n")
    job(echo((1, 1)), "lines.txt", preprocess="hooks.py:before", postprocess="hooks.py:after")
    error = "ValueError: could not convert string to float: {!r} (hooks.py, line 5)"
    assert rows() == [
        {"id": 0, "line": "4", "half": 2},
        {"id": 1, "error": error.format("four")},
        {"id": 2, "error": error.format("")},
        {"id": 3, "line": "6", "half": 3},
    ]


def test_a_second_parameter_with_a_default_is_left_alone():
    write("hooks.py", HOOKS)
    np.save("x.npy", [[-2.0]])
    job(echo((1, 1)), "x.npy", "out.csv", postprocess="hooks.py:own_default")
    assert Path("out.csv").read_text() == "id,result,error\n0,-6.0,\n"


def test_preprocess_gets_the_bytes_of_any_file():
    write("in/a.wav", "four")
    job(echo((1,), np.int64), "in", preprocess=lambda data: shoal.Prepared(len(data)))
    assert rows() == [{"id": "a.wav", "outputs": {"x_out": [4]}}]


def test_a_result_that_cannot_be_stored_is_an_error_row():
    assert job(echo(NHWC, np.uint8), "a.png", postprocess=lambda outputs: object()).failed == 1
    assert "cannot be written as JSON" in rows()[0]["error"]


@pytest.mark.parametrize(
    ("source", "given", "message"),
    [
        ("", "hooks.py", "takes FILE.py:FUNCTION"),
        ("", "absent.py:f", "cannot load absent.py"),
        ("f = 1", "hooks.py:f", "hooks.py has no function f"),
        ("def f(", "hooks.py:f", "SyntaxError"),
        ("import absent_package", "hooks.py:f", "No module named 'absent_package'"),
    ],
)
def test_a_hook_that_cannot_be_loaded_is_refused(source, given, message):
    write("hooks.py", source)
    with pytest.raises(InputError, match=message):
        job(echo(NHWC), "a.png", preprocess=given)
