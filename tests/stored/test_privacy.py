"""Caches hold machine code and whole models, so they belong to one user."""

import errno
import os
import tempfile

import pytest

import shoal
from shoal import demo
from shoal.api.model_cache import CacheEntry
from shoal.backends.cache import DiskCache, cache_folder
from shoal.backends.gpu_acc import files

from support.readers import SAMPLES


@pytest.mark.parametrize(
    "write",
    [
        lambda: DiskCache("cpu").put("key", b"code"),
        lambda: CacheEntry("token").write(shoal.load(SAMPLES / "net.onnx"), {}),
        lambda: files.write(cache_folder() / "gpu-tuning.json", b"{}"),
    ],
    ids=["compiled", "prepared", "tuning"],
)
def test_whoever_writes_first_makes_the_folder_private(write):
    write()
    assert cache_folder().stat().st_mode & 0o077 == 0


def test_another_users_entry_is_a_miss(monkeypatch):
    cache = DiskCache("cpu")
    cache.put("key", b"code")
    assert cache.get("key") == b"code"
    if os.geteuid() == 0:
        os.chown(*cache.folder.iterdir(), 1, 1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert cache.get("key") is None


def test_an_entry_that_cannot_be_written_leaves_no_older_one(monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    CacheEntry("token").write(shoal.load(SAMPLES / "net.onnx"), {})
    monkeypatch.setattr(tempfile, "mkstemp", full)
    CacheEntry("token").write(shoal.load(demo.MODEL), {})
    with pytest.raises(shoal.ModelError, match="cannot be read"):
        CacheEntry("token").read()
