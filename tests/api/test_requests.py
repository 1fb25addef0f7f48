"""`run`, `submit` and `map` on real actors."""

import asyncio
import concurrent.futures
import itertools
import threading

import numpy as np
import pytest

import shoal

from support.cluster import assert_same, chain, eventually, fork, numbered, plugin

MODEL = chain()
reference = shoal.compile(MODEL, ["CpuRef"])


@pytest.fixture(scope="module")
def shared(embedded_ray):
    with shoal.Runtime() as runtime:
        yield runtime


@pytest.fixture(scope="module")
def net(shared):
    return shared.prepare(MODEL, ["CpuRef"])


class Gate:
    """A device that notes each item's number, and holds on to item -1 until it is let go."""

    def __init__(self, runtime, folder):
        self._log, self._open = folder / "log", folder / "open"
        running = (
            f"with open({str(self._log)!r}, 'a') as log: print(int(number), file=log)\n"
            f"while number == -1 and not os.path.exists({str(self._open)!r}): time.sleep(0.01)"
        )
        runtime.plug(plugin(folder, "Gate", running=running))
        self.runtime = runtime

    @property
    def seen(self):
        return [int(line) for line in self._log.read_text().split()]

    def blocked_network(self):
        self._log.write_text("")
        self._open.unlink(missing_ok=True)
        net = self.runtime.prepare(chain(1), ["Gate"])
        list(net.map(numbered(3)))
        self._log.write_text("")
        self.blocker = net.submit(item(-1))
        eventually(lambda: self.seen)
        return net

    def let_go(self):
        self._open.touch()


@pytest.fixture(scope="module")
def gate(shared, tmp_path_factory):
    gate = Gate(shared, tmp_path_factory.mktemp("gate"))
    yield gate
    gate.let_go()


def item(number):
    return np.full((1, 8), number, np.float32)


def test_every_form_of_item_gives_the_same(net):
    x = np.arange(8, dtype=np.float32)
    forms = [x, x[None], [x], {"x": x}, x.astype(np.float64)]
    assert_same([net.run(form) for form in forms], [reference.run(x)] * len(forms))
    assert_same(list(net.map(forms)), [reference.run(x)] * len(forms))


def test_a_bad_item_is_refused_at_once(net):
    with pytest.raises(shoal.InputError, match=r"'x' must have shape \[1, 8\], not \[7\]"):
        net.submit(np.zeros(7, np.float32))
    with pytest.raises(shoal.InputError, match="priority must be one of"):
        net.submit(item(0), priority="urgent")
    with pytest.raises(shoal.InputError, match="a deadline must be a number"):
        net.submit(item(0), deadline=float("nan"))


def test_inputs_are_copied_and_outputs_are_the_callers(net):
    x = item(0)

    def reused():
        for number in range(300):
            x[:] = number
            yield x

    results = list(net.map(reused()))
    assert_same(results, list(reference.map(numbered(300))))
    assert all(r["y"].flags.owndata and r["y"].flags.writeable for r in results)


def test_map_reads_a_bounded_way_ahead_of_an_endless_source(net):
    counter = itertools.count()
    results = net.map(map(item, counter))
    assert next(counter) == 0
    assert_same(list(itertools.islice(results, 5)), list(reference.map(numbered(6)[1:])))
    assert next(counter) < 10_000


def test_map_raises_or_returns_errors_in_place(net):
    items = [item(0), "text", item(2)]
    first, error, last = net.map(items, errors="return")
    assert isinstance(error, shoal.ItemError) and error.index == 1
    assert_same([first, last], [reference.run(item(0)), reference.run(item(2))])
    results = net.map(items)
    assert_same([next(results)], [first])
    with pytest.raises(shoal.ItemError, match="'x' must be an array of float32"):
        next(results)


def test_a_source_that_raises_does_so_after_its_results(net):
    def source():
        yield from numbered(10)
        raise OSError("the camera is gone")

    results = []
    with pytest.raises(OSError, match="camera"):
        results.extend(net.map(source()))
    assert len(results) == 10


def test_what_cannot_be_pickled_fails_alone(net):
    def result(outputs, context):
        return threading.Lock() if outputs["y"].min() > 100 else "fine"

    items = [1, threading.Lock(), 1000, 3]
    results = net.map(items, "return", preprocess=item, postprocess=result)
    assert [str(r).split(":")[0] for r in results] == [
        "fine",
        "the item cannot be pickled",
        "the result cannot be pickled",
        "fine",
    ]


def test_threads_and_networks_share_the_actors(shared, net):
    other = shared.prepare(fork(), ["CpuRef"])

    def work(number):
        requests = [(net if n % 2 else other).submit(item(number + n)) for n in range(40)]
        return [request.result()["y"] for request in requests]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for number, results in enumerate(pool.map(work, range(8))):
            for n, y in enumerate(results):
                x = item(number + n)
                np.testing.assert_array_equal(y, reference.run(x)["y"] if n % 2 else 5 * x + 2)


def test_run_async(net):
    async def gathered():
        return await asyncio.gather(*map(net.run_async, numbered(20)))

    assert_same(asyncio.run(gathered()), list(reference.map(numbered(20))))


def test_a_callback_may_use_the_network(gate):
    net, second = gate.blocked_network(), concurrent.futures.Future()
    gate.blocker.add_done_callback(lambda _: second.set_result(net.run(item(5))))
    gate.let_go()
    assert second.result(60)["y"].min() >= 5


def test_high_priority_overtakes_the_queue(gate):
    net = gate.blocked_network()
    lows = [net.submit(item(1), "low") for _ in range(300)]
    eventually(lambda: len(gate.runtime._dispatch.dispatcher.in_flight) == 2)
    in_flight = sum(len(batch.items) for batch in gate.runtime._dispatch.dispatcher.in_flight)
    high = net.submit(item(2), "high")
    gate.let_go()
    concurrent.futures.wait([*lows, high])
    assert gate.seen.index(2) <= in_flight
    assert len(gate.seen) == 302


def test_expired_and_cancelled_items_are_not_computed(gate):
    net = gate.blocked_network()
    at_the_device = net.submit(item(1), deadline=0.3)
    eventually(
        lambda: len(gate.runtime._dispatch.dispatcher.in_flight) == 2 or at_the_device.done()
    )
    on_the_driver, cancelled = net.submit(item(2), deadline=0.3), net.submit(item(3))
    assert cancelled.cancel()
    assert concurrent.futures.wait([cancelled], timeout=60).done
    for request in (at_the_device, on_the_driver):
        with pytest.raises(shoal.DeadlineExceeded):
            request.result()
    with pytest.raises(shoal.DeadlineExceeded):  # it outlasts the batch's way to the device
        net.run(item(2), deadline=1.0)
    gate.let_go()
    net.run(item(4))
    assert gate.seen == [-1, 4]


def test_timing_says_where_a_request_waited(gate):
    net = gate.blocked_network()
    earlier = net.submit(item(1))
    with pytest.raises(shoal.DeadlineExceeded):
        net.run(item(2), deadline=0.5)
    gate.let_go()
    concurrent.futures.wait([gate.blocker, earlier])
    assert gate.blocker.timing.compute >= 0.5
    assert earlier.timing.queue + earlier.timing.transfer >= 0.5
    assert net.stats().timing.compute >= 0.5


def test_closing_fails_what_is_left(gate):
    net = gate.blocked_network()
    waiting = [net.submit(x) for x in numbered(50)]
    net.close()
    for request in [gate.blocker, *waiting]:
        with pytest.raises(shoal.ClusterError, match="the network is closed"):
            request.result(60)
    with pytest.raises(shoal.InputError, match="the network is closed"):
        net.run(item(0))
    gate.let_go()


def test_a_request_can_be_dumped(net, tmp_path):
    outputs = net.run(item(3), dump=tmp_path / "new")
    np.testing.assert_array_equal(np.load(tmp_path / "new/input_0.npy"), item(3))
    np.testing.assert_array_equal(np.load(tmp_path / "new/output_0.npy"), outputs["y"])
    with pytest.raises(shoal.InputError, match="cannot dump to"):
        net.run(item(3), dump=tmp_path / "new/input_0.npy")


def test_networks_chain_through_a_buffer(shared, monkeypatch):
    model = chain(rows=8192)
    net, local = shared.prepare(model, ["CpuRef"]), shoal.compile(model, ["CpuRef"])
    x = np.random.default_rng(0).integers(0, 9, (8192, 8)).astype(np.float32)
    buffer = shared.allocate(net.outputs[0])
    assert not buffer.read().any()
    buffer.write(x)
    with monkeypatch.context() as patch:
        patch.delattr(shoal.cluster.ray_runtime.object_store, "get")
        fills = [net.submit(buffer, into=buffer) for _ in range(2)]
        last = net.run(buffer)
    assert [fill.result() for fill in fills] == [{"y": buffer}] * 2
    twice = local.run(local.run(x)["y"])["y"]
    np.testing.assert_array_equal(buffer.read(), twice)
    assert_same([last], [local.run(twice)])


def test_some_outputs_may_go_to_buffers(shared):
    net, buffer = shared.prepare(fork(), ["CpuRef"]), shared.allocate([None, 8])
    outputs = net.run(item(1), into={"z": buffer})
    assert list(outputs) == ["y", "z"] and outputs["z"] is buffer
    assert (outputs["y"][0, 0], buffer.read()[0, 0]) == (7, 3)


def test_a_buffer_that_does_not_fit_is_refused(shared, net):
    with pytest.raises(shoal.InputError, match=r"the buffer is int8\[1, 8\]"):
        net.submit(shared.allocate([1, 8], "int8"))
    with pytest.raises(shoal.InputError, match="into takes a buffer for each"):
        net.submit(item(0), into={"nothing": shared.allocate([1, 8])})
    with pytest.raises(shoal.InputError, match="cannot allocate"):
        shared.allocate([-1])
    any_rows = shared.allocate([None, 8])
    any_rows.write(np.zeros((2, 8)))
    with pytest.raises(shoal.InputError, match=r"not \[2, 8\]"):
        net.run(any_rows)


def test_readers_of_a_buffer_share_the_fate_of_its_fill(gate, net):
    blocked, buffer = gate.blocked_network(), gate.runtime.allocate([1, 8])
    fill = blocked.submit(item(1), into=buffer)
    reader = net.submit(buffer)
    with pytest.raises(shoal.DeadlineExceeded):
        net.run(buffer, deadline=0.05)
    fill.cancel()
    with pytest.raises(shoal.InputError, match="the request that fills the buffer failed"):
        reader.result(60)
    gate.let_go()


def test_requests_with_hooks_end_one_by_one(runtime):
    submit = runtime.prepare(chain(), "CpuRef").with_hooks(
        lambda text: shoal.Prepared(np.full(8, float(text), np.float32), text),
        lambda outputs, text: (text, outputs["y"].shape),
    )
    good, bad, late = submit("3", None, None), submit("x", "high", None), submit("4", None, 0)
    assert good.result() == ("3", (1, 8))
    assert "could not convert" in str(bad.exception())
    assert isinstance(late.exception(), shoal.DeadlineExceeded)
