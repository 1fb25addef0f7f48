import os

import pytest

from shoal.jobs.sinks.record import Record


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def synced_before_rows(monkeypatch):
    """For each row that is recorded, the inodes that had been synced by then."""
    synced, recorded, fsync, add = set(), [], os.fsync, Record.add

    def spy(record, entries):
        entries = list(entries)
        recorded.extend(set(synced) for _ in entries)
        add(record, entries)

    monkeypatch.setattr(os, "fsync", lambda file: synced.add(os.fstat(file).st_ino) or fsync(file))
    monkeypatch.setattr(Record, "add", spy)
    return recorded
