"""Real Ray nodes in namespaces of their own. One cluster serves all, and each test mends it."""

import ipaddress
import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from shoal import demo
from shoal.cli import invoke

from support.cluster import eventually, plugin
from support.jobs import line_count
from support.long_inputs import KINDS, lay_out
from support.machines import SHOAL, Rack
from support.needs import corpus, tool

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ITEMS = 5000
ADDRESS = "10.99.0.1:7465"
# Leaves a mark for the actor that has the item. While the file `slow` is there it takes its time,
# and ever more as the items run out, so that a job outlasts its faults on any machine.
HOOK = """
import os, pathlib, socket, time

def prepare(item):
    assert not os.listdir({inputs!r}) or socket.gethostname() == "desk"
    marks = pathlib.Path({marks!r})
    (marks / f"{{socket.gethostname()}} {{os.getpid()}}").touch()
    number = 100 * int(item.flat[0]) + int(item.flat[1])
    if (marks / f"hang {{number}}").exists():
        time.sleep(1e6)
    if (marks / "slow").exists():
        time.sleep(min(400 / ({items} - number), 1))
    return item
"""


@pytest.fixture(scope="module")
def rack():
    with Rack() as rack:
        head, one, two, desk = map(rack.add, ("head", "one", "two", "desk"))
        line = re.search(r"\| shoal (.*)", head.shoal("cluster", "up", "--address", head.ip))[1]
        one.environment["SHOAL_MEMORY_LIMIT"] = str(1 << 30)  # as on a board of 2 GB
        for board in (one, two):
            board.shoal(*line.split(), input=(head.home / "token").read_text())
        desk.carry_token(head)

        rack.marks = rack.folder / "marks"
        rack.marks.mkdir()
        items = np.random.default_rng(0).integers(-128, 128, (ITEMS, 8, 8, 1), np.int8)
        items[:, 0, 0, 0], items[:, 0, 1, 0] = divmod(np.arange(ITEMS), 100)
        np.save(rack.inputs / "items.npy", items)
        hook = HOOK.format(inputs=str(rack.inputs), marks=str(rack.marks), items=ITEMS)
        (rack.inputs / "hook.py").write_text(hook)
        desk.shoal(*job_arguments(rack, "calm"), "--in-process")
        rack.expected = (rack.inputs / "calm.jsonl").read_text()
        assert len(set(rack.expected.splitlines())) == ITEMS
        yield rack


def job_arguments(rack, name):
    items, hook, results = (rack.inputs / n for n in ("items.npy", "hook.py", f"{name}.jsonl"))
    return "run", demo.MODEL, items, "--preprocess", f"{hook}:prepare", "-o", results


class Job:
    """`shoal run` on the desk."""

    def __init__(self, rack, name, process):
        self.process, self._rack = process, rack
        self.results = rack.inputs / f"{name}.jsonl"

    def rows(self):
        return self.results.read_text().count("\n") if self.results.exists() else 0

    def await_mark(self, pattern):
        """The first such mark that is made from now on."""
        for mark in self._rack.marks.glob(pattern):
            mark.unlink()

        def made():
            assert self.process.poll() is None, self.process.stderr.read()
            return next(self._rack.marks.glob(pattern), None)

        return eventually(made, 180)

    def actor_on(self, board):
        """The id of a process that is at work there now."""
        return int(self.await_mark(f"{board.name} *").name.split()[1])

    def assert_goes_on(self):
        """Rows are in order, so those beyond all that was out show that it has run elsewhere."""
        goal = self.rows() + 60
        while (rows := self.rows()) < goal:
            eventually(lambda: self.rows() > rows, 10)

    def assert_finishes(self):
        (self._rack.marks / "slow").unlink(missing_ok=True)
        _, errors = self.process.communicate()
        assert self.process.returncode == 0, errors
        assert self.results.read_text() == self._rack.expected
        return errors


@contextmanager
def slow_job(rack, name):
    (rack.marks / "slow").touch()
    command = *SHOAL, *job_arguments(rack, name), "--address", ADDRESS
    with rack.machines["desk"].start(*command) as process:
        try:
            yield Job(rack, name, process)
        finally:
            if process.poll() is None:
                rack.machines["desk"].power_off()
                rack.machines["desk"].power_on()


def marking_plugin(rack, id, version):
    mark = f"open(f'{rack.marks}/{id}-{version}-{{os.uname().nodename}}', 'w').close()"
    return plugin(rack.inputs, id, running=mark)


@contextmanager
def traced(machine, *arguments):
    """Runs a board as a service would, and checks each address that it aims at."""
    trace = machine.scratch / "trace"
    calls = "trace=connect,sendto,sendmmsg"
    strace = tool("strace"), "-f", "--seccomp-bpf", "-s0", "-qq", "-e", calls, "-o", trace
    with machine.start(*strace, *SHOAL, "cluster", *arguments, "--foreground") as service:
        try:
            assert "10.99.0.1" in service.stdout.readline()
            yield
        finally:
            machine.shoal("cluster", "down")
            _, errors = service.communicate()
    assert service.returncode == 0, errors
    aims = set(re.findall(r'inet_(?:addr|pton)\([^"]*"(?:::ffff:)?([^"]+)"', trace.read_text()))
    assert "10.99.0.1" in aims
    assert all(ipaddress.ip_address(a).is_loopback or a.startswith("10.99.0.") for a in aims), aims


def test_idle_boards_are_small_and_show_their_status(rack):
    def settled():
        boards = rack.machines["desk"].boards("--address", ADDRESS)
        return "starting" not in json.dumps(boards) and boards

    boards = eventually(settled, 180)
    assert list(boards) == ["head", "one", "two"]
    for name, board in boards.items():
        assert (board["ip"], board["is_head"]) == (rack.machines[name].ip, name == "head")
        assert 0 < board["free_memory_bytes"] <= board["memory_bytes"]
        assert board["cores"] == len(os.sched_getaffinity(0))
        assert {b["id"] for b in board["backends"] if b["state"] == "ready"} >= {"CpuAcc", "CpuRef"}
        assert 100 < rack.machines[name].megabytes() < 500


def test_a_wrong_token_is_refused(rack):
    joining = "cluster", "join", ADDRESS, "--token-file", "-"
    (line,) = rack.machines["desk"].shoal(*joining, input="0" * 64, status=1).splitlines()
    assert f"the head at {ADDRESS} refuses this machine's token" in line


HEAVY_JOB = """
import itertools, sys, numpy as np, shoal
from support.cluster import chain
with shoal.Runtime(sys.argv[1]) as runtime:
    net = runtime.prepare(chain(1, rows=1 << 17), ["CpuRef"], boards=["one"])
    items = itertools.repeat(np.ones((1 << 17, 8), np.float32), 200)
    print(sum(outputs["y"].nbytes for outputs in net.map(items)) >> 20)
"""


def test_a_small_board_passes_more_than_its_store_holds_and_spills_nothing(rack):
    one, desk = rack.machines["one"], rack.machines["desk"]
    peak = 0
    with desk.start(sys.executable, "-c", HEAVY_JOB, ADDRESS) as job:
        while job.poll() is None:
            peak = max(peak, one.megabytes())
            for machine in (one, desk):
                assert not machine.maps_files_in(machine.scratch)
            time.sleep(0.5)
        assert job.stdout.read() == "800\n", job.stderr.read()  # MiB each way
    assert peak < 1024
    assert sum(path.stat().st_size for path in one.scratch.rglob("*") if path.is_file()) < 4 << 20


STREAMS = """
import sys, numpy as np, shoal
from support.stateful import decoded, decoder, firsts, frames, in_litert, open_decoder
address, model, features = sys.argv[1:]
with shoal.Runtime(address) as runtime:
    wake = runtime.prepare(model, ["CpuAcc"], boards=["one", "two"])
    large = runtime.prepare(decoder(40_000), ["CpuRef"], boards=["one", "two"])
    features, rows = np.load(features), frames(8, 1, 40_000)
    streams = [(wake.stream(), features, in_litert(model, features)) for _ in range(8)]
    streams += [(open_decoder(large), rows, decoded(rows)) for _ in range(8)]
    requests = [[s.submit(item) for item in items[: len(items) // 2]] for s, items, _ in streams]
    for sent in requests:
        sent[-1].result()
    print(*sorted(wake.stats().items_by_board.keys() & large.stats().items_by_board), flush=True)
    input()
    for (stream, items, _), sent in zip(streams, requests):
        sent += map(stream.submit, items[len(sent) :])
    for (_, _, expected), sent in zip(streams, requests):
        np.testing.assert_equal(firsts(request.result() for request in sent), expected)
    print("equal", large.stats().reissued > 0)
"""


def test_streams_go_on_when_their_board_loses_power(rack):
    two, desk = rack.machines["two"], rack.machines["desk"]
    files = (
        corpus("recent", n) for n in ("microwakeword_okay_nabu.tflite", "okay_nabu_features.npy")
    )
    with desk.start(sys.executable, "-c", STREAMS, ADDRESS, *files, stdin=subprocess.PIPE) as job:
        assert job.stdout.readline() == "one two\n", job.communicate("\n")
        two.power_off()
        printed, errors = job.communicate("\n")
    two.power_on()
    two.shoal("cluster", "join", ADDRESS)
    assert printed == "equal True\n", errors


def test_long_files_outlast_a_board_that_is_lost(rack):
    desk, two, running = rack.machines["desk"], rack.machines["two"], {}
    jobs = {rack.marks / kind: lay_out(kind, rack.marks / kind) for kind in KINDS}
    with ExitStack() as later:
        for folder, arguments in jobs.items():
            assert invoke([*map(str, arguments), "--in-process", "-o", f"{folder}/calm.jsonl"]) == 0
            (folder / "calls").write_text("")
            (folder / "hold").touch()
            command = *SHOAL, *arguments, "-o", folder / "out.jsonl", "--address", ADDRESS
            running[folder] = later.enter_context(desk.start(*command))
            later.callback((folder / "hold").unlink, missing_ok=True)
        shared = [folder for folder in jobs if folder.name != "stream"]  # which has one lane
        eventually(lambda: all("two" in (f / "calls").read_text() for f in shared), 180)
        two.power_off()
        assert [process.poll() for process in running.values()] == [None] * len(jobs)
        two.power_on()
        later.callback(two.shoal, "cluster", "join", ADDRESS)
        for folder in jobs:
            (folder / "hold").unlink()
        for folder, process in running.items():
            _, errors = process.communicate()
            assert process.returncode == 0, errors
            assert (folder / "out.jsonl").read_text() == (folder / "calm.jsonl").read_text()
            assert line_count(folder / "calls") < 1.5 * line_count(folder / "calm.jsonl")


def test_a_job_meets_every_fault_and_loses_nothing(rack):
    head, one, two, desk = (rack.machines[name] for name in ("head", "one", "two", "desk"))
    with slow_job(rack, "stormy") as job, ExitStack() as later:
        one.signal("KILL", job.actor_on(one))
        job.assert_goes_on()

        frozen = job.actor_on(head)
        head.signal("STOP", frozen)
        job.assert_goes_on()

        job.actor_on(two)
        two.power_off()
        job.assert_goes_on()
        eventually(lambda: not head.has_process(frozen))
        assert job.actor_on(head) != frozen

        job.actor_on(one)
        one.cut()
        job.assert_goes_on()
        eventually(lambda: "lost the cluster's head" in (one.home / "boards/one.log").read_text())
        one.heal()

        desk.shoal("plug", marking_plugin(rack, "Npu", 1), "--address", ADDRESS)
        job.await_mark("Npu-1-head")
        head.shoal("plug", "--replace", head.receive(marking_plugin(rack, "Npu", 2)))
        job.await_mark("Npu-2-head")

        two.power_on()
        later.enter_context(traced(two, "join", ADDRESS))
        job.await_mark("Npu-2-two")
        job.await_mark("Npu-2-one")

        head.shoal("unplug", "npu")
        for mark in rack.marks.glob("Npu-*"):
            mark.unlink()
        job.actor_on(two)
        later.close()  # `shoal cluster down` in mid-job
        assert two.processes() == []
        job.assert_finishes()
    assert not list(rack.marks.glob("Npu-*"))


OTHER_DRIVER = """
import os, sys, time, shoal
from support.cluster import chain
runtime = shoal.Runtime(sys.argv[1])
runtime.plug(sys.argv[2])
net = runtime.prepare(chain(), ["Shared"])
print(os.getpid(), flush=True)
while True:
    net.run([[1.0] * 8])
    time.sleep(0.1)
"""
# It takes only the other driver's model, and says when that is freed.
SHARED = """
from shoal.backends import Backend, CpuRef

class Shared(Backend):
    id = "Shared"

    def supports(self, node):
        return node.inputs[0].dtype == "float32"

    def compile(self, graph):
        reference = CpuRef().compile(graph)
        def run(*arrays):
            return reference(*arrays)
        run.close = lambda: open({mark!r}, "w").close()
        return run
"""


def test_neither_a_killed_driver_nor_full_load_disturbs_a_job(rack):
    head, one = rack.machines["head"], rack.machines["one"]
    freed, shared = rack.marks / "freed", head.scratch / "shared.py"
    shared.write_text(SHARED.format(mark=str(freed)))
    head.shoal("plug", shared)
    own = plugin(one.scratch, "Own", supports="False")
    with slow_job(rack, "shared") as job:
        with one.start(sys.executable, "-c", OTHER_DRIVER, ADDRESS, own) as other:
            pid = other.stdout.readline().strip()
            assert pid, other.stderr.read()
            before = job.actor_on(head), job.actor_on(one)
            assert not freed.exists()
            one.signal("KILL", pid)
        eventually(freed.exists)

        busy = "import time\nend = time.monotonic() + 18\nwhile time.monotonic() < end: pass"
        hogs = [
            subprocess.Popen([sys.executable, "-Sc", busy]) for _ in 3 * [*os.sched_getaffinity(0)]
        ]
        assert not any(hog.wait() for hog in hogs)
        assert (job.actor_on(head), job.actor_on(one)) == before
        job.assert_finishes()
    assert "Own" not in json.dumps(head.boards())


def jobs(machine):
    listed = json.loads(machine.shoal("jobs", "--json", "--address", ADDRESS))["jobs"]
    return {job["id"]: job for job in listed}


def test_a_job_is_seen_and_cancelled_from_another_machine(rack):
    one = rack.machines["one"]
    with slow_job(rack, "seen") as job:
        eventually(job.rows, 180)
        (seen,) = eventually(lambda: [j for j in jobs(one).values() if j["state"] == "running"])
        assert (seen["host"], seen["total"]) == ("desk", ITEMS)
        assert f"desk:{job.results}" in one.shoal("cluster", "status")
        assert "cancelled" in one.shoal("jobs", "cancel", seen["id"])
        assert f"job {seen['id']} was cancelled" in job.process.communicate()[1]
        assert rack.expected.startswith(job.results.read_text())


TROUBLED = """
import itertools, socket, sys, time, numpy as np, shoal
from support.cluster import chain

def load():
    assert socket.gethostname() != "one", "no such library"
    return np.copy

class Hook:
    __call__ = staticmethod(np.copy)
    __reduce__ = lambda self: (load, ())

with shoal.Runtime(sys.argv[1]) as runtime:
    # With a slow hook, one board is not enough.
    slow = lambda x: time.sleep(0.5) or x
    rows, hook = (1, Hook()) if sys.argv[2] == "hooks" else (1 << 17, slow)
    net = runtime.prepare(chain(1, rows=rows), ["CpuRef"], boards=["head", "one"], batch_size=1)
    items = itertools.repeat(np.ones((rows, 8), np.float32), 60)
    print("ran", len(list(net.map(items, preprocess=hook))), net.stats().items_by_board)
"""


def test_a_board_that_cannot_load_the_hooks_is_named_and_takes_no_items(rack):
    said = rack.machines["desk"].python(TROUBLED, ADDRESS, "hooks")
    assert "one takes no items: it cannot load the hooks: AssertionError: no such library" in said
    assert "ran 60 {'head': 60}" in said


def test_a_board_with_a_full_store_fails_no_item(rack):
    head, desk, full = rack.machines["head"], rack.machines["desk"], rack.add("full")
    (full.home / "run").mkdir(parents=True)
    for place in ("/dev/shm", full.home / "run"):
        full.run("mount", "-t", "tmpfs", "-o", "size=200m", "none", place)
    full.shoal("cluster", "join", ADDRESS, "--token-file", head.home / "token")
    full.run(
        "sh", "-c", "cat /dev/zero > /dev/shm/fill; cat /dev/zero > $SHOAL_HOME/run/fill; true"
    )
    try:
        said = desk.python(TROUBLED.replace('"one"]', '"full"]'), ADDRESS, "store")
    finally:
        full.power_off()
    assert "full takes no items" in said and "ran 60 {'head': 60}" in said


CAPTURE = """
import socket, sys, numpy as np, shoal, threading
from shoal.cluster.auth.token import Token
from shoal.graph.builder import Builder
from shoal.graph.ops import Dense
from support.cluster import as_model

tap, packets = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)), bytearray()
tap.bind(("eth0", 0))

def capture():
    while True:
        packets.extend(tap.recv(1 << 17))

threading.Thread(target=capture, daemon=True).start()
weights, builder = np.random.default_rng(0).random((64, 64), np.float32), Builder()
x = builder.input("x", (1, 64), np.float32)
y = builder.apply(Dense(), x, builder.constant(weights), builder.constant(weights[1]))
model = as_model(builder.finish({"y": y}))
with shoal.Runtime(sys.argv[1]) as runtime:
    runtime.prepare(model, ["CpuRef"]).run(np.ones((1, 64), np.float32))
secrets = Token.stored()[-32:].encode(), weights.tobytes()[:64]
print("captured", len(packets) > weights.nbytes, [secret in packets for secret in secrets])
"""


def test_the_link_carries_neither_the_token_nor_a_weight(rack):
    assert "captured True [False, False]" in rack.machines["desk"].python(CAPTURE, ADDRESS)


def test_a_rack_with_a_plain_token_moves_to_tls_and_needs_nothing_in_its_tmp():
    with Rack() as rack:
        head, desk = rack.add("head"), rack.add("desk")
        head.shoal("cluster", "up", "--address", head.ip, "--no-tls")
        desk.carry_token(head)
        assert "captured True [True, True]" in desk.python(CAPTURE, ADDRESS)
        head.shoal("cluster", "down")
        assert "with TLS" in head.shoal("cluster", "up", "--address", head.ip)
        assert not list(head.scratch.iterdir())
        assert "captured True [False, False]" in desk.python(CAPTURE, ADDRESS)
        desk.shoal("cluster", "join", ADDRESS)
        assert (desk.home / "token").read_text() == (head.home / "token").read_text()


def test_a_detached_job_outlives_its_terminal_its_link_its_head_and_bad_code(rack):
    head, one, desk = (rack.machines[name] for name in ("head", "one", "desk"))
    head.shoal("plug", "--replace", head.receive(marking_plugin(rack, "Kept", 1)))
    hung = ITEMS - 100
    for mark in ("slow", f"hang {hung}"):
        (rack.marks / mark).touch()
    command = *SHOAL, *job_arguments(rack, "alone"), "--address", ADDRESS, "--hook-timeout", 5
    # The shell hangs up its whole process group, as a terminal that closes does.
    shell = "setsid", "--wait", "sh", "-c", '"$@" --detach; trap "" HUP; kill -HUP 0', "sh"
    id = desk.run(*shell, *command).split()[0]
    log = desk.home / f"jobs/{id}.log"
    with desk.start(*SHOAL, "jobs", "watch", id) as watcher:
        job = Job(rack, "alone", watcher)
        eventually(lambda: job.rows() > 20, 180)

        desk.cut()
        time.sleep(30)
        desk.heal()
        job.await_mark("one *")

        head.cut()  # as when its power fails: it does not even refuse connections
        head.power_off()
        head.power_on()
        with traced(head, "up", "--address", head.ip):
            job.await_mark("Kept-1-one")
            wrong = plugin(rack.inputs, "Wrong", running="arrays = [0 * x for x in arrays]")
            head.shoal("plug", head.receive(wrong))
            eventually(lambda: "Wrong is taken off this network" in log.read_text(), 120)
            (rack.marks / "slow").unlink()
            assert (watcher.communicate(timeout=300), watcher.returncode)[1] == 3, log.read_text()
            assert jobs(head)[id]["state"] == "done"
    rows, expected = job.results.read_text().splitlines(), rack.expected.splitlines()
    assert json.loads(rows.pop(hung)) == {"id": hung, "error": "preprocess timed out after 5 s"}
    assert rows == expected[:hung] + expected[hung + 1 :]
    for line in (
        f"lost the cluster's head at {ADDRESS}; waiting",
        "one/CpuAcc left",
        "Wrong joined",
    ):
        assert line in log.read_text()
    one.shoal("cluster", "down")
    assert [machine.processes() for machine in (head, one, desk)] == [[], [], []]
