"""Models that keep state, and LiteRT's results for a run of calls."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from shoal.graph import ops
from shoal.graph.builder import Builder

from support.cluster import as_model
from support.litert import invoked
from support.tflite_models import Net


def in_litert(model, items):
    """The first output for each item, from one interpreter."""
    interpreter = invoked(model, [items[0]])
    given, made = interpreter.get_input_details()[0], interpreter.get_output_details()[0]
    results = [interpreter.get_tensor(made["index"])]
    for item in items[1:]:
        interpreter.set_tensor(given["index"], item)
        interpreter.invoke()
        results.append(interpreter.get_tensor(made["index"]))
    return results


def firsts(results):
    return [next(iter(outputs.values())) for outputs in results]


def frames(count, *shape, seed=0):
    """Small whole numbers, which keep sums exact."""
    return np.random.default_rng(seed).integers(-4, 5, (count, *shape)).astype(np.float32)


def resource(net, name):
    handle = net.tensor([], "uint8", type=schema.TensorType.RESOURCE)
    return net.op("VAR_HANDLE", to=handle, options=schema.VarHandleOptionsT("", name))


def initialise(net, **values):
    setup = net.subgraph()
    for name, value in values.items():
        setup.op("ASSIGN_VARIABLE", resource(setup, name), setup.constant(value, "f4"), to=[])
    net.op("CALL_ONCE", to=[], options=schema.CallOnceOptionsT(setup.index))


def read(net, name, shape=(1, 3)):
    return net.op("READ_VARIABLE", resource(net, name), to=net.output(shape=shape))


def assign(net, name, value):
    net.op("ASSIGN_VARIABLE", resource(net, name), value, to=[])


def alternating_sum():
    """A file that gives `total = x - total`, so that no item can be lost, repeated or moved."""
    net = Net()
    initialise(net, total=[[1, 2, 3]])
    total = net.op("SUB", net.input([1, 3]), read(net, "total"), to=net.output(shape=(1, 3)))
    assign(net, "total", total)
    return net.file(total)


def decoder(width=8):
    """Node `grow` appends `x` to `past`, `weigh` multiplies that by `gain`, and `sum` gives `y`."""
    builder = Builder()
    x = builder.input("x", (1, width), np.float32)
    past = builder.input("past", (None, width), np.float32)
    gain = builder.input("gain", (), np.float32)
    with builder.scope("grow", [0]):
        present = builder.apply(ops.Concat(0), past, x)
    with builder.scope("weigh", [1]):
        weighed = builder.apply(ops.Mul(), present, gain)
    with builder.scope("sum", [2]):
        y = builder.apply(ops.Sum((0,)), weighed)
    return as_model(builder.finish({"y": y, "present": present}))


def open_decoder(net, past=None):
    width = net.inputs[0].shape[1]
    past = np.zeros((0, width), np.float32) if past is None else past
    return net.stream({"present": "past"}, state={"past": past, "gain": 2.0})


def decoded(items):
    return list(2 * np.cumsum(items, axis=0)[:, 0])
