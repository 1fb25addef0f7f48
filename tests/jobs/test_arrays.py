"""Arrays in, and arrays out."""

from pathlib import Path

import numpy as np
import pytest

from shoal import InputError
from shoal.graph.quantization import Quantization

from support.jobs import echo, fed, ids, job, write
from support.memory import peak_bytes

X = np.arange(30, dtype=np.float32).reshape(5, 2, 3)
MODEL = echo((1, 2, 3))


@pytest.mark.parametrize(
    "stored", [X, X[:, None], np.asfortranarray(X), X.astype(">f4"), X.astype(np.float64)]
)
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_axis_0_is_items(save, stored, monkeypatch):
    monkeypatch.setattr("shoal.jobs.sources.arrays.BLOCK_BYTES", 50)
    name = "x.npy" if save is np.save else "x.npz"
    save(name, stored) if save is np.save else save(name, x=stored)
    job(MODEL, name)
    assert ids() == [0, 1, 2, 3, 4]
    np.testing.assert_array_equal(fed(), X[:, None])


def test_npz_is_keyed_by_input_name():
    np.savez("in.npz", b=-X, a=X)
    job(echo((1, 2, 3), inputs=("a", "b")), "in.npz", "out.npz")
    with np.load("out.npz") as results:
        assert results["ids"].tolist() == [0, 1, 2, 3, 4]
        np.testing.assert_array_equal(results["a_out"], X)
        np.testing.assert_array_equal(results["b_out"], -X)
        assert results["failed_ids"].size == results["errors"].size == 0


def test_rows_of_several_files_carry_the_files_name():
    np.save("a.npy", X[:2])
    np.save("b.npy", X[:1])
    job(MODEL, ["a.npy", "b.npy"])
    assert ids() == ["a.npy#0", "a.npy#1", "b.npy#0"]


def test_floats_are_quantised_and_nan_is_one_failed_item():
    np.save("x.npy", [[0, 1.1, -1000], [np.nan, 0, 0], [1000, -2, 3]])
    job(echo((1, 3), np.int8, Quantization.per_tensor(0.5, 10)), "x.npy", "out.npz")
    with np.load("out.npz") as results:
        assert results["x_out"].dtype == np.int8
        assert results["x_out"].tolist() == [[10, 12, -128], [127, 6, 16]]
        assert (results["ids"].tolist(), results["failed_ids"].tolist()) == ([0, 2], [1])
        assert "NaN cannot be quantised" in results["errors"][0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X.astype(np.int32)}, "must be an array of float32, not int32"),
        ({"x": X[:, 0]}, r"must have shape \[1, 2, 3\], not \[3\]"),
        ({"y": X}, r"inputs are \['x'\], not \['y'\]"),
        ({"x": X, "y": X[:2]}, "x has 5, y has 2"),
        ({"x": np.float32(1)}, "has no rows"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(arrays, message):
    np.savez("x.npz", **arrays)
    with pytest.raises(InputError, match=message):
        job(MODEL, "x.npz")


class Telltale:
    def __reduce__(self):
        return Path("unpickled").touch, ()


@pytest.mark.parametrize(("save", "name"), [(np.save, "x.npy"), (np.savez, "x.npz")])
def test_pickles_are_never_loaded(save, name):
    save(name, np.array([Telltale()]))
    with pytest.raises(InputError, match="pickled objects"):
        job(MODEL, name)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(("save", "name"), [(np.save, "x.npy"), (np.savez, "x.npz")])
@pytest.mark.parametrize("length", [0, 20, -8])
def test_a_truncated_file_is_refused(save, name, length):
    save(name, X)
    write(name, Path(name).read_bytes()[:length])
    with pytest.raises(InputError, match=f"cannot read {name}"):
        job(MODEL, name)


def test_outputs_of_varying_shape_are_stored_flat_beside_their_shapes():
    def head(outputs):
        count = int(outputs["x_out"].flat[0]) // 6
        return {"rows": np.ones((count, 2)), "name": "n" * count} | (
            {"odd": [7]} if count % 2 else {}
        )

    np.save("x.npy", X[:3])
    job(MODEL, "x.npy", "out.npz", postprocess=head)
    with np.load("out.npz") as results:
        assert results["rows"].tolist() == [1.0] * 6
        assert results["rows.shapes"].tolist() == [[0, 2], [1, 2], [2, 2]]
        assert results["name"].tolist() == ["", "n", "nn"]
        assert (results["odd"].tolist(), results["odd.shapes"].tolist()) == ([7], [[0], [1], [0]])


def test_memory_does_not_grow_with_the_arrays():
    count, shape = 1200, (128, 256)  # 157 MB in, and as much out
    np.lib.format.open_memmap("x.npy", "w+", np.float32, (count, *shape))[:, 0, 0] = range(count)
    peak = peak_bytes(lambda: job(echo((1, *shape)), "x.npy", "out.npz"))
    assert peak < Path("x.npy").stat().st_size * 0.75
    with np.load("out.npz") as results:
        assert results["x_out"][:, 0, 0].tolist() == list(range(count))


def test_no_row_of_a_damaged_archive_gets_a_result(monkeypatch):
    monkeypatch.setattr("shoal.jobs.sources.arrays.BLOCK_BYTES", 20_000)
    np.savez("x.npz", x=np.ones((3, 10_000), np.float32))
    write("x.npz", Path("x.npz").read_bytes().replace(b"\x80\x3f", b"\x80\x4f", 1))
    assert job(echo((1, 10_000)), "x.npz").failed == 3
