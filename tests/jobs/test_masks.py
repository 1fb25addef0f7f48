"""Each row's mask is its own, and whole on the disk before the row counts."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from shoal import InputError

from support.jobs import echo, encoded, job, rows, write

MODEL = echo((1, 4, 4, 1), np.uint8)
MASKS = Path("out.jsonl.masks")


def segment(inputs, results="out.jsonl", **options):
    return job(MODEL, inputs, results, task="segment", **options)


def save_photos(*names):
    """Each has a width of its own."""
    for width, name in enumerate(names, 1):
        write(name, encoded(np.zeros((4, width), np.uint8)))


def widths():
    found = []
    for row in rows():
        with Image.open(row["mask"]) as mask:
            found.append(mask.width)
    return found


@pytest.mark.parametrize(
    "names",
    [
        ["../x.png", "__/x.png"],
        ["A.png", "a.png"],
        ["\xe9.png", "e\u0301.png"],
        ["a.png", "a.png.png/b.png"],
        ["a.png.png/b.png", "a.png"],
        ["x" * 251 + ".png", "\udcff.png"],
    ],
)
def test_two_ids_never_share_a_mask_even_across_runs(names):
    Path("in").mkdir()
    save_photos(*(f"in/{name}" for name in names))
    write("in/list.txt", os.fsencode("\n".join(names)))
    segment("in/list.txt", limit=1)
    assert segment("in/list.txt").ran == 1
    assert widths() == [1, 2]
    assert len({row["mask"].casefold() for row in rows()}) == 2
    assert segment("in/list.txt").ran == 0


@pytest.mark.parametrize("results", ["out.jsonl", "-out.csv"])
def test_a_damaged_mask_is_made_again(results):
    save_photos("in/a.png", "in/b.png")
    segment("in", results)
    mask = Path(f"{results}.masks/a.png.png")
    whole = mask.read_bytes()
    for damaged in (b"", whole[:-20], whole[:100] + bytes(range(50)) + whole[150:]):
        mask.write_bytes(damaged)
        assert (segment("in", results).ran, mask.read_bytes()) == (1, whole)


def test_a_mask_and_its_folders_are_synced_before_its_row_is_recorded(synced_before_rows):
    save_photos("in/day/a.png")
    segment("in")
    (before,) = synced_before_rows
    assert {path.stat().st_ino for path in (MASKS, *MASKS.rglob("*"))} <= before


def test_masks_go_with_their_rows_and_other_files_stay():
    save_photos("in/a.png", "in/b.png", "in/c.png", "in/day/d.png")
    segment("in")
    save_photos(MASKS / "mine.png")
    Path("in/a.png").unlink()
    write("in/b.png", "no longer a photo")

    def left():
        return sorted(path.name for path in MASKS.iterdir())

    segment("in")
    assert left() == ["a.png.png", "c.png.png", "day", "mine.png"]
    segment("in", prune=True)
    assert left() == ["c.png.png", "day", "mine.png"]
    segment("in/c.png", overwrite=True)
    assert left() == ["c.png.png", "mine.png"]


def test_masks_stay_with_rows_whose_ids_change():
    save_photos("in/a.png", "more/a.png")
    segment("in")
    assert segment(["in", "more"]).ran == 1
    assert widths() == [1, 2]


def test_masks_that_are_inputs_are_not_replaced():
    save_photos("in/a.png")
    segment("in")
    with pytest.raises(InputError, match="would replace the input"):
        segment(write("list.txt", f"{MASKS}/a.png.png"), overwrite=True)
    assert widths() == [1]


def test_a_link_among_the_masks_leads_to_no_photo():
    save_photos("in/day/a.png", "in/day/a.png.png")
    MASKS.mkdir()
    (MASKS / "day").symlink_to("../in/day")
    before = Path("in/day/a.png.png").read_bytes()
    segment("in", overwrite=True)
    assert (widths(), Path("in/day/a.png.png").read_bytes()) == ([1, 2], before)
