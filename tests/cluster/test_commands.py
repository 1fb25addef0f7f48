"""`shoal cluster` on loopback, as any user can run it, and Shoal on a Ray that is not its own."""

import json
import re
import tempfile
from pathlib import Path

import pytest

from support.cluster import eventually, plugin
from support.machines import Host, free_address, read, target


@pytest.fixture(scope="module")
def folder():
    """pytest's own are too deep for the path of a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture(scope="module")
def head(folder):
    head = Host(folder / "head")
    head.address = free_address()
    head.greeting = head.shoal(
        "cluster", "up", "--tls", "--address", head.address, "--name", "head"
    )
    yield head
    head.shoal("cluster", "down")
    eventually(lambda: not head.processes())
    assert not list(head.scratch.iterdir())


def test_a_board_joins_with_a_backend_that_only_it_has_installed(head, folder):
    board, site = Host(folder / "board"), folder / "site"
    (site / "npu-1.dist-info").mkdir(parents=True)
    (site / "npu-1.dist-info/METADATA").write_text("Name: npu\nVersion: 1\n")
    (site / "npu-1.dist-info/entry_points.txt").write_text("[shoal.backends]\nnpu = npu:Npu\n")
    plugin(site, "Npu")
    board.environment["PYTHONPATH"] = str(site)
    token = (head.home / "token").read_text().strip()
    joining = "cluster", "join", head.address, "--name", "board"
    try:
        board.shoal(*joining, "--token-file", head.home / "token")
        assert "already" in board.shoal(*joining, status=1)
        table = board.shoal("cluster", "status")
        assert "grpc" not in table
        assert re.search(r"^board +127\.0\.0\.1 .* Npu$", table, re.MULTILINE)
        assert re.search(r"head/\S+ is absent: .*No module named 'npu'", table)

        for host in (head, board):
            assert (host.home / "token").stat().st_mode & 0o777 == 0o600
            files = [*host.home.glob("boards/*"), *host.scratch.rglob("*")]
            places = [*filter(Path.is_file, files), *(p / "cmdline" for p in host.processes())]
            assert len(host.processes()) > 3
            assert not [place for place in places if token.encode() in read(place)]
        assert token not in head.greeting + table
        assert re.search(r"fingerprint (\w{8})", table)[1] in head.greeting
    finally:
        assert "has left" in board.shoal("cluster", "down")
    eventually(lambda: not board.processes())
    assert head.processes()


RECONNECTING = """
import itertools, os, signal, subprocess, sys
import numpy as np, pytest, ray, shoal
from shoal.cluster.ray_runtime import relay_client
from support.cluster import assert_same, chain, eventually, numbered
from support.machines import SHOAL

address, npu = sys.argv[1:]
model, items = chain(), numbered(300)
expected = list(shoal.compile(model, ["CpuRef"]).map(items))
signal.signal(signal.SIGPIPE, signal.SIG_DFL)

with shoal.Runtime(address) as runtime, shoal.Runtime(lane_timeout=0.2) as hasty:
    assert not ray.is_initialized()
    runtime.plug(npu)
    net, other = runtime.prepare(model, ["Npu"], batch_size=2), hasty.prepare(model, ["CpuRef"])
    written, filled = runtime.allocate((1, 8)), runtime.allocate((1, 8))
    written.write(items[7])
    net.run(written, into=filled)
    assert_same([other.run(filled)], [other.run(filled.read())])
    if not (child := os.fork()):
        with pytest.raises(shoal.ClusterError, match="a forked process"):
            net.run(written)
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

    stream = net.map(range(300), preprocess=lambda n: np.full((1, 8), n, np.float32))
    results = list(itertools.islice(stream, 20))
    relay_client.current._process.kill()  # as Ray does
    results += itertools.islice(stream, 140)
    with pytest.raises(shoal.ClusterError, match="lost"):
        filled.read()

    subprocess.run([*SHOAL, "cluster", "down"], check=True)
    with pytest.raises(shoal.ClusterError, match=f"lost the cluster's head at {address} for over"):
        other.run(items[0])
    waiting = net.submit(written)
    assert (written.read() == 7).all() and not waiting.done()
    subprocess.run([*SHOAL, "cluster", "up", "--address", address, "--name", "head"], check=True)
    assert_same([*results, *stream, waiting.result()], [*expected, expected[7]])
    assert net.stats().items_by_backend == {"Npu": 302}
    eventually(lambda: hasty._controller.is_connected() and other._deployment.network.lanes)
    assert_same([other.run(items[3])], [expected[3]])
print("it went on")
"""


def test_a_runtime_outlives_its_relay_and_a_restart_of_the_head(head, folder):
    said = head.python(RECONNECTING, head.address, plugin(folder, "Npu"))
    assert "it went on" in said
    assert "waiting up to 60 s" in said and "back in the cluster" in said
    assert "Traceback" not in said


def test_the_head_listens_on_loopback_only(head):
    files = {target(fd) for process in head.processes() for fd in process.glob("fd/*")}
    tables = (read(Path("/proc/net", name)).decode().splitlines()[1:] for name in ("tcp", "tcp6"))
    rows = [row.split() for table in tables for row in table]
    listening = [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in files]
    assert listening
    assert all("0100007F:" in address for address in listening), listening


REFUSALS = """
import json, socket, sys, time
import shoal
from shoal.cluster.ray_runtime import handshake, versions
from shoal.cluster.auth.address import Address
from shoal.cluster.ray_runtime.handshake import authenticated
from shoal.cluster.auth.token import Token

def refusal(address, token):
    start = time.monotonic() - time.process_time()
    try:
        with authenticated(Address.parse(address), [token]):
            return ""
    except shoal.ClusterError as error:
        assert time.monotonic() - time.process_time() - start < 5, error
        return str(error)

def as_version(name, version):
    stated = versions.head_versions
    handshake.head_versions = lambda head: stated(head) | {name: version}
    try:
        return refusal(head, token)
    finally:
        handshake.head_versions = stated

head, dead, token = sys.argv[1], sys.argv[2], Token.stored()
mute = socket.create_server(("127.0.0.1", 0))
print(json.dumps({
    "dead": refusal(dead, token),
    "mute": refusal("127.0.0.1:%d" % mute.getsockname()[1], token),
    "none": refusal(head, None),
    "plain": refusal(head, Token.new()),
    "wrong": refusal(head, Token.new(tls=True)),
    "Shoal": as_version("Shoal", "0.0.1"),
    "Ray": as_version("Ray", "2.1.0"),
    "Python": as_version("Python", "3.1.4"),
    "patch": as_version("Python", "%d.%d.99" % sys.version_info[:2]),
    "own": versions.own_versions(),
}))
"""


def test_each_refusal_is_quick_and_gives_the_fix(head):
    said = json.loads(head.python(REFUSALS, head.address, free_address()))
    assert "no cluster answers" in said["dead"]
    assert "check the port" in said["mute"]
    assert "copy the head's file `token`" in said["none"]
    assert "without TLS" in said["plain"]
    assert re.search(r"token \(\w{8}\).*copy the head's file", said["wrong"])
    for name, theirs in {"Shoal": "0.0.1", "Ray": "2.1.0", "Python": "3.1.4"}.items():
        assert f"{name} {theirs}, and this machine has {name} {said['own'][name]}" in said[name]
        assert f"install {name} {theirs[:3]}" in said[name]
    assert said["patch"] == ""


def test_a_refused_join_says_one_line_and_leaves_nothing(head, folder):
    board = Host(folder / "stranger")
    assert "--token-file" in board.shoal("cluster", "join", head.address, status=2)
    joining = "cluster", "join", head.address, "--token-file", "-"
    (line,) = board.shoal(*joining, input="tls-" + "0" * 64, status=1).splitlines()
    assert "copy the head's file `token`" in line
    assert not (board.home / "token").exists()
    assert not board.processes()
    assert "in no cluster" in board.shoal("unplug", "Npu", status=1)


# The quiet start: a bare one would probe addresses outside this machine.
PLAIN_RAY = """
import os, subprocess, sys
os.environ["RAY_USAGE_STATS_ENABLED"] = os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="the-token-of-a-plain-ray")
import ray, ray._private.node
ray._private.node.Node.start_api_server = lambda *args, **kwargs: None
ray.init("local", include_dashboard=False, num_cpus=1, _temp_dir=sys.argv[1])
address = ray.get_runtime_context().gcs_address

import shoal
from support.cluster import chain, eventually, numbered

OUTSIDER = '''
import sys, shoal
from support.cluster import chain, numbered
with shoal.Runtime(sys.argv[1]) as runtime:
    assert len(list(runtime.prepare(chain(), ["CpuRef"]).map(numbered(9)))) == 9
'''
with shoal.Runtime() as runtime:
    net = runtime.prepare(chain(), ["CpuRef"])
    subprocess.run([sys.executable, "-c", OUTSIDER, address], check=True)
    assert len(list(net.map(numbered(9)))) == 9
assert ray.get(ray.put(7)) == 7
eventually(lambda: not ray.util.list_named_actors(all_namespaces=True))
print("it is as it was")
"""


def test_a_ray_that_was_there_before_is_used_and_left_as_it_was(folder):
    host = Host(folder / "plain")
    assert "it is as it was" in host.python(PLAIN_RAY, host.scratch)
