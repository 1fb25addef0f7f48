"""A --preprocess function that yields, and which files it gets."""

import os

import numpy as np

import shoal

from support.jobs import echo, ids, job, rows, save_digits, write

MODEL = echo((1,))


def numbers(data):
    for word in data.split():
        yield shoal.Prepared(np.float32([float(word)]), context=len(word))


def described(outputs, context):
    return {"value": outputs["x_out"].item(), "digits": context}


def run():
    return job(MODEL, "in", preprocess=numbers, postprocess=described)


def test_each_yield_is_a_row_and_an_exception_keeps_those_before_it():
    write("in/a.dat", "1 22"), write("in/b.dat", ""), write("in/c.dat", "3 x 4")
    summary = run()
    assert (summary.total, summary.rows, summary.failed) == (3, 4, 1)
    *good, error = rows()
    assert good == [
        {"id": "a.dat", "part": 0, "value": 1, "digits": 1},
        {"id": "a.dat", "part": 1, "value": 22, "digits": 2},
        {"id": "c.dat", "part": 0, "value": 3, "digits": 1},
    ]
    assert error["id"] == "c.dat"
    assert "could not convert" in error["error"]
    assert run().ran == 0


def test_a_changed_file_replaces_all_of_its_rows():
    write("in/a.dat", "1 2 3"), write("in/b.dat", "4")
    run()
    os.utime(write("in/a.dat", "5"), (1, 1))
    assert run().ran == 1
    assert [row["value"] for row in rows()] == [5, 4]


def test_a_stray_photo_does_not_hide_the_other_files():
    write("in/a.dat", "1"), write("in/b.wav", "2")
    save_digits("in/cover.jpg")
    run()
    assert ids()[:2] == ["a.dat", "b.wav"]
