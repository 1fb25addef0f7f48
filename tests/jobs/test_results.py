"""What rows hold, for each task and format."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from shoal import InputError
from shoal.graph.ir import Tensor
from shoal.graph.quantization import Quantization
from shoal.jobs.postprocess.detection.decoder import PostProcessDecoder
from shoal.jobs.postprocess.detection.task import Detect, Thresholds

from support.jobs import digit_job, echo, encoded, job, rows, save_digits, write


def table(path="out.csv"):
    with Path(path).open(newline="") as file:
        return list(csv.reader(file))


def test_scores_are_dequantised_and_ties_go_to_the_lowest_index():
    np.save("x.npy", np.array([[3, 9, 0, 9]], np.uint8))
    model = echo((1, 4), np.uint8, Quantization.per_tensor(0.5, 1), labels={"x_out": tuple("abcd")})
    assert "labels: 4, from the model's metadata" in job(model, "x.npy", top_k=3).notices
    top = [(1, "b", 4), (3, "d", 4), (0, "a", 1)]
    assert rows() == [{"id": 0, "top": [{"index": i, "label": n, "score": s} for i, n, s in top]}]
    job(model, "x.npy", top_k=9, labels=write("labels.txt", "w\nx\ny\nz"), overwrite=True)
    assert [entry["label"] for entry in rows()[0]["top"]] == list("xzwy")


def test_softmax():
    np.save("x.npy", 1000 + np.log([[1, 3]]))
    job(echo((1, 2), np.float64), "x.npy", softmax=True)
    assert [entry["score"] for entry in rows()[0]["top"]] == pytest.approx([0.75, 0.25])


def test_output_picks_among_several():
    model = echo((1, 2), inputs=("a", "b"))
    np.savez("x.npz", a=[[1.0, 0]], b=[[0.0, 1]])
    with pytest.raises(InputError, match="choose one with --output"):
        job(model, "x.npz", top_k=1)
    with pytest.raises(InputError, match="no output 'c'; it has a_out, b_out"):
        job(model, "x.npz", output="c")
    job(model, "x.npz", top_k=1, output="b_out")
    assert rows()[0]["top"][0]["index"] == 1


def test_json_has_null_for_what_is_not_a_number():
    np.save("x.npy", [[np.nan, np.inf, 1.5]])
    job(echo((1, 3)), "x.npy")
    assert rows() == [{"id": 0, "outputs": {"x_out": [[None, None, 1.5]]}}]


@pytest.mark.parametrize(
    ("shape", "bad", "options"),
    [
        ((1, 4), [1, np.nan, 0, 0], {"top_k": 1}),
        ((1, 4), [1, np.inf, 0, 0], {"softmax": True}),
        ((1, 4), [1, np.nan, 0, 0], {"truth": "truth.txt"}),
        ((1, 4), [1, np.nan, 0, 0], {"postprocess": len}),
        ((1, 2, 2, 1), [1, np.nan, 0, 0], {"task": "segment"}),
        ((1, 2, 2), [np.nan] * 4, {"task": "raw"}),
        ((1, 2, 2), [np.nan] * 4, {"postprocess": len}),
    ],
)
def test_scores_that_are_nan_are_an_error_row(shape, bad, options):
    write("truth.txt", "0\n0")
    np.save("x.npy", np.reshape([bad, [1, 0, 0, 0]], (2, *shape[1:])))
    assert job(echo(shape), "x.npy", **options).failed == 1
    assert "NaN" in rows()[0]["error"]


def test_a_raw_row_with_a_nan_is_no_hit_for_a_later_truth():
    np.save("x.npy", [[1, np.nan], [1, 0]])
    job(echo((1, 2)), "x.npy")
    accuracy = job(echo((1, 2)), "x.npy", truth=write("truth.txt", "0\n0")).accuracy
    assert (accuracy.top_1_hits, accuracy.failed) == (1, 1)


@pytest.mark.parametrize("name", ["boxes", "scores", "count"])
def test_a_detectors_nan_is_an_error_and_not_an_empty_photo(name):
    shapes = {"boxes": (1, 1, 4), "classes": (1, 1), "scores": (1, 1), "count": (1,)}
    outputs = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    tensors = [Tensor(name, shape, np.dtype(np.float32)) for name, shape in shapes.items()]
    outputs[name].flat[0] = np.nan
    with pytest.raises(InputError, match="NaN"):
        Detect(PostProcessDecoder(*tensors, 1), (), Thresholds(), input_size=(1, 1))(outputs, None)


def test_csv_has_a_line_for_each_item_and_text_stays_text():
    names = ["+a.png", "-b.png", "=1+1.png", "@c.png", 'q,"\n.png']
    classes = save_digits(*(f"in/{name}" for name in names))
    write("in/z.png", "")
    digit_job("in", "out.csv", top_k=2, labels=write("labels.txt", "=A1\n" * 10))
    header, *lines, failed = table()
    assert ",".join(header) == "id,index_1,label_1,score_1,index_2,label_2,score_2,error"
    assert [line[0] for line in lines] == [f"'{name}" for name in names[:4]] + names[4:]
    assert [(int(line[1]), line[2], line[7]) for line in lines] == [
        (c, "'=A1", "") for c in classes
    ]
    assert failed == ["z.png", *[""] * 6, "the file is empty"]
    assert digit_job("in", "out.csv", top_k=2, labels="labels.txt").ran == 0


def test_a_mask_is_a_palette_png_at_the_photos_size():
    photo = np.zeros((40, 80, 3), np.uint8)
    photo[:, :20, 1] = photo[:, 20:, 2] = 255
    write("in/day/a.png", encoded(photo))
    model = echo((1, 8, 8, 3), np.uint8, labels={"x_out": ("red", "green", "blue")})
    job(model, "in", "in/out.jsonl", resize="letterbox")
    assert rows("in/out.jsonl") == [
        {
            "id": "day/a.png",
            "mask": "out.jsonl.masks/day/a.png.png",
            "classes": [
                {"index": 1, "label": "green", "pixels": 800},
                {"index": 2, "label": "blue", "pixels": 2400},
            ],
        }
    ]
    path = Path("in/out.jsonl.masks/day/a.png.png")
    with Image.open(path) as mask:
        assert mask.mode == "P"
        np.testing.assert_array_equal(mask, photo.argmax(axis=2))
    # The masks lie among the photos, but are no items; one that is lost is made again.
    assert job(model, "in", "in/out.jsonl", resize="letterbox").ran == 0
    path.unlink()
    assert job(model, "in", "in/out.jsonl", resize="letterbox").ran == 1


def test_masks_stay_inside_their_folder(tmp_path):
    write("a.png", encoded(np.zeros((4, 4), np.uint8)))
    listed = write("lists/list.txt", f"../a.png\n{tmp_path}/a.png")
    job(echo((1, 4, 4, 1), np.uint8), listed, task="segment")
    masks = [Path(row["mask"]).resolve() for row in rows()]
    assert [m.is_file() and m.is_relative_to(tmp_path / "out.jsonl.masks") for m in masks] == [1, 1]


def test_a_warning_comes_before_huge_json_is_written():
    np.save("x.npy", np.zeros((1, 400, 400), np.float32))
    seen = {}

    def notify(line):
        seen[line] = Path("out.jsonl").exists()

    job(echo((1, 400, 400)), "x.npy", notify=notify)
    assert [written for line, written in seen.items() if "MB of JSON" in line] == [False]


@pytest.mark.parametrize(
    ("results", "flags", "message"),
    [
        ("out.txt", {}, "must be a .jsonl, .csv, .parquet, .npz or .npy file"),
        ("out.csv", {"task": "raw"}, "raw tensors do not fit a .csv"),
        ("out.npz", {"top_k": 1}, "a .npz file holds raw tensors"),
        ("out.jsonl", {"task": "detect"}, "needs --decoder or --postprocess"),
        ("out.jsonl", {"task": "segment"}, "a mask needs one picture"),
        ("out.jsonl", {"task": "raw", "min_score": 0.5}, "--min-score does not apply"),
        ("out.jsonl", {"top_k": 0}, "at least 1"),
        ("out.jsonl", {"limit": 0}, "at least 1"),
        ("x.npz", {"overwrite": True}, "it would replace the input"),
    ],
)
def test_results_that_cannot_be_made_are_refused(results, flags, message, tmp_path):
    np.savez("x.npz", x=[[1.0, 2]])
    with pytest.raises(InputError, match=message):
        job(echo((1, 2)), "x.npz", results, **flags)
    assert [path.name for path in tmp_path.iterdir()] == ["x.npz"]


def test_a_second_softmax_gets_a_warning():
    save_digits("in/a.png")
    np.save("x.npy", np.ones((1, 2)))
    warning = "warning: the model gives probabilities, which --softmax flattens"
    assert warning in digit_job("in", softmax=True).notices
    assert warning not in job(echo((1, 2), np.float64), "x.npy", "x.jsonl", softmax=True).notices
