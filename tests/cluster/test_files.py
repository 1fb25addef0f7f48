"""What a board reads and stores, with no Ray."""

import subprocess
import sys
from pathlib import Path

import msgpack
import pytest

import shoal.cluster
from shoal import ClusterError, InputError
from shoal.backends.host.plugins import Plugin
from shoal.cluster.auth.address import Address
from shoal.cluster.auth.token import Token
from shoal.cluster.controller.plugin_store import read_plugins, write_plugins
from shoal.cluster.protocol.host_status import read_host_status

from support.needs import tool


def test_a_token_is_private_and_survives_an_editor(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path / "home"))
    assert Token.stored() is None
    token = Token.new(tls=True)
    token.save()
    assert [path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")] == [0o700, 0o600]
    assert token not in repr([token])
    Token.path().write_bytes(f"\ufeff{token} \r\n".encode())
    assert Token.stored() == token
    assert Token.stored().is_for_tls


@pytest.mark.parametrize("data", [b"", b"short", b"cat: token: No such file", b"\xff" * 64])
def test_what_is_no_token_is_refused(data):
    with pytest.raises(InputError, match="the pipe holds no token"):
        Token.parse(data, "the pipe")


@pytest.mark.parametrize("text", ["", ":7", "pi:", "pi:0", "pi:65536", "pi:x", "::1", "ray://pi:7"])
def test_a_malformed_address_is_refused(text):
    with pytest.raises(ClusterError, match="HOST:PORT"):
        Address.parse(text)


def test_no_address_opens_more_than_was_asked():
    assert Address.parse("127.0.1.1").resolved() == ("127.0.0.1", 7465)
    with pytest.raises(ClusterError, match="by which boards reach the head"):
        Address.parse("0.0.0.0:7").resolved()


def test_the_record_of_plugins_keeps_its_format(tmp_path, caplog):
    path, plugins = tmp_path / "plugged", [(Plugin("a.py", b"x"), 30)]
    assert read_plugins(path) == []
    write_plugins(path, plugins)
    assert path.read_bytes() == b"\x82\xa7version\x01\xa7plugins\x91\x93\xa4a.py\xc4\x01x\x1e"
    assert read_plugins(path) == plugins
    path.write_bytes(path.read_bytes()[:-3])
    assert read_plugins(path) == []
    assert "left out" in caplog.text


def test_a_host_status_gives_the_hottest_zone_that_answers(tmp_path, monkeypatch):
    monkeypatch.setattr("shoal.backends.host.resources.MEMINFO", tmp_path / "proc/meminfo")
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text("MemFree:  1 kB\nMemAvailable:   2048 kB\n")
    assert read_host_status("1.0", tmp_path).celsius is None
    for number, reading in enumerate(["48312\n", "", "61500\n"]):
        zone = tmp_path / f"sys/class/thermal/thermal_zone{number}"
        zone.mkdir(parents=True)
        (zone / "temp").write_text(reading)
    status = read_host_status("1.0", tmp_path)
    assert (status.celsius, status.free_memory_bytes) == (61.5, 2 << 20)


def test_systemd_accepts_the_unit(tmp_path):
    (tmp_path / "shoal").symlink_to(sys.prefix)
    unit = Path(shoal.cluster.__file__).with_name("shoal.service")
    command = [tool("systemd-analyze"), "--user", "verify", unit]
    variables = {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
    verdict = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert verdict.returncode == 0, verdict.stderr
    assert "shoal.service" not in verdict.stderr


def test_an_unreadable_record_of_plug_ins_is_not_written_over(tmp_path):
    path, plugins = tmp_path / "plugged", [(Plugin("npu.py", b"source"), 30.0)]
    path.write_bytes(newer := msgpack.packb({"version": 99}))
    write_plugins(path, plugins)
    assert read_plugins(path) == plugins
    assert (tmp_path / "plugged.unreadable").read_bytes() == newer
