"""A damaged file of Shoal's own is passed over or refused, and never gives another exception."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from random import Random

import pytest

from shoal import InputError, ShoalError
from shoal.jobs.sinks.record import Record

from support import readers
from support.readers import mutant, sample


@pytest.mark.parametrize("read", readers.CACHES, ids=lambda read: read.__name__)
def test_a_mutant_of_a_cache_is_read_or_refused(read):
    random, refused = Random(0), 0
    for _ in range(100):
        refused += 1
        with suppress(ShoalError):
            refused -= bool(read(mutant(readers.CACHES[read], random)))
    assert refused > 0


@pytest.mark.parametrize("results", ["top.jsonl", "raw.npz"])
def test_a_mutant_of_a_record_resumes_or_is_refused(results):
    random, record = Random(0), sample(f"{results}.resume")
    outcomes = [readers.resume_record(results, mutant(record, random)) for _ in range(12)]
    assert False in outcomes


def test_a_record_whose_header_forbids_writing_can_be_overwritten():
    record = bytearray(sample("top.csv.resume"))
    record[18] = 128  # the version of SQLite's format that may write it
    assert not readers.resume_record("top.csv", bytes(record))


def test_a_record_that_hides_its_tables_can_be_overwritten():
    record = bytearray(sample("top.jsonl.resume"))
    record[104:106] = 0, 0  # the first page's count of tables, and where they start
    Path("hidden").write_bytes(record)
    with closing(Record(Path("hidden"), overwrite=True)) as fresh:
        fresh.start({"top": 1}, afresh=True)
    with closing(Record(Path("hidden"), overwrite=False)) as again:
        assert (again.settings(), len(again)) == ({"top": 1}, 0)


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE settings SET value = '{' WHERE name = '--task'",
        "UPDATE settings SET value = '7' WHERE name = 'INPUT'",
        "UPDATE rows SET ranking = 'first'",
        "UPDATE rows SET row = x'c1'",
        "UPDATE rows SET stamp = CAST(x'ff' AS TEXT)",
        "ALTER TABLE rows RENAME stamp TO stomp",
    ],
)
def test_a_changed_value_in_a_record_is_noticed(change):
    Path("changed").write_bytes(sample("raw.npz.resume"))
    with closing(sqlite3.connect("changed")) as record, record:
        record.execute(change)
    with pytest.raises(InputError, match="is damaged or not a resume record"):
        readers.resume("raw.npz", Path("changed").read_bytes())
    assert Path("raw.npz").read_bytes() == sample("raw.npz")
