"""A server on a cluster that changes under it."""

import os
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

from support.cluster import eventually, plugin
from support.machines import Host, free_address
from support.serving import infer, save_model, serving

pytestmark = pytest.mark.slow

CLIENTS = 16


@pytest.fixture
def boards():
    with ExitStack() as stack:
        # pytest's own folders are too deep for the path of a socket.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        head, other = Host(folder / "head"), Host(folder / "other")
        head.address = free_address()
        head.shoal("cluster", "up", "--address", head.address, "--name", "head")
        stack.callback(head.shoal, "cluster", "down")
        other.carry_token(head)
        other.shoal("cluster", "join", head.address, "--name", "other")
        stack.callback(kill, other)
        yield head, other


def kill(board):
    while processes := board.processes():
        for process in processes:
            with suppress(ProcessLookupError):
                os.kill(int(process.name), signal.SIGKILL)


@pytest.mark.timeout(900)
def test_no_request_fails_when_a_board_dies_and_a_plug_in_arrives(boards, tmp_path):
    head, other = boards
    model = save_model("net.onnx", "y = Neg(x)", {"x": np.zeros((1, 4), np.float32)})
    done = threading.Event()

    def send(number):
        count = 0
        with server.client(network_timeout=300) as client:
            while not done.is_set():
                x = np.array([[number, count, 0, 1]], np.float32)
                np.testing.assert_array_equal(infer(client, "net", {"x": x})["y"], -x, strict=True)
                count += 1
        return count

    def works(**device):
        goal = server.metric("shoal_backend_items_total", **device) + 2 * CLIENTS
        eventually(lambda: server.metric("shoal_backend_items_total", **device) >= goal, 120)

    with serving(head, model, "--address", head.address) as server:
        with ThreadPoolExecutor(CLIENTS) as clients:
            counts = clients.map(send, range(CLIENTS))
            try:
                works(board="head")
                works(board="other")
                kill(other)
                eventually(lambda: not server.metric("shoal_backend_up", board="other"))
                works(board="head")
                head.shoal("plug", plugin(tmp_path, "Npu"), "--address", head.address)
                # It computes on the head's cores, so the planner may leave it out once it is timed.
                eventually(lambda: server.metric("shoal_backend_items_total", backend="Npu"), 120)
                works(board="head")
            finally:
                done.set()
        total = sum(counts)
        assert server.metric("shoal_requests_total", status="200") == total
        assert server.metric("shoal_requests_total") == total
