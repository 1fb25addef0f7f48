"""Shoal's kernels in a Ray Data pipeline."""

import numpy as np
import pyarrow
import pytest
import ray.data
from pyarrow import parquet

import shoal
from shoal import demo

from support.jobs import echo, held_out
from support.litert import reference


def test_a_pipeline_reads_parquet_on_real_ray_data(embedded_ray, tmp_path):
    images = (held_out(20)[0] - 128).view(np.int8)
    column = pyarrow.array(list(images.reshape(20, -1)))
    parquet.write_table(pyarrow.table({"key": range(20), "pixels": column}), tmp_path / "x.parquet")
    scored = ray.data.read_parquet(tmp_path / "x.parquet").map_batches(
        shoal.Predictor,
        fn_constructor_args=(demo.MODEL.read_bytes(), ["CpuAcc"]),
        fn_constructor_kwargs={"columns": "pixels"},
        compute=ray.data.ActorPoolStrategy(size=1),
        num_cpus=0.25,
        batch_size=8,
    )
    rows = sorted(scored.take_all(), key=lambda row: row["key"])
    assert [sorted(row) for row in rows] == [["key", "scores"]] * 20
    expected = [reference(demo.MODEL, image.reshape(1, 8, 8, 1))[0][0] for image in images]
    np.testing.assert_array_equal([row["scores"] for row in rows], expected)


def objects(values):
    return np.fromiter(values, object)


def test_columns_may_be_tensors_or_nested_lists():
    predictor = shoal.Predictor(echo((1, 2, 3), inputs=("a", "b")), "CpuRef")
    x = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    result = predictor({"a": x, "b": objects(map(objects, -x))})
    np.testing.assert_array_equal([result["a_out"], result["b_out"]], [x, -x])


def test_preprocess_makes_items_and_rows_may_differ_in_shape():
    model = echo((1, None), np.uint8)
    predictor = shoal.Predictor(
        model, "CpuRef", columns="file", preprocess=lambda data: np.frombuffer(data, np.uint8)
    )
    result = predictor({"file": objects([b"a", b"bc"])})
    assert [row.tolist() for row in result["x_out"]] == [[97], [98, 99]]


def test_a_missing_or_wrong_column_is_named():
    predictor = shoal.Predictor(echo((1, 2)), "CpuRef")
    with pytest.raises(shoal.InputError, match=r"no column 'x' among \['y'\]"):
        predictor({"y": np.zeros((1, 2))})
    with pytest.raises(shoal.InputError, match=r"must have shape \[1, 2\]"):
        predictor({"x": np.zeros((1, 3))})
