"""The queue, with a backend that works only when a test lets it."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from shoal.serve.errors import Refused
from shoal.serve.options import ServeOptions
from shoal.serve.queue import Queue, Slot

from support.cluster import eventually, plugin
from support.machines import Host
from support.serving import finish, infer, request_for, save_model, serving

QUEUE = 24
INFER = "/v2/models/net/infer"
GATED = """
while os.path.exists({gate!r}):
    time.sleep(0.005)
with open({log!r}, "a") as log:
    print(int(number), file=log)
"""
MEMORY = "process_resident_memory_bytes"


@contextmanager
def gated_server(folder):
    gate, log = folder / "gate", folder / "computed"
    (folder / "plugins").mkdir()
    plugin(folder / "plugins", "Gated", running=GATED.format(gate=str(gate), log=str(log)))
    row = {"x": np.zeros((1, 4), np.float32)}
    model = save_model(folder / "net.onnx", "y = Neg(x)", row, dynamic=[1])
    flags = ("--plugin-dir", folder / "plugins", "--backends", "Gated", "--max-queue", QUEUE)
    with serving(Host(folder), model, *flags, "--threads", 1) as server:
        server.gate, server.computed = gate, log
        try:
            yield server
        finally:
            gate.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with gated_server(tmp_path_factory.mktemp("load")) as server:
        for _ in range(10):  # so that its pace is known
            server.ask(INFER, request_for([[0]]))
        yield server


@pytest.fixture
def server(shared):
    """With its gate shut, and its backend's slots taken."""
    shared.gate.touch()
    blockers = [queued(shared, [0])[0] for _ in range(4)]
    shared.computed.write_text("")
    yield shared
    shared.gate.unlink(missing_ok=True)
    assert [finish(blocker).status for blocker in blockers] == [200] * 4
    eventually(lambda: shared.metric("shoal_queue_requests") == 0)
    assert shared.metric("shoal_queue_bytes") == 0


def queued(server, numbers, **parameters):
    goal = server.metric("shoal_queue_requests") + len(numbers)
    sent = [server.begin(INFER, request_for([[n]], **parameters)) for n in numbers]
    eventually(lambda: server.metric("shoal_queue_requests") == goal)
    return sent


def computed(server):
    return [int(line) for line in server.computed.read_text().split() if line != "0"]


def answers(connections):
    bodies = [finish(connection).json for connection in connections]
    return [body.get("error") or -body["outputs"][0]["data"][0] for body in bodies]


def test_requests_that_wait_together_share_batches(server):
    before = server.metric("shoal_backend_batches_total", backend="Gated")
    waiting = queued(server, range(1, 21))
    server.gate.unlink()
    assert answers(waiting) == list(range(1, 21))
    assert server.metric("shoal_backend_batches_total", backend="Gated") - before < 20


def test_a_lower_number_is_a_higher_priority(server):
    priorities = {1: 100, 2: 0, 3: 1}
    waiting = [queued(server, [n], priority=priority)[0] for n, priority in priorities.items()]
    server.gate.unlink()
    assert answers(waiting) == [1, 2, 3]
    assert computed(server) == [3, 2, 1]


def test_a_timeout_is_in_microseconds_and_saves_the_work(server):
    patient = queued(server, [1], timeout=600_000_000)
    with server.client() as client, pytest.raises(InferenceServerException, match=r"504.*deadline"):
        infer(client, "net", {"x": np.full((1, 1), 2, np.float32)}, timeout=100_000)
    server.gate.unlink()
    assert answers([*patient, server.begin(INFER, request_for([[3]]))]) == [1, 3]
    assert sorted(computed(server)) == [1, 3]


def test_a_full_queue_refuses_at_once_and_holds_no_more(server):
    waiting = queued(server, range(1, QUEUE - 3))
    body = request_for(np.ones((1, 100_000)))

    def flood(count):
        with ThreadPoolExecutor(16) as clients:
            replies = list(clients.map(lambda _: server.ask(INFER, body), range(count)))
        assert {(r.status, r.headers["retry-after"]) for r in replies} == {(503, "1")}
        assert "the queue is full, with 24 requests" in replies[0].json["error"]
        return server.metric(MEMORY)

    before = flood(2 * QUEUE)
    assert flood(10 * QUEUE) - before < 0.1 * 10 * QUEUE * len(body)
    assert server.ask("/v2/health/ready").status == 200
    server.gate.unlink()
    assert answers(waiting) == list(range(1, QUEUE - 3))
    assert server.metric("shoal_requests_total", status="503") == 12 * QUEUE


def test_a_queue_is_bounded_in_bytes_too():
    queue = Queue(ServeOptions(max_body=200))
    with Slot(queue) as first, Slot(queue) as second:
        first.hold(200 << 20)
        second.hold(56 << 20)
        with pytest.raises(Refused, match="full, with 256 MiB"):
            second.hold(57 << 20)
    assert (queue.requests, queue.nbytes) == (0, 0)


def test_clients_that_hang_up_leave_nothing(server):
    padded, descriptors = request_for([[7]]).ljust(1 << 20), server.metric("process_open_fds")

    def hang_up(rounds):
        for _ in range(rounds):
            waiting = [server.begin(INFER, padded) for _ in range(5)]
            sending = [server.begin(INFER, padded, 2 * len(padded)) for _ in range(5)]
            eventually(lambda: server.metric("shoal_queue_requests") == 14)
            for connection in waiting + sending:
                connection.close()
            eventually(lambda: server.metric("shoal_queue_requests") == 4)
        return server.metric(MEMORY)

    before = hang_up(2)
    assert hang_up(15) - before < 20 << 20  # of 150 MiB that were sent
    assert server.metric("shoal_requests_total", status="499") == 170
    eventually(lambda: server.metric("process_open_fds") <= descriptors)
    server.gate.unlink()
    assert answers([server.begin(INFER, request_for([[1]]))]) == [1]
    assert computed(server) == [1]


def is_refusing(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def process_group(leader):
    members = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(ProcessLookupError):
            if os.getpgid(pid := int(folder.name)) == leader:
                members.append(pid)
    return members


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_requests_finish(tmp_path, stop):
    """It goes to the whole process group, as from a terminal or `timeout`."""
    with gated_server(tmp_path) as server:
        assert process_group(server.process.pid) == [server.process.pid]
        server.gate.touch()
        waiting, body = queued(server, [1, 2, 3, 4, 5]), request_for([[6]])
        sending = server.begin(INFER, body[:9], len(body))
        eventually(lambda: server.metric("shoal_queue_requests") == 6)
        with socket.create_connection(("127.0.0.1", server.port)):  # idle, so not waited for
            os.killpg(server.process.pid, stop)
            eventually(lambda: is_refusing(server.port))
            sending.sendall(body[9:])
            server.gate.unlink()
            assert answers([*waiting, sending]) == [1, 2, 3, 4, 5, 6]
            assert server.process.wait(60) == 0
