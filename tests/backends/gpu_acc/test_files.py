"""The program cache and the tuning file save time, and nothing in them can do harm."""

import json
import random

import pytest

from shoal import BackendError
from shoal.backends.gpu_acc import cl_context
from shoal.testing import cases, check_backend

from support.opencl import gpu_acc, unoptimised

SMALL = cases("activation/relu/float32")
TUNABLE = cases("depthwise/1d/float32")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path / "cache"))


def run(chosen=SMALL, **options):
    """Checks a new backend, and returns what it gave the driver: "compile" or "load"."""
    backend, calls = gpu_acc(tiling="blocks", **options), []
    for name in ("compile", "load"):
        real = getattr(backend.gpu, name)
        setattr(backend.gpu, name, lambda x, name=name, real=real: calls.append(name) or real(x))
    with unoptimised(backend):
        assert check_backend(backend, chosen)
    return calls


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "programs.armnn"
    assert run(cache_file=path) == ["compile"]
    return path.read_bytes()


def test_a_second_compile_builds_no_source(tmp_path, caplog):
    assert [run(), run()] == [["compile"], ["load"]]
    assert not caplog.text
    (entry,) = (tmp_path / "cache" / "opencl").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert run() == ["compile"]
    assert "damaged" in caplog.text


def test_a_copied_file_serves_and_grows(saved, tmp_path, caplog):
    path = tmp_path / "copy.armnn"
    path.write_bytes(saved)
    assert run(cache_file=path) == ["load"]
    assert run(cases("activation/tanh/*"), cache_file=path) == ["compile"]
    assert run(cache_file=path) == ["load"]
    assert len(cl_context.loads(path.read_bytes())) == 2
    assert not caplog.text


def rewritten(data, change):
    ((name, binary),) = cl_context.loads(data).items()
    return cl_context.dumps(dict([change(name, binary)]))


@pytest.mark.parametrize(
    ("spoil", "notice"),
    [
        (lambda data: b"", "not a ClContext"),
        (lambda data: data[:40], "damaged"),
        (lambda data: rewritten(data, lambda n, b: (n, b[:-1] + b"!")), "damaged programs"),
        (lambda data: rewritten(data, lambda n, b: (n[:8] + n[9:], b)), "another device, driver"),
    ],
)
def test_a_spoilt_file_never_reaches_the_driver(saved, spoil, notice, tmp_path, caplog):
    path = tmp_path / "spoilt.armnn"
    path.write_bytes(spoil(saved))
    assert [run(cache_file=path), run(cache_file=path)] == [["compile"], ["load"]]
    (record,) = caplog.records
    assert notice in record.message


def test_a_file_that_cannot_be_written_is_a_notice(tmp_path, caplog):
    assert run(cache_file=tmp_path) == ["compile"]
    assert "cannot be saved" in caplog.text


def test_the_container_has_arm_nns_layout():
    """Laid out by hand from the schema and the FlatBuffers format."""
    data = bytes.fromhex(
        "10000000 41524d4e"  # the root table is at 16; ARMN
        "0600 0800 0400 0000 08000000 04000000"  # its vtable; the table, with `programs`
        "01000000 0c000000"  # one program, at 40
        "0800 0c00 0400 0800 08000000 08000000 0c000000"  # its vtable; `name` and `binary`
        "02000000 68690000 03000000 01020300"
    )
    assert cl_context.loads(data) == {"hi": b"\1\2\3"}
    assert cl_context.loads(cl_context.dumps({"a": b"\0", "b": b""})) == {"a": b"\0", "b": b""}


def test_any_damage_to_the_container_is_a_value_error():
    data, dice, refused = cl_context.dumps({"name": b"binary", "other": b"x"}), random.Random(0), 0
    for _ in range(2000):
        damaged = bytearray(data)
        damaged[dice.randrange(len(data))] = dice.randrange(256)
        try:
            cl_context.loads(bytes(damaged))
        except ValueError:
            refused += 1
    assert refused > 500


def test_tuning_keeps_the_fastest_and_is_not_repeated(tmp_path, monkeypatch):
    from shoal.backends.gpu_acc.tuner import Tuner

    path, timed, real = tmp_path / "tuning.json", {}, Tuner.times

    def times(tuner, launches, items):
        """The device's own times, but for the last schedule, which wins."""
        timed.update(zip(launches, [*real(tuner, launches, items)[:-1], 0.0], strict=True))
        return list(timed.values())

    monkeypatch.setattr(Tuner, "times", times)
    assert run(TUNABLE, tuning="rapid", tuning_file=path) == ["compile", "compile"]
    *losers, winner = timed
    assert [0 < timed[launch] < 1 for launch in losers] == [True, True]
    assert winner.schedule.label in path.read_text()
    assert run(TUNABLE, tuning="rapid", tuning_file=path) == ["load"]
    assert run(TUNABLE, tuning_file=path) == ["load"]
    assert run(TUNABLE) == ["compile"]  # the untuned schedule is another program

    content = json.loads(path.read_text())
    for layers in content["devices"].values():
        layers.update(dict.fromkeys(layers, ("depthwise BLOCK_H=#error", 3)))
    path.write_text(json.dumps(content))
    assert run(TUNABLE, tuning_file=path) == ["load"]


@pytest.mark.parametrize(
    "text",
    [b"", b"\xff\xfe{", b"[]", b'{"version": 2}', b'{"version": 1, "devices": {"d": {"k": 7}}}'],
)
def test_a_damaged_tuning_file_is_a_notice(text, saved, tmp_path, caplog):
    (tmp_path / "tuning.json").write_bytes(text)
    (tmp_path / "programs").write_bytes(saved)
    assert run(tuning_file=tmp_path / "tuning.json", cache_file=tmp_path / "programs") == ["load"]
    assert "tuning.json is damaged" in caplog.text


def test_a_wrong_level_lists_the_right_ones():
    with pytest.raises(BackendError, match=r"rapid.*exhaustive.*not 'fast'"):
        gpu_acc(tuning="fast")
