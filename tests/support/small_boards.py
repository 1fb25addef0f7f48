"""Boards with little memory, and a model that fits none of them."""

import re
import threading
from collections import Counter

import numpy as np
import onnx
from onnx import helper

from support.machines import read

MAPPING = re.compile(rb"(?m)^[0-9a-f]+-\S+ (?:\S+ ){4} *(.*)$")


def write_model(folder, count, width, rows):
    """Residual layers with external data, and NumPy's result for an item, a layer at a time."""
    random = np.random.default_rng(0)
    x = y = random.standard_normal((rows, width), np.float32)
    names, nodes, tensors = ["x", *(f"x{n}" for n in range(1, count)), "y"], [], []
    with (folder / "weights.bin").open("wb") as file:
        for n in range(count):
            weights = (random.random((width, width), np.float32) - 0.5) / width**0.5
            y = y + np.tanh(y @ weights)
            tensor = onnx.TensorProto(name=f"w{n}", data_type=1, dims=weights.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": "weights.bin", "offset": file.tell(), "length": weights.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(weights)
            tensors.append(tensor)
            nodes += [
                helper.make_node("MatMul", [names[n], f"w{n}"], [f"m{n}"]),
                helper.make_node("Tanh", [f"m{n}"], [f"t{n}"]),
                helper.make_node("Add", [names[n], f"t{n}"], [names[n + 1]]),
            ]
    ends = ([helper.make_tensor_value_info(name, 1, x.shape)] for name in "xy")
    graph = helper.make_graph(nodes, "generated", *ends, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    np.savez(folder / "inputs.npz", x=x, y=y)


class MockGroup:
    """Shows a machine a control group of one core and `nbytes`. Nothing enforces those limits.

    `peak` is the most that they had resident, with mapped weights, and with shared pages once.
    """

    def __init__(self, machine, nbytes):
        self.peak, self._repeated = 0, 0
        self._machine, self._group = machine, machine.scratch.with_name("cgroup")
        self._group.mkdir()
        (self._group / "cpu.max").write_text("100000 100000")
        (self._group / "memory.max").write_text(str(nbytes))
        (self._group / "memory.current").write_text("0")
        machine.run("mount", "--bind", self._group, "/sys/fs/cgroup")
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def close(self):
        self._ended.set()
        self._thread.join()

    def _follow(self):
        while not self._ended.wait(0.1):
            folders = self._machine.processes()
            statuses = b"".join(read(folder / "status") for folder in folders)
            used = sum(_sizes(b"RssAnon", statuses)) + max(_sizes(b"RssShmem", statuses), default=0)
            (draft := self._group / "draft").write_text(str(used))
            draft.replace(self._group / "memory.current")
            resident = sum(_sizes(b"VmRSS", statuses))
            if resident - self._repeated > 1.01 * self.peak:  # mappings are slow to read
                self._repeated = _counted_again(folders)
            self.peak = max(self.peak, resident - self._repeated)


def _counted_again(folders):
    """The resident bytes of files, less those of the process that has the most of each."""
    total, most = 0, Counter()
    for folder in folders:
        own, (_, *parts) = Counter(), MAPPING.split(read(folder / "smaps"))
        for path, fields in zip(parts[::2], parts[1::2], strict=True):
            own[path] += sum(_sizes(b"Rss", fields)) - sum(_sizes(b"Anonymous", fields))
        total, most = total + own.total(), most | own
    return total - most.total()


def _sizes(field, text):
    return [int(kilobytes) << 10 for kilobytes in re.findall(rb"\n%b:\s+(\d+)" % field, text)]
